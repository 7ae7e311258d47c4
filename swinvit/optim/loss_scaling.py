"""Counting the steps that were not finite, and steering fp16's loss scale by them, without leaving the device."""

from dataclasses import astuple, replace

import torch
from torch import Tensor

from swinvit.runs.checkpoints import ScalerState

INITIAL_SCALE = 2.0**16
GROWTH_STEPS = 2000  # without an overflow, after which the scale doubles


class LossScaler:
    """In any other precision than fp16 the scale stays at 1."""

    def __init__(self, is_dynamic: bool, device: torch.device) -> None:
        self.is_dynamic = is_dynamic
        initial = ScalerState(loss_scale=INITIAL_SCALE if is_dynamic else 1.0)
        self.values = torch.tensor(astuple(initial), device=device)

    @property
    def scale(self) -> Tensor:
        return self.values[0]

    def observe(self, is_finite: Tensor) -> None:
        scale, steps_at_scale, skipped, in_a_row, most_in_a_row = self.values
        # An overflow is no sign of trouble while the scale can still come down.
        in_a_row = torch.where(is_finite, 0, torch.where(scale <= 1, in_a_row + 1, in_a_row))
        skipped = torch.where(is_finite, skipped, skipped + 1)
        if self.is_dynamic:
            grows = steps_at_scale + 1 >= GROWTH_STEPS
            scale = torch.where(is_finite, torch.where(grows, scale * 2, scale), (scale / 2).clamp(min=1))
            steps_at_scale = torch.where(is_finite & ~grows, steps_at_scale + 1, 0)
        self.values = torch.stack([scale, steps_at_scale, skipped, in_a_row, torch.maximum(most_in_a_row, in_a_row)])

    def read(self) -> ScalerState:
        """Waits for the device."""
        return ScalerState(*self.values.tolist())

    def restore(self, stored: ScalerState) -> None:
        if not self.is_dynamic or stored.loss_scale == 1:  # a branch may have changed the precision
            stored = replace(stored, loss_scale=self.read().loss_scale)
        self.values = self.values.new_tensor(astuple(stored))
