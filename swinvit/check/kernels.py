"""Each Triton kernel against its PyTorch reference, on every rank's own GPU."""

from pathlib import Path

import torch

from swinvit.check.setting import GPU, Figures, require, within
from swinvit.models.attention import Attention
from swinvit.models.layers import Block, Mlp
from swinvit.models.swin import WindowAttention
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import join
from swinvit.recipe.loading import load_recipe
from swinvit.train.fusing import AUGMENT_TOLERANCE, HOPPER, TOLERANCE, Case, augment_disagreement, disagreement

WINDOWS_AND_MAPS = [(7, 56), (7, 30), (8, 32), (12, 48), (16, 40)] if GPU else [(4, 6)]
# A GPU takes one that fits in a tile and one that does not, which have different kernels.
REPEATED_WINDOWS = (7, 12) if GPU else (4,)
SWIN_DIM = 96  # as in Swin-T's first stage
SWIN_HEADS = 3
WIDTHS = (96, 384, 1024)
VIT_TOKENS = 197  # of 224 pixels in patches of 16, with the class token
HEAD_DIM = 32
MLP_RATIO = 4


def _require_repeatable(window: int, layout: Layout) -> None:
    from swinvit.kernels.fused_windows import window_attention

    device = join().device
    layer = WindowAttention(SWIN_DIM, SWIN_HEADS, window, True).to(device)
    layer.kernel = window_attention
    images = 32 if GPU else 1
    side = 48 if GPU else window + 1
    x = torch.randn((images, side, side, SWIN_DIM), device=device)
    with layout.autocast():
        losses = [layer(x).square().sum() for _ in range(2)]
    first, second = (torch.autograd.grad(loss, layer.relative_position_bias_table)[0] for loss in losses)
    require(torch.equal(first, second), f"The gradient of the position bias at window {window} does not repeat.")


def window_attention(work: Path, precision: str) -> Figures:
    from swinvit.kernels.fused_windows import window_attention

    layout = Layout(0, False, precision, GPU)
    errors = {}
    for window, side in WINDOWS_AND_MAPS:
        case = Case(WindowAttention(SWIN_DIM, SWIN_HEADS, window, True), (side, side, SWIN_DIM))
        errors[f"window {window} in a map of {side}"] = disagreement(case, window_attention, layout, join().device)
    for window in REPEATED_WINDOWS:
        _require_repeatable(window, layout)
    return within(errors, TOLERANCE[precision])


def hopper_kernels(work: Path, precision: str) -> Figures:
    from swinvit.kernels import fused_mlp, fused_norm, fused_windows

    layout = Layout(0, False, precision, GPU)
    device = join().device
    case = Case(Attention(128, 2), (VIT_TOKENS, 128))
    errors = {"attention over 197 tokens": disagreement(case, fused_windows.window_attention, layout, device)}
    for dim in WIDTHS:
        case = Case(Mlp(dim, MLP_RATIO), (VIT_TOKENS, dim))
        errors[f"MLP of {dim}"] = disagreement(case, fused_mlp.mlp, layout, device)
        case = Case(Block(dim, Attention(dim, dim // HEAD_DIM), MLP_RATIO, 0, 1e-6), (VIT_TOKENS, dim))
        errors[f"norms of {dim}"] = disagreement(case, fused_norm.block, layout, device)
    return within(errors, TOLERANCE[precision])


def augmentation(work: Path) -> Figures:
    from swinvit.data.images.fused_augment import apply_fused

    size = 224 if GPU else 8
    count = 128 if GPU else 16
    errors = {
        name: augment_disagreement(apply_fused, load_recipe(name), size, join().device, count)
        for name in ("swin_t_21k", "vit_l16_21k")
    }
    return within(errors, AUGMENT_TOLERANCE)


def is_hopper() -> bool:
    return GPU and torch.cuda.get_device_capability()[0] == HOPPER
