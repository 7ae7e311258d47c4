"""make gpu-check [PARTS="..."]: `swinvit gpu-check`, and in a clone also these timed parts, when they are named.

memory    the peak under activation checkpointing, beside `plan`'s
steps     a training step, beside timm's
loop      the real loop on 12 cores, beside the bare step, and its peak memory beside `plan`'s
loader    images a second from one core
switches  what CUDA graphs, the kernels and the bf16 residual stream each bring
accuracy  one recipe in swinvit and in timm, on the packed folders TRAIN and VAL
residual  the default path's loss curve, beside that with an fp32 residual stream and no kernels, on the same

They need timm, and are sized for a GPU of 80 GB. PHOTOS=<folder> uses its JPEGs in place of noise. Figures and logs go
to a new folder in runs/gpu-check. With no GPU the same code runs at toy sizes, and its figures mean nothing.
"""

import importlib
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from gpu.cases import Case, TimedResults
from gpu.setting import DEVICE, GPU, write_data

from swinvit.check.parts import PARTS
from swinvit.check.results import Outcome, new_folder
from swinvit.parallel.hardware import device_name, software
from swinvit.partials import remove
from swinvit.processes import usable_cores

ON_REAL_IMAGES = {"accuracy", "residual"}
TIMED = {"memory", "steps", "loop", "loader", "switches"} | ON_REAL_IMAGES


class Model(NamedTuple):
    recipe: str
    batch: int
    timm_trials: list[tuple[int, str]]  # batch sizes and kinds of attention, of which its best counts


if GPU:
    MODELS = [
        Model("swin_t_21k", 512, [(512, "fused"), (768, "fused"), (512, "plain")]),
        Model("swin_b_21k", 256, [(256, "fused"), (384, "fused")]),
        Model("vit_b16_21k", 512, [(512, "fused"), (768, "fused")]),
        Model("vit_l16_21k", 256, [(256, "fused"), (320, "fused")]),
    ]
    SWIN, VIT, SMALL_BATCH = "swin_t_21k", "vit_b16_21k", 128
else:
    MODELS = [Model("tiny_swin", 8, [(8, "fused")]), Model("tiny_vit", 8, [(8, "fused")])]
    SWIN, VIT, SMALL_BATCH = "tiny_swin", "tiny_vit", 4


def memory_cases(work):
    variants = (VIT, "selective"), (MODELS[-1].recipe, 1), (SWIN, 1)
    return [Case(work, "speed.memory", name, SMALL_BATCH, checkpointing) for name, checkpointing in variants]


def steps(work, parts, results):
    loop, groups = "loop" if "loop" in parts else "", []
    for model in MODELS:
        trials = model.timm_trials if "steps" in parts else []
        ours = Case(work, "speed.swinvit", model.recipe, model.batch, loop)
        groups.append([ours, *(Case(work, "speed.timm", model.recipe, *trial) for trial in trials)])
    results.take_turns([case for group in groups for case in group])
    for model, group in zip(MODELS, groups):
        ours, *theirs = (results.cases[case.title]["figures"] for case in group)
        if ours and theirs and all(theirs):
            best = max(figures["images/s"] for figures in theirs)
            results.add(f"{model.recipe} against timm's best", Outcome({"ratio": ours["images/s"] / best}))


def switch_cases(work):
    at_384 = ["data.image_size=384", "model.window=12"] if GPU else []
    variants = [
        (SWIN, SMALL_BATCH, []),
        (SWIN, SMALL_BATCH, ["train.cuda_graphs=false"]),
        (VIT, 2 * SMALL_BATCH, []),
        (VIT, 2 * SMALL_BATCH, ["train.fp32_residual=true"]),
        (VIT, 2 * SMALL_BATCH, ["train.fused_kernels=false"]),
        (SWIN, SMALL_BATCH // 2, at_384),
        (SWIN, SMALL_BATCH // 2, [*at_384, "train.fused_windows=false"]),
    ]
    return [Case(work, "speed.swinvit", name, batch, "", *settings) for name, batch, settings in variants]


def check(work, parts, results):
    if parts - ON_REAL_IMAGES - {"switches"}:
        write_data(work)
    if "memory" in parts:
        results.collect(memory_cases(work))
    if parts & {"steps", "loop"}:
        steps(work, parts, results)
    if "loader" in parts:
        results.take_turns([Case(work, "speed.loader", VIT, SMALL_BATCH)])
    if "switches" in parts:
        results.take_turns(switch_cases(work))
    recipe, epochs = ("swin_t_1k", 7) if GPU else ("tiny_swin", 1)
    if "residual" in parts:
        runs = [(seed, kind) for seed in (0, 1) for kind in ("default", "plain")]
        results.collect([Case(work, "accuracy.residual", "vit_s16_1k", 5 if GPU else 1, *run) for run in runs])
    if "accuracy" in parts:
        results.take_turns([Case(work, f"accuracy.by_{side}", recipe, epochs) for side in ("swinvit", "timm")])


def run_case(function, work, *arguments):
    module, name = function.split(".")
    figures = getattr(importlib.import_module(f"gpu.{module}"), name)(Path(work), *arguments)
    print(json.dumps(figures), flush=True)
    # Forked workers would hold on to the GPU's memory while the next case starts.
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=5)
    os._exit(0)


def run_timed(parts):
    """Returns whether every case passed."""
    folder = new_folder(Path("runs/gpu-check"))
    results = TimedResults(
        folder, {"device": device_name(DEVICE), "cores": usable_cores(), "software": software()}, GPU
    )
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # many cases compile at once
    (folder / "work").mkdir()
    try:
        check(folder / "work", parts, results)
    finally:
        remove(folder / "work")
    return results.conclude()


def main(parts):
    if unknown := sorted(parts - TIMED - PARTS.keys()):
        sys.exit(f"There is no part {unknown[0]}. Name some of these: {' '.join([*PARTS, *sorted(TIMED)])}")
    for name in ("TRAIN", "VAL"):
        if parts & ON_REAL_IMAGES and not (Path(os.environ.get(name, "")) / "pack.json").exists():
            sys.exit(f"The parts `accuracy` and `residual` need real images. Set {name} to a folder that `pack` wrote.")
    failed = False
    if parts - TIMED or not parts:
        failed = subprocess.run([sys.executable, "-m", "swinvit", "gpu-check", *(parts - TIMED)]).returncode != 0
    if parts & TIMED and not run_timed(parts & TIMED):
        failed = True
    sys.exit(failed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        run_case(*sys.argv[2:])
    main(set(sys.argv[1:]))
