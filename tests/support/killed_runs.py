"""Starts each run so many times, and kills it at seeded moments. Forking spares the imports."""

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

moments = random.Random(0)


def has_stepped_since(run, moment):
    events = (run / "events.jsonl").read_text() if (run / "events.jsonl").exists() else ""
    times = [json.loads(line)["time"] for line in events.split("\n")[:-1] if '"started"' in line]
    return times and moment < times[-1] < (run / "metrics.jsonl").stat().st_mtime


def saving(run):
    return any(run.glob("checkpoints/.*.partial"))


def kill_once(recipe, number):
    run = Path(recipe.run.dir)
    before, saved = time.time(), set(run.glob("checkpoints/step-*"))
    if not (child := os.fork()):
        run_recipe(recipe)
        os._exit(0)
    while number % 5 and not has_stepped_since(run, before):  # every fifth dies while it is still starting
        time.sleep(0.002)
    while number % 5 in (2, 4) and set(run.glob("checkpoints/step-*")) <= saved:  # so that the run moves on
        time.sleep(0.002)
    time.sleep(moments.uniform(0, 0.1))
    while number % 5 in (1, 3) and not saving(run):
        time.sleep(0.0005)
    os.kill(child, signal.SIGKILL)
    return {"killed": os.waitpid(child, 0)[1] == signal.SIGKILL, "saving": saving(run)}


recipes = [load_recipe(*job) for job in json.loads(sys.argv[2])]
print(json.dumps([kill_once(recipe, number) for recipe in recipes for number in range(int(sys.argv[1]))]))
