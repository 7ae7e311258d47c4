"""AdamW, SGD, LAMB and Muon with clipping, loss scaling, skipping and EMA, all decided on the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from swinvit.optim.groups import ADAMW, EMA, LAMB, MODEL, MOMENT1, MOMENT2, MUON, SGD, Group
from swinvit.optim.lamb import TrustRatios
from swinvit.optim.loss_scaling import LossScaler
from swinvit.optim.muon import Orthogonalizer
from swinvit.parallel.backend import Backend
from swinvit.parallel.fragments import Fragment
from swinvit.recipe.schema import Optim

CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_


@dataclass(frozen=True)
class _Step:
    """What a rule is given for one group."""

    group: int
    holders: list[Tensor]
    grads: list[Tensor]
    lr: float
    weight_decay: float
    divisor: Tensor  # of the gradients, which undoes the loss scale and clips
    is_skipped: Tensor  # 1.0 or 0.0


class Optimizer:
    """Steps *holders*, which are whole parameters or ZeRO's flat partitions, alike."""

    orthogonalize: Orthogonalizer

    def __init__(self, groups: list[Group], optim: Optim, scaler: LossScaler, ema: float) -> None:
        self.groups = groups
        self.optim = optim
        self.scaler = scaler
        self.ema = ema
        self.lr = optim.lr
        self.weight_decay = optim.weight_decay
        self.slots: dict[str, dict[Tensor, Tensor]] = {}  # by kind and holder
        self.update_counts: dict[Tensor, Tensor] = {}
        self.muon_scales: list[tuple[Fragment, float]] = []
        self.trust_ratios: dict[int, TrustRatios] = {}  # by group

    def allocate(self, backend: Backend, names: dict[Tensor, str], shapes: dict[str, torch.Size]) -> None:
        """Once the back end has laid the weights out."""
        self.holders = backend.holders
        for number, (group, holders) in enumerate(zip(self.groups, backend.holders, strict=True)):
            self._allocate_group(group, holders)
            if group.rule == LAMB:
                self.trust_ratios[number] = TrustRatios([names[weight] for weight in group.weights], backend)
            if group.rule == MUON:
                own = {names[weight]: shapes[names[weight]] for weight in group.weights}
                matrices = {name: torch.Size([shape[0], shape[1:].numel()]) for name, shape in own.items()}
                self.orthogonalize = Orthogonalizer(backend.fragments, matrices, backend.ranks, backend.is_sharded)
                scales = {names[weight]: scale for weight, scale in group.own_scales.items()}
                self.muon_scales = [
                    (each, scales[each.piece.name]) for each in backend.fragments if each.piece.name in scales
                ]

    def _allocate_group(self, group: Group, holders: Sequence[Tensor]) -> None:
        for holder in holders:
            values = holder.detach()
            self.slots.setdefault(MODEL, {})[holder] = values
            self.update_counts[holder] = values.new_zeros(())
            for kind in group.state_kinds(has_ema=self.ema > 0):
                self.slots.setdefault(kind, {})[holder] = values.clone() if kind == EMA else torch.zeros_like(values)

    def _state(self, kind: str, step: _Step) -> list[Tensor]:
        return [self.slots[kind][holder] for holder in step.holders]

    def _adamw(self, step: _Step, targets: list[Tensor] | None = None) -> None:
        """Steps `targets`, which are shaped like the holders, or else the holders themselves."""
        beta1, beta2 = self.optim.betas
        adamw(
            targets or step.holders,
            step.grads,
            self._state(MOMENT1, step),
            self._state(MOMENT2, step),
            [],
            [self.update_counts[holder] for holder in step.holders],
            fused=True,
            grad_scale=step.divisor,
            found_inf=step.is_skipped,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=step.lr,
            weight_decay=step.weight_decay,
            eps=self.optim.eps,
            maximize=False,
        )

    def _lamb(self, step: _Step) -> None:
        """You et al. (2020)."""
        updates = [torch.zeros_like(holder) for holder in step.holders]
        self._adamw(replace(step, lr=1.0, weight_decay=0.0), updates)
        torch._foreach_add_(updates, step.holders, alpha=-step.weight_decay)
        self.trust_ratios[step.group].scale(dict(zip(step.holders, updates)), step.lr * (1 - step.is_skipped))
        torch._foreach_add_(step.holders, updates)

    def _sgd(self, step: _Step) -> None:
        momentum = self.optim.momentum
        buffers = [self.slots[MOMENT1][holder] if momentum else None for holder in step.holders]
        sgd(
            step.holders,
            step.grads,
            buffers,
            fused=True,
            grad_scale=step.divisor,
            found_inf=step.is_skipped,
            weight_decay=step.weight_decay,
            momentum=momentum,
            lr=step.lr,
            dampening=0,
            nesterov=False,
            maximize=False,
        )

    def _muon(self, step: _Step) -> None:
        optim, momenta = self.optim, self._state(MOMENT1, step)
        is_taken = step.is_skipped == 0
        # On a skipped step the momentum stands in for the gradient, which leaves it as it is.
        updates = [torch.where(is_taken, grad / step.divisor, momentum) for grad, momentum in zip(step.grads, momenta)]
        torch._foreach_lerp_(momenta, updates, 1 - optim.momentum)
        torch._foreach_lerp_(updates, momenta, optim.momentum)  # Nesterov
        by_holder = dict(zip(step.holders, updates))
        self.orthogonalize(by_holder)
        torch._foreach_add_(updates, step.holders, alpha=step.weight_decay)
        if self.muon_scales:
            parts = [fragment.within(by_holder[fragment.holder]) for fragment, _ in self.muon_scales]
            torch._foreach_mul_(parts, [scale for _, scale in self.muon_scales])
        ratio = optim.muon_lr / optim.lr if optim.muon_lr is not None and optim.lr else 1
        torch._foreach_mul_(updates, is_taken * (step.lr * ratio))
        torch._foreach_sub_(step.holders, updates)

    @torch.no_grad()
    def update(self, number: int, grads: list[Tensor], norm: Tensor) -> None:
        """Steps one group. `norm` is that of all gradients on all ranks, and is still loss-scaled, as they are."""
        rules: dict[str, Callable[[_Step], None]]
        rules = {ADAMW: self._adamw, SGD: self._sgd, LAMB: self._lamb, MUON: self._muon}
        group, holders, loss_scale = self.groups[number], self.holders[number], self.scaler.scale
        norm = norm.to(loss_scale)
        excess = (norm / loss_scale + CLIP_EPS) / (self.optim.clip or math.inf)
        divisor = loss_scale * excess.clamp(min=1)
        is_skipped = (~norm.isfinite()).float()
        device = holders[0].device  # the host, under offloading
        lr = self.lr * group.lr_scale
        decay = self.weight_decay if group.weight_decay else 0.0
        step = _Step(number, holders, grads, lr, decay, divisor.to(device), is_skipped.to(device))
        with torch.profiler.record_function(f"update of group {number}"):
            rules[group.rule](step)

    @torch.no_grad()
    def update_average(self) -> None:
        if self.ema:
            torch._foreach_lerp_(list(self.slots[EMA].values()), list(self.slots[MODEL].values()), 1 - self.ema)
