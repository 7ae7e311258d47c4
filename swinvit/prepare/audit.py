"""Reading all of a data set before a run does: what it holds, how it mixes, and what is damaged."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from swinvit.data.classes import class_lists_beside, release_of
from swinvit.data.dataset import Dataset, Shard, blocks
from swinvit.data.fields import Fields
from swinvit.data.images.decode import BadImage, describe, values_if_deep
from swinvit.data.images.deep import own_range, suggested_range
from swinvit.data.sampling.class_balance import measure_mixing
from swinvit.data.sampling.order import Order
from swinvit.data.sampling.selection import usable_rows
from swinvit.data.shards.index import read_index
from swinvit.data.shards.indexing import list_shards, scan
from swinvit.data.shards.manifest import fields_of
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import write_part
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.tar import DamagedShard
from swinvit.data.sources.layouts.finding import find_source
from swinvit.data.sources.opening import as_tars, existing_index, open_source
from swinvit.data.sources.source import Source
from swinvit.data.split_names import TRAIN
from swinvit.errors import UserError
from swinvit.partials import scratch_folder
from swinvit.prepare.contact_sheet import sheet_output, write_contact_sheet
from swinvit.processes import parallel_map
from swinvit.recipe.schema import Data, Recipe

DECODED_AT_ONCE = 256
MIN_STEPS_AN_EPOCH = 8  # with fewer, a batch would be most of the data whatever its order
PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}

Facts = dict[str, object]  # as they are printed


class Fault(TypedDict):
    """Damage, and as much as is known of where it is."""

    shard: NotRequired[str]
    offset: NotRequired[int]
    file: NotRequired[str]
    key: NotRequired[str]
    fault: str


def _shard_fault(shard: str, error: UserError) -> Fault:
    if isinstance(error, DamagedShard):
        return {"shard": shard, "offset": error.offset, "fault": error.fault}
    return {"shard": shard, "fault": str(error)}


def _sound_shards(source: Source, work: Path) -> tuple[Dataset | None, list[Fault]]:
    """Scans every shard afresh, and indexes those that are whole."""
    index = existing_index(source)
    fields = source.fields
    classes = None
    if index:
        known = read_index(index, source.name, source.shards, check=True)
        shards = known.shards
        fields = fields_of(index)
        class_lists = class_lists_beside([shard.address for shard in shards])
        if len(set(map(str, class_lists))) <= 1:  # several lists are joined by name instead
            classes = known.classes
    else:
        assert source.shards
        shards = list_shards(source.shards)

    def check(number: int) -> Fault | None:
        shard: Shard = shards[number]
        try:
            stamped, found = scan(shard, fields)
        except UserError as error:
            return _shard_fault(shard.name, error)
        write_part(work / str(number), stamped, found)
        if shard.digest and found.digest != shard.digest:
            return {"shard": shard.name, "fault": "it has changed since it was indexed"}
        return None

    faults = [fault for fault in parallel_map(check, range(len(shards)), "Scanning shards") if fault]
    sound = [number for number in range(len(shards)) if (work / str(number)).exists()]
    if not sound:
        return None, faults
    sound_shards = [shards[number] for number in sound]
    parts = [work / str(number) for number in sound]
    merge_parts(sound_shards, parts, work / "index", classes, fields)
    dataset = read_index(work / "index", source.name, [shard.address for shard in sound_shards])
    if source.relabel:
        dataset = source.relabel(dataset)
    return dataset, faults


@dataclass
class _Seen:
    """A tally of decoded images."""

    formats: Counter[str] = field(default_factory=Counter)
    short_sides: Counter[int] = field(default_factory=Counter)
    deep: int = 0
    lowest: float = np.inf  # of the values in images of more than 8 bits
    highest: float = -np.inf
    faults: list[Fault] = field(default_factory=list)

    def add_image(self, data: bytes) -> None:
        kind, height, width = describe(data)
        self.formats[kind] += 1
        self.short_sides[min(height, width)] += 1
        if (values := values_if_deep(data)) is not None:
            lowest, highest = own_range(values)
            self.add(_Seen(deep=1, lowest=lowest, highest=highest))

    def add(self, other: "_Seen") -> None:
        self.formats += other.formats
        self.short_sides += other.short_sides
        self.deep += other.deep
        self.lowest = min(self.lowest, other.lowest)
        self.highest = max(self.highest, other.highest)
        self.faults += other.faults

    def facts(self) -> Facts:
        sides = _percentiles(list(self.short_sides), list(self.short_sides.values()))
        facts: Facts = {"formats": dict(self.formats), "short_side": sides}
        if self.deep:
            setting = f"data.value_range={suggested_range(self.lowest, self.highest)}"
            facts["deep_images"] = {"count": self.deep, "lowest": self.lowest, "highest": self.highest, "set": setting}
        return facts


def _image_fault(dataset: Dataset, row: int, error: BadImage) -> Fault:
    if not dataset.shards:
        return {"file": dataset.where(row), "key": dataset.keys[row], "fault": str(error)}
    shard = dataset.shards[dataset.shard_of(row)]
    offset = int(dataset.samples["offset"][row])
    return {"shard": shard.name, "offset": offset, "key": dataset.keys[row], "fault": str(error)}


def _decode_all(dataset: Dataset) -> _Seen:
    reader = Reader(dataset)

    def decode_block(block: slice) -> _Seen:
        seen = _Seen()
        for row, data in enumerate(reader.read(np.arange(block.start, block.stop)), block.start):
            try:
                seen.add_image(data)
            except BadImage as error:
                seen.faults.append(_image_fault(dataset, row, error))
        return seen

    total = _Seen()
    for seen in parallel_map(decode_block, list(blocks(len(dataset), DECODED_AT_ONCE)), "Decoding images"):
        total.add(seen)
    return total


def _percentiles(values: Sequence[int] | np.ndarray, weights: Sequence[int] | None = None) -> dict[str, int] | None:
    if not len(values):
        return None
    found = np.percentile(values, list(PERCENTILES.values()), weights=weights, method="inverted_cdf")
    return dict(zip(PERCENTILES, map(int, found)))


def _classes(dataset: Dataset, batch_size: int) -> Facts:
    rows = usable_rows(dataset)
    if dataset.unlabelled or not len(rows):
        return {}
    counts = np.pad(dataset.class_counts, (0, len(dataset.class_names) - len(dataset.class_counts)))
    batch_size = min(batch_size, max(1, len(rows) // MIN_STEPS_AN_EPOCH))
    selected = rows.astype(np.uint32) if dataset.skipped else None
    defaults = Data()
    order = Order(dataset, selected, batch_size, 0, defaults.lanes, defaults.window_mb)
    mixing = measure_mixing(dataset, order)
    fault = mixing.fault(mixes=True) if dataset.shards else None
    return {
        "classes": len(counts),
        "release": release_of(dataset),
        "empty_classes": int((counts == 0).sum()),
        "images_per_class": _percentiles(counts),
        "multi_label_samples": len(np.unique(dataset.extra_labels[:, 0])),
        "mixing": {
            "batch_size": batch_size,
            "classes_in_a_batch": round(mixing.in_a_batch, 1),
            "if_uniform": round(mixing.in_a_uniform_batch, 1),
            "verdict": f"{fault}; shuffle with `swinvit pack`" if fault else "good",
        },
    }


def audit_data(address: str, batch_size: int, fields: Fields, sheet: Path, recipe: Recipe) -> Facts:
    output = sheet_output(sheet)
    source = find_source(address, TRAIN, fields)
    with scratch_folder(Path(tempfile.gettempdir())) as work:
        if source.shards or source.index:
            dataset, faults = _sound_shards(as_tars(source), work)
        else:
            dataset = open_source(source)
            faults = []
        if dataset is None:
            return {"data": source.name, "samples": 0, "damage": faults}
        seen = _decode_all(dataset)
        value_range = recipe.data.value_range
        if not value_range and seen.deep:
            value_range = seen.lowest, seen.highest
        return {
            "data": source.name,
            "samples": len(dataset),
            "shards": len(dataset.shards),
            "gigabytes": dataset.image_bytes / 1e9,
            "unlabelled": dataset.unlabelled,
            "skipped": dataset.skipped,
            "unused_fields": dataset.unused_fields,
            "other_files": dataset.other_files,
            "doubt": dataset.doubt,
            **_classes(dataset, batch_size),
            **seen.facts(),
            "contact_sheet": write_contact_sheet(dataset, recipe, value_range, output, sheet),
            "damage": faults + seen.faults,
        }
