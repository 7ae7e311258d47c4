"""ZeRO's stage 3. Each rank has one stretch of every weight, and no rank holds the whole model at any time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swinvit.parallel.backend import (
    BACKWARD_SHARE,
    FORWARD_SHARE,
    FP32_BYTES,
    ModelSize,
    Names,
    StateBytes,
    Traffic,
    Transfer,
    Update,
)
from swinvit.parallel.blocks import dense_weights, largest_region, regions_of
from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.layout import DTYPES
from swinvit.parallel.paging import Paging, bring_back
from swinvit.parallel.ranks import Ranks
from swinvit.parallel.releasing import release_between_passes
from swinvit.parallel.summing import completed, padded_to, summing_to_owners
from swinvit.parallel.zero import ZeRO
from swinvit.processes import return_freed_memory, reuse_freed_memory

LIVE_BUCKETS = 2  # of weights that stay gathered
LIVE_REGIONS = 4  # as many as it takes for a region, its gradient, its copies and the next region
# From this many weights on, CPU ranks hand freed memory back. That can double a step's time, but saves 6 bytes each.
LARGE_ON_A_CPU = 32_000_000
SMALL_WEIGHT = 10_000  # elements, under which a weight stays whole


def _with_input_gradient(region: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed collects a region's gradients when its input's arrives, which after frozen layers it never would."""
    first, *others = inputs
    if torch.is_grad_enabled() and not first.requires_grad and any(w.requires_grad for w in region.parameters()):
        first = first.detach().requires_grad_()
    return first, *others


def _as_one_tensor(gradients: list[Tensor]) -> Tensor:
    """A group's gradients lie one after another in DeepSpeed's buffer, so joining them needs no copy."""
    joined = gradients[0].as_strided([sum(map(len, gradients))], [1])
    assert joined.storage_offset() + len(joined) == gradients[-1].storage_offset() + len(gradients[-1])
    return joined


def _gather_together(weights: list[Any]) -> None:
    """Those that are not whole yet, in one message. DeepSpeed would take one for each of the small weights."""
    absent = [weight for weight in weights if weight.ds_status.name == "NOT_AVAILABLE"]
    for weight in absent:
        weight.ds_secondary_tensor = None  # the node's copy, which is out of date
    if absent:
        absent[0].all_gather_coalesced(absent).wait()


class ShardedWeights(ZeRO):
    moves_weights = True
    min_buckets = 48

    def state_bytes(self, size: ModelSize, world: int) -> StateBytes:
        weights = self.own_share(size.weights, world)
        if 0 < self.layout.shard_ranks < world:
            weights += self.own_share(size.weights, self.layout.shard_ranks)
        gradients = self.own_share(size.trained, world) + FP32_BYTES * self.bucket_elements(size.weights)
        return StateBytes(weights, gradients, self.own_share(size.optimizer_state, world))

    def kept_weight_bytes(self, size: ModelSize) -> int:
        return FP32_BYTES * (LIVE_BUCKETS * self.bucket_elements(size.weights) + LIVE_REGIONS * size.largest_region)

    def traffic(self, size: ModelSize, node_share: float) -> list[Traffic]:
        """Each pass gathers the weights. With a copy in each node, only a step's first gather crosses the network."""
        micro_steps, value_bytes = self.layout.micro_steps, self.layout.wire_dtype.itemsize
        buckets = math.ceil(size.weights / max(self.bucket_elements(size.weights), size.largest_region))

        def gathers(count: int, is_within_nodes: bool) -> Transfer:
            return Transfer(value_bytes * size.weights * count, buckets * count, is_within_nodes)

        has_copies = self.layout.shard_ranks > 0
        sums = Transfer(value_bytes * size.trained * micro_steps, buckets * micro_steps)
        backward_cover = BACKWARD_SHARE if self.layout.on_gpu else 0  # it takes a second stream
        return [
            Traffic([gathers(1, False)], FORWARD_SHARE / micro_steps),
            Traffic([gathers(micro_steps - 1, has_copies)], FORWARD_SHARE * (1 - 1 / micro_steps)),
            Traffic([gathers(micro_steps, has_copies), sums], backward_cover),
            self.muon_traffic(size, node_share),
        ]

    def build[M: nn.Module](self, make: Callable[[], M], ranks: Ranks) -> M:
        if ranks.world == 1:
            return make()
        return_freed_memory()
        paging = Paging(ranks)
        with paging:
            module = make()
        paging.bring_back_all_but(module.parameters())
        return module

    def place(self, module: nn.Module, device: torch.device) -> None:
        """The weights stay where they are until DeepSpeed takes them, one at a time."""
        for buffer in module.buffers():
            buffer.data = buffer.to(device)
        release_between_passes(module, DTYPES[self.layout.precision])

    @contextmanager
    def trying_alone(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        """All weights of one shape are the same zeros meanwhile."""
        real = {weight: weight.data for weight in module.parameters()}
        zeros = {shape: torch.zeros(shape, device=device) for shape in {weight.shape for weight in real}}
        try:
            for weight in real:
                weight.data = zeros[weight.shape]
            yield
        finally:
            for weight, data in real.items():
                weight.data = data

    def stage_settings(self, module: nn.Module, weights: int) -> dict[str, Any]:
        bucket = self.bucket_elements(weights)
        settings: dict[str, Any] = {
            "overlap_comm": self.layout.on_gpu,
            "sub_group_size": 2 * weights,  # one for each parameter group, so that Muon sees all its fragments at once
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": SMALL_WEIGHT,
            "stage3_max_live_parameters": LIVE_BUCKETS * bucket + 2 * largest_region(module),
            "stage3_max_reuse_distance": LIVE_BUCKETS * bucket,  # by default a model of this size would stay gathered
            # It would replace F.linear for the whole process, with one that adds the bias in place. Selective
            # activation checkpointing then adds that twice.
            "memory_efficient_linear": False,
        }
        if self.layout.shard_ranks > 1:
            settings["zero_hpz_partition_size"] = self.layout.shard_ranks
        if self.layout.offload:
            settings["offload_param"] = {"device": "cpu", "pin_memory": self.layout.on_gpu}
        return settings

    def before_preparing(self, module: nn.Module, config: dict[str, Any]) -> None:
        from deepspeed import zero
        from deepspeed.utils import groups, set_z3_leaf_module

        for region in regions_of(module):
            set_z3_leaf_module(region, True)  # gathered together, so that no hook interrupts its compiled graph
            region.register_forward_pre_hook(_with_input_gradient)
        for weight in dense_weights(module).values():
            if weight.numel() > config["zero_optimization"]["stage3_param_persistence_threshold"]:
                vars(weight)["comm_dtype"] = self.layout.wire_dtype
        self.cleanup.callback(setattr, groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)  # for the next run's sake
        partitioner = zero.Init(config_dict_or_path=config | {"train_batch_size": None}, dtype=torch.float32)
        for weight in module.parameters():
            bring_back(weight.untyped_storage(), self.ranks)
            partitioner._convert_to_zero_parameters([weight])

    def attach(self, module: nn.Module, groups: list[Names], update: Update, ranks: Ranks) -> None:
        self.update = update
        self.zero = self.start(module, [list(group) for group in groups], self._receive, ranks)
        self.zero._DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads = self._average_bucket
        self.zero.flatten = _as_one_tensor
        self.zero._post_step = partial(self._after_update, self.zero._post_step)
        self.zero.invalidate_secondary_tensor()  # the node's copy, since a checkpoint may be about to be read
        self.weights = {name: weight for group in groups for weight, name in group.items()}
        if self.layout.on_gpu or sum(vars(weight)["ds_numel"] for weight in module.parameters()) < LARGE_ON_A_CPU:
            reuse_freed_memory()
        self.cleanup.callback(reuse_freed_memory)
        self.holders = [[partition] for partition in self.zero.fp32_partitioned_groups_flat]
        self.fragments = []
        for (partition,), group in zip(self.holders, groups, strict=True):
            for weight, name in group.items():
                _, offset, _ = self.zero.grad_position[self.zero.get_param_id(weight)]
                piece, _ = self.part_of(weight, name)
                if piece.length:
                    self.fragments.append(Fragment(piece, partition, offset))

    def _average_bucket(self, weights: list[Any], _: torch.dtype) -> tuple[Tensor, ...]:
        """In place of DeepSpeed's, which sums in the precision that it sends. Gives this rank's stretch of each."""
        world, dtype = self.ranks.world, self.layout.wire_dtype
        padded = [padded_to(weight.grad.to(dtype).flatten(), weight.aligned_size()) for weight in weights]
        values = torch.cat([gradient.view(world, -1) for gradient in padded], dim=1)  # [ranks, stretches]
        del padded
        sums = completed(summing_to_owners(values.flatten(), [values.shape[1]] * world, dtype, self.ranks))
        return sums.float().div_(world).split([weight.partition_numel() for weight in weights])

    def _receive(self, group: int, gradient: Tensor) -> None:
        self.norm = self.zero._global_grad_norm
        self.update(group, [gradient], self.norm)

    def _after_update(self, post_step: Callable[[Any], None], timers: Any) -> None:
        _gather_together(self.zero.persistent_parameters)
        post_step(timers)

    @contextmanager
    def editing_weights(self, module: nn.Module) -> Iterator[None]:
        """A small weight is whole meanwhile, and a large one is this rank's stretch of it."""
        weights: list[Any] = list(module.parameters())
        small = [weight for weight in weights if weight.ds_persist]
        large = [weight for weight in weights if not weight.ds_persist]
        _gather_together(small)
        released = [weight.data for weight in large]
        for weight in large:
            weight.data = self.part_of(weight, "")[1]
        try:
            yield
        finally:
            for weight, data in zip(large, released):
                weight.data = data
        for weight in small:
            piece, values = self.part_of(weight, "")
            values.copy_(weight.data.view(-1)[piece.start : piece.stop])
        for weight in weights:
            weight.ds_secondary_tensor = None  # the node's copy
        if self.layout.offload:  # otherwise the master copy is the same memory
            for fragment in self.fragments:
                name = fragment.piece.name
                fragment.within(fragment.holder).copy_(self.part_of(self.weights[name], name)[1])

    def part_of(self, weight: Any, name: str) -> tuple[Piece, Tensor]:
        stretch = weight.ds_tensor.ds_numel
        start = min(self.ranks.rank * stretch, weight.ds_numel)
        length = min(stretch, weight.ds_numel - start)  # the rest is padding
        return Piece(name, start, length), weight.ds_tensor.detach()[:length]
