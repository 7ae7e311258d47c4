"""What the back ends on DeepSpeed's ZeRO share. Stages 1 and 2 are in `zero_state.py`, and 3 in `zero_weights.py`.

They read DeepSpeed's partition tables and replace some of its collectives, which is why its version is bounded.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
from torch import Tensor, nn

from swinvit.parallel.backend import FP32_BYTES, HALF_BYTES, Backend, ModelSize, Traffic, Transfer, accelerate_settings
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import TIMEOUT, Ranks, as_a_group

MAX_BUCKET_ELEMENTS = 25_000_000


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """accelerate tells transformers of the config here, and fails where that is not installed."""


class _Handover(torch.optim.Optimizer):
    """The optimiser that DeepSpeed sees. It steps one partition at a time, whose gradient this passes on."""

    def __init__(self, groups: list[list[Tensor]], receive: Callable[[int, Tensor], None]) -> None:
        super().__init__([{"params": weights, "number": number} for number, weights in enumerate(groups)], {"lr": 0})
        self.receive = receive

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for partition in group["params"]:
                self.receive(group["number"], partition.grad)


class ZeRO(Backend):
    is_sharded = True
    min_buckets: int  # so that sending one overlaps the computing of the next

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.cleanup = ExitStack()

    def bucket_elements(self, weights: int) -> int:
        own_choice = min(MAX_BUCKET_ELEMENTS, weights // self.min_buckets + 1)
        return int(self.layout.zero_tuning.get("reduce_bucket_size", own_choice))

    def own_share(self, elements: int, world: int) -> int:
        """The bytes that a rank's part of so many fp32 values takes on its device."""
        return 0 if self.layout.offload else FP32_BYTES * elements // world

    def muon_traffic(self, size: ModelSize, node_share: float) -> Traffic:
        """Pieces go to a matrix's owner in fp32, and come back in bf16."""
        transfer = Transfer((FP32_BYTES + HALF_BYTES) * size.muon * node_share, collectives=2)
        return Traffic([transfer] if size.muon else [], cover=0)

    def stage_settings(self, module: nn.Module, weights: int) -> dict[str, Any]:
        return {}

    def config(self, module: nn.Module) -> dict[str, Any]:
        layout, weights = self.layout, sum(weight.numel() for weight in module.parameters())
        zero: dict[str, Any] = {"stage": layout.zero, "reduce_bucket_size": self.bucket_elements(weights)}
        zero = zero | self.stage_settings(module, weights) | layout.zero_tuning
        if layout.offload:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": layout.on_gpu}
        return {
            "train_micro_batch_size_per_gpu": 1,  # only for DeepSpeed's bookkeeping
            "gradient_accumulation_steps": layout.micro_steps,
            "gradient_clipping": 0.0,  # the optimiser clips, the same way on every back end
            "zero_optimization": zero,
            "zero_force_ds_cpu_optimizer": False,
            "timers": {"throughput": {"enabled": False}},  # it waits for the device before every micro-batch
        }

    def before_preparing(self, module: nn.Module, config: dict[str, Any]) -> None:
        """DeepSpeed is running by now, and has not yet seen the module."""

    def start(
        self, module: nn.Module, groups: list[list[Tensor]], receive: Callable[[int, Tensor], None], ranks: Ranks
    ) -> Any:
        """Returns DeepSpeed's optimiser. In each step, `receive` is given each group's number and gradient."""
        self.ranks = ranks
        self.cleanup.enter_context(as_a_group(ranks.device))
        config = self.config(module)
        with accelerate_settings(ACCELERATE_USE_DEEPSPEED="true"):
            import deepspeed

            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a CPU spends a minute compiling it
            group = InitProcessGroupKwargs(backend=dist.get_backend(), timeout=TIMEOUT)
            plugin = _Plugin(hf_ds_config=config, zero3_init_flag=False)
            self.accelerator = Accelerator(deepspeed_plugin=plugin, kwargs_handlers=[group])
            self.before_preparing(module, config)
            self.wrapped, _ = self.accelerator.prepare(module, _Handover(groups, receive))
        self.cleanup.callback(self.wrapped.destroy)  # its hooks on the weights keep it alive, unseen by any collection
        self.require_running(f"ZeRO-{self.layout.zero}")
        return self.wrapped.optimizer

    @property
    def name(self) -> str:
        is_deepspeed = hasattr(self.wrapped, "zero_optimization_stage")
        return f"ZeRO-{int(self.wrapped.zero_optimization_stage())}" if is_deepspeed else type(self.wrapped).__name__

    @contextmanager
    def micro_step(self, is_last: bool) -> Iterator[None]:
        self.accelerator.sync_gradients = is_last
        self.norm = torch.full((), torch.inf, device=self.ranks.device)  # which stays if DeepSpeed skips the step
        yield

    def backward(self, loss: Tensor) -> None:
        """The last one also takes the optimiser's step."""
        self.accelerator.backward(loss, scale_wrt_gas=False)

    def finish_step(self) -> Tensor:
        return self.norm

    def close(self) -> None:
        self.cleanup.close()
        super().close()
