"""A model of a step's memory and time on a cluster, for each way of laying it out."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from swinvit.objectives.contract import Objective
from swinvit.optim.groups import MUON
from swinvit.optim.muon import orthogonalizing_flop
from swinvit.parallel.backend import FP32_BYTES, ModelSize, Transfer
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.layout import Layout, micro_steps_for, shares, unit_of
from swinvit.recipe.schema import Parallel
from swinvit.train.memory import HEADROOM, MemoryEstimate, groups_of
from swinvit.train.micro_batch import largest_that_fits

IMAGES_PER_CORE = 400  # what each worker decoded of photos at their original size, while they fed an H100
COST_OF_A_REPEAT = 0.25  # of the first crop: it is resized too, and more of the picture has to be decoded
CUDA_CONTEXT_BYTES = 1e9
SMALL_MICRO_BATCH = 32  # below this a GPU is taken to lose speed in proportion
RECOMPUTE_COST: dict[int | Literal["selective"], float] = {0: 1.0, 2: 7 / 6, "selective": 1.08, 1: 4 / 3}
LINK_EFFICIENCY = 2 / 3  # the share of a node's inner links that collectives are taken to reach
MUON_MFU = 0.5
TOO_CLOSE_TO_TELL = 0.03  # of a step. The model leaves out the host's work, which grows with the stage


@dataclass(frozen=True)
class Cluster:
    gpus: int = 32
    gpu: str = "A100"
    gpu_gb: float = 40.0
    mfu: float = 0.4
    gpus_per_node: int = 8
    network_gb_s: float = 25.0  # of a node
    nvlink_gb_s: float = 200.0
    peak_tflops: float = 312.0
    memory_gb_s: float = 1555.0
    latency_us: float = 5.0  # of one hop of a collective between nodes
    cores: int | None = None  # for each GPU

    @property
    def nodes(self) -> int:
        return math.ceil(self.gpus / self.gpus_per_node)

    @property
    def node_size(self) -> int:
        return min(self.gpus, self.gpus_per_node)


@dataclass(frozen=True)
class PhaseWork:
    """What one of the run's phases asks of the GPU and of the loader."""

    share_of_steps: float
    flop_an_image: float
    repeats: int

    @property
    def images_per_core(self) -> float:
        return IMAGES_PER_CORE * self.repeats / (1 + COST_OF_A_REPEAT * (self.repeats - 1))


@dataclass(frozen=True)
class Estimate:
    """For each GPU."""

    zero: int
    within_nodes: bool
    activation_checkpointing: int | str
    micro_batch_size: int
    state_gb: float
    peak_gb: float
    fits: bool
    step_s: float
    waiting_for_network_s: float
    waiting_for_data_s: float
    cores_needed: int  # with which no phase waits for the loader


def _transfer_seconds(transfer: Transfer, cluster: Cluster) -> float:
    """Within nodes and then between them, as a ring does too."""
    nodes = 1 if transfer.is_within_nodes else cluster.nodes
    within = transfer.bytes * (1 - 1 / cluster.node_size) / (cluster.nvlink_gb_s * 1e9)
    between = transfer.bytes * (1 - 1 / nodes) / (cluster.network_gb_s * 1e9)
    hops = (cluster.node_size - 1) + (nodes - 1)
    return within + between + transfer.collectives * hops * cluster.latency_us * 1e-6


def network_seconds(size: ModelSize, computing: float, layout: Layout, cluster: Cluster) -> float:
    """How long a step that computes for `computing` seconds waits for the other ranks."""
    senders = cluster.node_size if cluster.nodes > 1 else 1
    waiting = 0.0
    for traffic in backend_for(layout).traffic(size, node_share=senders / cluster.gpus):
        seconds = sum(_transfer_seconds(transfer, cluster) for transfer in traffic.transfers)
        one_message = seconds / max(1, sum(transfer.collectives for transfer in traffic.transfers))
        waiting += max(one_message, seconds - traffic.cover * computing)  # the first or last has nothing to hide behind
    return waiting


def update_seconds(objective: Objective, size: ModelSize, layout: Layout, cluster: Cluster) -> float:
    """The optimiser reads the gradient twice, and reads and writes the weights and its state."""
    touched = FP32_BYTES * (4 * size.trained + 2 * size.optimizer_state)
    sharing = cluster.gpus if backend_for(layout).is_sharded else 1
    seconds = touched / sharing / (cluster.memory_gb_s * 1e9)
    matrices = [weight for group in groups_of(objective) if group.rule == MUON for weight in group.weights]
    if costs := [orthogonalizing_flop(weight.shape) for weight in matrices]:
        seconds += max(max(costs), sum(costs) / cluster.gpus) / (cluster.peak_tflops * 1e12 * MUON_MFU)
    return seconds


def estimate(objective: Objective, parallel: Parallel, cluster: Cluster, phases: list[PhaseWork]) -> Estimate:
    recipe, checkpointing = objective.recipe, parallel.activation_checkpointing
    precision = "bf16" if recipe.train.precision == "auto" else recipe.train.precision
    shard_ranks = cluster.node_size if parallel.within_nodes else 0
    layout = Layout(parallel.zero or 0, parallel.offload, precision, on_gpu=True, shard_ranks=shard_ranks)

    share = len(shares(recipe, cluster.gpus)[0])
    room = cluster.gpu_gb * 1e9 * (1 - HEADROOM) - CUDA_CONTEXT_BYTES
    memory = MemoryEstimate(objective, layout, cluster.gpus, checkpointing)
    micro = recipe.train.micro_batch_size
    if micro == "auto":
        micro = largest_that_fits(share, unit_of(recipe), lambda count: memory.peak(count) <= room)
    micro = min(micro, share)
    layout = replace(layout, micro_steps=micro_steps_for(recipe, cluster.gpus, micro))

    flop_an_image = sum(phase.share_of_steps * phase.flop_an_image for phase in phases)
    computing = flop_an_image * share / (cluster.peak_tflops * 1e12 * cluster.mfu)
    computing *= RECOMPUTE_COST.get(checkpointing) or 1 + 1 / 3 / int(checkpointing)
    computing *= max(1, min(share, SMALL_MICRO_BATCH) / micro)
    network = network_seconds(memory.size, computing, layout, cluster)
    busy = computing + network + update_seconds(objective, memory.size, layout, cluster)
    waiting_for_data = 0.0
    decoding_cores = 0.0
    for phase in phases:
        busy_in_phase = busy + computing * (phase.flop_an_image / flop_an_image - 1)
        on_one_core = share / phase.images_per_core
        decoding_cores = max(decoding_cores, on_one_core / busy_in_phase)
        if cluster.cores:
            decoding = on_one_core / max(1, cluster.cores - 1)
            waiting_for_data += phase.share_of_steps * max(0.0, decoding - busy_in_phase)
    return Estimate(
        zero=layout.zero,
        within_nodes=parallel.within_nodes,
        activation_checkpointing=checkpointing,
        micro_batch_size=micro,
        state_gb=memory.state / 1e9,
        peak_gb=memory.peak(micro) / 1e9,
        fits=memory.peak(micro) <= room,
        step_s=busy + waiting_for_data,
        waiting_for_network_s=network,
        waiting_for_data_s=waiting_for_data,
        cores_needed=1 + math.ceil(decoding_cores),
    )


def layouts_to_compare(own: Parallel, cluster: Cluster) -> list[Parallel]:
    shardings = [(stage, False) for stage in range(4)]
    if cluster.nodes > 1 and cluster.node_size > 1:
        shardings.append((3, True))
    return [
        Parallel(zero=stage, within_nodes=within, offload=own.offload and stage > 0, activation_checkpointing=each)
        for stage, within in shardings
        for each in RECOMPUTE_COST
    ]


def best_of(estimates: list[Estimate]) -> Estimate | None:
    """The first that fits and is about as quick as any. Waiting for the loader is left out, as more cores end it."""
    seconds = {each: each.step_s - each.waiting_for_data_s for each in estimates if each.fits}
    return next((each for each in seconds if seconds[each] <= (1 + TOO_CLOSE_TO_TELL) * min(seconds.values())), None)
