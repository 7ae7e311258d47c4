"""The back end on which every rank holds everything: torch's DDP, or a single process."""

import math
import weakref
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.parallel.backend import (
    BACKWARD_SHARE,
    FP32_BYTES,
    HALF_BYTES,
    Backend,
    ModelSize,
    Names,
    StateBytes,
    Traffic,
    Transfer,
    Update,
    accelerate_settings,
)
from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.ranks import Ranks
from swinvit.parallel.summing import Exchange, averaging

MAX_BUCKET_MB = 25  # torch's default
MIN_BUCKETS = 16  # since the last two have nothing to hide behind
_ENDED = object()


def _bucket_mb(trained: int) -> int:
    return min(MAX_BUCKET_MB, math.ceil(FP32_BYTES * trained / MIN_BUCKETS / 2**20))


class DDP(Backend):
    def state_bytes(self, size: ModelSize, world: int) -> StateBytes:
        return StateBytes(FP32_BYTES * size.weights, FP32_BYTES * size.trained, FP32_BYTES * size.optimizer_state)

    def traffic(self, size: ModelSize, node_share: float) -> list[Traffic]:
        """The gradient is summed and gathered in the last micro-batch. Muon's results are all-gathered."""
        buckets = math.ceil(FP32_BYTES * size.trained / 2**20 / _bucket_mb(size.trained))
        gradient = Transfer(2 * self.layout.wire_dtype.itemsize * size.trained, 2 * buckets)
        muon = [Transfer(HALF_BYTES * size.muon, 2)] if size.muon else []
        return [Traffic([gradient], BACKWARD_SHARE / self.layout.micro_steps), Traffic(muon, cover=0)]

    def attach(self, module: nn.Module, groups: list[Names], update: Update, ranks: Ranks) -> None:
        self.ranks = ranks
        self.update = update
        self.names = {weight: name for group in groups for weight, name in group.items()}
        self.exchanges: list[Exchange] = []
        # Looking for unused parameters stops DDP from regrouping its buckets after the first step, which would make
        # the first step after a resume sum in another order. Two ranks have only one order.
        keeps_order = (self.layout.deterministic or not self.layout.on_gpu) and ranks.world > 2
        options = DistributedDataParallelKwargs(
            bucket_cap_mb=_bucket_mb(sum(weight.numel() for weight in self.names)),
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            find_unused_parameters=keeps_order,
        )
        with accelerate_settings(LOCAL_RANK=None) if ranks.world == 1 else accelerate_settings():
            self.accelerator = Accelerator(cpu=not self.layout.on_gpu, kwargs_handlers=[options])
            self.wrapped = self.accelerator.prepare(module)
        self.require_running("DDP" if ranks.world > 1 else "single")
        if ranks.world > 1 and self.layout.wire_dtype != torch.float32:
            # Weakly, since the garbage collector cannot see that DDP holds the hook.
            self.wrapped.register_comm_hook(weakref.proxy(self), DDP._send_bucket)
        self.holders = [list(group) for group in groups]
        self.fragments = [Fragment(Piece(name, 0, weight.numel()), weight, 0) for weight, name in self.names.items()]

    def _advance_exchanges(self) -> None:
        self.exchanges = [exchange for exchange in self.exchanges if next(exchange, _ENDED) is not _ENDED]

    def _send_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """The gradients are views of the bucket, so DDP need not wait for it. `finish_step` does."""
        self.exchanges.append(averaging(bucket.buffer(), self.layout.wire_dtype, self.ranks))
        self._advance_exchanges()
        handed_back: torch.futures.Future[Tensor] = torch.futures.Future()
        handed_back.set_result(bucket.buffer())
        return handed_back

    @property
    def name(self) -> str:
        return "DDP" if isinstance(self.wrapped, nn.parallel.DistributedDataParallel) else "single"

    def micro_step(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self.accelerator.no_sync(self.wrapped)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def _gradient_of(self, weight: Tensor) -> Tensor:
        if weight.grad is None:
            name = self.names[weight]
            raise UserError(f"The loss does not depend on the weight {name}. Use it, or list it in model.freeze.")
        return weight.grad

    def finish_step(self) -> Tensor:
        while self.exchanges:
            self._advance_exchanges()
        norm = nn.utils.get_total_norm(
            [self._gradient_of(weight) for weight in self.wrapped.parameters() if weight in self.names]
        )
        for number, holders in enumerate(self.holders):
            self.update(number, list(map(self._gradient_of, holders)), norm)
        self.wrapped.zero_grad()
        return norm
