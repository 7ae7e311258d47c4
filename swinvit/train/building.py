"""From a recipe to its data, its model and its objective."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from swinvit.data.corpus import Corpus, Subset, open_corpus
from swinvit.data.randomness import key
from swinvit.errors import UserError
from swinvit.models.adapt import adapt, carry_over, head_classes
from swinvit.models.catalog import build, named_config
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, read_card, read_preprocessing
from swinvit.objectives.catalog import make_objective, objective_type
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import freeze
from swinvit.recipe.loading import with_settings
from swinvit.recipe.schema import Recipe
from swinvit.user_code import is_user_code

_NOT_OF_THE_ARCHITECTURE = {"name", "init", "init_head", "head_bias", "freeze"}


def with_weights_inputs(recipe: Recipe) -> Recipe:
    """Weights to fine-tune bring their normalisation with them."""
    if recipe.model.init is None:
        return recipe
    inputs = read_preprocessing(recipe.model.init)
    value_range = recipe.data.value_range or inputs.value_range
    return with_settings(recipe, {"data.mean": inputs.mean, "data.std": inputs.std, "data.value_range": value_range})


def corpus_for(recipe: Recipe, check: bool = True, subset: Subset | None = None) -> Corpus:
    """The recipe's data, as its objective needs it."""
    return open_corpus(recipe, objective_type(recipe).needs(recipe), check, subset)


def _architecture_settings(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.model.model_dump(exclude=_NOT_OF_THE_ARCHITECTURE, exclude_none=True)
    if not settings["arguments"]:
        del settings["arguments"]
    return settings | {"image_size": recipe.data.image_size}


def _extended_model(recipe: Recipe, weights: str, classes: list[str]) -> Encoder:
    if recipe.model.init_head == "mapped":
        raise UserError("A model of your own cannot take over the head of other weights. Set model.init_head=zero.")
    model, source = _new_model(recipe, classes), load_model(weights)
    carry_over(source, model)
    model.card = source.card
    return model


def _adapted_model(recipe: Recipe, weights: str, classes: list[str]) -> Encoder:
    code = recipe.model.name if is_user_code(recipe.model.name) else None
    if code and not read_card(weights).config.needs_code:
        return _extended_model(recipe, weights, classes)
    source = load_model(weights, model=code)
    old_classes = None
    if recipe.model.init_head == "mapped":
        old_classes = head_classes(source.card)
        if old_classes is None:
            raise UserError(f"{weights} does not name its classes. Set model.init_head=zero.")
    model = adapt(source, classes, old_classes, **_architecture_settings(recipe))
    model.card = source.card  # for the run's record of where its weights came from
    return model


def _new_model(recipe: Recipe, classes: list[str]) -> Encoder:
    name = recipe.model.name
    model = build(named_config(name).with_settings(num_classes=len(classes), **_architecture_settings(recipe)))
    if model.batch_norms():
        raise UserError(
            f"{name} has batch norm, which depends on the layout. "
            "Use layer or group norm, as timm:resnetv2_50x1_bit does."
        )
    for part, weight in model.get_submodule(model.last_layer_name).named_parameters():
        torch.nn.init.constant_(weight, recipe.model.head_bias if part == "bias" else 0.0)
    return model


def _check_model(recipe: Recipe, model: Encoder) -> None:
    full_size = recipe.data.image_size
    if any(stage.patch_drop for stage in recipe.ramp.stages) and model.patches_to_keep(full_size) is None:
        raise UserError("Only a ViT can drop patches. Remove patch_drop from ramp.stages.")
    for size in recipe.stage_sizes:
        if size < full_size and (fault := model.size_fault(size)):
            raise UserError(f"ramp.stages: {fault}.")
    wanting_blocks = {
        "optim.name=muon": recipe.optim.name == "muon",
        "optim.layer_decay": recipe.optim.layer_decay != 1,
        "train.compile": recipe.train.compile is True,
        "parallel.activation_checkpointing": recipe.parallel.activation_checkpointing,
    }
    for setting, wants_blocks in wanting_blocks.items():
        if wants_blocks and not model.all_blocks():
            raise UserError(f"{setting} works on blocks, and none were found. Unset it, or define all_blocks().")
    if recipe.run.inspect_every and model.insides(full_size) is None:
        raise UserError("Only a ViT or a Swin can be inspected. Unset run.inspect_every.")


def _check_objective(objective: Objective) -> None:
    model = objective.model
    if any(isinstance(layer, _BatchNorm) and layer not in model.batch_norms() for layer in objective.modules()):
        raise UserError(f"{type(objective).__name__} has batch norm, which depends on the layout. Use layer norm.")
    last_layer = [weight for weight in model.get_submodule(model.last_layer_name).parameters() if weight.ndim > 1]
    if any(not (weight.requires_grad or weight.is_meta or weight.any()) for weight in last_layer):
        raise UserError("model.freeze holds the head at zero, so nothing could learn. Set model.init_head=mapped.")


def build_objective(recipe: Recipe, classes: list[str]) -> Objective:
    """Its weights are the same on every rank."""
    torch.manual_seed(key(recipe.train.seed, "weights"))
    weights = recipe.model.init
    model = _adapted_model(recipe, weights, classes) if weights else _new_model(recipe, classes)
    _check_model(recipe, model)
    objective = make_objective(model, recipe)
    freeze(objective.stored_weights(), recipe.model.freeze)
    _check_objective(objective)
    return objective
