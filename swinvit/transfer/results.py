"""results.json: the scores of one set of weights, to which each evaluation adds its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from swinvit.console import say
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.models.card import Card
from swinvit.outputs import HEX_NAME, Format, Output
from swinvit.parallel.inference import Predictions
from swinvit.runs.due import RESULTS, is_results_file, is_up_to_date, setting_of
from swinvit.transfer.tasks import Task

VERSION = 1
FEATURES = "features"
FINETUNE = "finetune"
FINETUNE_KEY_DIGITS = 8  # of the digest that ends the name of a task's folder of runs
Entry = dict[str, Any]


class Trial(NamedTuple):
    """What a protocol gave on one task at one setting. Scoring it makes an entry."""

    setting: str  # such as "5-shot"
    predictions: list[Predictions]  # one for each seed
    details: dict[str, object]


def _recognise(folder: Path) -> list[str]:
    """The folders of work are named by digests, which nobody else's are."""
    names = list(TRANSFER.reserved)
    if is_results_file(folder / RESULTS):
        names.append(RESULTS)
    return names


_WORK = (f"{FEATURES}/{HEX_NAME}", f"{FINETUNE}/*-*-{'[0-9a-f]' * FINETUNE_KEY_DIGITS}")
TRANSFER = Format("transfer result", (RESULTS,), _WORK, _recognise)


def _splits_of(task: Task) -> dict[str, dict[str, Any]]:
    splits = {"pool": task.pool, "val": task.val, "test": task.test}
    return {
        name: {"data": split.reader.dataset.name, "fingerprint": split.reader.dataset.fingerprint, "n": len(split)}
        for name, split in splits.items()
    }


def data_of(task: Task) -> Entry:
    """Returns what an entry says of the data that it was made on."""
    return {"task_version": task.version, "splits": _splits_of(task)}


def _slot(entry: Entry) -> tuple[str, str, str]:
    return entry["task"], entry["protocol"], setting_of(entry)


class ResultsFile:
    """With a `request`, the file holds the answer to that alone, as for a scheduled evaluation."""

    def __init__(self, out: Path, request: str | None = None) -> None:
        self.output = Output(out, TRANSFER)
        self.path = out / RESULTS
        self.request = request

    def read(self, card: Card) -> dict[str, Any]:
        if not self.path.exists():
            return {"results": []}
        stored = read_json(self.path, VERSION)
        has_same_weights = stored["origin"]["checksum"] == card.origin.checksum
        is_same = has_same_weights and stored.get("card") in (None, card.digest())
        if not (is_same or self.request):
            raise UserError(
                f"{self.path.parent} holds the results of other weights, {stored['origin']['weights']}. "
                "Choose another --out."
            )
        return stored

    def merged(self, card: Card, entries: Sequence[Entry], tasks: Sequence[Task]) -> dict[str, Any]:
        """Returns these results, and those of the file that still hold. The rest move to `outdated`."""
        stored = self.read(card)
        versions = {task.name: data_of(task) for task in tasks}
        kept = []
        outdated = []
        for entry in stored["results"]:
            if self.request or not is_up_to_date(entry, versions):
                outdated.append(entry | {"origin": stored["origin"]})
            else:
                kept.append(entry)
        if outdated:
            say(f"{len(outdated)} earlier results in {self.path} no longer apply, and are kept there under `outdated`.")
        results = {_slot(entry): entry for entry in (*kept, *entries)}
        merged = {
            "version": VERSION,
            "origin": card.origin.to_json(),
            "card": card.digest(),
            "results": list(results.values()),
        }
        if self.request:
            merged["request"] = self.request
        if all_outdated := [*stored.get("outdated", []), *outdated]:
            merged["outdated"] = all_outdated
        return merged

    def write(self, results: dict[str, Any]) -> None:
        with self.output.replacing() as new:
            write_json(new / RESULTS, results)
