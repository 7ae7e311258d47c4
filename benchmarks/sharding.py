"""ZeRO's rounding and memory on CPU ranks, and plan's model of many GPUs.

python benchmarks/sharding.py gradient    the error of a bf16 gradient, over 8 ranks and over 32 micro-batches
python benchmarks/sharding.py memory      how the fullest of 4 ranks grows with the model under stage 3
python benchmarks/sharding.py accuracy P  tiny_vit_fast on the packed folder P, with bf16 and with fp32 on the wire
python benchmarks/sharding.py giant       ViT-g on 2 ranks and then on 4, and its export; needs 20 GB of memory
python benchmarks/sharding.py model       the table for 8 to 512 GPUs
"""

import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from common import batch_of
from helpers import last_checkpoint, series, write_images

import swinvit
from swinvit.jobs.estimates import Cluster, estimate, layouts_to_compare
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import circles_for, join
from swinvit.processes import run_ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.preparing import Prepared
from swinvit.train.replicas import replica

DEPTHS = (6, 24)


def gradient_of(stage, precision, micro_steps, ranks):
    """It is the change that one step of plain SGD makes."""
    settings = ["optim.name=sgd", "optim.momentum=0", "optim.weight_decay=0", "optim.clip=0", "data.image_size=32"]
    objective = build_objective(swinvit.load_recipe("tiny_vit", settings), list("abcdefghij"))
    torch.nn.init.normal_(objective.model.head.weight, std=0.1)
    before = torch.cat([weight.detach().flatten() for weight in objective.parameters()])
    layout = Layout(stage, False, precision, False, micro_steps)
    engine = Engine(Prepared(objective, layout, ranks), layout, ranks)
    torch.manual_seed(ranks.rank)
    engine.update([batch_of(torch.randn(2, 3, 32, 32), torch.randint(10, (2,))) for _ in range(micro_steps)], 100.0)
    with mock.patch.object(engine.backend, "moves_weights", False):
        after = torch.cat([weight.flatten() for weight in replica(engine).parameters()])
    engine.close()
    return before - after


def gradient():
    ranks = join()
    micro_steps = 1 if ranks.world == 8 else 32
    if ranks.world == 8:
        ranks = replace(ranks, circles=circles_for(list("aaaabbbb"), ranks.rank))  # the case that rounds most often
    exact = gradient_of(0, "fp32", micro_steps, ranks)
    with mock.patch.object(Layout, "wire_dtype", torch.float32):
        sides = {"sent in fp32": gradient_of(0, "bf16", micro_steps, ranks)}
    sides |= {f"stage {stage}": gradient_of(stage, "bf16", micro_steps, ranks) for stage in range(4)}
    errors = ", ".join(f"{name} {(each - exact).norm() / exact.norm():.3%}" for name, each in sides.items())
    if ranks.leads:
        print(f"{ranks.world} ranks, {micro_steps} micro-batches: {errors}", flush=True)


def peak(folder, depth, precision):
    settings = [f"data.train={folder}/images", f"data.val={folder}/images", f"run.dir={folder}/{depth}-{precision}"]
    settings += [f"model.depth={depth}", "model.dim=768", "data.image_size=16", f"train.precision={precision}"]
    outcome = swinvit.pretrain("tiny_vit", [*settings, "parallel.zero=3", "train.batch_size=8", "train.steps=3"])
    peaks = join().gather(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if join().leads:
        (outcome.folder / "peak").write_text(str(max(peaks)))


def memory():
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder, "images"), 2, 8)
        for precision in ("fp32", "bf16"):
            for depth in DEPTHS:
                run_ranks([sys.executable, __file__, "peak", folder, str(depth), precision], 4)
            small, large = (int(Path(folder, f"{depth}-{precision}", "peak").read_text()) for depth in DEPTHS)
            added = (DEPTHS[1] - DEPTHS[0]) * 12 * 768**2
            print(
                f"{precision}: {small / 1e9:.2f} to {large / 1e9:.2f} GB, {(large - small) / added:.1f} bytes a parameter"
            )


def trained(packed, folder):
    settings = [f"data.train={packed}", "train.precision=bf16", "parallel.zero=1", "run.val_every=0"]
    for wire in (torch.bfloat16, torch.float32):
        for seed in range(3):
            with mock.patch.object(Layout, "wire_dtype", wire):
                swinvit.pretrain("tiny_vit_fast", [*settings, f"train.seed={seed}", f"run.dir={folder}/{wire}-{seed}"])


def accuracy(packed):
    with tempfile.TemporaryDirectory() as folder:
        run_ranks([sys.executable, __file__, "trained", packed, folder], 2)
        for run in sorted(Path(folder).iterdir()):
            print(run.name, series(run, "val_top1"))


def peak_of(*words):
    """Runs a command of swinvit's, and prints the peak memory of its largest process."""
    process = subprocess.Popen([sys.executable, "-m", "swinvit", *words])
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{words[0]} ended with {status}, and peaked at {1024 * usage.ru_maxrss / 1e9:.1f} GB", flush=True)


def giant():
    with tempfile.TemporaryDirectory() as folder:
        images = write_images(Path(folder, "images"), 2, 4)
        settings = [f"data.train={images}", "data.exclude=none", f"run.dir={folder}/run", "run.log_every=1"]
        settings += ["optim.name=sgd", "optim.momentum=0", "optim.warmup=0", "train.batch_size=4", "train.steps=3"]
        settings += ["augment.mixup=0", "data.image_size=56", "run.keep=1", "run.milestone_every=0"]
        peak_of("pretrain", "vit_g14_21k", *settings, "run.stop_at=2", "--procs=2")
        peak_of("pretrain", "vit_g14_21k", *settings, "--procs=4")
        print(*sorted(path.name for path in last_checkpoint(f"{folder}/run").iterdir()))
        peak_of("evaluate", f"{folder}/run", str(images))
        peak_of("export", f"{folder}/run", f"{folder}/export")


def model():
    """Each cell is the share of a step that is spent on the model's own FLOP, with the best checkpointing."""
    for name in ("vit_l16_21k", "swin_l_21k", "vit_bigg14_21k"):
        recipe = swinvit.load_recipe(name)
        with torch.device("meta"):
            objective = build_objective(recipe, [""] * 21_841)
        flop = 6 * objective.macs(224)
        for gpus in (8, 32, 128, 512):
            cluster, best = Cluster(gpus=gpus), {}
            for layout in layouts_to_compare(recipe.parallel, cluster):
                each = estimate(objective, layout, cluster, flop)
                ideal = flop * recipe.train.batch_size / gpus / (cluster.peak_tflops * 1e12 * cluster.mfu)
                key = layout.zero, layout.within_nodes
                best[key] = max(best.get(key, 0), each.fits * ideal / each.step_s)
            print(
                f"| {name} | {gpus} | " + " | ".join(f"{share:.0%}" if share else "no room" for share in best.values())
            )


if __name__ == "__main__":
    part, *arguments = sys.argv[1:]
    if "RANK" in os.environ:
        {"gradient": gradient, "peak": peak, "trained": trained}[part](*arguments)
        join().gather(None)
        os._exit(0)
    if part == "gradient":
        for count in (8, 2):
            run_ranks([sys.executable, __file__, part], count)
    else:
        {"memory": memory, "accuracy": accuracy, "giant": giant, "model": model}[part](*arguments)
