"""Reading all of a data set before a run does: what it holds, how it mixes, and what is damaged."""

import glob
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from swinvit.data.augment import augment
from swinvit.data.classes import classes_beside, release_of
from swinvit.data.crops import CROP_DRAWS, training_crop
from swinvit.data.dataset import Dataset, Shard, blocks
from swinvit.data.decode import BadImage, decodes, describe
from swinvit.data.index import MANIFEST, merge_parts, read_index, write_part
from swinvit.data.indexing import list_shards, scan
from swinvit.data.mixing import measure_mixing
from swinvit.data.order import Order
from swinvit.data.randomness import key, uniform
from swinvit.data.reader import Reader
from swinvit.data.selection import usable_rows
from swinvit.data.sources import Source, existing_index, find_source, open_source
from swinvit.data.tar import DamagedShard
from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.outputs import Format, Output
from swinvit.partials import scratch_folder
from swinvit.processes import parallel_map
from swinvit.recipe.schema import Data, Recipe

SHEET_COLUMNS, SHEET_ROWS, SHEET_PIXELS = 8, 6, 128
Fault = dict[str, Any]


def _fault(shard: str, error: UserError) -> Fault:
    if isinstance(error, DamagedShard):
        return {"shard": shard, "offset": error.offset, "fault": error.fault}
    return {"shard": shard, "fault": str(error)}


def _sound_shards(source: Source, work: Path) -> tuple[Dataset | None, list[Fault]]:
    """Scans every shard afresh, and indexes those that are whole."""
    index, label_field = existing_index(source), source.label_field
    if index:
        known = read_index(index, source.name, source.shards, check=True)
        shards, classes, label_field = known.shards, known.classes, read_json(index / MANIFEST)["label_field"]
    else:
        assert source.shards
        shards, classes = list_shards(source.shards), classes_beside(source.shards[0])

    def check(number: int) -> Fault | None:
        shard: Shard = shards[number]
        try:
            stamped, found = scan(shard, label_field)
        except UserError as error:
            return _fault(shard.name, error)
        write_part(work / str(number), stamped, found)
        changed = shard.digest and found.digest != shard.digest
        return {"shard": shard.name, "fault": "it has changed since it was indexed"} if changed else None

    faults = [fault for fault in parallel_map(check, range(len(shards)), "Scanning shards") if fault]
    sound = [number for number in range(len(shards)) if (work / str(number)).exists()]
    if not sound:
        return None, faults
    merge_parts([shards[n] for n in sound], [work / str(n) for n in sound], work / "index", classes, label_field)
    return read_index(work / "index", source.name, [shards[n].address for n in sound]), faults


def _decode_all(dataset: Dataset) -> tuple[dict[str, Any], list[Fault]]:
    reader = Reader(dataset)

    def decode_block(block: slice) -> tuple[Counter[str], Counter[int], list[Fault]]:
        formats, sides, faults = Counter[str](), Counter[int](), []
        for row, data in enumerate(reader.read(np.arange(block.start, block.stop)), block.start):
            try:
                kind, height, width = describe(data)
                formats[kind] += 1
                sides[min(height, width)] += 1
            except BadImage as error:
                place: Fault = {"file": dataset.where(row)}
                if dataset.shards:
                    place = {
                        "shard": dataset.shards[dataset.shard_of(row)].name,
                        "offset": int(dataset.samples["offset"][row]),
                    }
                faults.append(place | {"key": dataset.keys[row], "fault": str(error)})
        return formats, sides, faults

    formats, sides, faults = Counter[str](), Counter[int](), list[Fault]()
    for found in parallel_map(decode_block, list(blocks(len(dataset), 256)), "Decoding images"):
        formats, sides, faults = formats + found[0], sides + found[1], faults + found[2]
    return {"formats": dict(formats), "short_side": _spread(list(sides), list(sides.values()))}, faults


def _spread(values: Any, weights: Any = None) -> dict[str, int] | None:
    points = {"min": 0, "p10": 10, "median": 50, "p90": 90, "max": 100}
    if not len(values):
        return None
    found = np.percentile(values, list(points.values()), weights=weights, method="inverted_cdf")
    return dict(zip(points, map(int, found)))


def _sheet_output(path: Path) -> Output:
    def recognise(folder: Path) -> list[str]:
        with Image.open(path) as image:
            size = SHEET_COLUMNS * SHEET_PIXELS, SHEET_ROWS * SHEET_PIXELS
            is_sheet = (image.format, image.mode, image.size, image.info) == ("PNG", "RGB", size, {})
        return [path.name] if is_sheet else []

    return Output(path.parent, Format("contact sheet", (glob.escape(path.name),), recognise=recognise))


def _contact_sheet(dataset: Dataset, recipe: Recipe, output: Output, path: Path) -> str | None:
    count = SHEET_COLUMNS * SHEET_ROWS
    rows = np.unique((uniform(key(0, "sheet"), [0], 2 * count)[0] * len(dataset)).astype(int))
    if not (images := [data for data in Reader(dataset).read(rows) if decodes(data)]):
        return None
    draws = uniform(key(0, "crop"), range(count), CROP_DRAWS).tolist()
    crops = [training_crop(images[i * 37 % len(images)], recipe.augment, draws[i], SHEET_PIXELS) for i in range(count)]
    images_shown = torch.empty(count, 3, SHEET_PIXELS, SHEET_PIXELS)
    augment(torch.from_numpy(np.ascontiguousarray(crops)), images_shown, recipe, 0, range(count), 1.0)
    shown = images_shown.permute(0, 2, 3, 1).numpy()
    pixels = ((shown * recipe.data.std + recipe.data.mean) * 255).round().clip(0, 255).astype(np.uint8)
    grid = pixels.reshape(SHEET_ROWS, SHEET_COLUMNS, *pixels.shape[1:]).swapaxes(1, 2)
    with output.replacing() as new:
        Image.fromarray(grid.reshape(SHEET_ROWS * SHEET_PIXELS, -1, 3)).save(new / path.name, "PNG")
    return str(path)


def _classes(dataset: Dataset, batch_size: int) -> dict[str, Any]:
    rows = usable_rows(dataset)
    if dataset.unlabelled or not len(rows):
        return {}
    counts = np.pad(dataset.class_counts, (0, len(dataset.class_names) - len(dataset.class_counts)))
    # At least eight steps an epoch, or a batch would be most of the data whatever its order.
    batch_size, defaults = min(batch_size, max(1, len(rows) // 8)), Data()
    order = Order(
        dataset, rows.astype(np.uint32) if dataset.skipped else None, batch_size, 0, defaults.lanes, defaults.window_mb
    )
    mixing = measure_mixing(dataset, order)
    fault = dataset.shards and mixing.fault(mixes=True)
    return {
        "classes": len(counts),
        "release": release_of(dataset),
        "empty_classes": int((counts == 0).sum()),
        "images_per_class": _spread(counts),
        "multi_label_samples": len(np.unique(dataset.extra_labels[:, 0])),
        "mixing": {
            "batch_size": batch_size,
            "classes_in_a_batch": round(mixing.in_a_batch, 1),
            "if_uniform": round(mixing.in_a_uniform_batch, 1),
            "verdict": f"{fault}; shuffle with `swinvit pack`" if fault else "good",
        },
    }


def audit_data(address: str, batch_size: int, label_field: str | None, sheet: Path, recipe: Recipe) -> dict[str, Any]:
    output, source = _sheet_output(sheet), find_source(address, label_field=label_field)
    with scratch_folder(Path(tempfile.gettempdir())) as work:
        dataset, faults = (open_source(source), []) if source.files else _sound_shards(source, work)
        if dataset is None:
            return {"data": source.name, "samples": 0, "damage": faults}
        images, undecodable = _decode_all(dataset)
        return {
            "data": source.name,
            "samples": len(dataset),
            "shards": len(dataset.shards),
            "gigabytes": dataset.image_bytes / 1e9,
            "unlabelled": dataset.unlabelled,
            "skipped": dataset.skipped,
            **_classes(dataset, batch_size),
            **images,
            "contact_sheet": _contact_sheet(dataset, recipe, output, sheet),
            "damage": faults + undecodable,
        }
