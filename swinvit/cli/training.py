"""plan, pretrain, status, run, submit and init."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from swinvit.cli.common import (
    Json,
    Overrides,
    Procs,
    RecipeName,
    aligned,
    catch_stop_signals,
    on_leader,
    on_ranks,
    show,
    table,
)
from swinvit.cli.parsing import parse_command
from swinvit.errors import Stopped

commands = typer.Typer()


def _advice(best: dict[str, Any] | None) -> str:
    if best is None:
        return "nothing fits"
    keys = ["zero", "activation_checkpointing", *(["within_nodes"] if best["within_nodes"] else [])]
    return " ".join(f"parallel.{key}={str(best[key]).lower()}" for key in keys)


@commands.command()
def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpus: Annotated[int, typer.Option(min=1, help="GPUs in all.")] = 32,
    gpu: Annotated[str, typer.Option(help="Their kind, such as H100 or A100-80GB.")] = "A100",
    gpu_gb: Annotated[float | None, typer.Option(min=1, help="Memory of each, if not that kind's.")] = None,
    mfu: Annotated[float, typer.Option(min=0.01, max=1, help="The share of the peak rate to assume.")] = 0.4,
    gpus_per_node: Annotated[int, typer.Option(min=1)] = 8,
    cores: Annotated[int | None, typer.Option(min=1, help="CPU cores for each GPU; enough if not given.")] = None,
    network_gb_s: Annotated[float, typer.Option(min=0.01, help="A node's network, in gigabytes a second.")] = 25.0,
    latency_us: Annotated[float, typer.Option(min=0, help="Its latency, in microseconds.")] = 5.0,
    samples: Annotated[int | None, typer.Option(min=1, help="Plan for this many images, without any data.")] = None,
    classes: Annotated[int | None, typer.Option(min=2, help="With --samples, the number of classes.")] = None,
    as_json: Json = False,
) -> None:
    """Check a recipe and its data. Estimates memory, disk, read rate and hours."""
    from swinvit.jobs.plan import describe_cluster, make_plan
    from swinvit.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    links = {"gpus_per_node": gpus_per_node, "network_gb_s": network_gb_s, "latency_us": latency_us}
    cluster = describe_cluster(loaded, gpu, gpu_gb, gpus=gpus, mfu=mfu, cores=cores, **links)
    facts = make_plan(loaded, cluster, samples, classes)
    shown = facts | {"recommended": _advice(facts["recommended"]), "estimated_layouts": None}
    show(facts, as_json, [*aligned(shown), "", "Estimates for each GPU:", *table(facts["estimated_layouts"])])


@commands.command()
def pretrain(recipe: RecipeName, overrides: Overrides = None, procs: Procs = 1) -> None:
    """Train, or continue what run.dir holds."""
    signals = catch_stop_signals()
    from swinvit.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or [])
    on_ranks(procs)
    from swinvit.jobs.pretraining import run_pretraining

    outcome = run_pretraining(loaded, signals)
    if not outcome.is_complete and outcome.step != loaded.run.stop_at:
        raise Stopped


@commands.command()
def status(run: Annotated[Path, typer.Argument(help="A run folder.")], as_json: Json = False) -> None:
    """Progress, speed, trouble and the latest results."""
    from swinvit.jobs.status import run_status

    facts = run_status(run)
    shares = {name: f"{facts[name]:.1%}" for name in ("val_top1", "mfu", "data_wait") if facts[name] is not None}
    show(facts, as_json, aligned(facts | shares))


@commands.command()
def run(
    context: typer.Context,
    pipeline: Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped pipeline.")],
    variables: Annotated[list[str] | None, typer.Argument(help="name=value; repeat a name for a list.")] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the stages as jobs with dependencies.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would run.")] = False,
) -> None:
    """Run every stage of a pipeline that is not yet done."""
    from swinvit.jobs.pipeline import load_pipeline
    from swinvit.jobs.stages import run_here, run_on_slurm

    out, stages = load_pipeline(pipeline, variables or [], partial(parse_command, context))
    if slurm:
        run_on_slurm(out, stages, dry_run)
    else:
        raise typer.Exit(run_here(out, stages, dry_run))


@commands.command(hidden=True)
def run_stage(context: typer.Context, out: Path, name: str, length: int, command: list[str]) -> None:
    """One job of a pipeline. Its first `length` words are the stage's command; any more make it an array's task."""
    from swinvit.jobs.ledger import Ledger
    from swinvit.jobs.pipeline import PipelineStage

    stage = PipelineStage(name, parse_command(context, command[:length]))
    ledger = Ledger(out)
    if on_leader(lambda: ledger.is_done(stage)):
        return
    on_leader(lambda: ledger.begin(stage))
    if status := context.find_root().command.main(command, "swinvit", standalone_mode=False):
        raise typer.Exit(status)
    if len(command) == length:
        on_leader(lambda: ledger.finish(stage))


@commands.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def submit(
    command: Annotated[list[str], typer.Argument(help="A swinvit command with its arguments.")],
    parts: Annotated[int, typer.Option(min=0, help="Array tasks, for pack, index, dedup and transfer.")] = 0,
    logs: Annotated[Path, typer.Option(help="Where the jobs' output goes.")] = Path("runs/logs"),
) -> None:
    """Run a command on Slurm, as an array where it can."""
    from swinvit.jobs import slurm

    print(" ".join(slurm.submit(slurm.in_stages(command, parts), f"swinvit-{command[0]}", logs)))


@commands.command()
def init(folder: Annotated[Path, typer.Argument(help="Where they go.")] = Path()) -> None:
    """Copy the shipped recipes, examples, pipelines, launch configs and Slurm scripts out for editing."""
    from swinvit.files import copy_shipped

    copied, kept = copy_shipped(folder)
    print(
        f"Copied {copied} files to {folder.absolute()}"
        + (f", and left {kept} that were there as they are." if kept else ".")
    )


@commands.command()
def track(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    tracker: Annotated[Literal["wandb", "mlflow"], typer.Argument()],
    follow_from: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Send a run's logged values to a tracker that lacks them, as after an outage."""
    from swinvit.runs.trackers import send_run

    send_run(run, tracker, follow_from)
