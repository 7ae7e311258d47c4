"""Checking a recipe and its data on a login node, and estimating what the run will take."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from swinvit.data.corpus import Corpus
from swinvit.errors import UserError, nearest
from swinvit.jobs.scheduled import check_tasks
from swinvit.objectives.contract import Objective
from swinvit.parallel.backend import FP32_BYTES, ModelSize
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.hardware import PEAK_TFLOPS, peak_tflops
from swinvit.parallel.layout import Layout, micro_steps_for, shares, unit_of
from swinvit.recipe.schema import Recipe
from swinvit.runs.folder import RunFolder
from swinvit.train.building import build_objective, corpus_for, with_weights_inputs
from swinvit.train.memory import HEADROOM, MemoryEstimate, size_of
from swinvit.train.meter import Compute
from swinvit.train.micro_batch import largest_that_fits
from swinvit.train.records import code_in, identity_of

IMAGES_PER_CORE = 400  # what each worker decoded of photos at their original size, while they fed an H100
CUDA_CONTEXT_BYTES = 1e9
SMALL_MICRO_BATCH = 32  # below this a GPU is taken to lose speed in proportion
RECOMPUTE_COST: dict[int | str, float] = {0: 1.0, 2: 7 / 6, "selective": 1.08, 1: 4 / 3}


@dataclass(frozen=True)
class Cluster:
    gpus: int = 32
    gpu: str = "A100"
    gpu_gb: float = 40.0
    mfu: float = 0.4
    gpus_per_node: int = 8
    network_gb_s: float = 25.0  # of a node
    nvlink_gb_s: float = 200.0


def step_seconds(size: ModelSize, computing: float, layout: Layout, cluster: Cluster) -> float:
    spans_nodes = cluster.gpus > cluster.gpus_per_node
    rate = 1e9 * (cluster.network_gb_s if spans_nodes else cluster.nvlink_gb_s)
    seconds_a_byte = (1 - 1 / cluster.gpus) / rate
    senders = cluster.gpus_per_node if spans_nodes else 1
    traffic = backend_for(layout).traffic(size, node_share=senders / cluster.gpus)
    waiting = max(0.0, traffic.overlapped * seconds_a_byte - traffic.cover * computing)
    return computing + waiting + traffic.exposed * seconds_a_byte


def _layout(recipe: Recipe, zero: int) -> Layout:
    precision = "bf16" if recipe.train.precision == "auto" else recipe.train.precision
    return Layout(zero, recipe.parallel.offload, precision, on_gpu=True)


def _option(
    objective: Objective, cluster: Cluster, computing: float, zero: int, checkpointing: int | str
) -> dict[str, Any]:
    recipe = objective.recipe
    share = len(shares(recipe, cluster.gpus)[0])
    room = cluster.gpu_gb * 1e9 * (1 - HEADROOM) - CUDA_CONTEXT_BYTES
    memory = MemoryEstimate(objective, _layout(recipe, zero), cluster.gpus, checkpointing)
    micro = recipe.train.micro_batch_size
    if micro == "auto":
        micro = largest_that_fits(share, unit_of(recipe), lambda count: memory.peak(count) <= room)
    micro = min(micro, share)
    computing *= RECOMPUTE_COST.get(checkpointing) or 1 + 1 / 3 / int(checkpointing)
    computing *= max(1, min(share, SMALL_MICRO_BATCH) / micro)
    layout = replace(_layout(recipe, zero), micro_steps=micro_steps_for(recipe, cluster.gpus, micro))
    return {
        "zero": zero,
        "activation_checkpointing": checkpointing,
        "micro_batch_size": micro,
        "state_gb": memory.state / 1e9,
        "peak_gb": memory.peak(micro) / 1e9,
        "fits": memory.peak(micro) <= room,
        "step_s": step_seconds(memory.size, computing, layout, cluster),
    }


def _disk_gb(objective: Objective, corpus: Corpus) -> tuple[float, float]:
    recipe, schedule = corpus.recipe, corpus.timeline
    size = size_of(objective)
    each = FP32_BYTES * (size.weights + size.optimizer_state) / 1e9
    milestones = schedule.total // (schedule.steps(recipe.run.milestone_every) or schedule.total + 1)
    return each, each * (recipe.run.keep + 1 + milestones)


def make_plan(recipe: Recipe, cluster: Cluster) -> dict[str, Any]:
    if not (peak := recipe.run.peak_tflops or peak_tflops(cluster.gpu)):
        raise UserError(
            f"The peak rate of {cluster.gpu} is not known; set run.peak_tflops. {nearest(cluster.gpu, PEAK_TFLOPS)}"
        )
    recipe = with_weights_inputs(recipe)
    corpus, share = corpus_for(recipe), len(shares(recipe, cluster.gpus)[0])
    corpus.check_cache(-(-cluster.gpus // cluster.gpus_per_node))
    check_tasks(recipe)
    with torch.device("cpu" if recipe.model.init or code_in(recipe) else "meta"):
        objective = build_objective(recipe, corpus.classes)
    RunFolder.of(recipe).refuse_clashes()
    checkpoint = RunFolder.of(recipe).find_start(recipe, identity_of(corpus))
    total, batch = corpus.timeline.total, recipe.train.batch_size
    flop = Compute(corpus.timeline, objective).of(range(total))
    computing = flop / total / batch * share / (peak * 1e12 * cluster.mfu)
    options = [_option(objective, cluster, computing, zero, each) for zero in range(4) for each in RECOMPUTE_COST]
    own = _option(objective, cluster, computing, recipe.parallel.zero or 0, recipe.parallel.activation_checkpointing)
    best = min((option for option in options if option["fits"]), key=lambda option: option["step_s"], default=None)

    warnings = [] if own["fits"] else [f"The recipe's layout needs about {own['peak_gb']:.0f} GB, which does not fit."]
    parameters = sum(weight.numel() for weight in objective.parameters())
    step_s = step_seconds(size_of(objective), computing, _layout(recipe, own["zero"]), cluster)
    if (exposed := step_s / computing - 1) > 0.25:
        warnings.append(
            f"{share} images a GPU are too few to hide communication, which adds about {exposed:.0%}. Use fewer GPUs."
        )
    if corpus.timeline.steps(recipe.optim.warmup) >= total:
        warnings.append("The run ends within its warm-up. Lower optim.warmup.")
    checkpoint_gb, disk_gb = _disk_gb(objective, corpus)
    images_per_s = batch / own["step_s"]
    return {
        "parameters": parameters,
        "samples": corpus.order.size,
        "classes": len(corpus.classes),
        "excluded": len(corpus.excluded),
        "clean_against": [test.name for test in corpus.clean_against],
        "steps_per_epoch": corpus.order.steps_per_epoch,
        "steps": total,
        "continues_from": checkpoint and str(checkpoint),
        "images_per_gpu": share,
        "training_flop": float(flop),
        "checkpoint_gb": checkpoint_gb,
        "disk_gb": disk_gb,
        "assumed": asdict(cluster),
        "estimated_hours": total * own["step_s"] / 3600,
        "estimated_images_per_s": images_per_s,
        "estimated_read_mb_s": images_per_s * corpus.order.sample_bytes / 1e6,
        "estimated_cores_per_gpu": 1 + math.ceil(images_per_s / cluster.gpus / IMAGES_PER_CORE),
        "estimated_for_this_recipe": own,
        "estimated_layouts": options,
        "recommended": best,
        "warnings": warnings,
    }
