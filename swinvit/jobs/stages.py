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
from swinvit.data.addresses import redact
from swinvit.files import digest, read_json, write_json
from swinvit.jobs import slurm
from swinvit.jobs.inputs import state_of
from swinvit.jobs.pipeline import Stage
from swinvit.processes import STOPPED_STATUS, die_with_parent, forward_stop_signals
from swinvit.recipe.loading import chosen_settings, load_recipe
from swinvit.train.lock import is_held
from swinvit.train.run_folder import differences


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


def _named_by(arguments: Sequence[str]) -> list[str]:
    """Everything in a command that may be the address of an input."""
    words = list(arguments[1:])
    if arguments[0] in ("pretrain", "plan"):
        values = chosen_settings(_recipe_of(arguments)).values()
        words = [item for value in values for item in (value if isinstance(value, list) else [value])]
    if arguments[0] == "dedup" and (out := output_of(arguments)):
        from swinvit.jobs.deduplication import own_inputs

        words += own_inputs(out)
    # An address may follow an option's or a task's name, and may itself hold an equals sign.
    found = [rest for word in words if isinstance(word, str) for rest in (word.split("=", n)[-1] for n in range(3))]
    output = output_of(arguments)
    return [word for word in dict.fromkeys(found) if word and not word.startswith("-") and Path(word) != output]


def signature(arguments: Sequence[str]) -> str:
    """Of the command, and of every file or folder that it names, other than its output."""
    settings = chosen_settings(_recipe_of(arguments)) if arguments[0] in ("pretrain", "plan") else {}
    states = [state_of(address, with_results=arguments[0] == "report") for address in _named_by(arguments)]
    return digest(arguments, settings, states)


def _basis(arguments: Sequence[str]) -> str | None:
    """What a command refuses to change in a folder that it has used. The other commands bring theirs up to date."""
    if arguments[0] == "pack":
        return signature(arguments)
    if arguments[0] == "transfer":
        return digest(arguments, [state_of(address, weights_only=True) for address in _named_by(arguments)])
    if arguments[0] == "pretrain" and (start := _recipe_of(arguments).run.branch_from):
        return digest(state_of(start))
    return None


@dataclass(frozen=True)
class Ledger:
    """What is known of each stage, in the pipeline's folder."""

    out: Path

    def path(self, stage: Stage, kind: str) -> Path:
        return self.out / ".pipeline" / f"{digest(stage.name)}.{kind}.json"

    def _finished(self, stage: Stage) -> dict[str, Any]:
        path = self.path(stage, "done")
        return read_json(path, 1) if path.exists() else {}

    def is_done(self, stage: Stage) -> bool:
        finished, output = self._finished(stage), output_of(stage.arguments)
        if not finished or (output and not output.exists()) or finished["signature"] != signature(stage.arguments):
            return False
        if stage.arguments[0] == "transfer-due":
            from swinvit.jobs.scheduled import all_due, current_versions

            run = Path(next(word for word in stage.arguments[1:] if not word.startswith("-")))
            versions = current_versions(run)
            return not any(due.pending(versions) for due in all_due(run))
        return True

    def _cannot_continue(self, stage: Stage, output: Path) -> bool:
        is_run = stage.arguments[0] == "pretrain"
        if is_run and is_held(output):
            return False
        if (basis := self._finished(stage).get("basis")) and basis != _basis(stage.arguments):
            return True
        if not (is_run and (saved := checkpoints.list_checkpoints(output))):
            return False
        from swinvit.data.corpus import open_corpus
        from swinvit.train.building import run_identity, with_weights_inputs

        recipe = with_weights_inputs(_recipe_of(stage.arguments))
        return bool(differences(checkpoints.read_manifest(saved[-1]), recipe, run_identity(open_corpus(recipe))))

    def begin(self, stage: Stage) -> None:
        """Moves an outdated output aside. Nothing is deleted."""
        output = output_of(stage.arguments)
        slurm.refuse_output_inside_container(output)
        if output and output.exists() and self._cannot_continue(stage, output):
            names = (output.with_name(f"{output.name}.outdated-{number}") for number in count(1))
            say(f"{output} is outdated, and is kept as {output.rename(next(n for n in names if not n.exists()))}.")
        self.path(stage, "done").unlink(missing_ok=True)

    def finish(self, stage: Stage) -> None:
        write_json(
            self.path(stage, "done"),
            {"version": 1, "signature": signature(stage.arguments), "basis": _basis(stage.arguments)},
        )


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
