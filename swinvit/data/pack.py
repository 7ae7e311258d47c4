"""Writing any data set as globally shuffled, indexed shards."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.data.addresses import is_remote, shard_name
from swinvit.data.classes import check_range, read_classes
from swinvit.data.corpus import HOLDOUT
from swinvit.data.dataset import Dataset, Shard
from swinvit.data.download import PATIENCE_MINUTES
from swinvit.data.index import MANIFEST, merge_parts, write_part
from swinvit.data.indexing import build_index, classes_beside, list_shards, scan_to_parts
from swinvit.data.pack_plan import PackOptions, hash_images, make_plan
from swinvit.data.reader import Reader
from swinvit.data.seekable import make_copy, needs_copy
from swinvit.data.shard_writer import write_shard
from swinvit.data.sources import PACKED_INDEX, PACKING, Source, existing_index, find_source, open_source
from swinvit.disks import writing
from swinvit.errors import UserError
from swinvit.files import digest, locked, read_json, remove, remove_partials, write_json, write_text
from swinvit.processes import ArrayTask, parallel_map

RECEIPT = "pack.json"
STAGES = ("scan", "merge", "hash", "write")


def _make_copies(copies: Sequence[tuple[str, str]], patience_minutes: float) -> None:
    def copy(pair: tuple[str, str]) -> None:
        address, path = pair
        make_copy(address, Path(path), patience_minutes)

    list(parallel_map(copy, copies, "Fetching and decompressing"))


def _open(source: Source, work: Path, task: ArrayTask | None, patience_minutes: float) -> Dataset | None:
    """The source with an index, or None for an array's task, which only does its share of the scanning."""
    if not source.shards or (existing_index(source) and not is_remote(source.shards[0])):
        return None if task else open_source(source)
    index = work / "source"
    copies = {
        address: str(work / "sources" / str(number) / shard_name(address))
        for number, address in enumerate(source.shards)
        if needs_copy(address)
    }
    local = [copies.get(address, address) for address in source.shards]
    if not (index / MANIFEST).exists():
        own_copies = (task or ArrayTask()).share(list(copies.items()))
        _make_copies(own_copies, patience_minutes)
        if task:
            # No task waits for another, which may not even have started. So whoever makes a copy scans all of it,
            # on all of its cores, and only the tars that are read in place are shared out.
            copied = list_shards(local, only=[path for _, path in own_copies])
            in_place = list_shards(local, only=[address for address in source.shards if address not in copies])
            scan_to_parts([*copied, *task.share(in_place)], index, source.label_field)
        else:
            build_index(local, index, source.label_field, classes_beside(source.shards[0]))
    return None if task else open_source(Source(source.name, shards=local), index)


@dataclass(frozen=True)
class _Output:
    shard: Path
    part: Path
    rows: np.ndarray


def _outputs(folder: Path, split: str, rows: np.ndarray, per_shard: int, work: Path) -> list[_Output]:
    pieces = np.array_split(rows, -(-len(rows) // per_shard)) if len(rows) else []
    return [_Output(folder / f"{split}-{n:05d}.tar", work / f"{split}-{n}", piece) for n, piece in enumerate(pieces)]


def _finish(folder: Path, split: str, outputs: list[_Output], classes: list[str] | None) -> None:
    remove_partials(folder)
    if classes:
        write_text(folder / "classes.txt", "".join(f"{name}\n" for name in classes))
    names, lengths = [output.shard.name for output in outputs], [len(output.rows) for output in outputs]
    described = {"name": split, "filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
    write_json(folder / "_info.json", {"name": folder.name, "splits": {split: described}})  # timm reads this
    shards = [Shard(str(output.shard), output.shard.name) for output in outputs]
    merge_parts(shards, [output.part for output in outputs], folder / PACKED_INDEX, classes, None)


def _claim(out: Path, request: dict[str, object]) -> None:
    """Marks `out` as this request's, unless it holds anything else."""
    receipt = out / RECEIPT
    if not receipt.exists():
        occupied = out.is_file() or (out.exists() and any(not name.startswith(".") for name in os.listdir(out)))
        if occupied and not receipt.exists():  # another task of the array may have just written it
            raise UserError(f"{out} is not empty. Choose a new folder.")
        with writing(receipt), locked(out / PACKING / "claim.lock"):
            if not receipt.exists():
                write_json(receipt, {"version": 1, "request": request})
    if (found := read_json(receipt, 1)["request"]) != request:
        changed = ", ".join(name for name in request if found.get(name) != request[name])
        raise UserError(f"{out} was packed with another {changed}. Choose a new folder, or delete it.")


def _contents(source: Source, opened: Dataset | None = None) -> str:
    """Changes when images are added, removed or relabelled, and needs no scan of the shards."""
    if source.shards:
        return digest([Path(shard).stat().st_size for shard in source.shards if not is_remote(shard)])
    return (open_source(source) if opened is None else opened).fingerprint


def pack(
    address: str,
    out: Path,
    options: PackOptions,
    stage: str | None = None,
    task: ArrayTask | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> None:
    """Does whatever is still to do. With a `stage`, does only the `task`'s share of that one."""
    out, source = out.absolute(), find_source(address, label_field=options.label_field)
    if source.files and source.files.is_dir() and out.is_relative_to(source.files):
        raise UserError(f"{out} lies inside the source {source.files}. Choose a folder outside it.")
    work, task = out / PACKING, task or ArrayTask()
    _claim(out, asdict(options) | {"source": digest(source.shards or str(source.index or source.files))})
    receipt = read_json(out / RECEIPT, 1)
    if (out / PACKED_INDEX).exists():
        if (packed := receipt.get("contents")) and packed != _contents(source):
            raise UserError(f"{source.name} has changed since it was packed into {out}. Pack it into a new folder.")
        remove(work)
        return say(f"{out} is already packed.")
    work.mkdir(exist_ok=True)
    dataset = _open(source, work, task if stage == "scan" else None, patience_minutes)
    if dataset is None or stage == "merge":
        return None
    classes = dataset.classes
    if options.classes:
        classes = classes or read_classes(Path(options.classes))
        check_range(dataset, len(classes), options.classes)
    # Under the source's fingerprint, so that nothing written before the source changed is kept.
    work = work / dataset.fingerprint
    hashed = options.holdout or options.merge_duplicates
    hashes = hash_images(dataset, work, task if stage == "hash" else None) if hashed else None
    if stage == "hash":
        return None

    plan = make_plan(dataset, classes, hashes, options)
    train = _outputs(out, "train", plan.train, plan.per_shard, work)
    val = _outputs(out / HOLDOUT, "validation", plan.val, plan.per_shard, work)
    reader, outputs = Reader(dataset), train + val

    def write(number: int) -> None:
        output = outputs[number]
        write_part(output.part, *write_shard(output.shard, plan.samples(reader, output.rows, options.short_side)))

    pending = [
        n for n in task.share(range(len(outputs))) if not (outputs[n].part.exists() and outputs[n].shard.exists())
    ]
    if options.short_side and pending:
        import_module("swinvit.data.crops")  # once, and not in every worker
    list(parallel_map(write, pending, "Writing shards"))
    if stage is None:
        for stale in {*out.glob("*.tar"), *out.glob(f"{HOLDOUT}/*.tar")} - {output.shard for output in outputs}:
            stale.unlink()
        write_json(out / RECEIPT, receipt | {"contents": _contents(source, dataset)})
        if val:
            _finish(out / HOLDOUT, "validation", val, plan.classes)
        _finish(out, "train", train, plan.classes)
        remove(out / PACKING)
        held = f", and held out {len(plan.val):,} in {out / HOLDOUT}" if val else ""
        say(f"Packed {len(plan.train):,} images into {len(train):,} shards in {out}{held}.")
    return None
