"""AdamW, SGD and Muon with clipping, loss scaling, skipping and EMA, all decided on the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from swinvit.models.layers import blocks_of
from swinvit.recipe.schema import Optim

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_STEPS = 2000


def parameter_groups(model: nn.Module, optim: Optim) -> list[dict[str, Any]]:
    """Only the weights of dense layers decay, and only they can go to Muon."""
    dense = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
    in_blocks = {weight for block in blocks_of(model) for weight in block.parameters()}
    matrices = {"muon": dense & in_blocks, "muon_all": dense}.get(optim.name, set())
    rule = "sgd" if optim.name == "sgd" else "adamw"
    groups: dict[tuple[str, bool], list[Tensor]] = {}
    for weight in model.parameters():
        groups.setdefault(("muon" if weight in matrices else rule, weight in dense), []).append(weight)
    return [
        {"params": weights, "rule": rule, "weight_decay": optim.weight_decay * decays}
        for (rule, decays), weights in sorted(groups.items())
    ]


def state_kinds(rule: str, ema: bool) -> list[str]:
    return ["moment1"] + ["moment2"] * (rule == "adamw") + ["ema"] * ema


class Guard:
    """Counts non-finite steps and steers fp16's loss scale."""

    NAMES = ("loss_scale", "steps_at_scale", "skipped", "skipped_in_a_row", "most_skipped_in_a_row")

    def __init__(self, scales_loss: bool, device: torch.device) -> None:
        self.scales_loss = scales_loss
        self.values = torch.tensor([INITIAL_LOSS_SCALE if scales_loss else 1.0, 0, 0, 0, 0], device=device)

    @property
    def loss_scale(self) -> Tensor:
        return self.values[0]

    def observe(self, finite: Tensor) -> None:
        scale, steady, skipped, in_a_row, most = self.values
        # An overflow is no sign of trouble while the scale can still come down.
        in_a_row = torch.where(finite, 0, in_a_row + (scale <= 1))
        if self.scales_loss:
            grows = steady + 1 >= LOSS_SCALE_GROWTH_STEPS
            scale = torch.where(finite, torch.where(grows, scale * 2, scale), (scale / 2).clamp(min=1))
            steady = torch.where(finite & ~grows, steady + 1, 0)
        self.values = torch.stack([scale, steady, skipped + ~finite, in_a_row, torch.maximum(most, in_a_row)])

    def read(self) -> dict[str, float]:
        """Waits for the device."""
        return dict(zip(self.NAMES, self.values.tolist()))

    def restore(self, stored: dict[str, float]) -> None:
        if not self.scales_loss or stored["loss_scale"] == 1:  # a branch may have changed the precision
            stored = stored | {"loss_scale": self.read()["loss_scale"]}
        self.values = self.values.new_tensor([stored[name] for name in self.NAMES])


class Update(torch.optim.Optimizer):
    """Steps whole parameters or ZeRO's flat partitions alike. `grad_norm` gives the global norm, still loss-scaled."""

    grad_norm: Callable[[], Tensor]
    orthogonalize: Callable[[dict[Tensor, Tensor]], None]

    def __init__(self, groups: list[dict[str, Any]], optim: Optim, guard: Guard, ema: float) -> None:
        super().__init__(groups, {"lr": optim.lr})
        self.optim, self.guard, self.ema, self.lr = optim, guard, ema, optim.lr
        # Kept out of `self.state`, which DeepSpeed rearranges.
        self.slots: dict[str, dict[Tensor, Tensor]] = {}
        self.updates: dict[Tensor, Tensor] = {}

    def allocate(self, holders: Sequence[Sequence[Tensor]]) -> None:
        """Given the tensors that each group really steps."""
        for group, tensors in zip(self.param_groups, holders, strict=True):
            for holder in tensors:
                self.slots.setdefault("model", {})[holder] = holder.detach()
                self.updates[holder] = holder.new_zeros(())
                for kind in state_kinds(group["rule"], self.ema > 0):
                    start = holder.detach().clone() if kind == "ema" else torch.zeros_like(holder, requires_grad=False)
                    self.slots.setdefault(kind, {})[holder] = start

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        optim, scale = self.optim, self.guard.loss_scale
        norm = self.grad_norm().float()
        divisor = scale * ((norm / scale + 1e-6) / (optim.clip or math.inf)).clamp(min=1)
        for group in self.param_groups:
            if not (holders := group["params"]):
                continue
            device, grads = holders[0].device, [holder.grad for holder in holders]
            first = [self.slots["moment1"][holder] for holder in holders]
            shared = {"lr": self.lr, "weight_decay": group["weight_decay"], "maximize": False, "fused": True}
            shared |= {"grad_scale": divisor.to(device), "found_inf": (~norm.isfinite()).float().to(device)}
            if group["rule"] == "adamw":
                second, updates = ([slots[h] for h in holders] for slots in (self.slots["moment2"], self.updates))
                beta1, beta2 = optim.betas
                adamw(
                    holders,
                    grads,
                    first,
                    second,
                    [],
                    updates,
                    amsgrad=False,
                    beta1=beta1,
                    beta2=beta2,
                    eps=optim.eps,
                    **shared,
                )
            elif group["rule"] == "sgd":
                # The fused kernel wants no buffers where there is no momentum.
                buffers: list[Any] = first if optim.momentum else [None] * len(holders)
                sgd(holders, grads, buffers, momentum=optim.momentum, dampening=0, nesterov=False, **shared)
            else:
                self._muon(holders, first, group["weight_decay"], shared["grad_scale"], shared["found_inf"] == 0)

    def _muon(self, holders: list[Any], momenta: list[Tensor], decay: float, divisor: Tensor, finite: Tensor) -> None:
        optim = self.optim
        # On a skipped step the momentum stands in for the gradient, which leaves it as it is.
        grads = [torch.where(finite, holder.grad / divisor, momentum) for holder, momentum in zip(holders, momenta)]
        torch._foreach_lerp_(momenta, grads, 1 - optim.momentum)
        torch._foreach_lerp_(grads, momenta, optim.momentum)  # Nesterov
        self.orthogonalize(dict(zip(holders, grads)))
        torch._foreach_add_(grads, holders, alpha=decay)
        ratio = optim.muon_lr / optim.lr if optim.muon_lr is not None and optim.lr else 1
        torch._foreach_mul_(grads, finite * (self.lr * ratio))
        torch._foreach_sub_(holders, grads)

    @torch.no_grad()
    def average(self) -> None:
        if self.ema:
            torch._foreach_lerp_(list(self.slots["ema"].values()), list(self.slots["model"].values()), 1 - self.ema)
