"""A run at a glance, from its files alone. Imports no torch."""

import time
from pathlib import Path
from typing import Any

from swinvit.console import duration
from swinvit.errors import UserError
from swinvit.files import read_records
from swinvit.report.gathering import results_by_weights
from swinvit.runs import checkpoints
from swinvit.runs.lock import is_held

MAX_RESULTS = 12


def _state(run: Path, last: dict[str, Any]) -> str:
    if last["event"] == "finished":
        return "finished"
    if is_held(run):
        return "running"
    return {"stopped": f"stopped by {last.get('reason')}", "failed": "failed"}.get(last["event"], "killed")


def _latest_results(run: Path) -> list[str]:
    lines = {}
    for label, entries in results_by_weights(run).items():
        for entry in sorted(entries, key=lambda entry: (entry["origin"].step or 0, entry["written"])):
            name = " ".join(filter(None, (entry["task"], entry["protocol"], entry["setting"], label and f"({label})")))
            lines[name] = f"{name}: {entry['mean']:.2%} at step {entry['origin'].step}"
    return list(lines.values())[-MAX_RESULTS:]


def run_status(run: Path) -> dict[str, Any]:
    events = [event for event in read_records(run / "events.jsonl") if event["event"] != "saved"]
    if not events:
        raise UserError(f"{run} is not a run folder, or its job has not got to its first step. Give the run's run.dir.")
    starts, errors = ([event for event in events if event["event"] == kind] for kind in ("started", "failed"))
    start, state, saved = starts[-1] if starts else {}, _state(run, events[-1]), checkpoints.list_checkpoints(run)
    latest: dict[str, Any] = {}
    for record in read_records(run / "metrics.jsonl"):
        latest |= record
    return {
        "state": state,
        "step": max(latest.get("step", 0), events[-1]["step"]),
        "steps": start.get("total"),
        "eta": duration(latest["eta_s"]) if "eta_s" in latest and state != "finished" else None,
        "last_logged": f"{duration(time.time() - (run / 'metrics.jsonl').stat().st_mtime)} ago" if latest else None,
        **{name: latest.get(name) for name in ("loss", "val_top1", "images_per_s", "mfu", "data_wait")},
        "skipped_steps": latest.get("skipped", 0),
        "bad_samples": len(read_records(run / "bad_samples.jsonl")),
        "restarts": max(0, len(starts) - 1),
        "layout": {name: start.get(name) for name in ("engine", "ranks", "precision", "job")},
        "clean_against": ", ".join(test["name"] for test in start.get("data", {}).get("clean_against", []))
        or "nothing",
        "checkpoint": saved[-1].name if saved else None,
        "last_error": errors[-1]["error"] if errors else None,
        "transfer": _latest_results(run),
    }
