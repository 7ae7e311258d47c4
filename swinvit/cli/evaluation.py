"""evaluate, transfer, export, inspect and report."""

import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from swinvit.cli.common import (
    Data,
    Ema,
    ImageField,
    Json,
    LabelField,
    OwnModel,
    Part,
    Procs,
    ValueRange,
    Weights,
    catch_stop_signals,
    on_ranks,
    show,
    table,
)
from swinvit.errors import UserError, nearest

SLURM_POLL_SECONDS = 30  # each poll calls squeue, which the whole cluster shares
LOCAL_POLL_SECONDS = 0.5

commands = typer.Typer()
Leaks = Annotated[Path | None, typer.Option(help="dedup's folder, for accuracy on the test images that did not leak.")]
FinetuningStage = Annotated[Literal["sweep", "final"] | None, typer.Option(help="With --part: which fine-tuning runs.")]
Out = Annotated[Path, typer.Option(help="The folder to write.")]


@commands.command()
def evaluate(
    weights: Weights,
    data: Data,
    classes: Annotated[
        Path | None, typer.Option(help="The head's classes, where the weights do not name them.")
    ] = None,
    real: Annotated[Path | None, typer.Option(help="ReaL's real.json, if it does not lie beside val/.")] = None,
    leaks: Leaks = None,
    own_classes: Annotated[
        bool, typer.Option("--own-classes", help="Ignore the logits of classes that DATA does not have.")
    ] = False,
    value_range: ValueRange = None,
    image_field: ImageField = None,
    label_field: LabelField = None,
    model: OwnModel = None,
    ema: Ema = False,
    procs: Procs = 1,
    as_json: Json = False,
) -> None:
    """Top-1 and top-5 accuracy of the weights' own head. Of a task's folder it scores the test split."""
    on_ranks(procs)
    from swinvit.data.fields import Fields
    from swinvit.transfer.evaluation import Evaluation, evaluate
    from swinvit.transfer.options import options_from

    options_from({"value_range": value_range}, "Option")  # refuses a bad range
    request = Evaluation(
        weights,
        data,
        classes=classes,
        real=real,
        leaks=leaks,
        ema=ema,
        own_classes_only=own_classes,
        value_range=value_range,
        fields=Fields(image_field, label_field),
        model=model,
    )
    show(evaluate(request), as_json)


def _results_table(entries: list[dict[str, Any]]) -> list[str]:
    from swinvit.runs.results import Result

    results = [Result.of(entry) for entry in entries]
    has_clean_column = any(result.clean for result in results)
    rows = []
    for result in results:
        line, clean = result.line, result.clean
        row = {"task": line.task, "protocol": line.protocol, "setting": line.setting, "metric": line.metric}
        row |= {"size": str(result.size or ""), "n": f"{result.score.n:,}", "accuracy (%)": result.score.percent()}
        if has_clean_column:
            row["clean (%)"] = f"{clean.percent()} on {clean.n:,}" if clean else "not checked"
        rows.append(row)
    has_spreads = any(result.score.std for result in results)
    return table(rows) + (["± is one standard deviation over the evaluation's seeds."] if has_spreads else [])


@commands.command()
def transfer(
    weights: Weights,
    task: Annotated[
        list[str], typer.Option(help="NAME=PATH, NAME=train:PATH,test:PATH or NAME=download. Repeat for more.")
    ],
    out: Out,
    protocol: Annotated[
        list[str] | None, typer.Option(help="fewshot (the default), fewshot_big_vision, knn, linear, finetune or vtab.")
    ] = None,
    rule: Annotated[
        str | None, typer.Option(help="vit (the default), bit or layerwise; for ImageNet also vit512, swin or mae.")
    ] = None,
    size: Annotated[int | None, typer.Option(help="For frozen features, in place of the weights' input size.")] = None,
    seeds: Annotated[int | None, typer.Option(help="3 on frozen features and 1 for fine-tuning, if not given.")] = None,
    shots: Annotated[list[int] | None, typer.Option(help="In place of 1, 5, 10 and 25.")] = None,
    lr: Annotated[list[float] | None, typer.Option(help="In place of the fine-tuning rule's grid.")] = None,
    overrides: Annotated[list[str] | None, typer.Option("--set", help="key=value for the fine-tuning recipe.")] = None,
    leaks: Leaks = None,
    features: Annotated[Path | None, typer.Option(help="Where features are cached; OUT/features if not given.")] = None,
    value_range: ValueRange = None,
    model: OwnModel = None,
    ema: Ema = False,
    procs: Procs = 1,
    stage: FinetuningStage = None,
    part: Part = None,
    as_json: Json = False,
) -> None:
    """Score weights on downstream tasks, into OUT/results.json."""
    from swinvit.processes import ArrayTask
    from swinvit.transfer.options import FROZEN, PROTOCOLS, options_from

    protocols = list(dict.fromkeys(protocol or ["fewshot"]))
    if unknown := [name for name in protocols if name not in PROTOCOLS]:
        raise UserError(f"There is no protocol {unknown[0]}. {nearest(unknown[0], PROTOCOLS)}")
    given = {
        "rule": rule,
        "seeds": seeds,
        "size": size,
        "shots": shots,
        "lr": lr,
        "set": overrides,
        "value_range": value_range,
        "leaks": leaks,
        "features": features,
        "ema": ema,
        "model": model,
    }
    options = options_from(given, "Option")
    if unfollowed := options.unfollowed(protocols):
        raise UserError(unfollowed)
    trained = [name for name in protocols if name not in FROZEN]
    signals = catch_stop_signals() if trained else None
    on_ranks(procs)
    from swinvit.transfer.protocols import Transfer

    job = Transfer(weights, task, out, options, signals)
    if stage:
        for name in trained:
            job.run_share(name, stage, ArrayTask.parse(part or "0/1"))
        return
    results = job.run(protocols)
    job.write(results)
    show(results, as_json, _results_table(results["results"]))


@commands.command()
def transfer_due(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit jobs, in place of starting processes here.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when nothing is under way.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Also start what has failed twice.")] = False,
    as_json: Json = False,
) -> None:
    """Start the scheduled evaluations that are due. Safe to call at any time, as from cron."""
    from swinvit.jobs.scheduled import current_versions, start_due

    if not (run / "recipe.yaml").exists():
        raise UserError(f"{run} is not a run folder. Give the run's run.dir.")
    versions = current_versions(run)
    report = start_due(run, slurm, retry, versions=versions)
    while wait and (report["started"] or report["running"]):
        time.sleep(SLURM_POLL_SECONDS if slurm else LOCAL_POLL_SECONDS)
        report = start_due(run, slurm, versions=versions)
    lines = None if any(report.values()) else ["Nothing is due."]
    show(report, as_json, lines)
    raise typer.Exit(1 if report["failed"] else 0)


@commands.command(hidden=True)
def transfer_job(run: Path, step: int, group: str, stage: FinetuningStage = None, part: Part = None) -> None:
    from swinvit.jobs.scheduled import FROZEN_GROUP
    from swinvit.jobs.transfer_job import run_job
    from swinvit.processes import ArrayTask

    task = ArrayTask.parse(part or "0/1")
    signals = None if group == FROZEN_GROUP else catch_stop_signals()  # only fine-tuning has a run to save
    run_job(run, step, group, stage, task, signals)


@commands.command()
def stage(
    task: Annotated[list[str] | None, typer.Option(help="NAME=PATH or NAME=download. Repeat for more.")] = None,
    weights: Annotated[list[str] | None, typer.Option(help="hf:<repo>. Repeat for more.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="hf:<repo>, for captioning.")] = None,
) -> None:
    """Put tasks and weights into the caches. For compute nodes that have no internet."""
    from swinvit.models.formats.weights import read_weights
    from swinvit.objectives.captioning import load_tokenizer
    from swinvit.transfer.guarding import guarded_images

    for name, (dataset, rows) in guarded_images(task or []).items():
        print(f"{name}: {len(rows):,} images in {dataset.name}")
    for address in weights or []:
        tensors = read_weights(address)[1]
        print(f"{address}: {len(tensors)} tensors")
    if tokenizer:
        print(f"{tokenizer}: {load_tokenizer(tokenizer).get_vocab_size():,} tokens")


@commands.command()
def export(
    weights: Weights,
    out: Path,
    library: Annotated[Literal["timm", "transformers", "onnx"], typer.Option("--format")] = "timm",
    backbone: Annotated[bool, typer.Option("--backbone", help="Leave out the head and any pre-logits layer.")] = False,
    model: OwnModel = None,
    ema: Ema = False,
) -> None:
    """Write a folder for timm, transformers or ONNX, with a model card."""
    from swinvit.models.formats.export import export
    from swinvit.report.model_card import model_card

    export(weights, out, library, backbone, ema, model, partial(model_card, library=library, name=out.absolute().name))
    print(out)


@commands.command()
def inspect(
    weights: Weights,
    images: Annotated[str, typer.Option(help="A packed folder, a shard pattern, or a folder of images.")],
    out: Out,
    count: Annotated[int, typer.Option(min=1, help="How many of the images to use.")] = 32,
    model: OwnModel = None,
    ema: Ema = False,
) -> None:
    """Draw the ViT paper's figures, or Swin's counterparts."""
    from swinvit.report.inspection import inspect_weights

    print(inspect_weights(weights, images, out, count, ema, model))


@commands.command()
def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or folders that `transfer` wrote.")],
    out: Annotated[Path, typer.Option(help="The HTML file. The CSV and LaTeX tables go beside it.")],
) -> None:
    """Compare runs on one self-contained page."""
    from swinvit.report.page import write_report

    write_report(runs, out)
    print(out)
