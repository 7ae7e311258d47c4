"""The back end on which every rank holds everything: torch's DDP, or a single process."""

from contextlib import AbstractContextManager, nullcontext

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.parallel.backend import (
    BACKWARD_SHARE,
    FP32_BYTES,
    HALF_BYTES,
    Backend,
    ModelSize,
    StateBytes,
    Traffic,
    accelerate_settings,
)
from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.ranks import Ranks


class DDP(Backend):
    def state_bytes(self, size: ModelSize, world: int) -> StateBytes:
        return StateBytes(FP32_BYTES * size.weights, FP32_BYTES * size.trained, FP32_BYTES * size.optimizer_state)

    def traffic(self, size: ModelSize, node_share: float) -> Traffic:
        """An all-reduce sends the gradient twice, in the last micro-batch. Muon's results are all-gathered."""
        cover = BACKWARD_SHARE / self.layout.micro_steps
        return Traffic(2 * FP32_BYTES * size.trained, cover, exposed=HALF_BYTES * size.muon)

    def attach(
        self, module: nn.Module, optimizer: torch.optim.Optimizer, names: dict[Tensor, str], ranks: Ranks
    ) -> None:
        self.ranks = ranks
        self.optimizer = optimizer
        self.names = names
        # Looking for unused parameters stops DDP from regrouping its buckets after the first step, which would make
        # the first step after a resume sum in another order. Two ranks have only one order.
        keeps_order = (self.layout.deterministic or not self.layout.on_gpu) and ranks.world > 2
        options = DistributedDataParallelKwargs(
            gradient_as_bucket_view=True, broadcast_buffers=False, find_unused_parameters=keeps_order
        )
        with accelerate_settings(LOCAL_RANK=None) if ranks.world == 1 else accelerate_settings():
            self.accelerator = Accelerator(cpu=not self.layout.on_gpu, kwargs_handlers=[options])
            self.wrapped = self.accelerator.prepare(module)
        self.require_running("DDP" if ranks.world > 1 else "single")
        self.holders = [group["params"] for group in optimizer.param_groups]
        self.fragments = [Fragment(Piece(name, 0, weight.numel()), weight, 0) for weight, name in names.items()]

    @property
    def name(self) -> str:
        return "DDP" if isinstance(self.wrapped, nn.parallel.DistributedDataParallel) else "single"

    def micro_step(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last else self.accelerator.no_sync(self.wrapped)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def gradient_norm(self) -> Tensor:
        return self.norm

    def finish_step(self) -> Tensor:
        grads = [weight.grad for weight in self.names if weight.grad is not None]
        if len(grads) < len(self.names):
            unused = next(name for weight, name in self.names.items() if weight.grad is None)
            raise UserError(f"The loss does not depend on the weight {unused}. Use it, or list it in model.freeze.")
        self.norm = nn.utils.get_total_norm(grads)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.norm
