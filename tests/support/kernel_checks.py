"""Run by test_kernels.py in a process of its own, since Triton decides on import whether to interpret."""

import copy
import io
import json
import sys
from contextlib import redirect_stderr

import numpy as np
import torch
import torch.nn.functional as F
from helpers import picture

import swinvit
from swinvit.data.images.augment import apply_plainly, draw_augmentation
from swinvit.data.images.decode import decode
from swinvit.data.images.fused_augment import apply_fused
from swinvit.kernels import fused_mlp, fused_norm
from swinvit.kernels.fused_windows import window_attention
from swinvit.kernels.triton_sums import sum_slots
from swinvit.kernels.windows import Windows
from swinvit.models.attention import Attention
from swinvit.models.encoder import Drops
from swinvit.models.layers import Block, DropPath
from swinvit.parallel.blocks import checkpoint_blocks, compile_blocks
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train import fusing
from swinvit.train.choices import Choices


def largest_error(got, exact):
    return max(((a - b).norm() / (b.norm() + 1e-3)).nan_to_num(1e9).item() for a, b in zip(got, exact, strict=True))


def with_gradients(out, inputs, d_out):
    return [out, *torch.autograd.grad(out, inputs, d_out.to(out.dtype))]


def attention_in_float64(product, qkv_bias, bias, heads, window, shift, scale):
    """Roll, pad, cut, attend and undo, as the paper describes it, sharing no code with swinvit."""
    (height, width), (tall, wide) = product.shape[1:3], window
    x = F.pad(product.roll((-shift[0], -shift[1]), (1, 2)), (0, 0, 0, -width % wide, 0, -height % tall)) + qkv_bias
    regions = torch.zeros(x.shape[1:3])
    regions[x.shape[1] - shift[0] :] += 1
    regions[:, x.shape[2] - shift[1] :] += 2
    rows = []
    for top in range(0, x.shape[1], tall):
        row = []
        for left in range(0, x.shape[2], wide):
            places = x[:, top : top + tall, left : left + wide].flatten(1, 2)
            q, k, v = places.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            region = regions[top : top + tall, left : left + wide].flatten()
            logits = q @ k.mT * scale - 100 * (region[:, None] != region)
            weights = (logits if bias is None else logits + bias).softmax(-1)
            row.append((weights @ v).transpose(1, 2).flatten(2).unflatten(1, (tall, wide)))
        rows.append(torch.cat(row, 2))
    return torch.cat(rows, 1)[:, :height, :width].roll(shift, (1, 2))


def attention(height, width, window, shifted, dtype, batch=1, heads=2, head_dim=12):
    """With no `window`, as a ViT has it."""
    windows, dtype, dim = Windows.over(height, width, window or width, shifted), getattr(torch, dtype), heads * head_dim
    places = windows.window[0] * windows.window[1]
    inputs = [torch.randn(batch, height, width, 3 * dim), torch.randn(3 * dim)]
    if window:
        inputs.append(torch.randn(heads, places, places))
    d_out, settings = torch.randn(batch, height, width, dim), (heads, windows.window, windows.shift, 0.3)

    product, qkv_bias, *bias = given = [tensor.requires_grad_() for tensor in inputs]
    out, _ = window_attention((product + qkv_bias.detach()).to(dtype), qkv_bias, *bias or [None], *settings)
    product, qkv_bias, *bias = doubled = [tensor.detach().double().requires_grad_() for tensor in inputs]
    exact = attention_in_float64(product, qkv_bias, *bias or [None], *settings)
    return largest_error(with_gradients(out, given, d_out), with_gradients(exact, doubled, d_out))


def mlp(rows, dim, hidden, spread):
    shapes = (rows, dim), (hidden, dim), (hidden,), (dim, hidden), (dim,)
    given = [(torch.randn(shape) * shape[-1] ** -0.5).requires_grad_() for shape in shapes]
    given[0].data *= spread * dim**0.5
    with torch.autocast("cpu", torch.float16):
        out = fused_mlp.mlp(*given)
    x, weight, bias, out_weight, out_bias = doubled = [tensor.detach().double().requires_grad_() for tensor in given]
    exact, d_out = F.gelu(x @ weight.T + bias) @ out_weight.T + out_bias, torch.randn(rows, dim)
    return largest_error(with_gradients(out, given, d_out), with_gradients(exact, doubled, d_out))


def gelu():
    """The largest absolute errors of its value and slope, through an identity layer in fp32."""
    x = torch.cat([torch.linspace(-12, 12, 8184), torch.tensor([-6e4, -300, -30, -13, 13, 30, 300, 6e4])]).view(-1, 16)
    value, slope = fused_mlp.linear_gelu(x, torch.eye(16), torch.zeros(16))
    exact = F.gelu(x := x.double().requires_grad_())
    (exact_slope,) = torch.autograd.grad(exact.sum(), x)
    return [(got - wanted).abs().max().item() for got, wanted in ((value, exact), (slope, exact_slope))]


def norms(batch, tokens, dim, drops, residual):
    layers = Block(dim, Attention(dim, 2), 2, 0, 1e-6)
    for weight in layers.parameters():
        weight.data = torch.randn(weight.shape) * weight.shape[-1] ** -0.5
    exact_layers, d_out = copy.deepcopy(layers).double(), torch.randn(batch, tokens, dim)
    x = (torch.randn(batch, tokens, dim) + 2).to(getattr(torch, residual)).requires_grad_()
    factors = [torch.rand(batch) * 2 * (torch.arange(batch) != branch) if drops else None for branch in range(2)]
    with torch.autocast("cpu", torch.float16):
        out = fused_norm.block(x, layers, *factors)
    assert out.dtype == x.dtype
    doubled = x.detach().double().requires_grad_()
    exact = exact_layers(doubled, tuple(None if each is None else DropPath(each.double()) for each in factors))
    return largest_error(
        with_gradients(out, [x, *layers.parameters()], d_out),
        with_gradients(exact, [doubled, *exact_layers.parameters()], d_out),
    )


def sums(*shape):
    shares = torch.randn(shape)
    return largest_error([sum_slots(shares)], [shares.double().sum(0)])


def augmentation(recipe, size, count, *settings):
    """Which operations were drawn, and the largest share of any image's values that are off by more than two levels."""
    recipe = swinvit.load_recipe(recipe, list(settings))
    pixels = torch.stack([torch.from_numpy(decode(picture(i, i, (size, size)))) for i in range(count)])
    pixels = pixels.permute(0, 3, 1, 2).contiguous()
    if recipe.augment.randaugment_ops == 1:  # a second operation could magnify the first one's rounding there
        pixels[::3, 0] = 77  # flat channels
    drawn = draw_augmentation(recipe, 3, range(count), 1.0, size)
    got, wanted = torch.full((2, *pixels.shape), torch.nan)
    apply_fused(drawn, pixels, got)
    apply_plainly(drawn, pixels, wanted)
    is_close = (got - wanted).abs() < 2.5 / 255 / min(recipe.data.std)
    names = {str(name) for round_ in drawn.rounds for name in round_.names}
    return {"operations": sorted(names - {""}), "off": 1 - is_close.float().mean((1, 2, 3)).min().item()}


def in_a_model(name, recipe, sizes):
    """The start-up check, then gradients under checkpointing and compilation against the reference's."""
    model = swinvit.create_model(name, 3, dim=16, drop_path=0.2, **sizes)
    for weight in model.parameters() if "swinv2" in name else []:
        weight.data += 0.1 * torch.randn_like(weight)  # its branches start at zero
    plain, recipe = copy.deepcopy(model), swinvit.load_recipe(recipe, ["data.image_size=24"])
    images, draws = torch.randn(2, 3, 24, 24), np.random.default_rng(0).random((2, model.branches))
    layout = Layout(0, False, "fp16", False)

    def fuse(tolerance):
        fusing.TOLERANCE["fp16"] = tolerance
        with redirect_stderr(io.StringIO()) as said:
            for candidate in fusing.candidates(model, recipe, layout, is_hopper=True):
                fusing.fuse(candidate, layout, Ranks(), Choices())
        in_use = [part.kernel is not None for part in model.modules() if hasattr(part, "kernel")]
        return {"said": said.getvalue().splitlines(), "in use": in_use}

    def gradients(model, half):
        with torch.autocast("cpu", torch.float16, half):
            loss = model(images, Drops(draws)).float().square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    refused, accepted = fuse(0), fuse(1e-2)
    checkpoint_blocks(model.all_blocks(), 2)
    compile_blocks(model, "aot_eager")
    first, second = gradients(model, True), gradients(model, True)
    repeats = all(map(torch.equal, first, second))
    return {
        "refused": refused,
        "accepted": accepted,
        "error": largest_error(first, gradients(plain, False)),
        "repeats": repeats,
    }


if __name__ == "__main__":
    results = []
    for function, *arguments in json.loads(sys.argv[1]):
        torch.manual_seed(0)
        results.append(globals()[function](*arguments))
    print(json.dumps(results))
