"""Run by test_trouble.py: starts a run again and again, and kills it at seeded moments. Forking spares the imports."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  the optimiser would import it in every child

from swinvit import load_recipe
from swinvit.train.launch import run_recipe

recipe, moments, kills = load_recipe(sys.argv[1], sys.argv[2:]), random.Random(0), []
run = Path(recipe.run.dir)


def has_stepped_since(moment):
    events = (run / "events.jsonl").read_text() if (run / "events.jsonl").exists() else ""
    times = [json.loads(line)["time"] for line in events.split("\n")[:-1] if '"started"' in line]
    return times and moment < times[-1] < (run / "metrics.jsonl").stat().st_mtime


def saving():
    return any(run.glob("checkpoints/.*.partial"))


for kill in range(20):
    before, saved = time.time(), set(run.glob("checkpoints/step-*"))
    if not (child := os.fork()):
        run_recipe(recipe)
        os._exit(0)
    while kill % 5 and not has_stepped_since(before):  # every fifth dies while it is still starting
        time.sleep(0.002)
    while kill % 5 in (2, 4) and set(run.glob("checkpoints/step-*")) <= saved:  # so that the run moves on
        time.sleep(0.002)
    time.sleep(moments.uniform(0, 0.1))
    while kill % 5 in (1, 3) and not saving():
        time.sleep(0.0005)
    os.kill(child, signal.SIGKILL)
    kills.append({"killed": os.waitpid(child, 0)[1] == signal.SIGKILL, "saving": saving()})
print(json.dumps(kills))
