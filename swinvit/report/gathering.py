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

Entry = dict[str, Any]  # one result, as transfer's results.json holds it
Checksums = dict[str, str | None]  # of a checkpoint's "model" and "ema"


def _of_checkpoint(checkpoint: Path) -> Checksums:
    manifest = checkpoints.read_manifest(checkpoint)
    return {kind: manifest.checksum_of(kind) for kind in ("model", "ema")}


def _saved_by(run: Path) -> dict[int, Checksums | None]:
    """Returns the checksums of each step that the run has saved, even if since pruned; None where none were noted."""
    saved = {event["step"]: event.get("weights") for event in RunFolder(run).events("saved")}
    for checkpoint in checkpoints.list_checkpoints(run):
        saved[checkpoints.step_of(checkpoint)] = _of_checkpoint(checkpoint)
    return saved


def _label(origin: Origin, saved: dict[int, Checksums | None]) -> str:
    """Returns what tells these weights apart, which is empty for those that the run itself has at that step."""
    checksum = origin.checksum or ""
    checkpoint = Path(origin.weights or "")
    known: Checksums | None
    if saved:
        known = saved.get(origin.step or -1, {})
    else:  # results on their own, whose weights may have been trained anew in the same place
        known = _of_checkpoint(checkpoint) if (checkpoint / checkpoints.MANIFEST).exists() else None
    if known is not None and checksum not in known.values():
        return f"other weights {checksum[:8]}"
    is_only_the_average = known is not None and checksum == known["ema"] and checksum != known["model"]
    return "EMA" if origin.ema or is_only_the_average else ""


def _is_wanted(entry: Entry, dues: list[Due]) -> bool:
    """A scheduled result is not wanted if the run has dropped its task or is about to make it anew."""
    file = Path(entry["file"])
    if not (dues and file.match(f"transfer/step-*/*/{RESULTS}")):
        return True
    protocol = entry["protocol"]
    is_pending = any(file == due.results(protocol) and protocol in due.pending() for due in dues)
    is_still_a_task = any(entry["task"] in due.transfer.tasks for due in dues)
    return is_still_a_task and not is_pending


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
        stored = read_json(file, 1)
        written = file.stat().st_mtime_ns
        for entry in stored["results"]:
            origin = Origin.model_validate(stored["origin"])
            entries.append(entry | {"origin": origin, "file": str(file), "written": written})
    dues = [Due(path, checkpoint) for checkpoint in checkpoints.list_checkpoints(path)] if entries else []
    entries = [entry for entry in entries if _is_wanted(entry, dues)]
    by_weights = defaultdict(list)
    for entry in _on_the_latest_data(entries, path):
        by_weights[_label(entry["origin"], saved)].append(entry)
    return dict(sorted(by_weights.items()))
