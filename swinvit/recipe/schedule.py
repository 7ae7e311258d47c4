"""Everything that a recipe makes a function of the step. Steps count from 0 here: step s is the (s+1)-th update."""

import math
from dataclasses import dataclass

from swinvit.recipe.schema import Recipe, to_steps


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    steps_per_epoch: int

    @property
    def total(self) -> int:
        train = self.recipe.train
        return train.steps or max(1, round((train.epochs or 0) * self.steps_per_epoch))

    def steps(self, duration: int | str) -> int:
        return to_steps(duration, self.steps_per_epoch, self.total)

    def is_multiple(self, done: int, interval: int | str) -> bool:
        """Whether `done` steps end an interval. A zero interval never ends."""
        steps = self.steps(interval)
        return steps > 0 and done % steps == 0

    def lr(self, step: int) -> float:
        optim = self.recipe.optim
        warmup = self.steps(optim.warmup)
        if step < warmup:
            return optim.start_lr + (optim.lr - optim.start_lr) * (step + 1) / warmup
        if optim.schedule == "steps":
            return optim.lr * 0.1 ** sum(step >= self.steps(drop) for drop in optim.drops)
        start = max(warmup, self.total - self.steps(optim.cooldown)) if optim.schedule == "wsd" else warmup
        progress = max(0, step - start) / max(1, self.total - start)
        left = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
        return optim.final_lr + (optim.lr - optim.final_lr) * left

    def stages(self) -> list[tuple[int, int, float]]:
        """(end step, image size, share of patches dropped). The last step is always at full size with all patches."""
        recipe = self.recipe
        early = [(int(s.until * self.total), n, s.patch_drop) for s, n in zip(recipe.ramp.stages, recipe.stage_sizes)]
        return [*early, (self.total, recipe.data.image_size, 0.0)]

    def _stage(self, step: int) -> tuple[int, int, float]:
        stages = self.stages()
        return next((stage for stage in stages if step < stage[0]), stages[-1])

    def image_size(self, step: int) -> int:
        return self._stage(step)[1]

    def patch_drop(self, step: int) -> float:
        return self._stage(step)[2]

    def augment_strength(self, step: int) -> float:
        start = self.recipe.ramp.augment_from
        return start + (1 - start) * min(1.0, step / max(1, self.total - 1))
