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

from swinvit.console import say
from swinvit.data.remote.addresses import redact
from swinvit.files import digest, read_json, write_json
from swinvit.jobs import slurm
from swinvit.jobs.command import Command
from swinvit.jobs.inputs import state_of
from swinvit.jobs.pipeline import Stage
from swinvit.processes import STOPPED_STATUS, die_with_parent, forward_stop_signals
from swinvit.recipe.loading import chosen_settings
from swinvit.runs import checkpoints
from swinvit.runs.identity import differences
from swinvit.runs.lock import is_held


def _named_by(command: Command) -> list[str]:
    """Everything in a command that may be the address of an input."""
    values = list((chosen_settings(command.recipe) if command.recipe else command.values).values())
    if command.name == "dedup" and command.output:
        from swinvit.jobs.deduplication import own_inputs

        values += own_inputs(command.output)
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    texts = [str(item) for item in items if isinstance(item, str | Path)]
    without_names = [text.partition("=")[2] for text in texts]  # of tasks, and of overrides
    return [text for text in dict.fromkeys([*texts, *without_names]) if text and Path(text) != command.output]


def signature(command: Command) -> str:
    """Of the command, and of every file or folder that it names, other than its output."""
    settings = chosen_settings(command.recipe) if command.recipe else {}
    states = [state_of(address, with_results=command.name == "report") for address in _named_by(command)]
    return digest(command.words, settings, states)


def _basis(command: Command) -> str | None:
    """What a command refuses to change in a folder that it has used. The other commands bring theirs up to date."""
    if command.name == "pack":
        return signature(command)
    if command.name == "transfer":
        return digest(command.words, state_of(command.values["weights"], weights_only=True))
    if command.name == "pretrain" and command.recipe and command.recipe.run.branch_from:
        return digest(state_of(command.recipe.run.branch_from))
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
        finished, output = self._finished(stage), stage.command.output
        if not finished or (output and not output.exists()) or finished["signature"] != signature(stage.command):
            return False
        if stage.command.name == "transfer-due":
            from swinvit.jobs.scheduled import all_due, current_versions

            run = Path(stage.command.values["run"])
            versions = current_versions(run)
            return not any(due.pending(versions) for due in all_due(run))
        return True

    def _cannot_continue(self, stage: Stage, output: Path) -> bool:
        is_run = stage.command.name == "pretrain"
        if is_run and is_held(output):
            return False
        if (basis := self._finished(stage).get("basis")) and basis != _basis(stage.command):
            return True
        if not (is_run and (saved := checkpoints.list_checkpoints(output))):
            return False
        from swinvit.train.building import corpus_for, with_weights_inputs
        from swinvit.train.records import identity_of

        assert stage.command.recipe
        recipe = with_weights_inputs(stage.command.recipe)
        return bool(differences(checkpoints.read_manifest(saved[-1]), recipe, identity_of(corpus_for(recipe))))

    def begin(self, stage: Stage) -> None:
        """Moves an outdated output aside. Nothing is deleted."""
        output = stage.command.output
        slurm.refuse_output_inside_container(output)
        if output and output.exists() and self._cannot_continue(stage, output):
            names = (output.with_name(f"{output.name}.outdated-{number}") for number in count(1))
            say(f"{output} is outdated, and is kept as {output.rename(next(n for n in names if not n.exists()))}.")
        self.path(stage, "done").unlink(missing_ok=True)

    def finish(self, stage: Stage) -> None:
        write_json(
            self.path(stage, "done"),
            {"version": 1, "signature": signature(stage.command), "basis": _basis(stage.command)},
        )


def _shown(stage: Stage) -> str:
    return shlex.join(["swinvit", *map(redact, stage.command.words)])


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
                [sys.executable, "-m", "swinvit", *stage.command.words], env=variables, preexec_fn=die_with_parent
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
                replace(
                    s, arguments=[*wrapper, str(len(stage.command.words)), "--", *s.arguments], options=stage.sbatch
                )
                for s in slurm.in_stages(stage.command.words, stage.parts)
            ]
            jobs[stage.name] = slurm.submit(steps, stage.name, out / "logs", after)[-1]
            write_json(submitted, {"version": 1, "job": jobs[stage.name]})
            say(f"[{stage.name}] job {jobs[stage.name]}: {_shown(stage)}")
