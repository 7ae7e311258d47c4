"""Writing any data set as globally shuffled, indexed shards."""

from dataclasses import dataclass, replace
from pathlib import Path

from swinvit.console import say
from swinvit.data.classes import check_range, read_classes
from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import describe
from swinvit.data.remote.download import PATIENCE_MINUTES
from swinvit.data.shards.index import INDEX, PARTS
from swinvit.data.shards.indexing import build_index, list_shards, scan_to_parts
from swinvit.data.shards.manifest import MANIFEST
from swinvit.data.shards.seekable import copies_of, make_copies
from swinvit.data.sources.layouts.by_name import other_splits
from swinvit.data.sources.layouts.finding import find_layout
from swinvit.data.sources.layouts.layout import Layout
from swinvit.data.sources.opening import open_source, require_shards
from swinvit.data.sources.source import PACKING, Source, is_packed
from swinvit.data.split_names import TEST, TRAIN, VAL
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.outputs import Output
from swinvit.partials import remove
from swinvit.prepare.pack_checks import require_intact, require_understood
from swinvit.prepare.pack_plan import PackOptions, Plan, hash_source, make_plan
from swinvit.prepare.pack_receipt import Receipt, is_read_in_place, pack_output, source_stamp
from swinvit.prepare.pack_shards import PlannedShard, finish_split, plan_shards, write_shards
from swinvit.processes import ArrayTask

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
    if task:
        return None
    return open_source(replace(source, shards=local, fields=fields), index)


def _work_folder(out: Path, stamp: str, source: Source) -> Path:
    """Returns a folder named by the source's stamp, so that nothing that was done before the source changed is kept."""
    work = out / PACKING / digest(stamp, source.shards, source.fields.key())
    work.mkdir(parents=True, exist_ok=True)
    for other in work.parent.iterdir():
        if other.is_dir() and other != work:
            remove(other)
    return work


def _refuse_inside(source: Source, out: Path) -> None:
    if source.files and source.files.is_dir() and out.resolve().is_relative_to(source.files.resolve()):
        raise UserError(f"{out} lies inside the source {source.files}. Choose a folder outside it.")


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
        """The other splits keep every image. Only classes that the training split has lost are left out."""
        options = replace(self.options, holdout=0, merge_duplicates=False, exclude=None)
        for role, source in self.others.items():
            _Packing(source, self.out / role, options, self.patience_minutes, {}, role, classes).run()

    def _plan(self, dataset: Dataset, work: Path, stage: str | None, task: ArrayTask) -> Plan | None:
        """Returns None in the stage "hash", which ends before there is a plan."""
        options = self.options
        classes = dataset.classes
        if options.classes:
            classes = classes or read_classes(Path(options.classes))
            check_range(dataset, len(classes), options.classes)
        needs_hashes = options.holdout or options.merge_duplicates
        if stage == "hash":
            if needs_hashes:
                hash_source(dataset, work, task)
            return None
        hashes = hash_source(dataset, work, None) if needs_hashes else None
        return make_plan(dataset, classes, hashes, options, self.classes)

    def _conclude(self, plan: Plan, own: list[PlannedShard], held_out: list[PlannedShard]) -> None:
        """The folder counts as packed once it has its index, so that comes last."""
        if self.options.holdout:
            finish_split(self.out / VAL, SHARD_NAMES[VAL], held_out, plan.classes)
        self._pack_others(plan.classes)
        finish_split(self.out, SHARD_NAMES[self.role], own, plan.classes)
        remove(self.out / PACKING)
        held = f", and held out {len(plan.val):,} in {self.out / VAL}" if held_out else ""
        say(f"Packed {len(plan.train):,} images into {len(own):,} shards in {self.out}{held}.")

    def run(self, stage: str | None = None, task: ArrayTask = ArrayTask()) -> None:
        source = self.source
        out = self.out
        options = self.options
        _refuse_inside(source, out)
        require_shards(source)
        inner_splits = list(self.others)
        if options.holdout:
            inner_splits.append(VAL)
        output = pack_output(out, inner_splits)
        receipt = Receipt(output, source, options)
        in_place = is_read_in_place(source)
        if in_place and stage == "scan":
            return
        dataset = open_source(source) if in_place else None
        stamp = source_stamp(source, dataset, self.patience_minutes)
        if is_packed(out):
            receipt.require_unchanged(stamp, dataset)
            if stage is None:
                packed = require_intact(out, with_holdout=options.holdout > 0)
                self._pack_others(packed.classes)
            remove(out / PACKING)
            say(f"{out} is already packed.")
            return

        output.reserve()
        if stage is None:
            output.clear_litter()
        work = _work_folder(out, stamp, source)
        with receipt.released_if_refused():
            scan_task = task if stage == "scan" else None
            dataset = dataset or _copy_and_index(source, work, scan_task, self.patience_minutes)
            if dataset is None:
                return
            require_understood(source, dataset, options, self.role)
            if stage == "merge":
                return
            plan = self._plan(dataset, work, stage, task)
        if plan is None:
            return
        own = plan_shards(out, SHARD_NAMES[self.role], plan.train, plan.per_shard, work / receipt.lists)
        held_out = plan_shards(out / VAL, SHARD_NAMES[VAL], plan.val, plan.per_shard, work / receipt.lists)
        write_shards(plan, dataset, task.share(own + held_out), options)
        if stage is None:
            receipt.finish(stamp, dataset)
            self._conclude(plan, own, held_out)


def _splits_to_keep_apart(layout: Layout, source: Source, options: PackOptions) -> dict[str, Source]:
    others = {}
    for role in (VAL, TEST):
        if role in layout.splits and layout.splits[role] is not source:
            others[role] = layout.splits[role]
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
    packing = _Packing(source, out.absolute(), options, patience_minutes, others)
    packing.run(stage, task or ArrayTask())
