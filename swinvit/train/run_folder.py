"""A run's folder: what it records, where it continues from, and which checkpoints it keeps. Imports no torch."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from swinvit import checkpoints
from swinvit.console import say, warn
from swinvit.data.addresses import redact
from swinvit.errors import UserError
from swinvit.files import append_record, read_records, write_text
from swinvit.outputs import Format, Output
from swinvit.partials import remove, remove_partials
from swinvit.recipe.loading import settings_of, validate
from swinvit.recipe.schema import Recipe

MAX_RESTARTS_WITHOUT_PROGRESS = 3
RECIPE = "recipe.yaml"
INITIAL_WEIGHTS = "initial weights"
NOT_ALWAYS_KNOWN = ("images", INITIAL_WEIGHTS, "tokenizer")
OUT_OF_MEMORY = "out_of_memory"  # an event
# Settings that say where and how a run is carried out. The data's paths are stood in for by its fingerprint.
LAYOUT_SECTIONS = ("parallel.", "run.", "transfer.")
LAYOUT_KEYS = {f"train.{key}" for key in ("micro_batch_size", "deterministic", "max_skipped", "fp32_residual")}
LAYOUT_KEYS |= {f"train.{key}" for key in ("compile", "cuda_graphs", "fused_kernels", "fused_windows")}
LAYOUT_KEYS |= {f"data.{key}" for key in ("train", "val", "index", "classes", "exclude")}
LAYOUT_KEYS |= {f"data.{key}_field" for key in ("image", "label", "caption")}
LAYOUT_KEYS |= {f"data.{key}" for key in ("workers", "max_bad", "cache_dir", "cache_gb", "stage", "patience_minutes")}


def without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_credentials(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def training_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that decide the weights."""
    return {k: v for k, v in settings.items() if k not in LAYOUT_KEYS and not k.startswith(LAYOUT_SECTIONS)}


def changed_facts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One line for each that differs. Some facts are not always known, and only known ones can differ."""
    return [
        f"  {name}: {json.dumps(before.get(name))} -> {json.dumps(now.get(name))}"
        for name in dict.fromkeys([*now, *before])
        if now.get(name) != before.get(name)
        and not (name in NOT_ALWAYS_KNOWN and None in (now.get(name), before.get(name)))
    ]


def differences(manifest: dict[str, Any], recipe: Recipe, identity: dict[str, Any]) -> list[str]:
    # Through the schema, so that a key added since has its default.
    before = training_settings(settings_of(validate(manifest["recipe"], "The checkpoint's recipe")))
    now = without_credentials(training_settings(settings_of(recipe)))
    if manifest["identity"].get(INITIAL_WEIGHTS) and identity.get(INITIAL_WEIGHTS):
        del before["model.init"], now["model.init"]  # the same weights may have moved
    return changed_facts(before | manifest["identity"], now | identity)


def _recognise(path: Path) -> list[str]:
    events = read_records(path / "events.jsonl")[:1]
    manifests = [checkpoints.read_manifest(checkpoint) for checkpoint in checkpoints.list_checkpoints(path)[-1:]]
    has_begun = any({"event", "time", "step"} <= event.keys() for event in events) or (path / ".lock" / "1").exists()
    if not (has_begun or any("recipe" in manifest for manifest in manifests)):
        return []
    # A recipe that we wrote has every section, in order, and no comment.
    text = (path / RECIPE).read_text() if (path / RECIPE).exists() else ""
    is_dumped = text.startswith("model:\n  name: ") and "\ntransfer:\n  tasks:" in text and "\n#" not in text
    return [*RUN.reserved, *([RECIPE] if is_dumped else [])]


RUN = Format(
    "run",
    (RECIPE,),
    (
        *("checkpoints", "metrics.jsonl", "events.jsonl", "bad_samples.jsonl", "tensorboard"),
        *("transfer/step-*", "profile/step-*.json", ".lock", ".trouble"),
    ),
    _recognise,
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics, self.bad_samples = path / "metrics.jsonl", path / "bad_samples.jsonl"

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

    def _own_checkpoint(self) -> Path | None:
        whole = checkpoints.newest_whole(self.path)
        step = checkpoints.step_of(whole) if whole else 0
        last = self.events("saved", "started")[-1:]
        reached = last[0]["step"] if last and (last[0]["event"] == "saved" or last[0]["resumed"]) else 0
        if reached > step and not whole:
            raise UserError(
                f"{self.path} had reached step {reached}, but its checkpoints are gone. Restore them, or choose "
                "another run.dir to start again."
            )
        if reached > step:
            warn(f"The checkpoint of step {reached} is damaged or gone. Falling back to step {step}.")
        return whole

    def find_start(self, recipe: Recipe, identity: dict[str, Any]) -> Path | None:
        """The checkpoint to continue from. Changes nothing."""
        if checkpoint := self._own_checkpoint():
            if changed := differences(checkpoints.read_manifest(checkpoint), recipe, identity):
                raise UserError(
                    f"{self.path} holds a run with other settings or data:\n" + "\n".join(changed) + "\n"
                    f"Undo the change, or branch: run.dir=<new folder> run.branch_from={checkpoint}"
                )
            return checkpoint
        if recipe.run.branch_from is None:
            return None
        checkpoint = checkpoints.find_checkpoint(Path(recipe.run.branch_from).expanduser())
        manifest = checkpoints.read_manifest(checkpoint)
        if (
            manifest["recipe"]["optim.name"] != recipe.optim.name
            or manifest["identity"]["class list"] != identity["class list"]
        ):
            raise UserError(f"A branch keeps the optimiser and classes of {checkpoint}. To change them use model.init.")
        say("\n".join([f"Branching from {checkpoint}", *differences(manifest, recipe, identity)]))
        return checkpoint

    def _fruitless_starts(self, job: str, step: int) -> int:
        """How often this job has started at that step, less the starts that an outage or going smaller explains."""
        starts: list[bool] = []
        for event in self.events("started", "failed", OUT_OF_MEMORY):
            if event["event"] == "started":
                starts.append(event["job"] == job and event["step"] == step)
            elif starts and (event["event"] == OUT_OF_MEMORY or event.get("outage")):
                starts[-1] = False
        return sum(starts)

    def begin(self, recipe: Recipe, step: int) -> None:
        """Forgets what came after `step`, which is about to be done again."""
        job = os.environ.get("SLURM_JOB_ID")
        if job and (starts := self._fruitless_starts(job, step)) > MAX_RESTARTS_WITHOUT_PROGRESS:
            raise UserError(f"This job has restarted {starts} times at step {step}. See `swinvit status {self.path}`.")
        remove_partials(self.path / "checkpoints")
        for later in (c for c in checkpoints.list_checkpoints(self.path) if checkpoints.step_of(c) > step):
            remove(later.with_suffix(".damaged"))
            later.rename(later.with_suffix(".damaged"))
        kept = [record for record in read_records(self.metrics) if record["step"] <= step]
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in kept))
        output = Output(self.path, RUN)
        output.clear_litter()
        with output.replacing() as new:
            write_text(
                new / RECIPE, yaml.safe_dump(without_credentials(recipe.model_dump(mode="json")), sort_keys=False)
            )

    def prune(self, keep: int, is_awaited: Callable[[Path], bool]) -> None:
        for checkpoint in checkpoints.list_checkpoints(self.path)[:-keep]:
            try:
                manifest = checkpoints.read_manifest(checkpoint)
                holds_other_files = set(os.listdir(checkpoint)) - {checkpoints.MANIFEST, *manifest["files"]}
                if manifest["milestone"] or holds_other_files or is_awaited(checkpoint):
                    continue
            except UserError:
                continue  # what cannot be read is not ours to judge
            # Renamed first, so that a kill cannot leave half of one under its name.
            remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.partial")))
