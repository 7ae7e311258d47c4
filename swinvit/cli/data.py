"""pack, index, audit and dedup."""

from pathlib import Path
from typing import Annotated, Any

import typer

from swinvit.cli.common import CaptionField, Data, ImageField, Json, LabelField, Overrides, Part, show, table
from swinvit.console import say
from swinvit.errors import UserError, nearest

commands = typer.Typer()
ClassList = Annotated[Path | None, typer.Option(help="Names for numbered labels, one a line, in order.")]
Patience = Annotated[
    float | None,
    typer.Option(min=0, help="How long to wait for remote shards during an outage; 10 if not given."),
]


def _patience_or_default(patience_minutes: float | None) -> float:
    from swinvit.data.remote.download import PATIENCE_MINUTES

    return PATIENCE_MINUTES if patience_minutes is None else patience_minutes


@commands.command()
def pack(
    source: Annotated[str, typer.Argument(help="Class folders, tars, shards, parquet files, or a path,label list.")],
    out: Path,
    short_side: Annotated[int | None, typer.Option(min=1, help="Shrink larger images to this shorter side.")] = None,
    holdout: Annotated[int, typer.Option(min=0, help="Images a class for OUT/val, up to half of the class.")] = 0,
    seed: Annotated[int, typer.Option(help="Seeds the shuffle and the holdout.")] = 0,
    shard_mb: Annotated[float, typer.Option(min=0.001, help="Shard size, counted before any resizing.")] = 256.0,
    image_field: ImageField = None,
    label_field: LabelField = None,
    caption_field: CaptionField = None,
    classes: ClassList = None,
    keep_classes: Annotated[Path | None, typer.Option(help="Keep only the classes in this list.")] = None,
    min_class_size: Annotated[int, typer.Option(min=0, help="Keep only classes with this many images.")] = 0,
    merge_duplicates: Annotated[
        bool, typer.Option("--merge-duplicates", help="Identical files become one sample.")
    ] = False,
    exclude: Annotated[
        list[Path] | None, typer.Option(help="Leave out the samples in this list, such as dedup's exclude.txt.")
    ] = None,
    block_maps: Annotated[
        bool, typer.Option(help="Store where each JPEG's blocks lie, so that training decodes only its crops.")
    ] = True,
    patience_minutes: Patience = None,
    stage: Annotated[str | None, typer.Option(help="With --part: scan, merge, hash or write.")] = None,
    part: Part = None,
) -> None:
    """Write a data set as shuffled, indexed webdataset shards."""
    from swinvit.prepare import pack as packing
    from swinvit.processes import ArrayTask

    if (stage or part) and stage not in packing.STAGES:
        raise UserError(f"An array's task needs one of the stages as --stage. {nearest(stage or '', packing.STAGES)}")
    options = packing.PackOptions(
        short_side=short_side,
        holdout=holdout,
        seed=seed,
        shard_mb=shard_mb,
        image_field=image_field,
        label_field=label_field,
        caption_field=caption_field,
        classes=str(classes.absolute()) if classes else None,
        keep_classes=str(keep_classes.absolute()) if keep_classes else None,
        min_class_size=min_class_size,
        merge_duplicates=merge_duplicates,
        exclude=[str(path.absolute()) for path in exclude] if exclude else None,
        block_maps=block_maps,
    )
    task = ArrayTask.parse(part) if part else None
    packing.pack(source, out, options, stage, task, _patience_or_default(patience_minutes))
    if stage:
        say(f"This share of `{stage}` is done. After the last stage, run the command without --stage and --part.")


@commands.command()
def index(
    shards: Annotated[str, typer.Argument(help="A shard pattern, or a folder of shards.")],
    out: Annotated[
        Path | None, typer.Option(help="Else beside the shards, or in the cache if they are read-only.")
    ] = None,
    image_field: ImageField = None,
    label_field: LabelField = None,
    caption_field: CaptionField = None,
    classes: ClassList = None,
    patience_minutes: Patience = None,
    part: Part = None,
    as_json: Json = False,
) -> None:
    """Index shards where they lie."""
    from swinvit.data.fields import Fields
    from swinvit.data.sources.opening import index_source
    from swinvit.processes import ArrayTask

    task = ArrayTask.parse(part) if part else None
    fields = Fields(image_field, label_field, caption_field)
    if facts := index_source(shards, out, fields, classes, task, _patience_or_default(patience_minutes)):
        show(facts, as_json)


@commands.command()
def audit(
    data: Data,
    overrides: Overrides = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The batch size to judge mixing at.")] = 4096,
    sheet: Annotated[Path, typer.Option(help="Where the sheet of labelled samples goes.")] = Path("audit.png"),
    recipe: Annotated[str, typer.Option(help="The recipe whose view of each image the sheet shows.")] = "vit_l16_21k",
    image_field: ImageField = None,
    label_field: LabelField = None,
    caption_field: CaptionField = None,
    as_json: Json = False,
) -> None:
    """Decode every image. Reports counts, classes, mixing and damage, with exit status 1 on damage."""
    from swinvit.data.fields import Fields
    from swinvit.prepare.audit import audit_data
    from swinvit.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    fields = Fields(
        image_field or loaded.data.image_field,
        label_field or loaded.data.label_field,
        caption_field or loaded.data.caption_field,
    )
    facts = audit_data(data, batch_size, fields, sheet, loaded)
    show(facts, as_json)
    raise typer.Exit(1 if facts["damage"] else 0)


def _dedup_lines(summary: dict[str, Any], out: Path) -> list[str]:
    columns = ("name", "images", "leaked", "pairs", "exact_only", "false_matches_expected_at_most")
    tests = summary["test_sets"]
    lines = table([{name: test[name] for name in columns} for test in tests])
    if any(test["exact_only"] for test in tests):
        lines.append("The exact_only images are too plain for edited copies to be found. Identical ones are.")
    if summary["overruled"]:
        lines.append(f"{summary['overruled']:,} pairs do not count, as {out / 'overruled.csv'} says.")
    lines.append(
        f"Excluded {summary['excluded']:,} of {summary['images']:,}. Train with data.exclude={out / 'exclude.txt'}"
    )
    return lines


@commands.command()
def dedup(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder to write. Its test sets and fingerprints are kept.")],
    against: Annotated[
        list[str] | None, typer.Option(help="A test set, or a task as NAME=PATH. Repeat for more.")
    ] = None,
    within: Annotated[bool, typer.Option("--within", help="Also find copies inside DATA, and keep the first.")] = False,
    drop: Annotated[
        list[str] | None, typer.Option(help="Stop guarding a test set of an earlier run, by its name; or `within`.")
    ] = None,
    image_field: ImageField = None,
    label_field: LabelField = None,
    caption_field: CaptionField = None,
    part: Part = None,
    as_json: Json = False,
) -> None:
    """Find copies of test images in DATA. Writes the list that keeps them out of training."""
    from swinvit.data.fields import Fields
    from swinvit.jobs.deduplication import deduplicate
    from swinvit.processes import ArrayTask

    task = ArrayTask.parse(part) if part else None
    fields = Fields(image_field, label_field, caption_field)
    if summary := deduplicate(data, fields, against or [], within, drop or [], out, task):
        show(summary, as_json, _dedup_lines(summary, out))
