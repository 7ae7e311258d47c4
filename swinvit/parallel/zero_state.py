"""ZeRO's stages 1 and 2. Every rank has the whole weights, and a share of the optimiser's state.

DeepSpeed gives each rank one stretch of each parameter group. The groups are cut into small *sections*, so that every
bucket of gradients is spread over all ranks, and the first blocks' weights can arrive before the last ones'.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swinvit.models.layers import Head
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
from swinvit.parallel.blocks import dense_weights, regions_of
from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.ranks import Ranks
from swinvit.parallel.summing import all_gather, completed, summing_to_owners
from swinvit.parallel.zero import ZeRO

SECTIONS_A_BUCKET = 2
LIVE_BUCKETS = 3  # DeepSpeed's two, and the copies that travel


@dataclass(frozen=True)
class _Section:
    group: int  # of the optimiser
    weights: list[Tensor]
    wire_dtype: torch.dtype


class _Slice(NamedTuple):
    """A stretch of a bucket, as DeepSpeed describes it."""

    owners: frozenset[int]
    gradient: Tensor
    total: Tensor  # where its owner sums it


def _cut(weights: list[Tensor], limit: int) -> Iterator[list[Tensor]]:
    part: list[Tensor] = []
    size = 0
    for weight in weights:
        if part and size + weight.numel() > limit:
            yield part
            part, size = [], 0
        part.append(weight)
        size += weight.numel()
    yield part


class ShardedState(ZeRO):
    min_buckets = 8

    def state_bytes(self, size: ModelSize, world: int) -> StateBytes:
        gradients = FP32_BYTES * (size.trained // world + LIVE_BUCKETS * self.bucket_elements(size.weights))
        if self.layout.zero == 1 and self.layout.micro_steps > 1:
            gradients = max(gradients, FP32_BYTES * size.trained)
        master_copy = self.own_share(size.trained, world)
        return StateBytes(
            FP32_BYTES * size.weights, gradients, self.own_share(size.optimizer_state, world) + master_copy
        )

    def traffic(self, size: ModelSize, node_share: float) -> list[Traffic]:
        """Stage 1 sums the gradients in the last micro-batch, and stage 2 in each. The weights arrive in the first."""
        micro_steps, whole = self.layout.micro_steps, self.layout.wire_dtype.itemsize * size.trained
        buckets = math.ceil(size.trained / self.bucket_elements(size.weights))
        sums = 1 if self.layout.zero == 1 else micro_steps
        cover = BACKWARD_SHARE * sums / micro_steps if self.layout.on_gpu else 0  # it takes a second stream
        return [
            Traffic([Transfer(whole * sums, buckets * sums)], cover),
            Traffic([Transfer(whole, SECTIONS_A_BUCKET * buckets)], FORWARD_SHARE / micro_steps),
            self.muon_traffic(size, node_share),
        ]

    def stage_settings(self, module: nn.Module, weights: int) -> dict[str, Any]:
        return {
            "overlap_comm": True,
            "parameter_alignment": True,  # compiled kernels take each weight to begin on a 16-byte boundary
            "compute_grad_norm": self.layout.offload,  # its own reads the norm back, and offloading insists on it
        }

    def _cut_into_sections(self, module: nn.Module, groups: list[Names]) -> list[_Section]:
        """In the order in which a forward pass needs them."""
        places: dict[Tensor, int] = {weight: place for place, weight in enumerate(module.parameters())}
        limit = self.bucket_elements(sum(weight.numel() for weight in places)) // SECTIONS_A_BUCKET
        dense = set(dense_weights(module).values())
        sections = []
        for number, group in enumerate(groups):
            wire_dtype = self.layout.wire_dtype if dense.issuperset(group) else torch.float32
            sections += [_Section(number, weights, wire_dtype) for weights in _cut(list(group), limit)]
        return sorted(sections, key=lambda section: places[section.weights[0]])

    def attach(self, module: nn.Module, groups: list[Names], update: Update, ranks: Ranks) -> None:
        self.update = update
        self.sections = self._cut_into_sections(module, groups)
        self.gradients: list[Tensor] = []  # of the sections that DeepSpeed has handed over in this step
        self.arriving: dict[int, tuple[dist.Work | None, Tensor]] = {}  # by section
        self.zero = self.start(module, [section.weights for section in self.sections], self._receive, ranks)
        self.zero.allreduce_and_scatter = self._sum_bucket
        self.zero._use_compact_grad_partition_buffer = lambda group: True  # or it would keep whole matrices' gradients
        self._wait_for_weights_in(module)

        self.partitions: list[Tensor] = self.zero.single_partition_of_fp32_groups
        self.holders = [self._of_group(number, self.partitions) for number in range(len(groups))]
        self.fragments = []
        for partition, section in zip(self.partitions, self.sections):
            for weight in section.weights:
                if held := vars(weight)["_hp_mapping"]:
                    name, stretch = groups[section.group][weight], held.lp_fragment_address
                    piece = Piece(name, stretch.start, stretch.numel)
                    self.fragments.append(Fragment(piece, partition, held.hp_fragment_address.start))

    def _of_group(self, number: int, by_section: list[Tensor]) -> list[Tensor]:
        return [tensor for tensor, section in zip(by_section, self.sections) if section.group == number]

    def _sum_bucket(self, bucket: list[tuple[Any, ...]], *_: Any, **__: Any) -> None:
        """In place of DeepSpeed's all-reduce, which sends twice as much. The values are already divided."""
        by_owner: list[list[_Slice]] = [[] for _ in range(self.ranks.world)]
        for each in map(_Slice._make, bucket):
            (owner,) = each.owners
            by_owner[owner].append(each)
        values = torch.cat([each.gradient for slices in by_owner for each in slices])
        lengths = [sum(len(each.gradient) for each in slices) for slices in by_owner]
        sums = completed(summing_to_owners(values, lengths, self.layout.wire_dtype, self.ranks))
        if own := by_owner[self.ranks.rank]:
            torch._foreach_add_([each.total for each in own], sums.split([len(each.total) for each in own]))

    def _receive(self, section: int, gradient: Tensor) -> None:
        """The optimiser waits for the last section, since clipping and Muon need them all."""
        self.gradients.append(gradient)
        if len(self.gradients) < len(self.sections):
            return
        gradients, self.gradients = self.gradients, []
        own_square = nn.utils.get_total_norm(gradients).square().to(self.ranks.device)
        self.norm = self.ranks.sum(own_square).sqrt()
        for number in range(len(self.holders)):
            self.update(number, self._of_group(number, gradients), self.norm)

    def _send_weights(self, **_: Any) -> None:
        """In place of DeepSpeed's gather, which is in fp32 and is waited for at once."""
        for number, (section, partition) in enumerate(zip(self.sections, self.partitions)):
            if self.ranks.world == 1:
                self.arriving[number] = None, partition.detach()
                continue
            own = partition.detach().to(self.ranks.device, section.wire_dtype)
            whole = own.new_empty(self.ranks.world * len(own))
            self.arriving[number] = all_gather(whole, own, async_op=True), whole

    def _wait_for(self, sections: list[int], *_: Any) -> None:
        for number in sections:
            if number in self.arriving:
                work, whole = self.arriving.pop(number)
                if work:
                    work.wait()
                self.zero.bit16_groups_flat[number].data.copy_(whole)

    def _wait_for_weights_in(self, module: nn.Module) -> None:
        """Each region waits for its own as it starts. A user's code may read any weight at any time."""
        section_of = {weight: number for number, section in enumerate(self.sections) for weight in section.weights}

        def sections_of(part: nn.Module) -> list[int]:
            return sorted({section_of[weight] for weight in part.parameters() if weight in section_of})

        if not self.layout.is_built_in:
            return
        late: set[Tensor] = set()
        for part in [*regions_of(module), *(each for each in module.modules() if isinstance(each, Head))]:
            self.cleanup.enter_context(part.register_forward_pre_hook(partial(self._wait_for, sections_of(part))))
            late.update(part.parameters())
        early = sorted({number for weight, number in section_of.items() if weight not in late})
        self.cleanup.enter_context(module.register_forward_pre_hook(partial(self._wait_for, early)))

    def backward(self, loss: Tensor) -> None:
        self._wait_for(list(self.arriving))
        with mock.patch("deepspeed.runtime.zero.stage_1_and_2.all_gather_dp_groups", self._send_weights):
            super().backward(loss)
        if not self.layout.is_built_in:
            self._wait_for(list(self.arriving))

    @contextmanager
    def editing_weights(self, module: nn.Module) -> Iterator[None]:
        self._wait_for(list(self.arriving))
        yield
        for section, partition, flat in zip(self.sections, self.partitions, self.zero.bit16_groups_flat):
            own = flat.chunk(self.ranks.world)[self.ranks.rank].to(partition.device)
            is_unchanged = own.to(section.wire_dtype) == partition.to(section.wire_dtype)
            partition.data.copy_(torch.where(is_unchanged, partition.data, own))

    def close(self) -> None:
        self._wait_for(list(self.arriving))
        super().close()
