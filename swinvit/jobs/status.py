"""A run at a glance, from its files alone. Imports no torch."""

import time
from pathlib import Path
from typing import Any

from swinvit.console import duration
from swinvit.errors import UserError
from swinvit.files import read_records
from swinvit.report.gathering import results_by_weights
from swinvit.runs import checkpoints
from swinvit.runs.due import setting_of
from swinvit.runs.lock import is_held

MAX_RESULTS = 12


def _state(run: Path, last_event: dict[str, Any]) -> str:
    if last_event["event"] == "finished":
        return "finished"
    if is_held(run):
        return "running"
    if last_event["event"] == "stopped":
        return f"stopped by {last_event.get('reason')}"
    if last_event["event"] == "failed":
        return "failed"
    return "killed"


def _latest_results(run: Path) -> list[str]:
    lines = {}
    for label, entries in results_by_weights(run).items():
        for entry in sorted(entries, key=lambda entry: (entry["origin"].step or 0, entry["written"])):
            words = [entry["task"], entry["protocol"], setting_of(entry)]
            if label:
                words.append(f"({label})")
            name = " ".join(word for word in words if word)
            lines[name] = f"{name}: {entry['mean']:.2%} at step {entry['origin'].step}"
    return list(lines.values())[-MAX_RESULTS:]


def run_status(run: Path) -> dict[str, Any]:
    """Returns the facts that `swinvit status` prints."""
    events = [event for event in read_records(run / "events.jsonl") if event["event"] != "saved"]
    if not events:
        raise UserError(f"{run} is not a run folder, or its job has not got to its first step. Give the run's run.dir.")
    starts = [event for event in events if event["event"] == "started"]
    failures = [event for event in events if event["event"] == "failed"]
    start = starts[-1] if starts else {}
    state = _state(run, events[-1])
    saved = checkpoints.list_checkpoints(run)
    clean_against = [test["name"] for test in start.get("data", {}).get("clean_against", [])]

    metrics = run / "metrics.jsonl"
    latest: dict[str, Any] = {}
    for record in read_records(metrics):
        latest |= record
    eta = None
    if "eta_s" in latest and state != "finished":
        eta = duration(latest["eta_s"])
    last_logged = None
    if latest:
        last_logged = f"{duration(time.time() - metrics.stat().st_mtime)} ago"

    return {
        "state": state,
        "step": max(latest.get("step", 0), events[-1]["step"]),
        "steps": start.get("total"),
        "eta": eta,
        "last_logged": last_logged,
        **{name: latest.get(name) for name in ("loss", "val_top1", "images_per_s", "mfu", "data_wait")},
        "skipped_steps": latest.get("skipped", 0),
        "bad_samples": len(read_records(run / "bad_samples.jsonl")),
        "restarts": max(0, len(starts) - 1),
        "layout": {name: start.get(name) for name in ("engine", "ranks", "precision", "job")},
        "clean_against": ", ".join(clean_against) or "nothing",
        "checkpoint": saved[-1].name if saved else None,
        "last_error": failures[-1]["error"] if failures else None,
        "transfer": _latest_results(run),
    }
