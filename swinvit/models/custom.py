"""A model that the user's own class or function makes."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import Encoder
from swinvit.user_code import UserCode, is_user_code, load_code

_ALWAYS_GIVEN = ("num_classes", "image_size")


@dataclass(frozen=True, kw_only=True)
class CustomConfig(EncoderConfig):
    family = "custom"
    is_built_in = False
    needs_code = True

    name: str  # the file's own name and the callable's. It is only ever shown, and never run
    checksum: str
    settings: dict[str, Any] = field(default_factory=dict)
    code: UserCode | None = None  # never stored, so that weights cannot bring code along

    @classmethod
    def named(cls, name: str) -> Self | None:
        if not is_user_code(name):
            return None
        code = load_code(name)
        return cls(name=Path(name).name, checksum=code.checksum, code=code)

    def with_settings(self, **settings: Any) -> Self:
        """Any setting may be one that the user's code takes."""
        arguments = settings.pop("arguments", {})
        shared = {each.name: settings.pop(each.name) for each in fields(EncoderConfig) if each.name in settings}
        return replace(self, settings=self.settings | settings | arguments, **shared)

    def with_code(self, reference: str | None, weights: str) -> Self:
        if reference is None:
            raise UserError(
                f"{weights} needs the code {self.name}, and swinvit runs code only when you name it. If you trust it, "
                f"pass --model <folder>/{self.name}, or model.name=<the same> in a recipe. Its run has a copy in "
                "code/model/."
            )
        code = load_code(reference)
        if code.checksum != self.checksum:
            warn(f"{reference} is not the code that {weights} was trained with. Its run has that in code/model/.")
        return replace(self, checksum=code.checksum, code=code)

    def to_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "code"}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), code=None)


def build_custom(config: CustomConfig) -> Encoder:
    assert config.code
    shared = {each.name: getattr(config, each.name) for each in fields(EncoderConfig)}
    given = {name: value for name, value in shared.items() if value or name in _ALWAYS_GIVEN}
    model = config.code.call("`model` and model.arguments", **given, **config.settings)
    if not isinstance(model, Encoder):
        raise UserError(f"{config.code.reference} made a {type(model).__name__}. Return a swinvit.Encoder.")
    if not hasattr(model, "feature_dim"):
        raise UserError(f"{config.code.reference} must set self.feature_dim, the width of its tokens.")
    if model.head_name not in dict(model.named_modules()):
        raise UserError(f"{config.code.reference} has no layer `{model.head_name}`. Add it, or set head_name to yours.")
    rows = {len(weight) for weight in model.get_submodule(model.last_layer_name).parameters()}
    if config.num_classes and config.num_classes not in rows:
        raise UserError(f"The head of {config.code.reference} must have num_classes={config.num_classes} outputs.")
    if not config.num_classes:
        model.set_submodule(model.head_name, nn.Identity())  # an empty layer would be a weight that no loss uses
    model.made_by = config
    return model
