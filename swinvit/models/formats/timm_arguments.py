"""The arguments and tensor names of timm's ViT, EVA (its home of rotary positions) and Swin, read and written."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch

from swinvit.errors import UserError
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import State
from swinvit.models.formats.folding import ratio_for, without_class_position
from swinvit.models.swin import SwinConfig
from swinvit.models.swin_v2 import SwinV2Config
from swinvit.models.vit_config import ViTConfig

Arguments = dict[str, Any]

# Their names for our settings.
_SHARED = {"img_size": "image_size", "patch_size": "patch", "embed_dim": "dim", "num_heads": "heads"}
_SHARED |= {"mlp_ratio": "mlp_ratio", "qkv_bias": "qkv_bias"}
_SWIN = _SHARED | {"depths": "depth", "window_size": "window"}
_ANY_VIT = _SHARED | {"depth": "depth", "init_values": "layer_scale", "qk_norm": "qk_norm"}
_VIT = _ANY_VIT | {"reg_tokens": "registers", "fc_norm": "norm_after_pool"}
_EVA = _ANY_VIT | {"num_reg_tokens": "registers", "use_fc_norm": "norm_after_pool", "swiglu_mlp": "gated_mlp"}
_POOLS = {"token": "token", "avg": "mean", "map": "attention"}
_NORMS = {"layernorm": "layer", "rmsnorm": "rms"}
_DINOV3_ROTATION = {"use_rot_pos_emb": True, "use_abs_pos_emb": False, "rope_type": "dinov3", "rope_temperature": 100}
_DINOV3_ROTATION |= {"rope_rotate_half": True}
_CHANGE_NO_RESULT = {"dynamic_img_size", "dynamic_img_pad", "strict_img_size", "weight_init", "fix_init"}
_CHANGE_NO_RESULT |= {"swiglu_align_to"}  # the tensors show the width

# Arguments cannot set these, so an export names a model that has them.
_PLAIN_VIT, _GATED_VIT = "vit_base_patch16_224", "vit_giant_patch14_dinov2"
_EVA_BY_EPS = {1e-5: "vit_base_patch16_dinov3", 1e-6: "eva02_tiny_patch14_224"}


@dataclass(frozen=True)
class TimmModel:
    name: str
    arguments: Arguments
    state: State


def _renamed(state: State, *rules: tuple[str, str]) -> State:
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def _take[C: EncoderConfig](config: C, names: dict[str, str], arguments: Arguments) -> C:
    """Removes from `arguments` those that it has applied."""
    return replace(config, **{ours: arguments.pop(theirs) for theirs, ours in names.items() if theirs in arguments})


def _given(config: EncoderConfig, names: dict[str, str]) -> Arguments:
    return {theirs: getattr(config, ours) for theirs, ours in names.items()}


def _read_swin(config: SwinConfig, arguments: Arguments) -> SwinConfig | None:
    config = _take(config, _SWIN, arguments)
    if isinstance(config, SwinV2Config) and isinstance(config.window, int):
        config = config.pretrained_with(arguments.pop("pretrained_window_sizes", config.pretrained_windows))
    is_ours = (arguments.pop("global_pool", "") or "avg") == "avg" and isinstance(config.window, int)
    return config if is_ours and not arguments else None


def _read_vit(config: ViTConfig, arguments: Arguments) -> ViTConfig | None:
    has_class_token = arguments.pop("class_token", True)
    pool = _POOLS.get(arguments.pop("global_pool", "") or ("token" if config.pool == "token" else "avg"))
    norm = _NORMS.get(str(arguments.pop("norm_layer", "layernorm")).replace("_", "").lower())
    if config.is_rotary:
        config = _take(config, _EVA, arguments)
        arguments = {key: value for key, value in arguments.items() if (key, value) not in _DINOV3_ROTATION.items()}
    else:
        config = _take(replace(config, norm_after_pool=pool == "mean"), _VIT, arguments)
        config = replace(config, class_position=not arguments.pop("no_embed_class", not config.class_position))
    if arguments or not (pool and norm) or (pool == "token" and not has_class_token):
        return None
    return replace(config, pool=pool, norm=norm, keeps_class_token=has_class_token and pool != "token")


def _vit_state(config: ViTConfig, state: State) -> State:
    pooling = r"^attn_pool\.(q|kv|proj)\.", r"attn_pool.attn.\1."
    state = _renamed(state, pooling, (r"^fc_norm\.", "norm."), (r"gamma_(\d)$", r"ls\1.gamma"))
    for name in [name for name in state if ".fc1_g." in name]:
        state[name.replace("fc1_g", "fc1")] = torch.cat([state.pop(name), state.pop(name.replace("fc1_g", "fc1_x"))])
    if config.registers and config.class_position and not config.is_rotary:
        sizes = [config.class_rows, config.registers, state["pos_embed"].shape[1] - config.prefix]
        of_class, of_registers, of_patches = state["pos_embed"].split(sizes, dim=1)
        state["reg_token"] = state["reg_token"] + of_registers
        state["pos_embed"] = torch.cat([of_class, of_patches], dim=1)
    return state


def as_our_model(model: TimmModel) -> tuple[EncoderConfig, State] | None:
    """None unless one of our own models computes exactly the same."""
    arguments = {key: value for key, value in model.arguments.items() if key not in _CHANGE_NO_RESULT}
    derived = ("relative_position_index", "relative_coords_table", "attn_mask")
    state = {name: tensor for name, tensor in model.state.items() if not name.endswith(derived)}
    if swin := SwinConfig.named(model.name) or SwinV2Config.named(model.name):
        swin = _read_swin(swin, arguments)
        return (swin, state) if swin else None
    vit = ViTConfig.named(model.name)
    if model.name == _EVA_BY_EPS[1e-6] and _DINOV3_ROTATION.items() <= arguments.items():
        vit = ViTConfig(patch=14, dim=192, depth=12, heads=3, positions="rotary", pool="mean")
    if not (vit := vit and _read_vit(vit, arguments)):
        return None
    state = _vit_state(vit, state)
    hidden = state["blocks.0.mlp.fc2.weight"].shape[1]
    if hidden != int(vit.dim * vit.mlp_ratio):
        vit = replace(vit, mlp_ratio=ratio_for(hidden, vit.dim))
    return vit, state


def _require_eps(config: ViTConfig | SwinConfig, *possible: float) -> None:
    if config.norm_eps not in possible:
        raise UserError(f"timm cannot be told of LayerNorm's eps={config.norm_eps}. Use --format transformers.")


def _write_swin(config: SwinConfig, state: State) -> TimmModel:
    _require_eps(config, SwinConfig.norm_eps)
    arguments = _given(config, _SWIN)
    if isinstance(config, SwinV2Config):
        arguments["pretrained_window_sizes"] = config.reference_windows
        return TimmModel("swinv2_base_window8_256", arguments, state)
    return TimmModel("swin_base_patch4_window7_224", arguments, state)


def _write_rotary_vit(config: ViTConfig, state: State) -> TimmModel:
    _require_eps(config, *_EVA_BY_EPS)
    if config.norm != "layer":
        raise UserError("Neither timm nor transformers has a ViT with both rotary positions and RMSNorm.")
    arguments = _given(config, _EVA) | _DINOV3_ROTATION | {"dynamic_img_size": True}
    return TimmModel(_EVA_BY_EPS[config.norm_eps], arguments, _renamed(state, (r"ls(\d)\.gamma$", r"gamma_\1")))


def _write_classic_vit(config: ViTConfig, state: State) -> TimmModel:
    _require_eps(config, ViTConfig.norm_eps)
    if config.registers:
        config, state = without_class_position(config, state)  # or timm would want positions for the registers too
    arguments = _given(config, _VIT) | {"no_embed_class": not config.class_position}
    if config.norm == "rms":
        arguments["norm_layer"] = "rmsnorm"
    if config.gated_mlp:
        if config.pool == "attention":
            raise UserError("timm cannot pool a ViT with a gated MLP by attention. Share the checkpoint itself.")
        arguments["mlp_ratio"] = ratio_for(2 * int(config.dim * config.mlp_ratio), config.dim)
    return TimmModel(_GATED_VIT if config.gated_mlp else _PLAIN_VIT, arguments, state)


def as_timm_model(config: EncoderConfig, state: State) -> TimmModel:
    """A ViT must come with rotary or learned 1-D positions."""
    if isinstance(config, SwinConfig):
        return _write_swin(config, state)
    assert isinstance(config, ViTConfig)
    if config.pool not in _POOLS.values():
        raise UserError("timm has no head on both the class token and the mean. Pass --backbone to leave it out.")
    state = _renamed(state, (r"^attn_pool\.attn\.", "attn_pool."))
    if config.norm_after_pool:
        state = _renamed(state, (r"^norm\.", "fc_norm."))
    model = _write_rotary_vit(config, state) if config.is_rotary else _write_classic_vit(config, state)
    pool = next(theirs for theirs, ours in _POOLS.items() if ours == config.pool)
    return replace(model, arguments=model.arguments | {"global_pool": pool, "class_token": config.has_class_token})
