"""Checking a recipe and its data on a login node, and estimating what the run will take."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch

from swinvit.data.corpus import Corpus, open_corpus
from swinvit.errors import UserError, nearest
from swinvit.jobs.scheduled import check_tasks
from swinvit.recipe.schema import Recipe
from swinvit.train.building import build_objective, run_identity, with_weights_inputs
from swinvit.train.hardware import PEAK_TFLOPS, peak_tflops
from swinvit.train.layout import micro_steps_for, shares, unit_of
from swinvit.train.memory import HEADROOM, muon_elements, optimizer_elements, peak_bytes, state_bytes
from swinvit.train.meter import Compute
from swinvit.train.micro_batch import largest_that_fits
from swinvit.train.objectives import Objective
from swinvit.train.run_folder import RunFolder

IMAGES_PER_CORE = 400  # what each worker decoded of photos at their original size, while they fed an H100
CUDA_CONTEXT_BYTES = 1e9
OVERLAP = 2 / 3  # the backward pass, behind which gradients travel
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


def traffic(parameters: int, zero: int, micro_steps: int) -> tuple[int, int]:
    """Bytes that a rank sends in a step, on many ranks: those that can overlap computing, and those that cannot.

    An all-reduce sends twice the fp32 tensor, and an all-gather or reduce-scatter once. DeepSpeed's stages 1 and 2
    reduce each bucket with an all-reduce, and gather the weights after the step.
    """
    whole = 4 * parameters
    return {
        0: (2 * whole, 0),
        1: (2 * whole, whole),
        2: (2 * whole * micro_steps, whole),
        3: (3 * whole * micro_steps, 0),
    }[zero]


def muon_traffic(matrices: int, zero: int, cluster: Cluster) -> float:
    """Bytes that leave a node, or a GPU within one, after the backward pass. `matrices` counts Muon's elements.

    Under DDP the results are all-gathered in bf16. Under ZeRO each rank sends its pieces in fp32, and gets bf16 back.
    """
    if zero == 0:
        return 2 * matrices
    senders = cluster.gpus_per_node if cluster.gpus > cluster.gpus_per_node else 1
    return (4 + 2) * matrices * senders / cluster.gpus


def step_seconds(
    parameters: int, computing: float, zero: int, micro_steps: int, cluster: Cluster, matrices: int = 0
) -> float:
    rate = 1e9 * (cluster.network_gb_s if cluster.gpus > cluster.gpus_per_node else cluster.nvlink_gb_s)
    seconds_a_byte = (1 - 1 / cluster.gpus) / rate
    hidden, exposed = traffic(parameters, zero, micro_steps)
    cover = computing * (1 if zero == 3 else OVERLAP if zero == 2 else OVERLAP / micro_steps)
    waiting = max(0.0, hidden * seconds_a_byte - cover)
    return computing + waiting + (exposed + muon_traffic(matrices, zero, cluster)) * seconds_a_byte


def _option(
    objective: Objective, recipe: Recipe, cluster: Cluster, computing: float, zero: int, checkpointing: int | str
) -> dict[str, Any]:
    share, room = len(shares(recipe, cluster.gpus)[0]), cluster.gpu_gb * 1e9 * (1 - HEADROOM) - CUDA_CONTEXT_BYTES

    def needs(micro: int) -> int:
        return peak_bytes(objective, recipe, zero, cluster.gpus, checkpointing, micro)

    micro = recipe.train.micro_batch_size
    if micro == "auto":
        micro = largest_that_fits(share, unit_of(recipe), lambda count: needs(count) <= room)
    micro, parameters = min(micro, share), sum(weight.numel() for weight in objective.parameters())
    computing *= RECOMPUTE_COST.get(checkpointing) or 1 + 1 / 3 / int(checkpointing)
    computing *= max(1, min(share, SMALL_MICRO_BATCH) / micro)
    micro_steps = micro_steps_for(recipe, cluster.gpus, micro)
    return {
        "zero": zero,
        "activation_checkpointing": checkpointing,
        "micro_batch_size": micro,
        "state_gb": sum(state_bytes(objective, recipe, zero, cluster.gpus, recipe.parallel.offload)) / 1e9,
        "peak_gb": needs(micro) / 1e9,
        "fits": needs(micro) <= room,
        "step_s": step_seconds(parameters, computing, zero, micro_steps, cluster, muon_elements(objective, recipe)),
    }


def _disk_gb(objective: Objective, corpus: Corpus) -> tuple[float, float]:
    recipe, schedule = corpus.recipe, corpus.schedule
    each = 4 * (sum(weight.numel() for weight in objective.parameters()) + optimizer_elements(objective, recipe)) / 1e9
    milestones = schedule.total // (schedule.steps(recipe.run.milestone_every) or schedule.total + 1)
    return each, each * (recipe.run.keep + 1 + milestones)


def make_plan(recipe: Recipe, cluster: Cluster) -> dict[str, Any]:
    if not (peak := recipe.run.peak_tflops or peak_tflops(cluster.gpu)):
        raise UserError(
            f"The peak rate of {cluster.gpu} is not known; set run.peak_tflops. {nearest(cluster.gpu, PEAK_TFLOPS)}"
        )
    recipe = with_weights_inputs(recipe)
    corpus, share = open_corpus(recipe), len(shares(recipe, cluster.gpus)[0])
    corpus.check_cache(-(-cluster.gpus // cluster.gpus_per_node))
    check_tasks(recipe)
    with torch.device("cpu" if recipe.model.init else "meta"):
        objective = build_objective(recipe, corpus.classes)
    RunFolder.of(recipe).refuse_clashes()
    checkpoint = RunFolder.of(recipe).find_start(recipe, run_identity(corpus))
    total, batch = corpus.schedule.total, recipe.train.batch_size
    flop = Compute(corpus, objective).between(0, total)
    computing = flop / total / batch * share / (peak * 1e12 * cluster.mfu)
    options = [
        _option(objective, recipe, cluster, computing, zero, each) for zero in range(4) for each in RECOMPUTE_COST
    ]
    own = _option(
        objective, recipe, cluster, computing, recipe.parallel.zero or 0, recipe.parallel.activation_checkpointing
    )
    best = min((option for option in options if option["fits"]), key=lambda option: option["step_s"], default=None)

    warnings = [] if own["fits"] else [f"The recipe's layout needs about {own['peak_gb']:.0f} GB, which does not fit."]
    parameters = sum(weight.numel() for weight in objective.parameters())
    step_s = step_seconds(parameters, computing, own["zero"], 1, cluster, muon_elements(objective, recipe))
    if (exposed := step_s / computing - 1) > 0.25:
        warnings.append(
            f"{share} images a GPU are too few to hide communication, which adds about {exposed:.0%}. Use fewer GPUs."
        )
    if corpus.schedule.steps(recipe.optim.warmup) >= total:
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
