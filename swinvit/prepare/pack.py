"""Writing any data set as globally shuffled, indexed shards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from swinvit.console import say
from swinvit.data.classes import check_range, read_classes
from swinvit.data.dataset import Dataset, Shard
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import describe
from swinvit.data.remote.download import PATIENCE_MINUTES
from swinvit.data.shards.index import INDEX, PARTS
from swinvit.data.shards.indexing import build_index, list_shards, scan_to_parts
from swinvit.data.shards.manifest import MANIFEST
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import part_head, write_part
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.seekable import copies_of, make_copies
from swinvit.data.shards.writer import write_shard
from swinvit.data.sources.layouts.by_name import TIMM_INFO, other_splits
from swinvit.data.sources.layouts.finding import find_layout
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.opening import open_source, require_shards
from swinvit.data.sources.source import PACKED_INDEX, PACKING, Source, is_packed
from swinvit.data.split_names import TEST, TRAIN, VAL
from swinvit.errors import UserError
from swinvit.files import digest, write_json, write_text
from swinvit.outputs import Output
from swinvit.partials import remove
from swinvit.prepare.pack_checks import require_intact, require_understood
from swinvit.prepare.pack_plan import PackOptions, Plan, hash_source, make_plan
from swinvit.prepare.pack_receipt import CLASSES, Receipt, is_read_in_place, pack_output, source_stamp
from swinvit.processes import ArrayTask, parallel_map

STAGES = ("scan", "merge", "hash", "write")
SHARD_NAMES = {TRAIN: "train", VAL: "validation", TEST: "test"}  # as timm calls them


def _copy_and_index(source: Source, work: Path, task: ArrayTask | None, patience_minutes: float) -> Dataset | None:
    """Returns None for an array's task, which only does its share of the scanning."""
    assert source.shards
    index = work / "source"
    copies = copies_of(source.shards, work / "sources", source.fields)
    paths = {copy.address: str(copy.path) for copy in copies}
    local = [paths.get(address, address) for address in source.shards]
    is_converted = all(address.partition("?")[0].lower().endswith(".parquet") for address in source.shards)
    fields = Fields() if is_converted else source.fields
    if not (index / MANIFEST).exists():
        own_copies = (task or ArrayTask()).share(copies)
        make_copies(own_copies, patience_minutes)
        if task:
            # No task waits for another, which may not even have started. So whoever makes a copy scans all of it,
            # on all of its cores, and only the tars that are read in place are shared out.
            copied = list_shards(local, only=[str(copy.path) for copy in own_copies])
            in_place = list_shards(local, only=[address for address in source.shards if address not in paths])
            Output(index, INDEX).reserve()
            scan_to_parts([*copied, *task.share(in_place)], index / PARTS, fields)
        else:
            build_index(local, index, fields)
    return None if task else open_source(replace(source, shards=local, fields=fields), index)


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
    noted, status = part_head(output.part).shard, output.shard.stat()
    return (noted.size, noted.mtime_ns) == (status.st_size, status.st_mtime_ns)


def _write_classes(folder: Path, classes: list[str] | None) -> None:
    with pack_output(folder).replacing(CLASSES) as new:
        if classes:
            write_text(new / CLASSES, "".join(f"{name}\n" for name in classes))


def _finish(folder: Path, split: str, outputs: list[_Output], classes: list[str] | None) -> None:
    for stale in set(folder.glob(f"{split}-{'[0-9]' * 5}.tar")) - {output.shard for output in outputs}:
        stale.unlink()
    if not outputs:
        return
    names, lengths = [output.shard.name for output in outputs], [len(output.rows) for output in outputs]
    described = {"name": split, "filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
    _write_classes(folder, classes)
    with pack_output(folder).replacing(TIMM_INFO) as new:
        write_json(new / TIMM_INFO, {"name": folder.name, "splits": {split: described}})
    shards = [Shard(str(output.shard), output.shard.name) for output in outputs]
    merge_parts(shards, [output.part for output in outputs], folder / PACKED_INDEX, classes, Fields())


def _work_folder(out: Path, stamp: str, source: Source) -> Path:
    """Named by the source's stamp, so that nothing that was done before the source changed is kept."""
    work = out / PACKING / digest(stamp, source.shards, source.fields.key())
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
        import_module("swinvit.data.images.crops")  # once, and not in every worker
    list(parallel_map(write, range(len(pending)), "Writing shards"))


@dataclass(frozen=True)
class _Packing:
    """One split on its way into one folder."""

    source: Source
    out: Path
    options: PackOptions
    patience_minutes: float
    others: dict[str, Source]  # the splits that go into subfolders, by role
    role: str = TRAIN
    classes: list[str] | None = None  # the training split's, by which another is numbered

    def _pack_others(self, classes: list[str] | None) -> None:
        """They keep every image. Only classes that the training split has lost are left out."""
        options = replace(self.options, holdout=0, merge_duplicates=False, exclude=None)
        for role, source in self.others.items():
            _Packing(source, self.out / role, options, self.patience_minutes, {}, role, classes).run()

    def _plan(self, dataset: Dataset, work: Path, stage: str | None, task: ArrayTask) -> Plan | None:
        options, classes = self.options, dataset.classes
        if options.classes:
            classes = classes or read_classes(Path(options.classes))
            check_range(dataset, len(classes), options.classes)
        needs_hashes = options.holdout or options.merge_duplicates
        hashes = hash_source(dataset, work, task if stage == "hash" else None) if needs_hashes else None
        return None if stage == "hash" else make_plan(dataset, classes, hashes, options, self.classes)

    def _conclude(self, plan: Plan, own: list[_Output], held_out: list[_Output]) -> None:
        """The folder counts as packed once it has its index, so that comes last."""
        if self.options.holdout:
            _finish(self.out / VAL, SHARD_NAMES[VAL], held_out, plan.classes)
        self._pack_others(plan.classes)
        _finish(self.out, SHARD_NAMES[self.role], own, plan.classes)
        remove(self.out / PACKING)
        held = f", and held out {len(plan.val):,} in {self.out / VAL}" if held_out else ""
        say(f"Packed {len(plan.train):,} images into {len(own):,} shards in {self.out}{held}.")

    def run(self, stage: str | None = None, task: ArrayTask = ArrayTask()) -> None:
        source, out, options = self.source, self.out, self.options
        _refuse_inside(source, out)
        require_shards(source)
        output = pack_output(out, [*self.others, *([VAL] if options.holdout else [])])
        receipt, in_place = Receipt(output, source, options), is_read_in_place(source)
        if in_place and stage == "scan":
            return
        dataset = open_source(source) if in_place else None
        stamp = source_stamp(source, dataset, self.patience_minutes)
        if is_packed(out):
            receipt.require_unchanged(stamp, dataset)
            if stage is None:
                self._pack_others(require_intact(out, options.holdout > 0).classes)
            remove(out / PACKING)
            return say(f"{out} is already packed.")

        output.reserve()
        if stage is None:
            output.clear_litter()
        work = _work_folder(out, stamp, source)
        with receipt.released_if_refused():
            dataset = dataset or _copy_and_index(source, work, task if stage == "scan" else None, self.patience_minutes)
            if dataset is None:
                return
            require_understood(source, dataset, options, self.role)
            plan = None if stage == "merge" else self._plan(dataset, work, stage, task)
        if plan is None:
            return
        own = _outputs(out, SHARD_NAMES[self.role], plan.train, plan.per_shard, work / receipt.lists)
        held_out = _outputs(out / VAL, SHARD_NAMES[VAL], plan.val, plan.per_shard, work / receipt.lists)
        _write_shards(plan, dataset, task.share(own + held_out), options.short_side)
        if stage is None:
            receipt.finish(stamp, dataset)
            self._conclude(plan, own, held_out)


def _splits_to_keep_apart(layout: Layout, source: Source, options: PackOptions) -> dict[str, Source]:
    others = {role: layout.splits[role] for role in (VAL, TEST) if layout.splits.get(role, source) is not source}
    if options.holdout and VAL in others:
        raise UserError(
            f"{others[VAL].name} is a validation split already. Leave out --holdout, or pack only {source.name}."
        )
    for left_out in other_splits(layout).values():
        if left_out is not source and left_out not in others.values():
            say(f"Left out: {left_out.name}, which is no labelled training, validation or test split.")
    return others


def pack(
    address: str,
    out: Path,
    options: PackOptions,
    stage: str | None = None,
    task: ArrayTask | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
) -> None:
    """Does whatever is still to do. With a `stage`, does only the `task`'s share of that one."""
    layout = find_layout(address, options.fields)
    source = layout.best_for(TRAIN, describe(address))
    others = _splits_to_keep_apart(layout, source, options)
    _Packing(source, out.absolute(), options, patience_minutes, others).run(stage, task or ArrayTask())
