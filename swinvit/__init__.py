"""Pretrain ViT and Swin on webdataset shards, and evaluate their transfer. docs/python.md describes these names."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that `swinvit --help` does not wait for torch.
_PUBLIC = {
    "pretrain": "swinvit.jobs.pretraining",
    "train_batches": "swinvit.train.previewing",
    "load_recipe": "swinvit.recipe.loading",
    "create_model": "swinvit.models.catalog",
    "load_model": "swinvit.models.formats.weights",
    "UserError": "swinvit.errors",
    "Objective": "swinvit.objectives.contract",
    "Batch": "swinvit.data.loading.batches",
    "Targets": "swinvit.data.needs",
    "View": "swinvit.data.needs",
    "Encoder": "swinvit.models.encoder",
    "Attention": "swinvit.models.attention",
    "Block": "swinvit.models.layers",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'swinvit' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
