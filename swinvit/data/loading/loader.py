"""Decoded uint8 batches on the device: one rank's share of each training step, or the rows of an evaluation.

Workers decode in rounds. A round is one batch, or as many as it takes to give every worker a fair number of images.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.images.decode import BadImage, share_block_map_code
from swinvit.data.images.normalization import normalize
from swinvit.data.images.preprocessing import Preprocessing, evaluation_crop
from swinvit.data.loading.cropping import BadSample, Done, crop_steps, cut_into_rounds, view_sizes
from swinvit.data.loading.dealing import Hand
from swinvit.data.loading.ring import PixelRing
from swinvit.data.loading.workers import in_rounds
from swinvit.data.sampling.order import split_evenly
from swinvit.data.shards.reader import Reader
from swinvit.errors import UserError
from swinvit.processes import usable_cores

IMAGES_A_ROUND = 16  # for each worker; with fewer, one image more or less would leave cores waiting


class Decoded(NamedTuple):
    views: list[Tensor]  # each uint8 [B, 3, H, W]
    rows: np.ndarray
    bad: list[BadSample]


def default_workers(device: torch.device, ranks_sharing_cores: int = 1) -> int:
    """Takes every core but the one that drives the GPU. On a CPU the model wants them all itself."""
    if device.type != "cuda":
        return 0
    return max(1, usable_cores() // ranks_sharing_cores - 1)


def _batches_a_round(batch_size: int, workers: int) -> int:
    return math.ceil(IMAGES_A_ROUND * workers / batch_size) if workers > 1 else 1


def _one_step_ahead(batches: Iterator[Decoded], device: torch.device) -> Iterator[Decoded]:
    """Copies the next batch on a stream of its own while the model works on this one."""
    copying = torch.cuda.Stream(device)
    computing = torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        upcoming = next(batches, None)
    while upcoming is not None:
        current = upcoming
        computing.wait_stream(copying)
        for pixels in current.views:
            pixels.record_stream(computing)
        copying.synchronize()  # taking the next batch lets the workers overwrite this one's source
        with torch.cuda.stream(copying):
            upcoming = next(batches, None)
        yield current


def load_steps(
    corpus: Corpus, positions: range, steps: range, workers: int, device: torch.device
) -> Generator[Decoded, None, None]:
    """Yields one rank's `positions` of each step's batch. With no `workers`, this process decodes them itself."""
    count = max(1, workers)
    steps_a_round = _batches_a_round(len(positions), workers)
    largest_sizes = corpus.needs.view_sizes(corpus.recipe.data.image_size)
    rings = [PixelRing(steps_a_round, len(positions), size) for size in largest_sizes]
    hands = [Hand(corpus.order, positions, worker, count) for worker in range(count)]
    producers = [partial(crop_steps, corpus, hand, steps, steps_a_round, rings) for hand in hands]
    if workers > 1 and corpus.mixture.shards:
        share_block_map_code(corpus.order.sample_bytes)

    def joined(rounds: Iterator[list[list[Done]]]) -> Iterator[Decoded]:
        for of_round, reports in zip(cut_into_rounds(steps, steps_a_round), rounds):
            in_order = sorted(done for report in reports for done in report)
            for number, step in enumerate(of_round):
                of_step = in_order[number * len(positions) : (number + 1) * len(positions)]
                views = [ring.copy_to(device, step, size) for ring, size in zip(rings, view_sizes(corpus, step))]
                rows = np.array([done.row for done in of_step])
                yield Decoded(views, rows, [bad for done in of_step for bad in done.bad])

    with ExitStack() as cleanup:
        for ring in rings:
            cleanup.enter_context(closing(ring))
        rounds = cleanup.enter_context(closing(in_rounds(producers, in_process=not workers)))
        batches = joined(rounds)
        if device.type == "cuda":
            batches = _one_step_ahead(batches, device)
        yield from batches


def _read_what_can_be(reader: Reader, rows: np.ndarray) -> list[bytes | UserError]:
    """One loose file may be unreadable while its neighbours are sound."""
    if reader.dataset.files is None:
        return list(reader.read(rows))
    images: list[bytes | UserError] = []
    for row in rows[:, None]:
        try:
            images += reader.read(row)
        except UserError as error:
            images.append(error)
    return images


def _decode_for_evaluation(
    reader: Reader, rows: np.ndarray, stretches: list[range], inputs: Preprocessing, ring: PixelRing
) -> Iterator[list[BadSample]]:
    """A stretch is this worker's indices into `rows` for one round. A bad image is left black."""
    for stretch in stretches:
        bad = []
        for index, image in zip(stretch, _read_what_can_be(reader, rows[stretch.start : stretch.stop])):
            batch, position = divmod(index, ring.images)
            place = ring.batch(batch, inputs.size).numpy()[position]
            try:
                if isinstance(image, UserError):
                    raise BadImage(image)
                place[:] = evaluation_crop(image, inputs)
            except BadImage as error:
                place[:] = 0
                bad.append(BadSample(int(rows[index]), str(error)))
        yield bad


def _refuse(reader: Reader, sample: BadSample) -> None:
    raise UserError(
        f"Cannot decode {reader.dataset.where(sample.row)}: {sample.reason}. A score without it would not be "
        "comparable. `swinvit audit` lists all such images."
    )


def load_rows(
    reader: Reader,
    rows: np.ndarray,
    inputs: Preprocessing,
    batch_size: int,
    workers: int,
    device: torch.device,
    on_bad: Callable[[BadSample], None] | None = None,
) -> Iterator[Tensor]:
    """Yields each row once, in order, normalised, with no padding. Without `on_bad`, a bad image is refused."""
    if not len(rows):
        return
    batch_size = min(batch_size, len(rows))
    workers = min(workers, math.ceil(len(rows) / IMAGES_A_ROUND))
    count = max(1, workers)
    batches_a_round = _batches_a_round(batch_size, workers)
    ring = PixelRing(batches_a_round, batch_size, inputs.size)
    all_rounds = list(cut_into_rounds(range(len(rows)), batches_a_round * batch_size))
    by_worker = zip(*(split_evenly(of_round, count) for of_round in all_rounds))
    producers = [partial(_decode_for_evaluation, reader, rows, list(each), inputs, ring) for each in by_worker]
    on_bad = on_bad or partial(_refuse, reader)
    with closing(ring), closing(in_rounds(producers, in_process=not workers)) as rounds:
        for of_round, reports in zip(all_rounds, rounds):
            for sample in chain(*reports):
                on_bad(sample)
            for batch in cut_into_rounds(of_round, batch_size):
                pixels = ring.copy_to(device, batch.start // batch_size, inputs.size)[: len(batch)]
                yield normalize(pixels, inputs.mean, inputs.std)
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # taking the next round lets the workers overwrite this one
