"""The models of transformers that are also ours, and what each one's config.json says."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from swinvit.errors import UserError
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import State
from swinvit.models.formats import folding
from swinvit.models.formats import transformers_names as names
from swinvit.models.swin import SwinConfig
from swinvit.models.swin_v2 import SwinV2Config
from swinvit.models.vit_config import ViTConfig

Stored = dict[str, Any]
_SHARED = {"image_size": "image_size", "patch_size": "patch", "layer_norm_eps": "norm_eps"}
_ANY_VIT = _SHARED | {"hidden_size": "dim", "num_hidden_layers": "depth", "num_attention_heads": "heads"}
_SWIN = _SHARED | {"embed_dim": "dim", "depths": "depth", "num_heads": "heads", "window_size": "window"}
_SWIN |= {"mlp_ratio": "mlp_ratio", "qkv_bias": "qkv_bias"}
MASK_TOKEN = "embeddings.mask_token"


def _refuse(model: str, lacks: dict[str, object]) -> None:
    for part, is_needed in lacks.items():
        if is_needed:
            raise UserError(f"transformers' {model} cannot have {part}. Use --format timm.")


class Kind:
    model_type: str
    title: str  # with which the names of its classes begin
    settings: ClassVar[dict[str, str]]  # their keys for ours
    rules: ClassVar[names.Rules]
    gated_rules: ClassVar[names.Rules] = []

    @property
    def prefix(self) -> str:
        """Of the encoder's tensors, where there is a head."""
        return f"{self.model_type}."

    def rules_for(self, config: EncoderConfig) -> names.Rules:
        return self.rules + (self.gated_rules if getattr(config, "gated_mlp", False) else [])

    def own_settings(self, stored: Stored) -> dict[str, Any]:
        return {ours: stored[theirs] for theirs, ours in self.settings.items() if theirs in stored}

    def stored_settings(self, config: EncoderConfig) -> Stored:
        return {theirs: getattr(config, ours) for theirs, ours in self.settings.items()}

    def read(self, stored: Stored, theirs: State) -> EncoderConfig:
        raise NotImplementedError

    def write(self, config: Any, state: State) -> tuple[EncoderConfig, State, Stored]:
        """The model as they can have it, and its config.json."""
        raise NotImplementedError

    def unused_tensors(self, config: Any) -> dict[str, Tensor]:
        """Those that their model has only for its pretraining."""
        return {}


def _refuse_newer_parts(model: str, config: ViTConfig) -> None:
    if not config.has_class_token:
        raise UserError(f"transformers' {model} always has a class token, which this one lacks. Use --format timm.")
    _refuse(model, {"QK-norm": config.qk_norm, "RMSNorm": config.norm == "rms"})


class ViT(Kind):
    model_type, title = "vit", "ViT"
    settings = _ANY_VIT | {"qkv_bias": "qkv_bias"}
    rules = names.VIT

    def read(self, stored: Stored, theirs: State) -> ViTConfig:
        ratio = folding.ratio_for(stored["intermediate_size"], stored["hidden_size"])
        settings: dict[str, Any] = {"norm_eps": 1e-12} | self.own_settings(stored)
        return ViTConfig(**settings, mlp_ratio=ratio, pre_logits="pooler.dense.bias" in theirs)

    def write(self, config: ViTConfig, state: State) -> tuple[EncoderConfig, State, Stored]:
        _refuse_newer_parts("ViT", config)
        config, state = folding.with_class_position(*folding.without_layer_scale(config, state))
        return config, state, self.stored_settings(config) | {"intermediate_size": int(config.dim * config.mlp_ratio)}


class Mae(ViT):
    """Its encoder is exported as a ViT, since their own class would hide most of the patches."""

    model_type = "vit_mae"
    prefix = "vit."

    def read(self, stored: Stored, theirs: State) -> ViTConfig:
        return replace(super().read(stored, theirs), antialias=False)


class Dinov2(Kind):
    model_type, title = "dinov2", "Dinov2"
    settings = _ANY_VIT | {"qkv_bias": "qkv_bias", "use_swiglu_ffn": "gated_mlp"}
    rules, gated_rules = names.DINOV2, names.DINOV2_GATES
    antialias = False

    @staticmethod
    def _hidden(dim: int, ratio: float, is_gated: bool) -> int:
        """Their gated MLP has two thirds of the width, rounded up to a multiple of 8."""
        return (int(int(dim * ratio) * 2 / 3) + 7) // 8 * 8 if is_gated else int(dim * ratio)

    def read(self, stored: Stored, theirs: State) -> ViTConfig:
        config = ViTConfig(**self.own_settings(stored), layer_scale=1.0, antialias=self.antialias, is_dinov2=True)
        ratio = folding.ratio_for(self._hidden(config.dim, stored["mlp_ratio"], config.gated_mlp), config.dim)
        return replace(config, mlp_ratio=ratio, pool="token_and_mean" if "classifier.bias" in theirs else "token")

    def write(self, config: ViTConfig, state: State) -> tuple[EncoderConfig, State, Stored]:
        _refuse_newer_parts("DINOv2", config)
        hidden = int(config.dim * config.mlp_ratio)
        ratio = round(config.mlp_ratio * (1.5 if config.gated_mlp else 1))  # they take a whole number
        lacks: dict[str, object] = {
            f"an MLP of width {hidden}": self._hidden(config.dim, ratio, config.gated_mlp) != hidden,
            "a norm after the pooling, unless you pass --backbone": config.norm_after_pool,
            "attention pooling": config.pool == "attention",
        }
        _refuse("DINOv2", lacks)
        config, state = folding.with_class_position(*folding.with_layer_scale(config, state))
        if config.num_classes and config.pool != "token_and_mean":  # their head reads both
            weight = state["head.weight"]
            halves = [weight, torch.zeros_like(weight)]
            state = state | {"head.weight": torch.cat(halves if config.pool == "token" else halves[::-1], dim=1)}
        return config, state, self.stored_settings(config) | {"mlp_ratio": ratio}

    def unused_tensors(self, config: ViTConfig) -> dict[str, Tensor]:
        return {MASK_TOKEN: torch.zeros(1, config.dim)}


class Dinov2WithRegisters(Dinov2):
    model_type, title = "dinov2_with_registers", "Dinov2WithRegisters"
    settings = Dinov2.settings | {"num_register_tokens": "registers"}
    antialias = True


class Dinov3(Kind):
    model_type, title = "dinov3_vit", "DINOv3ViT"
    settings = _ANY_VIT | {"query_bias": "qkv_bias", "use_gated_mlp": "gated_mlp", "num_register_tokens": "registers"}
    rules, gated_rules = names.DINOV3, names.DINOV3_GATES
    prefix = "model."

    def _fixed(self, config: ViTConfig) -> Stored:
        fixed = {"key_bias": False, "value_bias": config.qkv_bias, "proj_bias": True, "mlp_bias": True}
        return fixed | {"rope_theta": 100.0, "hidden_act": "silu" if config.gated_mlp else "gelu"}

    def read(self, stored: Stored, theirs: State) -> ViTConfig:
        ratio = folding.ratio_for(stored["intermediate_size"], stored["hidden_size"])
        config = ViTConfig(**self.own_settings(stored), mlp_ratio=ratio, layer_scale=1.0, positions="rotary")
        for key, value in self._fixed(config).items():
            if stored.get(key, value) != value:
                raise UserError(f"swinvit's DINOv3 has {key}={value}, and these weights have {stored[key]}.")
        return config

    def write(self, config: ViTConfig, state: State) -> tuple[EncoderConfig, State, Stored]:
        _refuse_newer_parts("DINOv3", config)
        _refuse("DINOv3", {"a head, unless you pass --backbone": config.num_classes})
        _refuse("DINOv3", {"attention pooling": config.pool == "attention"})
        config, state = folding.with_layer_scale(config, state)
        sizes = {"intermediate_size": int(config.dim * config.mlp_ratio), "pos_embed_rescale": None}
        return config, state, self.stored_settings(config) | self._fixed(config) | sizes

    def unused_tensors(self, config: ViTConfig) -> dict[str, Tensor]:
        no_registers = {} if config.registers else {"embeddings.register_tokens": torch.zeros(1, 0, config.dim)}
        return {MASK_TOKEN: torch.zeros(1, 1, config.dim)} | no_registers


class Swin(Kind):
    model_type, title = "swin", "Swin"
    settings = _SWIN
    rules = names.SWIN

    def read(self, stored: Stored, theirs: State) -> SwinConfig:
        return SwinConfig(**self.own_settings(stored))

    def write(self, config: SwinConfig, state: State) -> tuple[EncoderConfig, State, Stored]:
        sides = [config.side(stage, config.image_size) for stage in range(len(config.depth))]
        if not self.treats_alike(config, sides):
            raise UserError(
                f"Windows of {config.window} do not divide maps of {sides}, and transformers treats those "
                "differently. Use --format timm."
            )
        return config, state, self.stored_settings(config)

    def treats_alike(self, config: SwinConfig, sides: list[int]) -> bool:
        return not any(side % config.window for side in sides)


class SwinV2(Swin):
    model_type, title = "swinv2", "Swinv2"

    def read(self, stored: Stored, theirs: State) -> SwinV2Config:
        return SwinV2Config(**self.own_settings(stored)).pretrained_with(stored.get("pretrained_window_sizes"))

    def stored_settings(self, config: Any) -> Stored:
        return super().stored_settings(config) | {"pretrained_window_sizes": config.reference_windows}

    def treats_alike(self, config: SwinConfig, sides: list[int]) -> bool:
        return config.tiles(config.image_size)


KINDS = {kind.model_type: kind() for kind in (ViT, Mae, Dinov2, Dinov2WithRegisters, Dinov3, Swin, SwinV2)}


def kind_for(config: EncoderConfig) -> Kind:
    if isinstance(config, SwinConfig):
        return SwinV2() if isinstance(config, SwinV2Config) else Swin()
    if not isinstance(config, ViTConfig):
        raise UserError("A timm baseline can only be exported with --format timm.")
    if config.is_rotary:
        return Dinov3()
    if config.registers:
        return Dinov2WithRegisters()
    reads_patches = config.has_class_token and config.pool != "token"
    return Dinov2() if config.is_dinov2 or config.gated_mlp or reads_patches else ViT()
