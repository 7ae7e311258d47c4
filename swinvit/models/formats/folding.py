"""Rewriting a model's tensors for a library that lacks one of its settings. Each change computes the same."""

import math
from dataclasses import replace

import torch.nn.functional as F

from swinvit.models.encoder import State
from swinvit.models.vit_config import ViTConfig


def ratio_for(hidden: int, dim: int) -> float:
    """The `mlp_ratio` that gives that width. A plain quotient may round to one less."""
    ratio = hidden / dim
    return ratio if int(dim * ratio) == hidden else math.nextafter(ratio, math.inf)


def fold_logit_scale(state: State, attention: str, factor: float) -> None:
    """A factor on a layer's logits goes into its queries, after their norm if they have one."""
    has_norm = f"{attention}.q_norm.weight" in state
    parts = ["q_norm.weight", "q_norm.bias"] if has_norm else ["qkv.weight", "qkv.bias", "q_bias"]
    for key in state.keys() & {f"{attention}.{part}" for part in parts}:
        state[key] = state[key].clone()
        queries = state[key][: len(state[key]) // 3] if ".qkv." in key else state[key]
        queries *= factor


def without_layer_scale(config: ViTConfig, state: State) -> tuple[ViTConfig, State]:
    """It goes into the layer before it."""
    state = dict(state)
    for key in [key for key in state if key.endswith(".gamma")]:
        gamma = state.pop(key)
        before = key.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        state[f"{before}.weight"] = state[f"{before}.weight"] * gamma[:, None]
        state[f"{before}.bias"] = state[f"{before}.bias"] * gamma
    return replace(config, layer_scale=None), state


def with_layer_scale(config: ViTConfig, state: State) -> tuple[ViTConfig, State]:
    if config.layer_scale:
        return config, state
    names = [f"blocks.{block}.ls{branch}.gamma" for block in range(config.depth) for branch in (1, 2)]
    return replace(config, layer_scale=1.0), state | {name: state["norm.weight"].new_ones(config.dim) for name in names}


def without_class_position(config: ViTConfig, state: State) -> tuple[ViTConfig, State]:
    """It is added to the class token."""
    if config.class_rows:
        table = state["pos_embed"]
        state = state | {"cls_token": state["cls_token"] + table[:, :1], "pos_embed": table[:, 1:]}
    return replace(config, class_position=False), state


def with_class_position(config: ViTConfig, state: State) -> tuple[ViTConfig, State]:
    if not config.class_position:
        state = state | {"pos_embed": F.pad(state["pos_embed"], (0, 0, 1, 0))}
    return replace(config, class_position=True), state
