"""Run by test_kernels.py in a process of its own, since Triton decides on import whether to interpret."""

import json
import sys

import torch
import torch.nn.functional as F

from swinvit.kernels.fused_windows import window_attention
from swinvit.kernels.windows import Windows


def in_float64(qkv, padding, bias, window, shift, scale):
    """Roll, pad, cut, attend and undo, as the paper describes it, sharing no code with swinvit."""
    (height, width), (tall, wide), heads = qkv.shape[1:3], window, len(bias)
    x = F.pad(qkv.roll((-shift[0], -shift[1]), (1, 2)) - padding, (0, 0, 0, -width % wide, 0, -height % tall)) + padding
    regions = torch.zeros(x.shape[1:3])
    regions[x.shape[1] - shift[0] :] += 1
    regions[:, x.shape[2] - shift[1] :] += 2
    rows = []
    for top in range(0, x.shape[1], tall):
        row = []
        for left in range(0, x.shape[2], wide):
            q, k, v = (
                x[:, top : top + tall, left : left + wide]
                .flatten(1, 2)
                .unflatten(2, (3, heads, -1))
                .permute(2, 0, 3, 1, 4)
            )
            region = regions[top : top + tall, left : left + wide].flatten()
            weights = (q @ k.mT * scale + bias - 100 * (region[:, None] != region)).softmax(-1)
            row.append((weights @ v).transpose(1, 2).flatten(2).unflatten(1, (tall, wide)))
        rows.append(torch.cat(row, 2))
    return torch.cat(rows, 1)[:, :height, :width].roll(shift, (1, 2))


def error_of(height, width, window, shifted, dtype, batch=1, heads=2, head_dim=12):
    torch.manual_seed(0)
    windows, dtype, dim = Windows.over(height, width, window, shifted), getattr(torch, dtype), heads * head_dim
    places = windows.window[0] * windows.window[1]
    inputs = [
        torch.randn(batch, height, width, 3 * dim).to(dtype),
        torch.randn(3 * dim).to(dtype),
        torch.randn(heads, places, places),
    ]
    d_out, results = torch.randn(batch, height, width, dim).to(dtype), []
    for function, given in ((window_attention, inputs), (in_float64, [t.double() for t in inputs])):
        out = function(*(t.requires_grad_() for t in given), windows.window, windows.shift, 0.3)
        results.append([out, *torch.autograd.grad(out, given, d_out.to(out.dtype))])
    return max(((ours - exact).norm() / (exact.norm() + 1e-3)).nan_to_num(1e9).item() for ours, exact in zip(*results))


def in_a_model():
    """The start-up check, then gradients under checkpointing and compilation against the reference's."""
    import swinvit
    from swinvit.train import fusing
    from swinvit.train.layout import Layout
    from swinvit.train.regions import checkpoint_blocks, compile_blocks

    torch.manual_seed(0)
    model = swinvit.create_model("swin_tiny_patch4_window4_24", 3, dim=16, depth=[2], heads=[1])
    images, layout, cpu = torch.randn(2, 3, 24, 24), Layout(0, False, "fp32", False), torch.device("cpu")

    def gradients():
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(model(images).square().sum(), list(model.parameters()))]
        )

    expected, fusing.TOLERANCE["fp32"] = gradients(), 0
    refused = fusing.fuse_windows(model, [24], layout, cpu), model.layers[0].blocks[0].attn.fused
    fusing.TOLERANCE["fp32"] = 1e-3
    accepted = fusing.fuse_windows(model, [24], layout, cpu), model.layers[0].blocks[0].attn.fused
    checkpoint_blocks(model, "selective")
    compile_blocks(model, "aot_eager")
    first, second = gradients(), gradients()
    return {
        "refused": refused,
        "accepted": accepted,
        "error": ((first - expected).norm() / expected.norm()).item(),
        "repeats": torch.equal(first, second),
    }


if __name__ == "__main__":
    print(json.dumps({"errors": [error_of(*case) for case in json.loads(sys.argv[1])], "model": in_a_model()}))
