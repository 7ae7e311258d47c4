"""What `pack` checks of its source before it writes, and of a folder that it has already written."""

from pathlib import Path

from swinvit.data.dataset import Dataset
from swinvit.data.fields import Fields, like_captions, like_labels, option_for
from swinvit.data.shards.contents import contents_of
from swinvit.data.shards.indexing import scan
from swinvit.data.shards.manifest import fields_of
from swinvit.data.sources.opening import existing_index, open_source
from swinvit.data.sources.source import Source, source_at
from swinvit.data.sources.understanding import announce, require_no_doubt, require_real_classes
from swinvit.data.split_names import TRAIN, VAL
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.prepare.pack_plan import PackOptions


def _refuse_dropping(dataset: Dataset, kind: str, candidates: list[str]) -> None:
    if candidates:
        raise UserError(
            f"Each of the fields {', '.join(candidates)} of {dataset.name} could be the {kind}. Name one with "
            f"{option_for(kind)}, or give `none` there to pack without."
        )


def _refuse_an_index_that_missed_fields(source: Source, dataset: Dataset) -> None:
    index = existing_index(source)
    if source.shards and index and fields_of(index).usual_names_only:
        first = dataset.shards[0]
        _, found = scan(first, source.fields)
        if found.digest != first.digest:
            raise UserError(
                f"The index of {source.name} lacks its labels or captions. Run `swinvit index` on it again."
            )


def require_understood(source: Source, dataset: Dataset, options: PackOptions, role: str) -> None:
    announce(dataset, "Packing")
    require_no_doubt(dataset)
    _refuse_an_index_that_missed_fields(source, dataset)
    if dataset.unlabelled and not options.label_field:
        _refuse_dropping(dataset, "label", like_labels(dataset.unused_fields))
    if dataset.captions is None and not options.caption_field:
        _refuse_dropping(dataset, "caption", like_captions(dataset.unused_fields))
    if role == TRAIN and not dataset.unlabelled:
        remedy = "\nIf they are right, list the classes in a file and pass --classes. `--label-field none` drops them."
        require_real_classes(dataset, are_known=bool(options.classes), remedy=remedy)


def require_intact(folder: Path, with_holdout: bool) -> Dataset:
    """Returns the pack, whose shards are read only if their times have changed."""
    if with_holdout and (folder / VAL).exists():
        require_intact(folder / VAL, with_holdout=False)
    try:
        packed = open_source(source_at(folder, Fields()))
        written = [shard.images for shard in packed.shards]
        if all(written) and contents_of(packed) != digest(written):
            raise UserError("Its images have changed.")
    except UserError as error:
        raise UserError(f"{folder} is no longer as it was packed. Delete it and pack again. {error}") from None
    return packed
