"""Results that follow from others: ImageNet by ReaL's labels, and VTAB's means."""

import statistics

from swinvit.report.gathering import Entry
from swinvit.runs.due import setting_of
from swinvit.transfer.names import VTAB, VTAB_GROUPS, canonical
from swinvit.transfer.spread import spread


def _real_entry(entry: Entry) -> Entry:
    """Returns an ImageNet result as the ReaL labels score it."""
    clean = [seed["clean"] for seed in entry["seeds"] if "real_top1" in seed.get("clean", {})]
    real = {
        "task": f"{entry['task']} ReaL",
        "metric": "real_top1",
        "clean": spread(clean, "real_top1", "real_n") if clean else None,
    }
    return entry | real | spread(entry["seeds"], "real_top1", "real_n")


def _mean_entry(name: str, members: list[Entry]) -> Entry:
    """Averages over the tasks for each seed first, so that the spread is that of the mean."""
    means = []
    for of_one_seed in zip(*(member["seeds"] for member in members)):
        images = sum(result["n"] for result in of_one_seed)
        top1 = statistics.fmean(result["top1"] for result in of_one_seed)
        means.append({"n": images, "top1": top1})
    return members[0] | spread(means, "top1") | {"task": name, "clean": None, "splits": {}}


def _vtab_means(entries: list[Entry]) -> list[Entry]:
    """Returns VTAB's means for the weights and settings with which every one of its 19 tasks has run."""
    by_weights_and_setting: dict[tuple[str, str], dict[str, Entry]] = {}
    for entry in entries:
        if entry["protocol"] == "vtab":
            tasks = by_weights_and_setting.setdefault((entry["origin"].checksum, setting_of(entry)), {})
            tasks[canonical(entry["task"])] = entry
    means = []
    for tasks in by_weights_and_setting.values():
        if set(VTAB) <= tasks.keys():
            means.append(_mean_entry("VTAB mean", [tasks[task] for task in VTAB]))
            for kind, group in VTAB_GROUPS.items():
                means.append(_mean_entry(f"VTAB {kind}", [tasks[task] for task in group]))
    return means


def with_summaries(entries: list[Entry]) -> list[Entry]:
    real = [_real_entry(entry) for entry in entries if "real_top1" in entry["seeds"][0]]
    return entries + real + _vtab_means(entries)
