"""Checking a recipe and its data on a login node, and estimating what the run will take."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from swinvit.errors import UserError, nearest
from swinvit.jobs.estimates import (
    LINK_EFFICIENCY,
    Cluster,
    Estimate,
    PhaseWork,
    best_of,
    estimate,
    layouts_to_compare,
)
from swinvit.jobs.scheduled import check_tasks
from swinvit.objectives.catalog import objective_type
from swinvit.objectives.contract import Objective
from swinvit.parallel.backend import FP32_BYTES
from swinvit.parallel.cards import GPUS, gpu_named
from swinvit.parallel.layout import shares
from swinvit.recipe.schema import Recipe
from swinvit.recipe.timeline import Timeline
from swinvit.runs.folder import RunFolder
from swinvit.train.building import build_objective, corpus_for, with_real_model
from swinvit.train.memory import size_of
from swinvit.train.meter import Compute, flop_before_training
from swinvit.train.records import code_in, identity_of

MUCH_WAITING = 0.2  # of a step


@dataclass(frozen=True)
class _Data:
    """What is known of the data. Stated counts leave the rest empty."""

    samples: int
    classes: list[str]
    timeline: Timeline
    sample_bytes: float | None = None
    excluded: int | None = None
    clean_against: list[str] = field(default_factory=list)
    continues_from: str | None = None


def describe_cluster(recipe: Recipe, gpu: str, gpu_gb: float | None, **stated: Any) -> Cluster:
    """What is not stated comes from the GPU's data sheet."""
    known, peak = gpu_named(gpu), recipe.run.peak_tflops
    if known:
        sheet: dict[str, Any] = {"memory_gb_s": known.memory_gb_s, "nvlink_gb_s": LINK_EFFICIENCY * known.link_gb_s}
        return Cluster(gpu=gpu, gpu_gb=gpu_gb or known.memory_gb, peak_tflops=peak or known.tflops, **sheet | stated)
    if not (peak and gpu_gb):
        raise UserError(f"The GPU {gpu} is not known, so give --gpu-gb and run.peak_tflops. {nearest(gpu, GPUS)}")
    return Cluster(gpu=gpu, gpu_gb=gpu_gb, peak_tflops=peak, **stated)


def _checked_data(recipe: Recipe, cluster: Cluster) -> _Data:
    if recipe.data.train is None:
        raise UserError("The recipe names no data. Pass data.train=<folder>, or state --samples and --classes.")
    corpus, folder = corpus_for(recipe), RunFolder.of(recipe)
    corpus.check_cache(cluster.nodes)
    check_tasks(recipe)
    folder.refuse_clashes()
    checkpoint = folder.find_start(recipe, identity_of(corpus))
    return _Data(
        samples=corpus.order.size,
        classes=corpus.classes,
        timeline=corpus.timeline,
        sample_bytes=corpus.order.sample_bytes,
        excluded=len(corpus.excluded),
        clean_against=[test.name for test in corpus.clean_against],
        continues_from=str(checkpoint) if checkpoint else None,
    )


def _stated_data(recipe: Recipe, samples: int | None, classes: int | None) -> _Data:
    needs_classes = objective_type(recipe).needs(recipe).targets.are_labels
    if samples is None or (needs_classes and classes is None):
        raise UserError("To plan without the data, state both --samples and --classes.")
    if classes and not needs_classes:
        raise UserError(f"train.objective={recipe.train.objective} has no classes. Leave out --classes.")
    used = round(samples * recipe.data.fraction * (1 - recipe.data.holdout))
    if used < recipe.train.batch_size:
        raise UserError(f"{used:,} samples do not fill a batch. Lower train.batch_size.")
    names = [str(number) for number in range(classes or 0)]
    return _Data(used, names, Timeline(recipe, used // recipe.train.batch_size))


def _disk_gb(objective: Objective, timeline: Timeline) -> tuple[float, float]:
    """Of one checkpoint, and of all that are kept."""
    run, size = objective.recipe.run, size_of(objective)
    each = FP32_BYTES * (size.weights + size.optimizer_state) / 1e9
    interval = timeline.steps(run.milestone_every)
    milestones = timeline.total // interval if interval else 0
    return each, each * (run.keep + 1 + milestones)


def _host_gb_for_repeats(timeline: Timeline, share: int) -> float:
    """Each rank holds the crops of one spell's steps, or of the whole stage if that is shorter."""
    recipe = timeline.recipe
    needs = objective_type(recipe).needs(recipe)
    most = 0
    for phase in timeline.phases():
        if phase.repeats > 1:
            steps = min(len(phase.steps), phase.repeats * recipe.ramp.spell)
            sample_bytes = sum(3 * size**2 for size in needs.view_sizes(phase.image_size))
            most = max(most, steps * share * sample_bytes)
    return most / 1e9


def _warnings(own: Estimate, timeline: Timeline, share: int) -> list[str]:
    warnings = []
    if not own.fits:
        warnings.append(f"The recipe's layout needs about {own.peak_gb:.0f} GB, which does not fit.")
    if (network := own.waiting_for_network_s / own.step_s) > MUCH_WAITING:
        warnings.append(
            f"{share} images a GPU are too few to hide communication, which takes about {network:.0%} of a step. "
            "Use fewer GPUs."
        )
    if own.waiting_for_data_s:
        warnings.append(
            f"The GPUs would wait for the loader for about {own.waiting_for_data_s / own.step_s:.0%} of a step. "
            f"Ask for {own.cores_needed} cores a GPU, or pack with --short-side."
        )
    if timeline.steps(timeline.recipe.optim.warmup) >= timeline.total:
        warnings.append("The run ends within its warm-up. Lower optim.warmup.")
    return warnings


def make_plan(
    recipe: Recipe, cluster: Cluster, samples: int | None = None, classes: int | None = None
) -> dict[str, Any]:
    """With `samples` or `classes`, the data is not opened."""
    recipe = with_real_model(recipe)
    data = _stated_data(recipe, samples, classes) if samples or classes else _checked_data(recipe, cluster)
    with torch.device("cpu" if recipe.model.init or code_in(recipe) else "meta"):
        objective = build_objective(recipe, data.classes)
    total = data.timeline.total
    batch = recipe.train.batch_size
    share = len(shares(recipe, cluster.gpus)[0])
    compute = Compute(data.timeline, objective)
    phases = [
        PhaseWork(len(phase.steps) / total, compute.of(phase.steps) / len(phase.steps) / batch, phase.repeats)
        for phase in data.timeline.phases()
        if phase.steps
    ]
    layouts = [recipe.parallel, *layouts_to_compare(recipe.parallel, cluster)]
    own, *others = (estimate(objective, layout, cluster, phases) for layout in layouts)
    best = best_of([own, *others])

    checkpoint_gb, disk_gb = _disk_gb(objective, data.timeline)
    images_per_s = batch / own.step_s
    return {
        "parameters": sum(weight.numel() for weight in objective.parameters()),
        "samples": data.samples,
        "classes": len(data.classes),
        "excluded": data.excluded,
        "clean_against": data.clean_against,
        "steps_per_epoch": data.timeline.steps_per_epoch,
        "steps": total,
        "continues_from": data.continues_from,
        "images_per_gpu": share,
        "training_flop": float(compute.of(range(total)) + flop_before_training(objective, data.samples)),
        "host_gb_for_repeats": _host_gb_for_repeats(data.timeline, share) or None,
        "checkpoint_gb": checkpoint_gb,
        "disk_gb": disk_gb,
        "assumed": asdict(cluster),
        "estimated_hours": total * own.step_s / 3600,
        "estimated_images_per_s": images_per_s,
        "estimated_read_mb_s": data.sample_bytes and images_per_s * data.sample_bytes / 1e6,
        "estimated_cores_per_gpu": own.cores_needed,
        "estimated_for_this_recipe": asdict(own),
        "estimated_layouts": list(map(asdict, others)),
        "recommended": best and asdict(best),
        "estimated_hours_as_recommended": best and total * best.step_s / 3600,
        "warnings": _warnings(own, data.timeline, share),
    }
