"""make gpu-check [PARTS="..."]: what only a GPU can show, in one script that needs no network and no data.

Parts: kernel zero (correctness); steps loop memory loader (speed and memory); accuracy (only when named, and slow).
Each case is a process of its own. With no GPU the same code runs at toy sizes as a rehearsal, and its figures mean nothing.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import simplejpeg
from PIL import Image
from step import our_step, timm_step

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.loader import load_steps
from swinvit.data.pack import pack
from swinvit.data.pack_plan import PackOptions
from swinvit.files import read_records
from swinvit.jobs.plan import peak_bytes
from swinvit.kernels import fused_windows  # noqa: F401  registers the operator
from swinvit.models.cost import TRAINING_FLOP_PER_MAC, macs
from swinvit.models.swin import WindowAttention
from swinvit.processes import parallel_map, run_ranks, usable_cores
from swinvit.train import fusing
from swinvit.train.building import build_objective
from swinvit.train.hardware import device_name, peak_tflops
from swinvit.train.launch import run_recipe
from swinvit.train.layout import Layout

DEVICE = torch.device("cuda" if GPU else "cpu")
MODELS = ["swin_t_21k", "swin_b_21k", "vit_b16_21k", "vit_l16_21k"] if GPU else ["tiny_swin", "tiny_vit"]
BATCH, CLASSES, IMAGES = (128, 21_841, 2048) if GPU else (8, 21, 64)
SIDES = ("swinvit", "timm eager", "timm best")


def recipe_for(name, work, run, *more):
    toy = [] if GPU else ["data.image_size=32", "train.compile=false"]
    settings = [
        f"data.train={work}/packed",
        "data.exclude=none",
        f"data.classes={work}/classes.txt",
        f"run.dir={work}/{run}",
    ]
    settings += [
        f"train.batch_size={BATCH}",
        f"train.micro_batch_size={BATCH}",
        "train.precision=bf16",
        "optim.warmup=0",
        "run.milestone_every=0",
    ]
    return swinvit.load_recipe(name, [*settings, *toy, *more])


def write_shards(work):
    """Noise at three scales, which compresses about as a photo of 500x375 does."""

    def write(number):
        random = np.random.default_rng(number)
        layers = [
            Image.fromarray(random.integers(0, 85, (side, side, 3), np.uint8)).resize((500, 375))
            for side in (6, 60, 400)
        ]
        (work / f"{number}.jpg").write_bytes(simplejpeg.encode_jpeg(sum(map(np.asarray, layers)), 93))
        return f"{number}.jpg,{number * 7919 % CLASSES}\n"

    (work / "images.csv").write_text("".join(parallel_map(write, range(IMAGES), "Making images")))
    (work / "classes.txt").write_text("".join(f"{label}\n" for label in range(CLASSES)))
    pack(str(work / "images.csv"), work / "packed", PackOptions())


def case_kernel(work, precision):
    layout, errors = Layout(0, False, precision, GPU), {}
    for window, side in [(7, 56), (7, 30), (8, 32), (12, 48), (16, 40)] if GPU else [(4, 6)]:
        errors[f"window {window} on {side}"] = fusing.disagreement(
            WindowAttention(96, 3, window, True), side, layout, DEVICE
        )
    assert max(errors.values()) < fusing.TOLERANCE[precision], errors
    layer = WindowAttention(96, 3, 7, True).to(DEVICE)
    layer.fused, x = True, torch.randn((32, 56, 56, 96) if GPU else (1, 9, 9, 96), device=DEVICE)
    with layout.autocast():
        first, second = (
            torch.autograd.grad(layer(x).square().sum(), layer.relative_position_bias_table)[0] for _ in range(2)
        )
    assert torch.equal(first, second), "the bias gradient does not repeat"
    return errors


def case_zero(work, name):
    """Half precision under each stage, on every GPU there is, against fp32 without ZeRO."""
    losses = {}
    for zero, precision in [(0, "fp32"), *((zero, "bf16") for zero in range(4)), *[(2, "fp16")] * GPU]:
        more = [
            f"parallel.zero={zero}",
            f"train.precision={precision}",
            "train.compile=false",
            "train.steps=6",
            "run.log_every=1",
        ]
        more += [
            "train.batch_size=32",
            "train.micro_batch_size=4",
            "optim.name=sgd",
            "optim.lr=0.05",
            f"train.fused_windows={precision != 'fp32'}",
        ]
        run_recipe(recipe := recipe_for(name, work, f"{name}-{zero}-{precision}", *more))
        losses[f"{zero} {precision}"] = np.array(
            [[r["loss"], r["grad_norm"] or np.nan] for r in read_records(Path(recipe.run.dir) / "metrics.jsonl")]
        )
    errors = {case: float(np.nanmax(np.abs(values / losses["0 fp32"] - 1))) for case, values in losses.items()}
    assert max(errors.values()) < 0.05, errors
    return errors


def case_step(work, name, side):
    recipe = recipe_for(name, work, "unused", "train.objective=softmax", "parallel.zero=0")
    size = recipe.data.image_size
    images, labels = torch.randn(BATCH, 3, size, size, device=DEVICE), torch.randint(CLASSES, (BATCH,), device=DEVICE)
    torch.backends.cudnn.benchmark = True
    if side == "swinvit":
        step, config = our_step(recipe, images, labels, CLASSES, "bf16")
    else:
        with torch.device("meta"):
            config = build_objective(recipe, [""] * CLASSES).model.config
        step = timm_step(recipe, config, images, labels, side == "timm best", GPU and side == "timm best", half=True)

    def timed(count):
        began = time.perf_counter()
        for _ in range(count):
            step()
        if GPU:
            torch.cuda.synchronize()
        return count * BATCH / (time.perf_counter() - began)

    timed(4)
    rate, peak = timed(15 if GPU else 2), peak_tflops(device_name(DEVICE))
    mfu = peak and rate * TRAINING_FLOP_PER_MAC * macs(config, size) / peak / 1e12
    return {"images/s": rate, "MFU": mfu, "peak GB": torch.cuda.max_memory_allocated() / 1e9 if GPU else None}


def case_loop(work, name):
    run_recipe(
        recipe := recipe_for(name, work, f"loop-{name}", "parallel.zero=0", "train.steps=60", "run.log_every=20")
    )
    last = read_records(Path(recipe.run.dir) / "metrics.jsonl")[-1]
    return {"images/s": last["images_per_s"], "data wait": last["data_wait"]}


def case_memory(work, name):
    run_recipe(
        recipe := recipe_for(name, work, f"memory-{name}", "parallel.zero=1", "train.steps=3", "train.compile=false")
    )
    with torch.device("meta"):
        planned = peak_bytes(build_objective(recipe, [""] * CLASSES), recipe, 1, 1, 0, BATCH) / 1e9
    return {"planned GB": planned, "measured GB": read_records(Path(recipe.run.dir) / "metrics.jsonl")[-1]["memory_gb"]}


def case_loader(work, name):
    batches = load_steps(open_corpus(recipe_for(name, work, "unused")), range(BATCH), range(12), 1, DEVICE)
    next(islice(batches, 3, None))
    began = time.perf_counter()
    return {"images/s a core": BATCH * sum(1 for _ in batches) / (time.perf_counter() - began)}


def run_case(work, *case, ranks=1):
    command = [sys.executable, __file__, "--case", str(work), *case]
    result = subprocess.run(
        [sys.executable, __file__, "--ranks", str(ranks), *command] if ranks > 1 else command,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        print(f"FAILED {' '.join(case)}\n{result.stderr[-3000:]}", flush=True)
        return None
    if "PyTorch reference:" in result.stderr:
        print(next(line for line in result.stderr.splitlines() if "PyTorch reference:" in line))
    return json.loads(result.stdout.splitlines()[-1])


def show(title, figures):
    print(
        f"{title:28}",
        ", ".join(f"{name} {value:.4g}" for name, value in (figures or {}).items() if value is not None),
        flush=True,
    )
    return figures


def accuracy(work):
    """The comparison of time_to_accuracy.py with a larger model for three times as long, on TRAIN and VAL."""
    if not {"TRAIN", "VAL"} <= os.environ.keys():
        sys.exit("The part `accuracy` needs real images: set TRAIN and VAL to packed folders, such as Tiny ImageNet's.")
    larger = (
        ["model.dim=256", "model.depth=8", "model.heads=4", "train.batch_size=512"]
        if GPU
        else ["train.batch_size=16", "model.depth=1"]
    )
    command = [
        sys.executable,
        Path(__file__).with_name("time_to_accuracy.py"),
        os.environ["TRAIN"],
        os.environ["VAL"],
        "runs/gpu-check",
    ]
    return (
        subprocess.run(
            [*command, "--families=vit", "--seeds=1", f"--scale={3 if GPU else 1}", *(f"--set={s}" for s in larger)]
        ).returncode
        == 0
    )


def check(work, parts):
    outcomes, rates = [], {}
    ranks, families = max(1, torch.cuda.device_count()), MODELS[::2] if GPU else MODELS
    # Correctness is not timed, so its cases share the GPU.
    cases = [("kernel", precision) for precision in (("bf16", "fp16", "fp32") if GPU else ("fp32",))] * (
        "kernel" in parts
    )
    cases += [("zero", name) for name in families] * ("zero" in parts)
    with ThreadPoolExecutor(max(1, usable_cores() // 3)) as pool:
        found = pool.map(lambda case: run_case(work, *case, ranks=ranks if case[0] == "zero" else 1), cases)
        outcomes += [show(" ".join(case), figures) for case, figures in zip(cases, found)]
    if None in outcomes:
        return False
    for name in MODELS if "steps" in parts else families * bool({"loop", "loader"} & parts):
        for side in SIDES if "steps" in parts else SIDES[:1]:
            outcomes.append(figures := show(f"{name} {side}", run_case(work, "step", name, side)))
            rates[name, side] = figures["images/s"] if figures else np.nan
        show(
            f"{name} ratio",
            {side: rates[name, "swinvit"] / rates[name, side] for side in SIDES[1:] if (name, side) in rates},
        )
    for name in families:
        if "loop" in parts:
            outcomes.append(figures := run_case(work, "loop", name))
            show(
                f"{name} real loop",
                figures and figures | {"of the bare step": figures["images/s"] / rates[name, "swinvit"]},
            )
        if "loader" in parts:
            outcomes.append(figures := run_case(work, "loader", name))
            show(
                f"{name} loader",
                figures and figures | {"cores to feed a GPU": rates[name, "swinvit"] / figures["images/s a core"]},
            )
    if "memory" in parts:
        outcomes.append(show(f"{MODELS[-1]} memory", run_case(work, "memory", MODELS[-1])))
    return None not in outcomes and ("accuracy" not in parts or accuracy(work))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--ranks"]:
        sys.exit(run_ranks(sys.argv[3:], int(sys.argv[2])))
    if sys.argv[1:2] == ["--case"]:
        print(json.dumps(globals()[f"case_{sys.argv[3]}"](Path(sys.argv[2]), *sys.argv[4:])), flush=True)
        os._exit(0)
    usual = {"kernel", "zero", "steps", "loop", "memory", "loader"}
    if not set(sys.argv[1:]) <= usual | {"accuracy"}:
        sys.exit(__doc__)
    print(
        device_name(DEVICE),
        f"torch {torch.__version__}",
        "" if GPU else "REHEARSAL: no GPU, so these figures mean nothing",
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_shards(Path(scratch))
        sys.exit(not check(Path(scratch), set(sys.argv[1:]) or usual))
