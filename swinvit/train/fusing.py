"""Switching Swin to the fused kernel, once it has agreed with the PyTorch reference on this very device."""

import copy

import torch
from torch import nn

from swinvit.models.swin import Swin, WindowAttention
from swinvit.train.layout import Layout

TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # of a tensor's norm


def disagreement(layer: WindowAttention, side: int, layout: Layout, device: torch.device) -> float:
    """The largest relative error of the kernel's output and gradients, against the reference in fp32."""
    generator, results = torch.Generator().manual_seed(0), []
    inputs, d_out = torch.randn(2, 2, side, side, layer.proj.in_features, generator=generator).to(device)
    trial = copy.deepcopy(layer).eval()
    for weight in trial.parameters():  # a new layer's attention is too even to show a mistake
        weight.data.copy_(torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5)
    trial.to(device)
    for trial.fused in (False, True):
        with layout.autocast() if trial.fused else torch.autocast(device.type, enabled=False):
            out = trial(inputs.requires_grad_())
        results.append([out.float(), *torch.autograd.grad(out, [inputs, *trial.parameters()], d_out.to(out.dtype))])
    errors = torch.stack([(fused - reference).norm() / reference.norm() for reference, fused in zip(*results)])
    return errors.nan_to_num(torch.inf).max().item()


def fuse_windows(model: nn.Module, image_sizes: list[int], layout: Layout, device: torch.device) -> str | None:
    """Returns a line for the log, if the model has windows."""
    if not isinstance(model, Swin):
        return None
    layers = [
        (layer, stage)
        for stage, part in enumerate(model.layers)
        for layer in part.modules()
        if isinstance(layer, WindowAttention)
    ]
    cases = {
        (model.config.side(stage, size), stage, layer.shifted): layer for layer, stage in layers for size in image_sizes
    }
    try:
        from swinvit.kernels.fused_windows import MAX_PLACES

        if model.config.attention_dropout or max(layer.window for layer, _ in layers) ** 2 > MAX_PLACES:
            raise NotImplementedError("the kernel has no attention dropout, and no window above 16")
        error = max(disagreement(layer, side, layout, device) for (side, _, _), layer in cases.items())
        if error > TOLERANCE[layout.precision]:
            raise ArithmeticError(f"the kernel is off by {error:.2g} on this device")
    except Exception as fault:  # no Triton, no C compiler, an old GPU, too little shared memory
        return f"Window attention runs on the slower PyTorch reference: {fault}"
    for layer, _ in layers:
        layer.fused = True
    return f"Window attention runs on the fused kernel, which is within {error:.1g} of the reference here."
