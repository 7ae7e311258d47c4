"""Choosing a run's layout and back end. The recipe decides, and where it is silent, `accelerate launch` does."""

import torch

from swinvit.console import say
from swinvit.errors import UserError
from swinvit.parallel.backend import Backend
from swinvit.parallel.ddp import DDP
from swinvit.parallel.launcher import Launched, read_launcher
from swinvit.parallel.layout import Layout
from swinvit.parallel.zero_state import ShardedState
from swinvit.parallel.zero_weights import ShardedWeights
from swinvit.recipe.schema import Recipe

BACKENDS: list[type[Backend]] = [DDP, ShardedState, ShardedState, ShardedWeights]  # by ZeRO stage


def backend_for(layout: Layout) -> Backend:
    return BACKENDS[layout.zero](layout)


def _choose_precision(recipe: Recipe, launched: Launched, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    precision: str = recipe.train.precision
    if precision == "auto":
        half = "bf16" if has_bf16 else "fp16"
        precision = launched.precision or (half if on_gpu else "fp32")
    elif launched.precision not in (None, precision):
        say(f"Using the recipe's train.precision={precision}, not the launcher's {launched.precision}.")
    if precision == "fp16" and not on_gpu:
        raise UserError("fp16 needs a GPU. Set train.precision=fp32 or bf16.")
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
    return precision


def _choose_stage(recipe: Recipe, launched: Launched) -> int:
    stage = recipe.parallel.zero
    if stage is None:
        stage = launched.zero or 0
    elif launched.zero not in (None, stage):
        say(f"Using the recipe's parallel.zero={stage}, not the launcher's stage {launched.zero}.")
    if recipe.parallel.offload and not stage:
        raise UserError("parallel.offload needs ZeRO. Set parallel.zero to 1, 2 or 3.")
    if recipe.parallel.within_nodes and stage != 3:
        raise UserError("parallel.within_nodes is for ZeRO-3. Set parallel.zero=3, or unset it.")
    return stage


def choose_layout(recipe: Recipe, device: torch.device, node_size: int = 0) -> Layout:
    """`node_size` is the number of ranks in each node, where there are several nodes."""
    on_gpu = device.type == "cuda"
    launched = read_launcher(recipe, on_gpu)
    stage = _choose_stage(recipe, launched)
    return Layout(
        zero=stage,
        offload=stage > 0 and (recipe.parallel.offload or launched.offload),
        precision=_choose_precision(recipe, launched, device),
        on_gpu=on_gpu,
        deterministic=recipe.train.deterministic,
        shard_ranks=node_size if recipe.parallel.within_nodes else 0,
        zero_tuning=launched.zero_tuning,
    )
