"""Writing any data set as globally shuffled, indexed shards."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.data.addresses import shard_name
from swinvit.data.classes import check_range, classes_beside, read_classes
from swinvit.data.corpus import HOLDOUT
from swinvit.data.dataset import Dataset, Shard
from swinvit.data.download import PATIENCE_MINUTES
from swinvit.data.index import INDEX, MANIFEST, PARTS, merge_parts, part_head, write_part
from swinvit.data.indexing import build_index, list_shards, scan_to_parts
from swinvit.data.pack_plan import PackOptions, Plan, hash_source, make_plan
from swinvit.data.pack_receipt import LISTS, Receipt, is_read_in_place, pack_output, source_stamp
from swinvit.data.reader import Reader
from swinvit.data.seekable import make_copy, needs_copy
from swinvit.data.shard_writer import write_shard
from swinvit.data.sources import PACKED_INDEX, PACKING, Source, find_source, is_packed, open_source
from swinvit.errors import UserError
from swinvit.files import write_json, write_text
from swinvit.outputs import Output
from swinvit.partials import remove
from swinvit.processes import ArrayTask, parallel_map

STAGES = ("scan", "merge", "hash", "write")


def _make_copies(copies: Sequence[tuple[str, str]], patience_minutes: float) -> None:
    def copy(pair: tuple[str, str]) -> None:
        address, path = pair
        make_copy(address, Path(path), patience_minutes)

    list(parallel_map(copy, copies, "Fetching and decompressing"))


def _copy_and_index(source: Source, work: Path, task: ArrayTask | None, patience_minutes: float) -> Dataset | None:
    """Returns None for an array's task, which only does its share of the scanning."""
    assert source.shards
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
            Output(index, INDEX).reserve()
            scan_to_parts([*copied, *task.share(in_place)], index / PARTS, source.label_field)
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


def _is_written(output: _Output) -> bool:
    """A run on an earlier state of the source may have left another shard under its name."""
    if not (output.part.exists() and output.shard.exists()):
        return False
    noted, status = part_head(output.part)["shard"], output.shard.stat()
    return (noted["size"], noted["mtime_ns"]) == (status.st_size, status.st_mtime_ns)


def _finish(folder: Path, split: str, outputs: list[_Output], classes: list[str] | None) -> None:
    for stale in set(folder.glob(f"{split}-{'[0-9]' * 5}.tar")) - {output.shard for output in outputs}:
        stale.unlink()
    if not outputs:
        return
    names, lengths = [output.shard.name for output in outputs], [len(output.rows) for output in outputs]
    described = {"name": split, "filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
    with pack_output(folder).replacing(*LISTS) as new:
        if classes:
            write_text(new / "classes.txt", "".join(f"{name}\n" for name in classes))
        write_json(new / "_info.json", {"name": folder.name, "splits": {split: described}})  # timm reads this
    shards = [Shard(str(output.shard), output.shard.name) for output in outputs]
    merge_parts(shards, [output.part for output in outputs], folder / PACKED_INDEX, classes, None)


def _work_folder(out: Path, stamp: str) -> Path:
    """Named by the source's stamp, so that nothing that was done before the source changed is kept."""
    work = out / PACKING / stamp
    work.mkdir(parents=True, exist_ok=True)
    for other in work.parent.iterdir():
        if other.is_dir() and other != work:
            remove(other)
    return work


def _refuse_inside(source: Source, out: Path) -> None:
    if source.files and source.files.is_dir() and out.resolve().is_relative_to(source.files.resolve()):
        raise UserError(f"{out} lies inside the source {source.files}. Choose a folder outside it.")


def _write_shards(plan: Plan, dataset: Dataset, outputs: Sequence[_Output], short_side: int | None) -> None:
    reader, pending = Reader(dataset), [output for output in outputs if not _is_written(output)]

    def write(number: int) -> None:
        output = pending[number]
        write_part(output.part, *write_shard(output.shard, plan.samples(reader, output.rows, short_side)))

    if short_side and pending:
        import_module("swinvit.data.crops")  # once, and not in every worker
    list(parallel_map(write, range(len(pending)), "Writing shards"))


def pack(
    address: str,
    out: Path,
    options: PackOptions,
    stage: str | None = None,
    task: ArrayTask | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> None:
    """Does whatever is still to do. With a `stage`, does only the `task`'s share of that one."""
    out, source, task = out.absolute(), find_source(address, label_field=options.label_field), task or ArrayTask()
    _refuse_inside(source, out)
    output = pack_output(out, with_holdout=options.holdout > 0)
    receipt, in_place = Receipt(output, source, options), is_read_in_place(source)
    if in_place and stage == "scan":
        return None
    dataset = open_source(source) if in_place else None
    stamp = source_stamp(source, dataset, patience_minutes)
    if is_packed(out):
        receipt.require_unchanged(stamp, dataset)
        remove(out / PACKING)
        return say(f"{out} is already packed.")

    output.reserve()
    if stage is None:
        output.clear_litter()
    work = _work_folder(out, stamp)
    dataset = dataset or _copy_and_index(source, work, task if stage == "scan" else None, patience_minutes)
    if dataset is None or stage == "merge":
        return None
    classes = dataset.classes
    if options.classes:
        classes = classes or read_classes(Path(options.classes))
        check_range(dataset, len(classes), options.classes)
    hashed = options.holdout or options.merge_duplicates
    hashes = hash_source(dataset, work, task if stage == "hash" else None) if hashed else None
    if stage == "hash":
        return None

    plan = make_plan(dataset, classes, hashes, options)
    train = _outputs(out, "train", plan.train, plan.per_shard, work / receipt.lists)
    val = _outputs(out / HOLDOUT, "validation", plan.val, plan.per_shard, work / receipt.lists)
    _write_shards(plan, dataset, task.share(train + val), options.short_side)
    if stage is None:
        receipt.finish(stamp, dataset)
        if options.holdout:
            _finish(out / HOLDOUT, "validation", val, plan.classes)
        _finish(out, "train", train, plan.classes)
        remove(out / PACKING)
        held = f", and held out {len(plan.val):,} in {out / HOLDOUT}" if val else ""
        say(f"Packed {len(plan.train):,} images into {len(train):,} shards in {out}{held}.")
    return None
