"""The one module that knows accelerate and DeepSpeed.

Weights, gradients and optimiser state are fp32 on every back end, and half precision is autocast. So a ZeRO stage
changes where the numbers lie and not what they are.
"""

import copy
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import clear_environment
from torch import Tensor, nn

from swinvit.models.layers import Region
from swinvit.recipe.schema import Recipe
from swinvit.train.fragments import Fragment, Piece
from swinvit.train.layout import Layout, bucket_elements
from swinvit.train.muon import Orthogonalizer
from swinvit.train.objectives import Objective
from swinvit.train.optimizer import Guard, Update, parameter_groups
from swinvit.train.preparing import Prepared
from swinvit.train.ranks import TIMEOUT, Ranks, start_group


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """accelerate tells transformers of the config here, and fails where that is not installed."""


def _deepspeed_config(layout: Layout, parameters: int) -> dict[str, Any]:
    bucket = bucket_elements(parameters)
    zero: dict[str, Any] = {"stage": layout.zero, "reduce_bucket_size": bucket, "overlap_comm": layout.on_gpu}
    zero["parameter_alignment"] = True  # compiled kernels take each weight to begin on a 16-byte boundary
    if layout.zero == 3:
        # One sub-group for each parameter group, so that Muon sees all of a rank's fragments at once.
        zero |= {"sub_group_size": 2 * parameters, "stage3_prefetch_bucket_size": bucket}
        zero |= {"stage3_param_persistence_threshold": 10_000, "stage3_max_live_parameters": 4 * bucket}
        zero["stage3_max_reuse_distance"] = 4 * bucket  # by default a model of this size would stay gathered whole
        # That option replaces F.linear for the whole process, with one that adds the bias in place. Selective
        # activation checkpointing then adds it twice.
        zero["memory_efficient_linear"] = False
    zero |= layout.zero_tuning
    if layout.offload:
        host = {"device": "cpu", "pin_memory": layout.on_gpu}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if layout.zero == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's bookkeeping
        "gradient_accumulation_steps": layout.micro_steps,
        "gradient_clipping": 0.0,  # the optimiser clips, the same way on every back end
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # it waits for the device before every micro-batch
    }


def _import_deepspeed(objective: nn.Module, layout: Layout) -> None:
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU run spends a minute compiling it
    if layout.zero == 3 and (kinds := {type(part) for part in objective.modules() if isinstance(part, Region)}):
        # A region's weights are gathered together, so no hook interrupts its compiled graph.
        deepspeed.utils.set_z3_leaf_modules(objective, list(kinds))


def _zero_fragments(zero: Any, names: dict[Tensor, str], stage: int, rank: int) -> tuple[list[Tensor], list[Fragment]]:
    fragments = []
    if stage < 3:
        for holder, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups):
            for weight in weights:
                if held := weight._hp_mapping:
                    piece = Piece(names[weight], held.lp_fragment_address.start, held.lp_fragment_address.numel)
                    fragments.append(Fragment(piece, holder, held.hp_fragment_address.start))
        return zero.single_partition_of_fp32_groups, fragments
    for holder, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups):
        for weight in weights:
            _, offset, size = zero.grad_position[zero.get_param_id(weight)]
            if (length := min(size, weight.ds_numel - rank * size)) > 0:  # the rest is padding
                fragments.append(Fragment(Piece(names[weight], rank * size, length), holder, offset))
    return zero.fp32_partitioned_groups_flat, fragments


def _nothing() -> None:
    pass


class Engine:
    def __init__(self, prepared: Prepared, recipe: Recipe, layout: Layout, ranks: Ranks) -> None:
        objective = prepared.objective
        self.prepared, self.objective, self.layout, self.ranks = prepared, objective, layout, ranks
        self.batch_size = recipe.train.batch_size
        stored = objective.stored_tensors()
        self.names: dict[Tensor, str] = {t: name for name, t in stored.items() if isinstance(t, nn.Parameter)}
        self.shapes = {name: weight.shape for weight, name in self.names.items()}
        self.constants = {name: tensor.cpu() for name, tensor in stored.items() if name not in self.shapes}
        self.guard = Guard(layout.precision == "fp16", ranks.device)
        groups = parameter_groups(objective, recipe.optim)
        matrices = {self.names[w]: w.flatten(1).shape for g in groups if g["rule"] == "muon" for w in g["params"]}
        self.optimizer = Update(groups, recipe.optim, self.guard, recipe.train.ema)
        self.optimizer.grad_norm = lambda: self.backend.optimizer._global_grad_norm if layout.zero else self._norm

        self._prepare(recipe)
        if layout.zero:
            flat, self.fragments = _zero_fragments(self.backend.optimizer, self.names, layout.zero, ranks.rank)
            self.optimizer.allocate([[holder] for holder in flat])
        else:
            self.fragments = [Fragment(Piece(name, 0, w.numel()), w, 0) for w, name in self.names.items()]
            self.optimizer.allocate([group["params"] for group in groups])
        if matrices:
            self.optimizer.orthogonalize = Orthogonalizer(self.fragments, matrices, ranks, layout.zero > 0)

    def _prepare(self, recipe: Recipe) -> None:
        layout, world = self.layout, self.ranks.world
        if layout.zero:
            start_group(self.ranks.device)
        # accelerate reads its settings from the environment, where the launcher's may not be the recipe's.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
        if layout.zero:
            variables["ACCELERATE_USE_DEEPSPEED"] = "true"
        elif world == 1:
            variables.pop("LOCAL_RANK", None)
        variables.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        AcceleratorState._reset_state(reset_partial_state=True)
        with clear_environment(), redirect_stdout(None):
            os.environ.update(variables)
            if layout.zero:
                _import_deepspeed(self.objective, layout)
                config = _deepspeed_config(layout, sum(shape.numel() for shape in self.shapes.values()))
                group = InitProcessGroupKwargs(backend=dist.get_backend(), timeout=TIMEOUT)
                plugin = _Plugin(hf_ds_config=config, zero3_init_flag=False)
                self.accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[group])
                self.backend, _ = self.accelerator.prepare(self.objective, self.optimizer)
            else:
                # Looking for unused parameters stops DDP from regrouping its buckets after the first step, which
                # would make the first step after a resume sum in another order.
                exact = recipe.train.deterministic or not layout.on_gpu
                options = DistributedDataParallelKwargs(
                    gradient_as_bucket_view=True, broadcast_buffers=False, find_unused_parameters=exact and world > 2
                )
                self.accelerator = Accelerator(cpu=not layout.on_gpu, kwargs_handlers=[options])
                self.backend = self.accelerator.prepare(self.objective)
        wanted = f"ZeRO-{layout.zero}" if layout.zero else "DDP" if world > 1 else "single"
        if (self.kind, self.accelerator.num_processes) != (wanted, world):
            raise RuntimeError(f"Asked for {wanted} on {world}, got {self.kind} on {self.accelerator.num_processes}.")

    @property
    def kind(self) -> str:
        """What really runs, read from the objects that do."""
        if type(self.backend).__name__ == "DeepSpeedEngine":
            return f"ZeRO-{int(self.backend.zero_optimization_stage())}"
        return "DDP" if isinstance(self.backend, nn.parallel.DistributedDataParallel) else "single"

    def update(
        self, micro_batches: Iterable[tuple[tuple[Any, ...], bool]], lr: float, meanwhile: Callable[[], None] = _nothing
    ) -> tuple[Tensor, Tensor]:
        """One optimiser step. Returns this rank's part of the global mean loss, and the gradient norm.

        A micro-batch that is not to be counted is only there to keep this rank in step with the others.
        `meanwhile` is work for the host, which is done while the device is busy with the last forward pass.
        """
        self.optimizer.lr, scale, total = lr, self.guard.loss_scale, torch.zeros((), device=self.ranks.device)
        for number, (inputs, counted) in enumerate(micro_batches, 1):
            last = self.accelerator.sync_gradients = number == self.layout.micro_steps
            with nullcontext() if last or self.kind != "DDP" else self.backend.no_sync():
                with self.prepared.one_pass(inputs, self.layout.graphed):
                    loss = self.backend(*inputs) * (counted / self.batch_size)
                if last:
                    meanwhile()
                # The back ends average over ranks. Under DeepSpeed the last backward also takes the step.
                options = {"scale_wrt_gas": False} if self.layout.zero else {}
                self.accelerator.backward(loss * (scale * self.ranks.world), **options)
            total += loss.detach()
        if not self.layout.zero:
            self._norm = nn.utils.get_total_norm([w.grad for w in self.names if w.grad is not None])
            self.optimizer.step()
            self.optimizer.zero_grad()
        overflowed = self.layout.zero and self.backend.optimizer.overflow
        norm = torch.full_like(scale, torch.inf) if overflowed else self.optimizer.grad_norm().to(scale) / scale
        self.guard.observe(norm.isfinite())
        self.optimizer.average()
        return total, norm

    def close(self) -> None:
        """Lets go of the weights and their state, so that a sweep in one process does not pile them up."""
        self.prepared.forget_graphs()
        if self.layout.zero:
            self.backend.destroy()  # its hooks on the weights keep it alive in a way that no collection finds
        AcceleratorState._reset_state(reset_partial_state=True)

    def held(self, kind: str) -> list[tuple[Piece, Tensor]]:
        """This rank's pieces of the weights ("model"), the optimiser's moments or the EMA."""
        slots = self.optimizer.slots[kind]
        return [(f.piece, f.within(slots[f.holder])) for f in self.fragments if f.holder in slots]

    def replica(self, kind: str = "model") -> Objective:
        """A plain copy with whole weights, which a rank can run on its own. All ranks must ask for it."""
        if self.prepared.graphs:
            self.prepared.graphs.make_room()
        sizes = [shape.numel() for shape in self.shapes.values()]
        flat = torch.zeros(sum(sizes), device=self.ranks.device)
        whole = dict(zip(self.shapes, flat.split(sizes)))
        for piece, values in self.held(kind):
            whole[piece.name][piece.start : piece.start + piece.length] = values
        if self.layout.zero and self.ranks.world > 1:
            dist.all_reduce(flat)
        blanks = self.prepared.blank.stored_tensors()
        filled = {id(blanks[name]): nn.Parameter(whole[name].view(shape), False) for name, shape in self.shapes.items()}
        return copy.deepcopy(self.prepared.blank, filled).eval()
