"""Comparing the architecture of weights with what a recipe says, and saying it in a recipe's keys."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields, replace
from typing import Any

from swinvit.errors import UserError
from swinvit.models.catalog import named_config
from swinvit.models.config import EncoderConfig
from swinvit.recipe.schema import ARCHITECTURE_KEYS, Model

_ALWAYS_IN_A_NAME = ("name", "patch", "window")
_NOT_A_SETTING = object()


def _value(config: EncoderConfig, key: str) -> Any:
    """What LayerScale started at says nothing of trained weights."""
    value = getattr(config, key, _NOT_A_SETTING)
    return bool(value) if key == "layer_scale" and value is not _NOT_A_SETTING else value


def _stated_by(named: EncoderConfig) -> Iterator[str]:
    """The settings that a name insists on. It leaves open those that it does not change, and the pooling."""
    for each in fields(named):
        is_changed = each.default is MISSING or getattr(named, each.name) != each.default
        if each.name in _ALWAYS_IN_A_NAME or (each.name in ARCHITECTURE_KEYS and each.name != "pool" and is_changed):
            yield each.name


def _real_name(config: EncoderConfig) -> str:
    def differences(name: str) -> int:
        named = named_config(name)
        keys = [each.name for each in fields(config) if each.name != "num_classes"]
        return sum(_value(named, key) != _value(config, key) for key in keys)

    return min(config.similar_names(), key=differences)


def as_recipe_keys(config: EncoderConfig) -> dict[str, Any]:
    """The nearest name, and the keys of `model` in which this differs from it."""
    name = _real_name(config)
    named = named_config(name)
    differing = [key for key in ARCHITECTURE_KEYS if _value(config, key) != _value(named, key)]
    return {"name": name} | {key: getattr(config, key) for key in differing}


def refuse_other_name(model: Model, config: EncoderConfig) -> None:
    if model.name is None:
        return
    named = named_config(model.name)
    stated = [key for key in _stated_by(named) if key == "name" or getattr(model, key, None) is None]
    if named.family != config.family or any(_value(named, key) != _value(config, key) for key in stated):
        raise UserError(
            f"model.name={model.name} contradicts model.init, which is nearest to {_real_name(config)}. "
            "Set model.name=null to take the weights' architecture."
        )


def refuse_other_keys(model: Model, accepted: Sequence[EncoderConfig]) -> None:
    """A key must agree with one of those, of which the first is the weights' own."""
    for key in ARCHITECTURE_KEYS:
        given = getattr(model, key)
        if given is None:
            continue
        if not hasattr(accepted[0], key):
            raise UserError(f"model.init is a {accepted[0].family} model, which has no model.{key}. Set that to null.")
        wanted = _value(replace(accepted[0], **{key: given}), key)
        if all(wanted != _value(config, key) for config in accepted):
            remedy = ", and use model.init_pool" if key == "pool" else ""
            raise UserError(
                f"model.{key}={given} contradicts model.init, which has {getattr(accepted[0], key)}. "
                f"Set model.{key}=null{remedy}."
            )
