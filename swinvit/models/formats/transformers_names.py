"""What transformers' files call each of our tensors."""

import re
from typing import Any

# A pattern and its replacement, which are applied in order. `{a,b}` stands for several tensors that we keep as one.
Rules = list[tuple[str, Any]]


def _embeddings(projection: str) -> Rules:
    return [
        (r"^head\.(fc\.)?", "classifier."),
        (r"^cls_token", "embeddings.cls_token"),
        (r"^reg_token", "embeddings.register_tokens"),
        (r"^pos_embed", "embeddings.position_embeddings"),
        (r"^patch_embed\.proj", f"embeddings.{projection}"),
        (r"^patch_embed\.norm", "embeddings.norm"),
        (r"ls(\d)\.gamma", r"layer_scale\1.lambda1"),
    ]


def _attention(inner: str) -> Rules:
    return [
        (r"attn\.qkv", f"attention.{inner}.{{query,key,value}}"),
        (r"attn\.q_bias", f"attention.{inner}.query.bias"),
        (r"attn\.v_bias", f"attention.{inner}.value.bias"),
        (r"attn\.proj", "attention.output.dense"),
        (r"attn\.cpb_mlp", f"attention.{inner}.continuous_position_bias_mlp"),
        (r"attn\.", f"attention.{inner}."),
    ]


_OUTSIDE_BLOCKS = [*_embeddings("patch_embeddings.projection"), (r"^norm\.", "layernorm.")]
_BERT_LAYERS = [
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
]
_ANY_VIT = [*_OUTSIDE_BLOCKS, (r"^blocks\.", "encoder.layer."), *_attention("attention")]

VIT: Rules = [*_ANY_VIT, (r"^pre_logits\.fc", "pooler.dense"), *_BERT_LAYERS]
DINOV2: Rules = _ANY_VIT
DINOV2_GATES: Rules = [(r"mlp\.fc1", "mlp.weights_in"), (r"mlp\.fc2", "mlp.weights_out")]
DINOV3: Rules = [
    *_embeddings("patch_embeddings"),
    (r"^blocks\.", "layer."),
    (r"attn\.qkv", "attention.{q,k,v}_proj"),
    (r"attn\.([qv])_bias", r"attention.\1_proj.bias"),
    (r"attn\.proj", "attention.o_proj"),
    (r"mlp\.fc1", "mlp.up_proj"),
    (r"mlp\.fc2", "mlp.down_proj"),
]
DINOV3_GATES: Rules = [(r"mlp\.up_proj", "mlp.{gate,up}_proj")]
SWIN: Rules = [
    *_OUTSIDE_BLOCKS,
    # They merge patches at the end of a stage, and we at the start of the next.
    (r"^layers\.(\d+)\.downsample", lambda match: f"layers.{int(match[1]) - 1}.downsample"),
    (r"^layers\.", "encoder.layers."),
    *_attention("self"),
    *_BERT_LAYERS,
]


def their_names(name: str, rules: Rules) -> list[str]:
    """Of the equal parts, along its first axis, into which they cut one of our tensors."""
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    several = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    return [several[1] + part + several[3] for part in several[2].split(",")] if several else [name]
