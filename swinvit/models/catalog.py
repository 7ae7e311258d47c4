"""The families of models, and how a name or a stored card leads to one."""

from collections.abc import Callable
from typing import Any

from swinvit.data.images.preprocessing import Preprocessing
from swinvit.errors import UserError, nearest
from swinvit.models.baseline import Baseline, BaselineConfig
from swinvit.models.card import Card
from swinvit.models.config import EncoderConfig
from swinvit.models.custom import CustomConfig, build_custom
from swinvit.models.encoder import Encoder
from swinvit.models.swin import Swin, SwinConfig
from swinvit.models.swin_v2 import SwinV2, SwinV2Config
from swinvit.models.vit import ViT
from swinvit.models.vit_config import ViTConfig
from swinvit.runs.provenance import Origin

# A new family is one file, and one line here.
FAMILIES: dict[type[EncoderConfig], Callable[[Any], Encoder]] = {
    ViTConfig: ViT,
    SwinConfig: Swin,
    SwinV2Config: SwinV2,
    BaselineConfig: Baseline,
    CustomConfig: build_custom,
}


def named_config(name: str) -> EncoderConfig:
    for family in FAMILIES:
        if config := family.named(name):
            return config
    usual = [each for family in FAMILIES for each in family.usual_names()]
    raise UserError(f"model.name: there is no model {name}. {nearest(name, usual)}")


def build(config: EncoderConfig) -> Encoder:
    return FAMILIES[type(config)](config)


def create_model(name: str, num_classes: int = 1000, **settings: Any) -> Encoder:
    """A newly initialised model by timm's name for it. `settings` are those of a recipe's `model` section."""
    return build(named_config(name).with_settings(num_classes=num_classes, **settings))


def card_from_json(stored: dict[str, Any]) -> Card:
    families = {family.family: family for family in FAMILIES}
    config = families[stored["family"]].from_json(stored["config"])
    preprocessing = Preprocessing.from_json(stored["preprocessing"])
    return Card(config, preprocessing, stored["classes"], Origin.model_validate(stored["origin"]))
