"""Any timm model, such as BiT's ResNets or Noisy Student's EfficientNets, behind the interface of our own."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from swinvit.errors import UserError
from swinvit.models.encoder import Encoder, EncoderConfig


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(EncoderConfig):
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)


def import_timm(purpose: str) -> ModuleType:
    try:
        import timm
    except ImportError:
        raise UserError(f"{purpose} needs timm. Run: pip install timm") from None
    return timm


class Baseline(Encoder):
    config: BaselineConfig

    def __init__(self, config: BaselineConfig) -> None:
        super().__init__()
        timm = import_timm(f"The model {config.name}")
        if not timm.is_model(config.name):
            raise UserError(f"timm has no model {config.name}. See timm.list_models().")
        arguments = dict(config.arguments)
        if getattr(timm.get_pretrained_cfg(config.name), "fixed_input_size", False):
            arguments["img_size"] = config.image_size
        self.config = config
        self.net: Any = timm.create_model(config.name, num_classes=config.num_classes, **arguments)
        self.feature_dim = self.net.head_hidden_size
        self.head_name = f"net.{self.net.pretrained_cfg['classifier']}"

    def features(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        return self.net.forward_head(self.net.forward_features(images), pre_logits=True).flatten(1)

    def forward(self, images: Tensor, draws: np.ndarray | None = None, patches: Tensor | None = None) -> Tensor:
        return self.net(images)

    def train(self, mode: bool = True) -> Self:
        # Batch statistics would make a sample's loss depend on the layout, so they stay as they were loaded.
        super().train(mode)
        for layer in self.batch_norms():
            layer.eval()
        return self

    def batch_norms(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
