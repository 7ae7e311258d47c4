"""Any timm model, such as BiT's ResNets or Noisy Student's EfficientNets, behind the contract of our own."""

from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Self

from torch import Tensor

from swinvit.errors import UserError
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import NO_DROPS, Drops, Encoded, Encoder


@dataclass(frozen=True, kw_only=True)
class BaselineConfig(EncoderConfig):
    family = "timm"
    is_built_in = False

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)  # of timm's create_model

    @classmethod
    def named(cls, name: str) -> Self | None:
        return cls(name=name.removeprefix("timm:")) if name.startswith("timm:") else None

    def similar_names(self) -> list[str]:
        return [f"timm:{self.name}"]

    def check(self) -> None:
        if self.dropout or self.attention_dropout or self.drop_path:
            raise UserError("timm's baselines train without dropout and drop-path. Set those keys of `model` to 0.")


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
        self.prefix = getattr(self.net, "num_prefix_tokens", 0)
        self.head_name = f"net.{self.net.pretrained_cfg['classifier']}"

    @property
    def token_dim(self) -> int:
        return int(self.net.num_features)

    def _as_tokens(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and getattr(self.net, "output_fmt", "NCHW") == "NCHW":
            x = x.permute(0, 2, 3, 1)  # [B, H, W, C]
        return x.flatten(1, -2)

    def tokens(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self._as_tokens(self.net.forward_features(images))

    def encode(self, images: Tensor, drops: Drops = NO_DROPS) -> Encoded:
        x = self.net.forward_features(images)
        return Encoded(self.net.forward_head(x, pre_logits=True).flatten(1), self._as_tokens(x)[:, self.prefix :])

    def features(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self.net.forward_head(self.net.forward_features(images), pre_logits=True).flatten(1)

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        return self.net.forward_intermediates(images, intermediates_only=True)

    def forward(self, images: Tensor, drops: Drops = NO_DROPS) -> Tensor:
        return self.net(images)
