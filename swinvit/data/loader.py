"""Decoded uint8 batches on the device: one rank's share of each training step, or the rows of an evaluation."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinvit.data.corpus import Corpus
from swinvit.data.crops import CROP_DRAWS, evaluation_crop, training_crop
from swinvit.data.dataset import blocks
from swinvit.data.decode import BadImage
from swinvit.data.normalization import normalize
from swinvit.data.order import split_evenly
from swinvit.data.randomness import key, uniform
from swinvit.data.reader import Reader, read_steps
from swinvit.data.ring import PixelRing
from swinvit.data.workers import interleave, new_pixels
from swinvit.errors import UserError
from swinvit.processes import usable_cores
from swinvit.recipe.preprocessing import Preprocessing

MAX_STAND_INS = 20
MAX_DEFAULT_WORKERS = 12


class Decoded(NamedTuple):
    pixels: Tensor  # uint8 [B, 3, H, W]
    rows: np.ndarray
    bad: list[tuple[int, str]]  # the rows that were replaced, and why


class _Part(NamedTuple):
    """What a worker reports of its share of a step. The pixels are in the ring."""

    rows: np.ndarray
    bad: list[tuple[int, str]]


def default_workers(device: torch.device, ranks_sharing_cores: int = 1) -> int:
    """On a CPU the model wants every core itself."""
    return min(MAX_DEFAULT_WORKERS, max(1, usable_cores() // ranks_sharing_cores - 1)) if device.type == "cuda" else 0


def _decode_steps(corpus: Corpus, positions: range, steps: range, ring: PixelRing, offset: int) -> Iterator[_Part]:
    recipe, reader = corpus.recipe, corpus.reader
    with closing(read_steps(reader, corpus.order, positions, steps.start)) as encoded:
        for step, samples in zip(steps, encoded):
            size = corpus.schedule.image_size(step)
            draws = uniform(key(recipe.train.seed, "crop", step), positions, CROP_DRAWS).tolist()
            pixels = ring.of_step(step, size).numpy()[offset:]
            batch = _Part(np.array([row for row, _ in samples]), [])
            for i, (first_choice, data) in enumerate(samples):
                for attempt in range(1, MAX_STAND_INS + 1):
                    try:
                        pixels[i] = training_crop(data, recipe.augment, draws[i], size)
                        break
                    except BadImage as error:
                        batch.bad.append((int(batch.rows[i]), str(error)))
                        batch.rows[i] = corpus.order.stand_in(first_choice, attempt)
                        (data,) = reader.read(batch.rows[i : i + 1])
                else:
                    where = corpus.dataset.where(first_choice)
                    raise UserError(
                        f"{MAX_STAND_INS} images in a row are undecodable, from {where}. Run `swinvit audit`."
                    )
            yield batch


def _worker_shares(corpus: Corpus, positions: range, workers: int) -> list[range]:
    """Cut between lanes, since two workers in one lane would each read all of it."""
    lanes, starts = corpus.order.lanes_over(positions), corpus.order.lane_starts
    parts = split_evenly(lanes, max(1, min(workers, len(lanes))))
    return [range(max(positions.start, starts[p.start]), min(positions.stop, starts[p.stop])) for p in parts]


def _one_step_ahead(batches: Iterator[Decoded], device: torch.device) -> Iterator[Decoded]:
    """Copies the next batch on a stream of its own while the model works on this one."""
    copying, computing = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        upcoming = next(batches, None)
    while upcoming is not None:
        current = upcoming
        computing.wait_stream(copying)
        current.pixels.record_stream(computing)
        copying.synchronize()  # taking the next batch lets the workers overwrite this one's source
        with torch.cuda.stream(copying):
            upcoming = next(batches, None)
        yield current


def load_steps(
    corpus: Corpus, positions: range, steps: range, workers: int, device: torch.device
) -> Generator[Decoded, None, None]:
    shares = _worker_shares(corpus, positions, workers)
    ring = PixelRing(len(positions), corpus.recipe.data.image_size)
    producers = [partial(_decode_steps, corpus, share, steps, ring, share.start - positions.start) for share in shares]

    def joined(step: int) -> Decoded:
        parts = list(islice(reports, len(shares)))
        pixels = ring.copy_to(device, step, corpus.schedule.image_size(step))
        rows = np.concatenate([part.rows for part in parts])
        return Decoded(pixels, rows, [fault for part in parts for fault in part.bad])

    with closing(ring), closing(interleave(producers, in_process=not workers, pin=False)) as reports:
        batches = map(joined, steps)
        yield from _one_step_ahead(batches, device) if device.type == "cuda" else batches


def _decode_for_evaluation(reader: Reader, chunks: list[np.ndarray], inputs: Preprocessing) -> Iterator[Tensor]:
    for rows in chunks:
        pixels = new_pixels(len(rows), inputs.size)
        for i, data in enumerate(reader.read(rows)):
            try:
                pixels.numpy()[i] = evaluation_crop(data, inputs)
            except BadImage as error:
                raise UserError(
                    f"Cannot decode {reader.dataset.where(rows[i])}: {error}. A score without it would not be "
                    "comparable, so restore it. `swinvit audit` lists all such images."
                ) from None
        yield pixels


def load_rows(
    reader: Reader, rows: np.ndarray, inputs: Preprocessing, batch_size: int, workers: int, device: torch.device
) -> Iterator[Tensor]:
    """Each row once, in order, normalised, with no padding."""
    chunks = [rows[block] for block in blocks(len(rows), batch_size)]
    count = max(1, min(workers, len(chunks)))
    producers = [partial(_decode_for_evaluation, reader, chunks[worker::count], inputs) for worker in range(count)]
    with closing(interleave(producers, in_process=not workers, pin=device.type == "cuda")) as batches:
        for pixels in batches:
            yield normalize(pixels.to(device, non_blocking=True), inputs.mean, inputs.std)
