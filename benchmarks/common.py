"""What the benchmarks share."""

import os
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))


def on_one_core():
    """Before anything starts its threads."""
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def best_of(rounds, **sides):
    """Each side's shortest time. They take turns, so that a slow spell of the machine hits them all."""
    times = [{name: seconds(work) for name, work in sides.items()} for _ in range(rounds)]
    return {name: min(round_[name] for round_ in times) for name in sides}


def show_rates(title, count, times, unit="images/s"):
    peer = min(value for name, value in times.items() if name != "swinvit")
    rates = "  ".join(f"{name} {count / value:,.1f}" for name, value in times.items())
    print(f"{title:34} {unit}: {rates}  ratio {peer / times['swinvit']:.2f}", flush=True)


def batch_of(images, labels):
    from swinvit.data.loading.batches import Labels, largest_batch
    from swinvit.data.needs import Needs

    blank = largest_batch(Needs(), len(images), images.shape[-1], images.device)
    targets = Labels(labels[:, None], images.new_ones(len(images), 1))
    return replace(blank, views=[images], labels=targets, random=replace(blank.random, seed=0), counts=True)
