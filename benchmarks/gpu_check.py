"""make gpu-check [PARTS="..."]: what only a GPU can show. It needs no network and no data.

kernel    each Triton kernel against its PyTorch reference, in each precision
zero      training under DDP and each ZeRO stage, on all of this machine's GPUs, against plain fp32
resume    Muon under ZeRO with a stop and a resume, then a fine-tuning sweep, a probe and an evaluation
memory    the peak under activation checkpointing, beside `plan`'s
steps     a training step, beside timm's
loop      the real loop on 12 cores, beside the bare step, and its peak memory beside `plan`'s
loader    images a second from one core

Only when named:
switches  what CUDA graphs, the kernels and the bf16 residual stream each bring
accuracy  one recipe in swinvit and in timm, on the packed folders TRAIN and VAL
residual  the default path's loss curve, beside that with an fp32 residual stream and no kernels, on the same

The timed parts are sized for a GPU of 80 GB. PHOTOS=<folder> uses its JPEGs in place of noise. Figures and logs go
to a new folder in runs/gpu-check. With no GPU the same code runs at toy sizes, and its figures mean nothing.
"""

import importlib
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from gpu.cases import Case, Results
from gpu.correctness import RUN_TOLERANCE
from gpu.setting import DEVICE, GPU, write_data

from swinvit.processes import run_ranks, usable_cores
from swinvit.train.fusing import TOLERANCE
from swinvit.train.hardware import device_name, software

USUAL = {"kernel", "zero", "resume", "memory", "steps", "loop", "loader"}
ON_REAL_IMAGES = {"accuracy", "residual"}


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


def untimed_cases(work, parts):
    cases, ranks = [], max(1, torch.cuda.device_count())
    if "kernel" in parts:
        precisions = ("bf16", "fp16", "fp32") if GPU else ("fp32",)
        cases += [Case(work, "correctness.kernel", precision) for precision in precisions]
    for part in ("zero", "resume"):
        if part in parts:
            cases += [Case(work, f"correctness.{part}", name, ranks=ranks) for name in (VIT, SWIN)]
    if "memory" in parts:
        for name, checkpointing in ((VIT, "selective"), (MODELS[-1].recipe, 1), (SWIN, 1)):
            cases.append(Case(work, "speed.memory", name, SMALL_BATCH, checkpointing))
    return cases


def steps(work, parts, results):
    loop, groups = "loop" if "loop" in parts else "", []
    for model in MODELS:
        trials = model.timm_trials if "steps" in parts else []
        ours = Case(work, "speed.swinvit", model.recipe, model.batch, loop)
        groups.append([ours, *(Case(work, "speed.timm", model.recipe, *trial) for trial in trials)])
    results.take_turns([case for group in groups for case in group])
    for model, group in zip(MODELS, groups):
        ours, *theirs = (results.figures[case.title] for case in group)
        if ours and theirs and all(theirs):
            best = max(figures["images/s"] for figures in theirs)
            results.add(f"{model.recipe} against timm's best", {"ratio": ours["images/s"] / best})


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
    if parts - ON_REAL_IMAGES - {"kernel", "switches"}:
        write_data(work)
    if cases := untimed_cases(work, parts):
        print(
            f"A kernel's relative error may be {TOLERANCE['bf16']} in bf16, and that of a run's gradients {RUN_TOLERANCE}."
        )
        results.collect(cases)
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


def main(parts):
    if unknown := sorted(parts - USUAL - ON_REAL_IMAGES - {"switches"}):
        sys.exit(f"{__doc__}\nThere is no part {unknown[0]}. Name some of those above, with spaces between them.")
    for name in ("TRAIN", "VAL"):
        if parts & ON_REAL_IMAGES and not (Path(os.environ.get(name, "")) / "pack.json").exists():
            sys.exit(f"The parts `accuracy` and `residual` need real images. Set {name} to a folder that `pack` wrote.")
    print(device_name(DEVICE), f"torch {torch.__version__}", "" if GPU else "REHEARSAL: these figures mean nothing")
    results = Results({"device": device_name(DEVICE), "cores": usable_cores(), **software()})
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # many cases compile at once
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch), parts, results)
    sys.exit(not results.conclude())


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ranks"]:
        sys.exit(run_ranks(sys.argv[3:], int(sys.argv[2])))
    if sys.argv[1:2] == ["--case"]:
        run_case(*sys.argv[2:])
    main(set(sys.argv[1:]) or USUAL)
