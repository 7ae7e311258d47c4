"""Which of a pipeline's stages are done, and which outputs their inputs have outdated."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypedDict

from swinvit.console import say
from swinvit.files import digest, read_json, write_json
from swinvit.jobs import slurm
from swinvit.jobs.command import Command
from swinvit.jobs.inputs import state_of
from swinvit.jobs.pipeline import PipelineStage
from swinvit.recipe.loading import chosen_settings
from swinvit.runs import checkpoints
from swinvit.runs.identity import differences
from swinvit.runs.lock import is_held

VERSION = 1


class _Finished(TypedDict, total=False):
    """The record of a finished stage. It is empty for any other."""

    version: int
    signature: str
    basis: str | None


def _named_by(command: Command) -> list[str]:
    """Returns everything in a command that may be the address of an input."""
    settings = chosen_settings(command.recipe) if command.recipe else command.values
    values = list(settings.values())
    if command.name == "dedup" and command.output:
        from swinvit.jobs.dedup_register import own_inputs

        values += own_inputs(command.output)
    texts = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        texts += [str(item) for item in items if isinstance(item, str | Path)]
    without_names = [text.partition("=")[2] for text in texts]  # of tasks, and of overrides
    distinct = dict.fromkeys([*texts, *without_names])
    return [text for text in distinct if text and Path(text) != command.output]


def signature(command: Command) -> str:
    """Returns a digest of the command, and of every file or folder that it names, other than its output."""
    settings = chosen_settings(command.recipe) if command.recipe else {}
    states = [state_of(address, with_results=command.name == "report") for address in _named_by(command)]
    return digest(command.words, settings, states)


def _basis(command: Command) -> str | None:
    """Returns a digest of what a command refuses to change in its folder, or None if it would bring that up to date."""
    if command.name == "pack":
        return signature(command)
    if command.name == "transfer":
        return digest(command.words, state_of(command.values["weights"], weights_only=True))
    if command.name == "pretrain" and command.recipe and command.recipe.run.branch_from:
        return digest(state_of(command.recipe.run.branch_from))
    return None


def _is_another_run(command: Command, run: Path) -> bool:
    """Returns whether the folder has a checkpoint of other settings or data than the `pretrain` command's."""
    saved = checkpoints.list_checkpoints(run)
    if not saved:
        return False
    from swinvit.train.building import corpus_for, with_real_model
    from swinvit.train.records import identity_of

    assert command.recipe
    recipe = with_real_model(command.recipe)
    manifest = checkpoints.read_manifest(saved[-1])
    return bool(differences(manifest, recipe, identity_of(corpus_for(recipe))))


@dataclass(frozen=True)
class Ledger:
    """The records of a pipeline's stages, which are kept in its folder."""

    out: Path

    def path(self, stage: PipelineStage, kind: str) -> Path:
        return self.out / ".pipeline" / f"{digest(stage.name)}.{kind}.json"

    def _finished(self, stage: PipelineStage) -> _Finished:
        path = self.path(stage, "done")
        return read_json(path, VERSION) if path.exists() else {}

    def is_done(self, stage: PipelineStage) -> bool:
        finished = self._finished(stage)
        output = stage.command.output
        if not finished:
            return False
        if output and not output.exists():
            return False
        if finished["signature"] != signature(stage.command):
            return False
        if stage.command.name == "transfer-due":
            from swinvit.jobs.scheduled import all_due, current_versions

            run = Path(stage.command.values["run"])
            versions = current_versions(run)
            return not any(due.pending(versions) for due in all_due(run))
        return True

    def _cannot_continue(self, stage: PipelineStage, output: Path) -> bool:
        is_run = stage.command.name == "pretrain"
        if is_run and is_held(output):
            return False
        basis = self._finished(stage).get("basis")
        if basis and basis != _basis(stage.command):
            return True
        return is_run and _is_another_run(stage.command, output)

    def begin(self, stage: PipelineStage) -> None:
        """Moves an outdated output aside. Nothing is deleted."""
        output = stage.command.output
        slurm.refuse_output_inside_container(output)
        if output and output.exists() and self._cannot_continue(stage, output):
            names = (output.with_name(f"{output.name}.outdated-{number}") for number in count(1))
            kept = next(name for name in names if not name.exists())
            output.rename(kept)
            say(f"{output} is outdated, and is kept as {kept}.")
        self.path(stage, "done").unlink(missing_ok=True)

    def finish(self, stage: PipelineStage) -> None:
        record = _Finished(version=VERSION, signature=signature(stage.command), basis=_basis(stage.command))
        write_json(self.path(stage, "done"), record)
