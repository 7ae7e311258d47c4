"""What a launch says, and notes in the run's events, before its first step."""

import os
from typing import Any

from swinvit.console import say
from swinvit.data.needs import Targets
from swinvit.data.sources.understanding import announce
from swinvit.parallel import hardware
from swinvit.recipe.timeline import Phase, Timeline
from swinvit.train.run import Run


def _layout_facts(run: Run) -> dict[str, Any]:
    engine, layout, ranks = run.engine, run.engine.layout, run.place.ranks
    return {
        "engine": engine.backend.name,
        "ranks": ranks.world,
        "precision": layout.precision,
        "residual": "bf16" if engine.objective.model.residual_dtype else "fp32",
        "offload": layout.offload,
        "compiled": layout.compiled,
        "cuda_graphs": layout.graphed,
        "device": hardware.device_name(ranks.device),
        "micro_batch_size": run.setup.micro_batch_size,
        "micro_steps": layout.micro_steps,
        "workers": run.workers,
    }


def _parameters(run: Run) -> str:
    shapes = run.engine.shapes
    total = sum(shape.numel() for shape in shapes.values())
    frozen = sum(shapes[name].numel() for name in run.engine.frozen)
    return f"{total / 1e6:.1f}M parameters" + (f" ({frozen / total:.1%} frozen)" if frozen else "")


def _cleanness(run: Run) -> str:
    corpus = run.corpus
    if guarded := run.card.origin.clean_against:
        return f"clean against {', '.join(test.name for test in guarded)}"
    if corpus.clean_against:
        return "clean against no test set, since the weights that it starts from are not"
    if len(corpus.selections) > 1 and corpus.exclusion_digest:
        return "clean against no test set, since none has been checked for all of its sources"
    return "not checked for copies of any test set"


def _say_data(run: Run) -> None:
    corpus = run.corpus
    if len(corpus.selections) > 1:
        for dataset in corpus.mixture.datasets:
            announce(dataset, "Source")
    described = {Targets.TEXT: "with captions", Targets.NOTHING: "without labels"}
    targets = described.get(corpus.needs.targets, f"in {len(corpus.classes):,} classes")
    say(f"{corpus.order.size:,} samples {targets}, {len(corpus.excluded):,} excluded, {_cleanness(run)}.")


def _describe(phase: Phase) -> str:
    traits = [f"images of {phase.image_size} px"]
    if phase.patch_drop:
        traits.append(f"{phase.patch_drop:.0%} of their patches dropped")
    if phase.repeats > 1:
        traits.append(f"{phase.repeats} crops from each decoding")
    return f"Steps {phase.steps.start + 1} to {phase.steps.stop}: {', '.join(traits)}."


def _say_stages(timeline: Timeline) -> None:
    if not timeline.recipe.ramp.stages:
        return
    for phase in timeline.phases():
        if phase.steps:
            say(_describe(phase))


def announce_run(run: Run, resumed: bool) -> None:
    ranks, total = run.place.ranks, run.corpus.timeline.total
    nodes = hardware.preflight(run.corpus, ranks, run.engine.layout.precision, run.share, run.first_step)
    facts = _layout_facts(run)
    say(", ".join([_parameters(run), *(f"{name} {value}" for name, value in facts.items())]))
    _say_data(run)
    _say_stages(run.corpus.timeline)
    say(f"{'Continuing' if run.first_step else 'Starting'} at step {run.first_step} of {total}.")
    if ranks.leads:
        run.place.folder.record(
            "started",
            step=run.first_step,
            total=total,
            resumed=resumed,
            cwd=os.getcwd(),
            job=os.environ.get("SLURM_JOB_ID"),
            **facts,
            choices=run.setup.choices.sentences,
            fallbacks=run.setup.choices.fallbacks,
            software=hardware.software(),
            nodes=nodes,
            data=run.card.origin.to_json(),
        )
