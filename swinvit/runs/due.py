"""Which transfer evaluations a run's checkpoints are due for, and which of them are done. Imports no torch."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from swinvit.errors import UserError
from swinvit.files import digest, read_json
from swinvit.recipe.loading import load_recipe, validate
from swinvit.recipe.schema import Recipe, Transfer
from swinvit.runs import checkpoints
from swinvit.runs.folder import RECIPE, RunFolder, code_folder
from swinvit.runs.identity import without_credentials
from swinvit.user_code import is_user_code

RESULTS = "results.json"
RULES_VERSION = 2  # of the protocols. Results that do not state one are of the first
MIN_HELD_OUT = 100  # images on which a learning rate is chosen, where a task has as many
Versions = dict[str, dict[str, Any]]  # for each task, what an entry would say of the data that it has now


def transfer_folder(run: Path, step: int, protocol: str) -> Path:
    return run / "transfer" / f"step-{step:09d}" / protocol


def is_results_file(path: Path) -> bool:
    with suppress(UserError):
        stored = read_json(path)
        return isinstance(stored, dict) and {"version", "origin", "results"} <= stored.keys()
    return False


def _fingerprints(entry: dict[str, Any]) -> dict[str, str]:
    return {name: split["fingerprint"] for name, split in entry["splits"].items()}


def is_on_the_same_data(entry: dict[str, Any], other: dict[str, Any]) -> bool:
    """Compares two results of one task. An entry that has no version is compared by its fingerprints."""
    if "task_version" in entry and "task_version" in other:
        return bool(entry["task_version"] == other["task_version"])
    return _fingerprints(entry) == _fingerprints(other)


def is_of_an_earlier_rule(entry: dict[str, Any]) -> bool:
    """Returns whether its protocol has changed since, in a way that can change this result."""
    if entry.get("rules", 1) >= RULES_VERSION:
        return False
    chose_on_few = "val" in entry["splits"] and entry["splits"]["val"]["n"] < MIN_HELD_OUT
    if entry["protocol"] == "finetune":
        is_flowers = "flower" in (entry["task"] + entry["splits"]["pool"]["data"]).lower()
        return is_flowers or entry["setting"].startswith("swin") or (chose_on_few and bool(entry.get("held_out_top1")))
    return entry["protocol"] in ("vtab", "fewshot") or (entry["protocol"] == "linear" and chose_on_few)


def setting_of(entry: dict[str, Any]) -> str:
    """As it is shown. It has every option that changes the protocol, so unlike results never have the same."""
    words = [entry["setting"]]
    overrides = dict(override.partition("=")[::2] for override in entry.get("overrides", []))
    words += [f"{key}={value}" for key, value in sorted(overrides.items())]
    if rates := entry.get("given_rates"):
        words.append("lr " + "/".join(f"{rate:g}" for rate in sorted(rates)))
    if size := entry.get("given_size"):
        words.append(f"at {size} px")
    if is_of_an_earlier_rule(entry):
        words.append("(earlier rule)")
    return " ".join(words).strip()


def is_up_to_date(entry: dict[str, Any], versions: Versions) -> bool:
    """Returns whether a result is on the data that its task has now. That of a task without a version is."""
    return entry["task"] not in versions or is_on_the_same_data(entry, versions[entry["task"]])


def request_of(transfer: Transfer) -> str:
    """Returns a digest of what an evaluation is asked for, besides its protocol."""
    return digest(transfer.tasks, transfer.options)


def _as_saved(manifest: checkpoints.Manifest) -> Recipe:
    # Redacted again, so that no command written into a checkpoint can ever run.
    return validate(without_credentials(manifest.recipe), "The checkpoint's recipe")


def model_code_of(run: Path) -> str | None:
    """Returns the run's copy of the user's own model, if its recipe names one. A checkpoint's word would not do."""
    name = load_recipe(run / RECIPE).model.name if (run / RECIPE).exists() else ""
    if not (name and is_user_code(name)):
        return None
    is_a_file = name.rpartition(":")[0].endswith(".py")
    if not is_a_file:
        return name
    return str(code_folder(run.absolute(), "model.name") / Path(name).name)


class Due:
    """The run's latest recipe says what is wanted, so tasks can be changed or added even after the run has ended."""

    def __init__(self, run: Path, checkpoint: Path) -> None:
        self.run = run
        self.step = checkpoints.step_of(checkpoint)
        self.manifest = checkpoints.read_manifest(checkpoint)
        self.transfer = _as_saved(self.manifest).transfer
        self.protocols = self.manifest.transfer
        latest = load_recipe(run / RECIPE).transfer if (run / RECIPE).exists() else None
        if latest and latest.tasks:
            self.transfer = Transfer.model_validate(without_credentials(latest.model_dump()))
            starts = RunFolder(run).events("started")
            is_last_step = bool(starts) and starts[-1]["total"] == self.step
            if is_last_step:
                self.protocols = list(dict.fromkeys([*latest.protocols, *latest.final]))
            elif self.protocols:
                self.protocols = list(latest.protocols)

    def results(self, protocol: str) -> Path:
        return transfer_folder(self.run, self.step, protocol) / RESULTS

    def _is_done(self, protocol: str, versions: Versions) -> bool:
        if not self.results(protocol).exists():
            return False
        stored = read_json(self.results(protocol))
        request = stored.get("request") or request_of(_as_saved(self.manifest).transfer)
        has_same_weights = stored["origin"]["checksum"] in map(self.manifest.checksum_of, ("model", "ema"))
        has_same_data = all(is_up_to_date(entry, versions) for entry in stored["results"])
        return request == request_of(self.transfer) and has_same_weights and has_same_data

    def pending(self, versions: Versions | None = None) -> list[str]:
        """Returns the protocols that have no results yet for what is wanted. `versions` are of the tasks' data."""
        return [protocol for protocol in self.protocols if not self._is_done(protocol, versions or {})]
