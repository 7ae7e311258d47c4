"""python benchmarks/traffic.py: bytes that operators read and write, and keep for backward, beside timm's eager Swin.

Counted on fake bf16 tensors, so it needs no GPU. Each operator is charged its inputs and outputs once, and views
nothing. The fused kernels are charged every load and store that their programs make, repeats included.
"""

import timm
import torch
import triton
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import swinvit
from swinvit.kernels import fused_windows
from swinvit.models.swin import WindowAttention

BATCH = 128


def kernel_bytes(qkv, bias, window, shift, backward):
    sizes, (units, runs, _) = (
        fused_windows.constants(qkv.shape, len(bias), window, shift, backward),
        fused_windows._grid(qkv, len(bias), window),
    )
    one, tile, tiles = qkv.nbytes // 3, bias[0].nbytes, triton.cdiv(bias.shape[1], sizes["QUERIES"])
    if not backward:
        return one * (2 + 2 * tiles) + units * runs * tile  # q and out; k and v for each tile of queries; the bias
    # q, k, v, d_out and three gradients; the bias and its gradient; then summing the slots.
    bias_traffic = 2 * units * runs * tile if tiles == 1 else (3 * len(qkv) + runs) * units * tile
    return 7 * one + bias_traffic + units * runs * (tile + 2 * 3 * 4 * sizes["D"])


class Counting(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if operator.namespace == "swinvit":
            qkv, _, bias, window, shift, _ = arguments[-6:]
            self.moved += kernel_bytes(qkv, bias, window, shift, "backward" in operator.name())
        elif not (
            operator.is_view
            or operator.namespace == "prim"
            or "empty" in operator.name()
            or "unsafe_view" in operator.name()
        ):
            tensors = [t for t in tree_leaves((arguments, options, result)) if isinstance(t, torch.Tensor)]
            self.moved += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        return result


def count(function, x):
    """Megabytes moved in the forward and backward pass, and kept between them."""
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with Counting() as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = function(x)
        out.backward(torch.empty_like(out))
    return counter.moved / 1e6, sum(t.untyped_storage().nbytes() for t in kept.values()) / 1e6


def show(title, ours, theirs):
    shares = [
        f"{label} {a:,.0f} MB against {b:,.0f} ({a / b:.0%})" for label, a, b in zip(("moved", "kept"), ours, theirs)
    ]
    print(f"{title:34}", ", ".join(shares))


class Through(torch.nn.Module):
    """Stands in for a linear layer, at no cost."""

    bias = None

    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, x):
        return Reshape.apply(x, self.width)


class Reshape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width):
        ctx.shape = x.shape
        return x.new_empty(*x.shape[:-1], width)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.new_empty(ctx.shape), None


torch.set_default_dtype(torch.bfloat16)
# timm reads these from a tensor, which a fake one cannot give.
timm.models.swin_transformer.calculate_drop_path_rates = lambda rate, depths, **_: [[0.0] * depth for depth in depths]
timm.models.vision_transformer.calculate_drop_path_rates = lambda rate, depth, **_: [0.0] * depth
with FakeTensorMode(allow_non_fake_inputs=True):
    for side, dim, window in ((56, 96, 7), (28, 192, 7), (14, 384, 7), (96, 128, 12)):
        ours = WindowAttention(dim, dim // 32, window, shifted=True)
        theirs = timm.models.swin_transformer.SwinTransformerBlock(
            dim, (side, side), dim // 32, None, window, window // 2
        )
        ours.fused = True
        for layer in (ours, theirs.attn):
            layer.qkv, layer.proj = Through(3 * dim), Through(dim)
        x = torch.empty(BATCH, side, side, dim, requires_grad=True)
        show(f"attention, {side}x{side}x{dim}, window {window}", count(ours, x), count(theirs._attn, x))
    for name in ("swin_tiny_patch4_window7_224", "swin_base_patch4_window7_224", "vit_base_patch16_224"):
        ours, x = swinvit.create_model(name), torch.empty(BATCH, 3, 224, 224)
        for layer in ours.modules():
            layer.fused = True
        show(name, count(ours, x), count(timm.create_model(name, drop_path_rate=0), x))
