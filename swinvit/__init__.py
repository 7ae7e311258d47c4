"""Pretrain ViT and Swin on webdataset shards, and evaluate their transfer."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `swinvit --help` does not wait for torch.
_PUBLIC = {
    "create_model": "swinvit.models.catalog",
    "load_model": "swinvit.models.weights",
    "load_recipe": "swinvit.recipe.loading",
    "train_batches": "swinvit.data.batches",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'swinvit' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
