"""A worker's part of training's loader: it decodes its samples, and puts their crops where the steps will find them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from swinvit.data.corpus import Corpus
from swinvit.data.images.crops import CROP_DRAWS, Crop, training_crops
from swinvit.data.images.decode import BadImage
from swinvit.data.loading.dealing import Hand
from swinvit.data.loading.lanes import Sample, read_rounds
from swinvit.data.loading.ring import PixelRing
from swinvit.data.randomness import key, uniform
from swinvit.data.sampling.repeats import Repeats
from swinvit.errors import UserError

MAX_STAND_INS = 20


class BadSample(NamedTuple):
    """An undecodable image that has been replaced."""

    row: int
    reason: str


class Done(NamedTuple):
    """What a worker reports of a sample. Its pixels are in the rings."""

    step: int
    position: int
    row: int
    bad: list[BadSample]


class _Cropped(NamedTuple):
    done: Done
    views: list[np.ndarray]


def cut_into_rounds(numbers: range, length: int) -> Iterator[range]:
    return (numbers[start : start + length] for start in range(0, len(numbers), length))


def view_sizes(corpus: Corpus, step: int) -> list[int]:
    return corpus.needs.view_sizes(corpus.timeline.image_size(step))


def _decode(corpus: Corpus, sample: Sample, crops: list[Crop]) -> tuple[int, list[np.ndarray], list[BadSample]]:
    """Returns the row, its crops, and the undecodable images that it stands in for, the same on every layout."""
    row = sample.row
    image = sample.image
    bad: list[BadSample] = []
    for attempt in range(1, MAX_STAND_INS + 1):
        try:
            return row, training_crops(image, crops, corpus.recipe.data.value_range), bad
        except BadImage as error:
            bad.append(BadSample(row, str(error)))
            row = corpus.order.stand_in(sample.row, attempt)
            (image,) = corpus.mixture.read(np.array([row]))
    where = corpus.mixture.where(sample.row)
    raise UserError(
        f"{MAX_STAND_INS} images in a row are undecodable, from {where}: {bad[0].reason}. Run `swinvit audit`."
    )


def _crop_read(corpus: Corpus, repeats: Repeats, samples: list[Sample]) -> Iterator[_Cropped]:
    """Yields every use of these samples, which are all of one read."""
    read = samples[0].step
    spell = repeats.spell_of_read(read)
    positions = [sample.position for sample in samples]
    recipes = corpus.needs.view_recipes(corpus.recipe)
    sizes = view_sizes(corpus, spell.steps.start)
    draws = [uniform(key(recipe.train.seed, "crop", read), positions, spell.repeats * CROP_DRAWS) for recipe in recipes]
    by_sample = np.stack(draws, axis=1).reshape(len(samples), len(recipes), spell.repeats, CROP_DRAWS).swapaxes(1, 2)
    for sample, by_repeat, steps in zip(samples, by_sample.tolist(), repeats.steps_of(read, positions).tolist()):
        crops = [
            Crop(recipe.augment, own_draws, size)
            for by_view in by_repeat
            for recipe, own_draws, size in zip(recipes, by_view, sizes)
        ]
        row, pixels, bad = _decode(corpus, sample, crops)
        for number, step in enumerate(steps):
            if step in spell.steps:
                views = pixels[number * len(sizes) : (number + 1) * len(sizes)]
                yield _Cropped(Done(step, sample.position, row, bad), views)


def _crop_reads(corpus: Corpus, repeats: Repeats, samples: list[Sample]) -> Iterator[_Cropped]:
    by_read = defaultdict(list)
    for sample in samples:
        by_read[sample.step].append(sample)
    for of_read in by_read.values():
        yield from _crop_read(corpus, repeats, of_read)


class _Round:
    """The steps whose batches the rings have room for now."""

    def __init__(self, corpus: Corpus, rings: list[PixelRing], steps: range, first_position: int) -> None:
        self.first_position = first_position
        self.batches = {
            step: [ring.batch(step, size).numpy() for ring, size in zip(rings, view_sizes(corpus, step))]
            for step in steps
        }
        self.done: list[Done] = []

    def put(self, cropped: _Cropped) -> None:
        for batch, pixels in zip(self.batches[cropped.done.step], cropped.views):
            batch[cropped.done.position - self.first_position] = pixels
        self.done.append(cropped.done)


def crop_steps(
    corpus: Corpus, hand: Hand, steps: range, steps_a_round: int, rings: list[PixelRing]
) -> Iterator[list[Done]]:
    """Yields this worker's samples of each round of steps, once their pixels are in the rings."""
    if not steps:
        return
    repeats = Repeats(corpus.timeline)
    reads_done = repeats.spell_of_step(steps.start).reads.start
    reads = range(reads_done, repeats.reads_due(steps[-1]))
    waiting: dict[int, list[_Cropped]] = defaultdict(list)  # by step
    with closing(read_rounds(corpus.mixture, hand, cut_into_rounds(reads, steps_a_round))) as rounds_of_reads:
        for current in cut_into_rounds(steps, steps_a_round):
            round_ = _Round(corpus, rings, current, hand.positions.start)
            for step in current:
                for cropped in waiting.pop(step, []):
                    round_.put(cropped)
            while reads_done < repeats.reads_due(current[-1]):
                reads_done += steps_a_round
                for cropped in _crop_reads(corpus, repeats, next(rounds_of_reads)):
                    if cropped.done.step in current:
                        round_.put(cropped)
                    elif cropped.done.step >= current.stop:
                        waiting[cropped.done.step].append(cropped)
            yield round_.done
