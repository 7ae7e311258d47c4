"""Dense layers on a CPU by oneDNN. torch's own fp32 products are MKL's, which runs at half the speed on AMD's CPUs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MIN_MACS = 1 << 22  # a smaller product does not repay the call


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. It copies `x` if that is not contiguous."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        d_out = d_out.contiguous()
        d_x = _product(d_out, weight.T) if needs_x else None
        d_bias = d_out.sum(0) if needs_bias else None
        if not needs_weight:
            return d_x, None, d_bias
        is_widening = x.shape[1] < d_out.shape[1]  # the narrower of the two is the one to copy
        d_weight = _product(x.T, d_out.T).T.contiguous() if is_widening else _product(d_out.T, x.T)
        return d_x, d_weight, d_bias


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Takes the place of `F.linear`."""
    is_fp32 = input.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (is_fp32 and input.is_cpu and weight.ndim == 2 and input.numel() * len(weight) >= MIN_MACS):
        return F.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1]).contiguous()
    return _Linear.apply(rows, weight, bias).view(*input.shape[:-1], -1)


class _Swapping(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (linear if function is F.linear else function)(*args, **(kwargs or {}))


def dense_layers_by_onednn(device: torch.device) -> AbstractContextManager[Any]:
    """It holds for any model's layers, on a CPU whose torch has oneDNN."""
    return _Swapping() if device.type == "cpu" and torch.backends.mkldnn.is_available() else nullcontext()
