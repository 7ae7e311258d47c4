"""Writing a split's shards as `pack` has planned them, and then the lists and the index that go with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

from swinvit.data.dataset import Dataset, Shard
from swinvit.data.fields import Fields
from swinvit.data.images.decode import share_block_map_code
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import part_head, write_part
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.writer import write_shard
from swinvit.data.sources.layouts.by_name import TIMM_INFO
from swinvit.data.sources.source import PACKED_INDEX
from swinvit.files import write_json, write_text
from swinvit.prepare.pack_plan import PackOptions, Plan
from swinvit.prepare.pack_receipt import CLASSES, pack_output
from swinvit.processes import parallel_map

DIGITS = 5  # in a shard's name


@dataclass(frozen=True)
class PlannedShard:
    path: Path
    part: Path  # its part of the index, which is written after it
    rows: np.ndarray  # of the source

    def is_written(self) -> bool:
        """A run on an earlier state of the source may have left another shard under its name."""
        if not (self.part.exists() and self.path.exists()):
            return False
        noted = part_head(self.part).shard
        status = self.path.stat()
        return noted.size == status.st_size and noted.mtime_ns == status.st_mtime_ns


def plan_shards(folder: Path, split: str, rows: np.ndarray, per_shard: int, work: Path) -> list[PlannedShard]:
    if not len(rows):
        return []
    pieces = np.array_split(rows, math.ceil(len(rows) / per_shard))
    return [
        PlannedShard(folder / f"{split}-{number:0{DIGITS}d}.tar", work / f"{split}-{number}", piece)
        for number, piece in enumerate(pieces)
    ]


def write_shards(plan: Plan, dataset: Dataset, shards: Sequence[PlannedShard], options: PackOptions) -> None:
    reader = Reader(dataset)
    pending = [shard for shard in shards if not shard.is_written()]

    def write(number: int) -> None:
        shard = pending[number]
        samples = plan.samples(reader, shard.rows, options.short_side)
        stamped, found = write_shard(shard.path, samples, options.block_maps)
        write_part(shard.part, stamped, found)

    if options.short_side and pending:
        import_module("swinvit.data.images.crops")  # once, and not in every worker
    if options.block_maps and pending:
        share_block_map_code(dataset.image_bytes / len(dataset))
    list(parallel_map(write, range(len(pending)), "Writing shards"))


def _write_classes(folder: Path, classes: list[str] | None) -> None:
    with pack_output(folder).replacing(CLASSES) as new:
        if classes:
            write_text(new / CLASSES, "".join(f"{name}\n" for name in classes))


def _write_timm_info(folder: Path, split: str, shards: list[PlannedShard]) -> None:
    names = [shard.path.name for shard in shards]
    lengths = [len(shard.rows) for shard in shards]
    described = {"name": split, "filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
    with pack_output(folder).replacing(TIMM_INFO) as new:
        write_json(new / TIMM_INFO, {"name": folder.name, "splits": {split: described}})


def finish_split(folder: Path, split: str, shards: list[PlannedShard], classes: list[str] | None) -> None:
    """Deletes the shards that are not planned, and writes the lists and the index."""
    present = set(folder.glob(f"{split}-{'[0-9]' * DIGITS}.tar"))
    for stale in present - {shard.path for shard in shards}:
        stale.unlink()
    if not shards:
        return
    _write_classes(folder, classes)
    _write_timm_info(folder, split, shards)
    written = [Shard(str(shard.path), shard.path.name) for shard in shards]
    merge_parts(written, [shard.part for shard in shards], folder / PACKED_INDEX, classes, Fields())
