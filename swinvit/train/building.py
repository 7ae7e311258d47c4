"""From a recipe to its data, its model and its objective."""

from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from swinvit.data.corpus import Corpus, Subset, open_corpus
from swinvit.data.randomness import key
from swinvit.errors import UserError
from swinvit.models.adapt import adapt, carry_over, head_classes
from swinvit.models.catalog import build, card_from_json, named_config
from swinvit.models.config import EncoderConfig
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, read_card, skim_card
from swinvit.models.naming import as_recipe_keys, refuse_other_keys, refuse_other_name
from swinvit.objectives.catalog import make_objective, objective_type
from swinvit.objectives.contract import Objective
from swinvit.optim.groups import freeze
from swinvit.recipe.loading import with_settings
from swinvit.recipe.schema import ARCHITECTURE_KEYS, DEFAULT_MODEL, Recipe
from swinvit.runs import checkpoints
from swinvit.runs.folder import RunFolder
from swinvit.user_code import is_user_code

_NOT_OF_THE_ARCHITECTURE = {"name", "init", "init_head", "init_pool", "head_bias", "freeze"}


def saved_architecture(recipe: Recipe) -> EncoderConfig | None:
    """Of a run that began with `model.init`. It continues as it was saved, however those weights open now."""
    if recipe.model.init is None or is_user_code(recipe.model.name or ""):
        return None
    checkpoint = checkpoints.newest_whole(RunFolder.of(recipe).path, only=checkpoints.MANIFEST)
    return card_from_json(checkpoints.read_manifest(checkpoint).card).config if checkpoint else None


def _real_model_keys(recipe: Recipe, config: EncoderConfig) -> dict[str, Any]:
    if is_user_code(recipe.model.name or "") or config.needs_code:
        return {}
    saved = saved_architecture(recipe)
    refuse_other_keys(recipe.model, [config, saved] if saved else [config])
    if not saved:
        refuse_other_name(recipe.model, config)
    unset = {key for key, value in recipe.model if value is None} | {"name"}
    return {f"model.{key}": value for key, value in as_recipe_keys(config).items() if key in unset}


def with_real_model(recipe: Recipe) -> Recipe:
    """The recipe as it will run. Weights to start from bring their architecture and normalisation with them."""
    if recipe.model.init is None:
        return with_settings(recipe, {"model.name": recipe.model.name or DEFAULT_MODEL})
    if recipe.model.init == "required":
        raise UserError("This recipe starts from weights. Give them as model.init=<a run folder, or hf:<repo>>.")
    card = skim_card(recipe.model.init)
    inputs = card.preprocessing
    value_range = recipe.data.value_range or inputs.value_range
    normalisation = {"data.mean": inputs.mean, "data.std": inputs.std, "data.value_range": value_range}
    return with_settings(recipe, normalisation | _real_model_keys(recipe, card.config))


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
    code = recipe.model.name if is_user_code(recipe.model.name or "") else None
    if code and not read_card(weights).config.needs_code:
        return _extended_model(recipe, weights, classes)
    source = load_model(weights, model=code)
    old_classes = None
    if recipe.model.init_head == "mapped":
        old_classes = head_classes(source.card)
        if old_classes is None:
            raise UserError(f"{weights} does not name its classes. Set model.init_head=zero.")
    settings = _architecture_settings(recipe)
    if not code:
        settings = {key: value for key, value in settings.items() if key not in ARCHITECTURE_KEYS}
    model = adapt(source, classes, old_classes, recipe.model.init_pool, **settings)
    model.card = source.card  # for the run's record of where its weights came from
    return model


def _new_model(recipe: Recipe, classes: list[str]) -> Encoder:
    name = recipe.model.name or DEFAULT_MODEL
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


def build_objective(recipe: Recipe, classes: list[str], saved: EncoderConfig | None = None) -> Objective:
    """Its weights are the same on every rank. With `saved`, a checkpoint is about to replace them."""
    torch.manual_seed(key(recipe.train.seed, "weights"))
    if saved:
        model = build(saved)
    elif recipe.model.init:
        model = _adapted_model(recipe, recipe.model.init, classes)
    else:
        model = _new_model(recipe, classes)
    _check_model(recipe, model)
    objective = make_objective(model, recipe)
    freeze(objective.weights_to_freeze(), recipe.model.freeze)
    _check_objective(objective)
    return objective
