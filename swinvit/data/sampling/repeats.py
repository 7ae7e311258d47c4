"""Which batch of the sample order each step trains on, where a stage takes several crops from one decoding.

A batch of the order is called a *read*. Without repeats, step s trains on read s. A stage with k repeats is cut into
*spells*, each of which goes k times through a few reads. Every position of the batch starts each of those passes at a
random read, so an image's crops come many steps apart, and among different neighbours.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from swinvit.data.randomness import key, uniform
from swinvit.recipe.timeline import Timeline


class Spell(NamedTuple):
    steps: range
    reads: range
    repeats: int


class Repeats:
    def __init__(self, timeline: Timeline) -> None:
        self.seed = timeline.recipe.train.seed
        self.reads_a_spell = timeline.recipe.ramp.spell
        self.phases: list[Spell] = []
        self.total_reads = 0
        for phase in timeline.phases():
            first = self.total_reads
            self.total_reads += math.ceil(len(phase.steps) / phase.repeats)
            self.phases.append(Spell(phase.steps, range(first, self.total_reads), phase.repeats))

    def _spell_in(self, phase: Spell, reads_before: int) -> Spell:
        length = self.reads_a_spell if phase.repeats > 1 else 1
        first = reads_before - reads_before % length
        steps = phase.steps[first * phase.repeats : (first + length) * phase.repeats]
        return Spell(steps, phase.reads[first : first + length], phase.repeats)

    def spell_of_step(self, step: int) -> Spell:
        phase = next(phase for phase in self.phases if step in phase.steps)
        return self._spell_in(phase, (step - phase.steps.start) // phase.repeats)

    def spell_of_read(self, read: int) -> Spell:
        phase = next(phase for phase in self.phases if read in phase.reads)
        return self._spell_in(phase, read - phase.reads.start)

    def steps_of(self, read: int, positions: ArrayLike) -> np.ndarray:
        """Returns [positions, repeats]. In a stage's last spell some may lie past the spell's end, and are not used."""
        spell = self.spell_of_read(read)
        if spell.repeats == 1:
            return np.full((np.size(positions), 1), spell.steps.start)
        length = len(spell.reads)
        turns = uniform(key(self.seed, "repeats", spell.reads.start), positions, spell.repeats) * length
        places = (read + turns.astype(np.int64)) % length
        return spell.steps.start + length * np.arange(spell.repeats) + places

    def reads_due(self, step: int) -> int:
        """Returns how many reads are to be decoded by that step. The next spell's are spread evenly over this one."""
        spell = self.spell_of_step(step)
        if spell.repeats == 1 or spell.reads.stop == self.total_reads:
            return spell.reads.stop
        following = self.spell_of_read(spell.reads.stop)
        progress = (step + 1 - spell.steps.start) / len(spell.steps)
        return spell.reads.stop + int(progress * len(following.reads))
