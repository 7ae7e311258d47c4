"""The back end that shards: DeepSpeed's ZeRO. Stage 1 shards the optimiser, 2 also the gradients, 3 also the weights.

It reads DeepSpeed's partition tables, which is why DeepSpeed's version is bounded.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn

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
from swinvit.parallel.blocks import regions_of
from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import TIMEOUT, Ranks, as_a_group

MAX_BUCKET_ELEMENTS = 25_000_000
MIN_BUCKETS = 8  # so that reducing one overlaps the backward pass of the next
LIVE_BUCKETS = 4  # of weights that stage 3 keeps gathered
SMALL_WEIGHT = 10_000  # elements, under which stage 3 keeps a weight whole


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """accelerate tells transformers of the config here, and fails where that is not installed."""


def bucket_elements(weights: int) -> int:
    return min(MAX_BUCKET_ELEMENTS, weights // MIN_BUCKETS + 1)


def deepspeed_config(layout: Layout, weights: int) -> dict[str, Any]:
    bucket = bucket_elements(weights)
    zero: dict[str, Any] = {
        "stage": layout.zero,
        "reduce_bucket_size": bucket,
        "overlap_comm": layout.on_gpu,
        "parameter_alignment": True,  # compiled kernels take each weight to begin on a 16-byte boundary
    }
    if layout.zero == 3:
        zero |= {
            "sub_group_size": 2 * weights,  # one for each parameter group, so that Muon sees all its fragments at once
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": SMALL_WEIGHT,
            "stage3_max_live_parameters": LIVE_BUCKETS * bucket,
            "stage3_max_reuse_distance": LIVE_BUCKETS * bucket,  # by default a model of this size would stay gathered
            # It would replace F.linear for the whole process, with one that adds the bias in place. Selective
            # activation checkpointing then adds that twice.
            "memory_efficient_linear": False,
        }
    zero |= layout.zero_tuning
    if layout.offload:
        host = {"device": "cpu", "pin_memory": layout.on_gpu}
        zero["offload_optimizer"] = host
        if layout.zero == 3:
            zero["offload_param"] = host
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's bookkeeping
        "gradient_accumulation_steps": layout.micro_steps,
        "gradient_clipping": 0.0,  # the optimiser clips, the same way on every back end
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it waits for the device before every micro-batch
    }


def _with_input_gradient(region: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Stage 3 collects a region's gradients when its input's arrives, which after frozen layers it never would."""
    first, *others = inputs
    if torch.is_grad_enabled() and not first.requires_grad and any(w.requires_grad for w in region.parameters()):
        first = first.detach().requires_grad_()
    return first, *others


def _gather_by_region(module: nn.Module) -> None:
    """A region's weights are gathered together, so that no hook interrupts its compiled graph."""
    from deepspeed.utils import set_z3_leaf_module

    for region in regions_of(module):
        set_z3_leaf_module(region, True)
        region.register_forward_pre_hook(_with_input_gradient)


class ZeRO(Backend):
    is_sharded = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.moves_weights = layout.zero == 3
        self.cleanup = ExitStack()

    def state_bytes(self, size: ModelSize, world: int) -> StateBytes:
        def own_share(elements: int) -> int:
            return 0 if self.layout.offload else FP32_BYTES * elements // world

        optimizer = own_share(size.optimizer_state)
        gradients = own_share(size.trained) + FP32_BYTES * bucket_elements(size.weights)
        if self.moves_weights:
            return StateBytes(own_share(size.weights), gradients, optimizer)
        if self.layout.zero == 1:
            gradients = FP32_BYTES * size.trained
        master_copy = own_share(size.trained)  # which these stages keep even of fp32 weights
        return StateBytes(FP32_BYTES * size.weights, gradients, optimizer + master_copy)

    def kept_weight_bytes(self, size: ModelSize) -> int:
        gathered = FP32_BYTES * size.weights if self.moves_weights else 0
        return super().kept_weight_bytes(size) or gathered

    def traffic(self, size: ModelSize, node_share: float) -> Traffic:
        """Stages 1 and 2 all-reduce each bucket and gather the weights after a step. Stage 3 gathers in each pass."""
        whole, micro_steps = FP32_BYTES * size.trained, self.layout.micro_steps
        muon = (FP32_BYTES + HALF_BYTES) * size.muon * node_share  # pieces go in fp32, and come back in bf16
        if self.moves_weights:
            return Traffic((2 * FP32_BYTES * size.weights + whole) * micro_steps, cover=1, exposed=muon)
        if self.layout.zero == 2:
            return Traffic(2 * whole * micro_steps, BACKWARD_SHARE, exposed=whole + muon)
        return Traffic(2 * whole, BACKWARD_SHARE / micro_steps, exposed=whole + muon)

    def attach(
        self, module: nn.Module, optimizer: torch.optim.Optimizer, names: dict[Tensor, str], ranks: Ranks
    ) -> None:
        self.ranks = ranks
        self.cleanup.enter_context(as_a_group(ranks.device))
        config = deepspeed_config(self.layout, sum(weight.numel() for weight in module.parameters()))
        with accelerate_settings(ACCELERATE_USE_DEEPSPEED="true"):
            import deepspeed

            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU spends a minute compiling it
            if self.moves_weights:
                _gather_by_region(module)
            group = InitProcessGroupKwargs(backend=dist.get_backend(), timeout=TIMEOUT)
            plugin = _Plugin(hf_ds_config=config, zero3_init_flag=False)
            self.accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[group])
            self.wrapped, _ = self.accelerator.prepare(module, optimizer)
        self.cleanup.callback(self.wrapped.destroy)  # its hooks on the weights keep it alive, unseen by any collection
        self.require_running(f"ZeRO-{self.layout.zero}")
        if self.moves_weights:
            self._read_partitioned_weights(names)
        else:
            self._read_partitioned_groups(names)

    def _read_partitioned_groups(self, names: dict[Tensor, str]) -> None:
        """Stages 1 and 2 flatten each group, and give each rank one stretch of it."""
        zero = self.wrapped.optimizer
        self.holders = [[holder] for holder in zero.single_partition_of_fp32_groups]
        self.fragments = []
        for holder, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups):
            for weight in weights:
                if held := weight._hp_mapping:
                    piece = Piece(names[weight], held.lp_fragment_address.start, held.lp_fragment_address.numel)
                    self.fragments.append(Fragment(piece, holder, held.hp_fragment_address.start))

    def _read_partitioned_weights(self, names: dict[Tensor, str]) -> None:
        """Stage 3 gives each rank one stretch of every weight."""
        zero = self.wrapped.optimizer
        self.holders = [[holder] for holder in zero.fp32_partitioned_groups_flat]
        self.fragments = []
        for holder, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups):
            for weight in weights:
                _, offset, _ = zero.grad_position[zero.get_param_id(weight)]
                piece, _ = self.own_part(weight, names[weight])
                if piece.length:
                    self.fragments.append(Fragment(piece, holder, offset))

    def own_part(self, weight: Any, name: str) -> tuple[Piece, Tensor]:
        if not self.moves_weights:
            piece, values = super().own_part(weight, name)
            return (piece, values) if self.ranks.leads else (Piece(name, 0, 0), values[:0])
        stretch = weight.ds_tensor.ds_numel
        start = min(self.ranks.rank * stretch, weight.ds_numel)
        length = min(stretch, weight.ds_numel - start)  # the rest is padding
        return Piece(name, start, length), weight.ds_tensor.detach()[:length]

    @property
    def name(self) -> str:
        is_deepspeed = hasattr(self.wrapped, "zero_optimization_stage")
        return f"ZeRO-{int(self.wrapped.zero_optimization_stage())}" if is_deepspeed else type(self.wrapped).__name__

    @contextmanager
    def micro_step(self, is_last: bool) -> Iterator[None]:
        self.accelerator.sync_gradients = is_last
        yield

    def backward(self, loss: Tensor) -> None:
        """The last one also takes the optimiser's step."""
        self.accelerator.backward(loss, scale_wrt_gas=False)

    def gradient_norm(self) -> Tensor:
        return self.wrapped.optimizer._global_grad_norm

    def finish_step(self) -> Tensor:
        if self.wrapped.optimizer.overflow:  # it has then skipped the step, and taken no norm
            return torch.full((), torch.inf, device=self.ranks.device)
        return self.gradient_norm()

    def close(self) -> None:
        self.cleanup.close()
        super().close()
