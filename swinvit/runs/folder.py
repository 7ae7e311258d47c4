"""A run's folder: what it records, where it continues from, and which checkpoints it keeps. Imports no torch."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from swinvit.console import say, warn
from swinvit.errors import UserError
from swinvit.files import append_record, read_records, write_text
from swinvit.outputs import Format, Output
from swinvit.partials import atomic, remove, remove_partials
from swinvit.recipe.loading import CODE_KEYS
from swinvit.recipe.schema import Recipe
from swinvit.runs import checkpoints
from swinvit.runs.identity import Identity, differences, without_credentials
from swinvit.user_code import UserCode

MAX_RESTARTS_WITHOUT_PROGRESS = 3
RECIPE = "recipe.yaml"
CODE = "code"  # the folder of copies of the user's own files
OUT_OF_MEMORY = "out_of_memory"  # an event


def code_folder(run: Path, key: str) -> Path:
    """Returns the folder for the copy of what `model.name`, `train.objective` or `augment.custom` names."""
    return run / CODE / CODE_KEYS[key]


def _is_dumped_recipe(path: Path) -> bool:
    """A recipe that swinvit wrote has every section, in order, and no comment."""
    if not path.exists():
        return False
    text = path.read_text()
    return text.startswith("model:\n  name: ") and "\ntransfer:\n  tasks:" in text and "\n#" not in text


def _recognise(path: Path) -> list[str]:
    events = read_records(path / "events.jsonl")
    saved = checkpoints.list_checkpoints(path)
    if saved:
        checkpoints.read_manifest(saved[-1])  # raises if it is some other program's
    has_events = bool(events) and {"event", "time", "step"} <= events[0].keys()
    if not (has_events or (path / ".lock" / "1").exists() or saved):
        return []
    names = list(RUN.reserved)
    if _is_dumped_recipe(path / RECIPE):
        names.append(RECIPE)
    return names


RUN = Format(
    "run",
    files=(RECIPE,),
    reserved=(
        "checkpoints",
        "metrics.jsonl",
        "events.jsonl",
        "bad_samples.jsonl",
        "tensorboard",
        "transfer/step-*",
        "profile/step-*.json",
        ".lock",
        ".trouble",
        *(f"{CODE}/{name}" for name in CODE_KEYS.values()),
    ),
    recognise=_recognise,
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.bad_samples = path / "bad_samples.jsonl"

    @classmethod
    def of(cls, recipe: Recipe) -> "RunFolder":
        return cls(Path(recipe.run.dir or "").expanduser())

    def refuse_clashes(self) -> None:
        Output(self.path, RUN)

    def reserve(self) -> None:
        Output(self.path, RUN).reserve()

    def record(self, event: str, **facts: Any) -> None:
        append_record(self.path / "events.jsonl", {"event": event, "time": round(time.time(), 1), **facts})

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return [event for event in read_records(self.path / "events.jsonl") if not kinds or event["event"] in kinds]

    def _last_saved_step(self) -> int:
        """Returns the step at which, by the events, the run last saved or resumed, and otherwise 0."""
        events = self.events("saved", "started")
        if not events:
            return 0
        last = events[-1]
        return last["step"] if last["event"] == "saved" or last["resumed"] else 0

    def _own_checkpoint(self) -> Path | None:
        whole = checkpoints.newest_whole(self.path)
        step = checkpoints.step_of(whole) if whole else 0
        reached = self._last_saved_step()
        if reached > step and not whole:
            raise UserError(
                f"{self.path} had reached step {reached}, but its checkpoints are gone. Restore them, or choose "
                "another run.dir to start again."
            )
        if reached > step:
            warn(f"The checkpoint of step {reached} is damaged or gone. Falling back to step {step}.")
        return whole

    def find_start(self, recipe: Recipe, identity: Identity) -> Path | None:
        """Returns the checkpoint to continue from, and changes nothing."""
        if checkpoint := self._own_checkpoint():
            if changed := differences(checkpoints.read_manifest(checkpoint), recipe, identity):
                lines = [f"{self.path} holds a run with other settings or data:", *changed]
                if (self.path / CODE).is_dir():
                    lines.append(f"{self.path / CODE} has the code that it began with.")
                lines.append(f"Undo the change, or branch: run.dir=<new folder> run.branch_from={checkpoint}")
                raise UserError("\n".join(lines))
            return checkpoint
        if recipe.run.branch_from is None:
            return None
        checkpoint = checkpoints.find_checkpoint(Path(recipe.run.branch_from).expanduser())
        manifest = checkpoints.read_manifest(checkpoint)
        has_same_classes = manifest.identity["class list"] == identity["class list"]
        if manifest.recipe["optim.name"] != recipe.optim.name or not has_same_classes:
            raise UserError(f"A branch keeps the optimiser and classes of {checkpoint}. To change them use model.init.")
        say("\n".join([f"Branching from {checkpoint}", *differences(manifest, recipe, identity)]))
        return checkpoint

    def _fruitless_starts(self, job: str, step: int) -> int:
        """Counts this job's starts at that step, less those that ended in an outage or ran out of memory."""
        is_fruitless: list[bool] = []  # for each start
        for event in self.events("started", "failed", OUT_OF_MEMORY):
            if event["event"] == "started":
                is_fruitless.append(event["job"] == job and event["step"] == step)
            elif is_fruitless and (event["event"] == OUT_OF_MEMORY or event.get("outage")):
                is_fruitless[-1] = False
        return is_fruitless.count(True)

    def begin(self, recipe: Recipe, step: int) -> None:
        """Forgets what came after `step`, which is about to be done again."""
        job = os.environ.get("SLURM_JOB_ID")
        starts = self._fruitless_starts(job, step) if job else 0
        if starts > MAX_RESTARTS_WITHOUT_PROGRESS:
            raise UserError(f"This job has restarted {starts} times at step {step}. See `swinvit status {self.path}`.")
        remove_partials(self.path / "checkpoints")
        for checkpoint in checkpoints.list_checkpoints(self.path):
            if checkpoints.step_of(checkpoint) > step:
                aside = checkpoint.with_suffix(".damaged")
                remove(aside)
                checkpoint.rename(aside)
        kept = [record for record in read_records(self.metrics) if record["step"] <= step]
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        output = Output(self.path, RUN)
        output.clear_litter()
        with output.replacing() as new:
            settings = without_credentials(recipe.model_dump(mode="json"))
            write_text(new / RECIPE, yaml.safe_dump(settings, sort_keys=False))

    def keep_code(self, codes: dict[str, UserCode]) -> None:
        """Copies the user's own files into the run. `codes` are by the recipe's key that names each."""
        for key, code in codes.items():
            for file, source in code.files.items():
                main_file = next(iter(code.files))
                copy = code_folder(self.path, key) / file.relative_to(main_file.parent)
                with atomic(copy) as partial:
                    partial.write_bytes(source)

    def prune(self, keep: int, is_awaited: Callable[[Path], bool]) -> None:
        for checkpoint in checkpoints.list_checkpoints(self.path)[:-keep]:
            try:
                manifest = checkpoints.read_manifest(checkpoint)
                holds_other_files = set(os.listdir(checkpoint)) - {checkpoints.MANIFEST, *manifest.files}
                if manifest.milestone or holds_other_files or is_awaited(checkpoint):
                    continue
            except UserError:
                continue  # what cannot be read is not ours to judge
            # Renamed first, so that a kill cannot leave half of one under its name.
            hidden = checkpoint.with_name(f".{checkpoint.name}.partial")
            checkpoint.rename(hidden)
            remove(hidden)
