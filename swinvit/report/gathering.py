"""Finding the results in a folder, and telling whose they are and whether they still apply. Imports no torch."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from swinvit.console import warn
from swinvit.files import read_json
from swinvit.runs import checkpoints
from swinvit.runs.due import RESULTS, Due, is_on_the_same_data, is_results_file
from swinvit.runs.folder import RunFolder
from swinvit.runs.provenance import Origin

Entry = dict[str, Any]
Checksums = dict[str, str | None]  # of a checkpoint's "model" and "ema"


def _of_checkpoint(checkpoint: Path) -> Checksums:
    manifest = checkpoints.read_manifest(checkpoint)
    return {kind: manifest.checksum_of(kind) for kind in ("model", "ema")}


def _saved_by(run: Path) -> dict[int, Checksums | None]:
    """For each step that the run has saved, also those since pruned. None where their checksums were not noted."""
    saved = {event["step"]: event.get("weights") for event in RunFolder(run).events("saved")}
    return saved | {checkpoints.step_of(each): _of_checkpoint(each) for each in checkpoints.list_checkpoints(run)}


def _label(origin: Origin, saved: dict[int, Checksums | None]) -> str:
    """Empty for the weights that the run itself has at that step."""
    checksum, checkpoint = origin.checksum or "", Path(origin.weights or "")
    known: Checksums | None
    if saved:
        known = saved.get(origin.step or -1, {})
    else:  # results on their own, whose weights may have been trained anew in the same place
        known = _of_checkpoint(checkpoint) if (checkpoint / checkpoints.MANIFEST).exists() else None
    if known is not None and checksum not in known.values():
        return f"other weights {checksum[:8]}"
    return "EMA" if origin.ema or (known and checksum == known["ema"] != known["model"]) else ""


def _is_wanted(entry: Entry, dues: list[Due]) -> bool:
    """A scheduled result is not, if the run has dropped its task or is about to make it anew."""
    file = Path(entry["file"])
    if not (dues and file.match(f"transfer/step-*/*/{RESULTS}")):
        return True
    is_pending = any(file == due.results(entry["protocol"]) and entry["protocol"] in due.pending() for due in dues)
    return any(entry["task"] in due.transfer.tasks for due in dues) and not is_pending


def _on_the_latest_data(entries: list[Entry], path: Path) -> list[Entry]:
    """Scores from before a task changed cannot stand beside those from after."""
    latest = {entry["task"]: entry for entry in sorted(entries, key=lambda entry: entry["written"])}
    kept = [entry for entry in entries if is_on_the_same_data(entry, latest[entry["task"]])]
    if len(kept) < len(entries):
        tasks = ", ".join(sorted({entry["task"] for entry in entries if entry not in kept}))
        warn(
            f"{len(entries) - len(kept)} results in {path} are left out, since later ones of {tasks} are on other data."
        )
    return kept


def results_by_weights(path: Path) -> dict[str, list[Entry]]:
    """Each entry gets the `origin` of its weights, its `file`, and when that was `written`."""
    files = [path] if path.is_file() else [*path.glob(RESULTS), *sorted(path.glob(f"transfer/**/{RESULTS}"))]
    saved = _saved_by(path)
    if saved:  # a run's folder may also hold the user's own files
        files = list(filter(is_results_file, files))
    entries = []
    for file in files:
        stored, written = read_json(file, 1), file.stat().st_mtime_ns
        entries += [
            entry | {"origin": Origin.model_validate(stored["origin"]), "file": str(file), "written": written}
            for entry in stored["results"]
        ]
    dues = [Due(path, checkpoint) for checkpoint in checkpoints.list_checkpoints(path)] if entries else []
    entries = [entry for entry in entries if _is_wanted(entry, dues)]
    by_weights = defaultdict(list)
    for entry in _on_the_latest_data(entries, path):
        by_weights[_label(entry["origin"], saved)].append(entry)
    return dict(sorted(by_weights.items()))
