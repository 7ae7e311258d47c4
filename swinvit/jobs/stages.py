"""Running a pipeline's stages: skipping what is done, and redoing what its inputs have outdated."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from swinvit import checkpoints
from swinvit.console import say
from swinvit.data.addresses import expand, is_remote, redact
from swinvit.errors import UserError
from swinvit.files import checksum, digest, read_json, write_json
from swinvit.jobs import slurm
from swinvit.jobs.pipeline import Stage
from swinvit.processes import STOPPED_STATUS, die_with_parent, forward_stop_signals
from swinvit.recipe.loading import load_recipe, settings_of
from swinvit.train.lock import is_held
from swinvit.train.run_folder import differences

MAX_HASHED_BYTES = 1 << 26


def _option(arguments: Sequence[str], name: str) -> str | None:
    joined = [word.removeprefix(f"{name}=") for word in arguments if word.startswith(f"{name}=")]
    return next(iter(joined + [value for flag, value in zip(arguments, arguments[1:]) if flag == name]), None)


def _recipe_of(arguments: Sequence[str]) -> Any:
    return load_recipe(arguments[1], [word for word in arguments[2:] if "=" in word and not word.startswith("-")])


def output_of(arguments: Sequence[str]) -> Path | None:
    """The source and the output come first in `pack` and `export`."""
    if arguments[0] == "pretrain":
        return Path(_recipe_of(arguments).run.dir)
    found = arguments[2] if arguments[0] in ("pack", "export") and arguments[2:] else _option(arguments, "--out")
    return Path(found) if found else None


def _state(path: Path, with_results: bool) -> Any:
    """Something that changes when an input does, and not when it is only read or made again the same."""
    if path.is_file():
        status = path.stat()
        return checksum(path) if status.st_size < MAX_HASHED_BYTES else (status.st_size, status.st_mtime_ns)
    if (path / "index" / "manifest.json").exists():
        return read_json(path / "index" / "manifest.json").get("fingerprint")
    if saved := checkpoints.list_checkpoints(path):
        results = sorted(path.glob("transfer/**/results.json")) if with_results else []
        return [checksum(file) for file in (saved[-1] / checkpoints.MANIFEST, *results)]
    state = ""
    for folder, inner, files in os.walk(path, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        found = [(name, os.stat(os.path.join(folder, name))) for name in sorted(files)]
        state = digest(state, [(name, status.st_size, status.st_mtime_ns) for name, status in found])
    return state


def signature(arguments: Sequence[str]) -> str:
    """Of the command, and of every file or folder that it names, other than its output."""
    output, words, states = output_of(arguments), list(arguments), []
    if arguments[0] in ("pretrain", "plan"):
        words += [f"{key}={value}" for key, value in settings_of(_recipe_of(arguments)).items()]
    for address in dict.fromkeys(word.split("=", 2)[-1] for word in words[1:]):
        if is_remote(address) or not address or Path(address) == output or address.startswith("-"):
            continue
        try:
            states += [_state(Path(path), arguments[0] == "report") for path in expand(address) if not is_remote(path)]
        except (UserError, OSError):
            continue  # not a path
    return digest(words, states)


@dataclass(frozen=True)
class Ledger:
    """What is known of each stage, in the pipeline's folder."""

    out: Path

    def path(self, stage: Stage, kind: str) -> Path:
        return self.out / ".pipeline" / f"{digest(stage.name)}.{kind}.json"

    def is_done(self, stage: Stage) -> bool:
        path, output = self.path(stage, "done"), output_of(stage.arguments)
        return (
            path.exists()
            and (output is None or output.exists())
            and read_json(path, 1)["signature"] == signature(stage.arguments)
        )

    def _cannot_continue(self, stage: Stage, output: Path) -> bool:
        if stage.arguments[0] != "pretrain":  # the others write over their output, or build on it
            path = self.path(stage, "done")
            return stage.arguments[0] in ("pack", "transfer") and path.exists() and not self.is_done(stage)
        if not (saved := checkpoints.list_checkpoints(output)) or is_held(output):
            return False
        from swinvit.data.corpus import open_corpus
        from swinvit.train.building import with_weights_inputs

        recipe = with_weights_inputs(_recipe_of(stage.arguments))
        return bool(differences(checkpoints.read_manifest(saved[-1]), recipe, open_corpus(recipe).identity()))

    def begin(self, stage: Stage) -> None:
        """Moves an outdated output aside. Nothing is deleted."""
        output = output_of(stage.arguments)
        slurm.refuse_output_inside_container(output)
        if output and output.exists() and self._cannot_continue(stage, output):
            names = (output.with_name(f"{output.name}.outdated-{number}") for number in count(1))
            say(f"{output} is outdated, and is kept as {output.rename(next(n for n in names if not n.exists()))}.")
        self.path(stage, "done").unlink(missing_ok=True)

    def finish(self, stage: Stage) -> None:
        write_json(self.path(stage, "done"), {"version": 1, "signature": signature(stage.arguments)})


def _shown(stage: Stage) -> str:
    return shlex.join(["swinvit", *map(redact, stage.arguments)])


def run_here(out: Path, stages: Sequence[Stage], dry_run: bool) -> int:
    """Returns the exit status of the first stage that does not finish."""
    ledger, redone = Ledger(out), set[str]()
    for stage in stages:
        if not (dry_run and redone.intersection(stage.after)) and ledger.is_done(stage):
            say(f"[{stage.name}] done")
            continue
        say(f"[{stage.name}] {_shown(stage)}")
        redone.add(stage.name)
        if not dry_run:
            ledger.begin(stage)
            variables = os.environ | {"SWINVIT_STOPPED_STATUS": str(STOPPED_STATUS)}
            process = subprocess.Popen(
                [sys.executable, "-m", "swinvit", *stage.arguments], env=variables, preexec_fn=die_with_parent
            )
            forward_stop_signals([process])
            if status := process.wait():
                return 0 if status == STOPPED_STATUS else max(1, status)
            ledger.finish(stage)
    return 0


def run_on_slurm(out: Path, stages: Sequence[Stage], dry_run: bool) -> None:
    ledger, jobs = Ledger(out), dict[str, str]()
    for stage in stages:
        after, submitted = [jobs[name] for name in stage.after if name in jobs], ledger.path(stage, "job")
        if submitted.exists() and slurm.is_queued(job := read_json(submitted, 1)["job"]):
            say(f"[{stage.name}] already queued as job {job}")
            jobs[stage.name] = job
        elif not after and ledger.is_done(stage):
            say(f"[{stage.name}] done")
        elif dry_run:
            say(f"[{stage.name}] {_shown(stage)}")
            jobs[stage.name] = stage.name
        else:
            if not after:
                ledger.begin(stage)
            # The command travels in the job's arguments, so that no credentials are written to the pipeline's folder.
            wrapper = ["run-stage", str(out), stage.name]
            steps = [
                replace(s, arguments=[*wrapper, str(len(stage.arguments)), "--", *s.arguments], options=stage.sbatch)
                for s in slurm.in_stages(stage.arguments, stage.parts)
            ]
            jobs[stage.name] = slurm.submit(steps, stage.name, out / "logs", after)[-1]
            write_json(submitted, {"version": 1, "job": jobs[stage.name]})
            say(f"[{stage.name}] job {jobs[stage.name]}: {_shown(stage)}")
