"""How long a run is, and what its images are like at each step. Steps count from 0: step s is the (s+1)-th update."""

from dataclasses import dataclass

from swinvit.recipe.schema import Recipe, to_steps


@dataclass(frozen=True)
class Phase:
    """A stretch of steps whose images have one size."""

    steps: range
    image_size: int
    patch_drop: float
    repeats: int = 1


@dataclass(frozen=True)
class Timeline:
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

    def phases(self) -> list[Phase]:
        """Those of ramp.stages, and then a last one at full size with all patches."""
        phases, start = [], 0
        for stage, image_size in zip(self.recipe.ramp.stages, self.recipe.stage_sizes):
            end = int(stage.until * self.total)
            phases.append(Phase(range(start, end), image_size, stage.patch_drop, stage.repeats))
            start = end
        return [*phases, Phase(range(start, self.total), self.recipe.data.image_size, 0.0)]

    def _phase_at(self, step: int) -> Phase:
        phases = self.phases()
        return next((phase for phase in phases if step in phase.steps), phases[-1])

    def image_size(self, step: int) -> int:
        return self._phase_at(step).image_size

    def patch_drop(self, step: int) -> float:
        return self._phase_at(step).patch_drop

    def augment_strength(self, step: int) -> float:
        start = self.recipe.ramp.augment_from
        progress = min(1.0, step / max(1, self.total - 1))
        return start + (1 - start) * progress
