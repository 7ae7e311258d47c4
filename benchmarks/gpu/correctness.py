"""Cases that fail if the GPU's path computes something else than plain fp32 PyTorch."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from gpu.setting import DEVICE, GPU, metrics_of, recipe_for
from swinvit import load_recipe
from swinvit.checkpoints import find_checkpoint
from swinvit.data.fused_augment import apply_fused
from swinvit.kernels.fused_mlp import mlp
from swinvit.kernels.fused_norm import block
from swinvit.kernels.fused_windows import window_attention
from swinvit.models.attention import Attention
from swinvit.models.layers import Block, Mlp
from swinvit.models.swin import WindowAttention
from swinvit.train.fusing import AUGMENT_TOLERANCE, HOPPER, TOLERANCE, Case, augment_disagreement, disagreement
from swinvit.train.launch import run_recipe
from swinvit.train.layout import Layout
from swinvit.transfer.options import Options
from swinvit.transfer.protocols import Transfer
from swinvit.transfer.scoring import evaluate

RUN_TOLERANCE = 0.1  # half precision's rounding comes to a few per cent in the smallest tensors


def kernel(work, precision):
    layout, errors = Layout(0, False, precision, GPU), {}
    for window, side in [(7, 56), (7, 30), (8, 32), (12, 48), (16, 40)] if GPU else [(4, 6)]:
        case = Case(WindowAttention(96, 3, window, True), (side, side, 96))
        errors[f"window {window} in a map of {side}"] = disagreement(case, window_attention, layout, DEVICE)
    errors["197 tokens"] = disagreement(Case(Attention(128, 2), (197, 128)), window_attention, layout, DEVICE)
    if precision != "fp32" and torch.cuda.get_device_capability()[0] == HOPPER:
        for dim in (96, 384, 1024):
            errors[f"MLP of {dim}"] = disagreement(Case(Mlp(dim, 4), (197, dim)), mlp, layout, DEVICE)
            case = Case(Block(dim, Attention(dim, dim // 32), 4, 0, 1e-6), (197, dim))
            errors[f"norms of {dim}"] = disagreement(case, block, layout, DEVICE)
    assert max(errors.values()) < TOLERANCE[precision], errors

    for name in ("swin_t_21k", "vit_l16_21k"):
        error = augment_disagreement(apply_fused, load_recipe(name), 224 if GPU else 8, DEVICE)
        errors[f"augmentation of {name}"] = error
        assert error < AUGMENT_TOLERANCE, errors

    for window in (7, 12):
        layer = WindowAttention(96, 3, window, True).to(DEVICE)
        layer.kernel = window_attention
        x = torch.randn((32, 48, 48, 96) if GPU else (1, 13, 13, 96), device=DEVICE)
        with layout.autocast():
            losses = [layer(x).square().sum() for _ in range(2)]
        first, second = (torch.autograd.grad(loss, layer.relative_position_bias_table)[0] for loss in losses)
        assert torch.equal(first, second), f"the bias gradient at window {window} does not repeat"
    return errors


def _shallow(name):
    """Every kind of block, and few of each."""
    if not GPU:
        return []
    return ["model.depth=[2,2]", "model.heads=[3,6]"] if "swin" in name else ["model.depth=3"]


class Outcome(NamedTuple):
    losses: np.ndarray
    momenta: dict  # sums of each weight's gradients, which show a wrong one long before the loss does


def _train(recipe):
    assert run_recipe(recipe)
    losses = np.array([record["loss"] for record in metrics_of(recipe)])
    return Outcome(losses, load_file(find_checkpoint(Path(recipe.run.dir)) / "moment1.safetensors"))


def _gap(got, expected):
    """The largest relative error, of any step's loss or any weight's momentum."""
    errors = [(got.momenta[name] - wanted).norm() / wanted.norm() for name, wanted in expected.momenta.items()]
    return float(np.nan_to_num([*errors, *np.abs(got.losses / expected.losses - 1)], nan=np.inf).max())


def zero(work, name):
    """What runs by default, under each stage and on every GPU there is, against fp32 with nothing compiled or fused."""

    def outcome(run, *more):
        common = ["train.steps=6", "run.log_every=1", "train.micro_batch_size=8", "optim.name=sgd", "optim.lr=0.05"]
        return _train(recipe_for(name, work, f"zero-{name}-{run}", 32, *_shallow(name), *common, *more))

    plain = ["train.precision=fp32", "train.compile=false", "train.fused_kernels=false", "parallel.zero=0"]
    expected = outcome("plain", *plain)
    variants = {f"stage {stage}": [f"parallel.zero={stage}"] for stage in range(4)}
    variants["offload"] = ["parallel.zero=2", "parallel.offload=true"]
    variants["recomputed"] = ["parallel.zero=3", "parallel.activation_checkpointing=true", "train.compile=false"]
    variants["selective"] = ["parallel.zero=0", "parallel.activation_checkpointing=selective", "train.compile=false"]
    if GPU:
        variants["fp16"] = ["parallel.zero=2", "train.precision=fp16", "train.compile=false"]
    errors = {title: _gap(outcome(title.replace(" ", ""), *more), expected) for title, more in variants.items()}
    assert max(errors.values()) < RUN_TOLERANCE, errors
    return errors


def resume(work, name):
    """Muon under ZeRO repeats exactly across a resume. Then come a fine-tuning sweep, a probe and an evaluation."""
    common = [*_shallow(name), "train.steps=8", "run.log_every=1", "optim.name=muon", "parallel.zero=2"]
    common += ["train.micro_batch_size=auto", "train.ema=0.9", "train.deterministic=true"]
    expected = _train(recipe_for(name, work, f"unbroken-{name}", 32, *common))
    assert not run_recipe(recipe_for(name, work, f"resumed-{name}", 32, *common, "run.stop_at=4"))
    resumed = recipe_for(name, work, f"resumed-{name}", 32, *common)
    figures = {"error after resuming": _gap(_train(resumed), expected)}

    settings = ["train.steps=20", "train.batch_size=16", "train.compile=false", *["data.image_size=32"] * (not GPU)]
    out, top1 = work / f"transfer-{name}", {}
    job = Transfer(resumed.run.dir, [f"colours={work}/task"], out, Options(lr=[0.003, 0.01], set=settings, shots=[5]))
    for entry in job.run(["finetune", "fewshot"])["results"]:
        top1[entry["protocol"]] = entry["mean"]
    (tuned,) = (path for path in out.glob("finetune/*/final-*") if path.is_dir())
    top1["evaluate"] = evaluate(str(tuned), f"{work}/task/test")["top1"]
    assert min(top1.values()) > 0.9, top1
    assert figures["error after resuming"] == 0, (figures, top1)
    return figures | {f"top-1 of {protocol}": value for protocol, value in top1.items()}
