"""A model of your own: a ViT whose attention has a sigmoid gate on its output (Qiu et al., 2025).

swinvit pretrain tiny_vit data.train=packed model.name=examples/gated_attention.py:gated_vit
"""

import torch.nn.functional as F
from torch import nn

import swinvit


class GatedAttention(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.gate = nn.Linear(dim, dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(2, (3, self.heads, -1))  # [B, N, 3, heads, head_dim]
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [B, heads, N, head_dim]
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)  # [B, N, dim]
        return self.proj(mixed * self.gate(x).sigmoid())


def gated_vit(base="vit_tiny_patch8_64", **settings):
    """`settings` are num_classes, image_size and what the recipe's `model` section sets."""
    model = swinvit.create_model(base, **settings)
    for block in model.blocks:
        block.attn = GatedAttention(model.feature_dim, block.attn.heads)
    return model
