"""From a recipe to its model, objective and layout."""

from typing import Any

import torch

from swinvit.console import say
from swinvit.data.corpus import Corpus
from swinvit.data.randomness import key
from swinvit.data.synsets import imagenet_synsets
from swinvit.errors import UserError
from swinvit.files import checksum
from swinvit.models.adapt import adapt
from swinvit.models.baseline import Baseline
from swinvit.models.card import Card
from swinvit.models.catalog import adjusted, build, named_config
from swinvit.models.encoder import Encoder
from swinvit.models.swin import Swin
from swinvit.models.vit import ViT
from swinvit.models.weights import load_model, read_preprocessing, read_weights
from swinvit.recipe.loading import with_settings
from swinvit.recipe.schema import Recipe
from swinvit.train.launcher import Launched, read_launcher
from swinvit.train.layout import Layout
from swinvit.train.objectives import Classification, Objective
from swinvit.train.run_folder import INITIAL_WEIGHTS


def head_classes(card: Card) -> list[str] | None:
    """Synsets where the head is a published ImageNet one, whose config has no names or only English ones."""
    english = card.classes and card.classes[0].startswith("tench")
    return imagenet_synsets(card.config.num_classes) or card.classes if english or not card.classes else card.classes


def with_weights_inputs(recipe: Recipe) -> Recipe:
    """Weights to fine-tune bring their normalisation with them."""
    if recipe.model.init is None:
        return recipe
    inputs = read_preprocessing(recipe.model.init)
    value_range = recipe.data.value_range or inputs.value_range
    return with_settings(recipe, {"data.mean": inputs.mean, "data.std": inputs.std, "data.value_range": value_range})


def run_identity(corpus: Corpus) -> dict[str, Any]:
    """What must not change under a run, besides its settings: the data, and the files that those name."""
    recipe, identity = corpus.recipe, corpus.identity()
    if recipe.model.init:
        identity[INITIAL_WEIGHTS] = read_weights(recipe.model.init)[0].digest()
    if recipe.train.objective == "caption":
        from swinvit.train.captioning import tokenizer_file

        identity["tokenizer"] = checksum(tokenizer_file(recipe.caption.tokenizer))
    return identity


def build_model(recipe: Recipe, classes: list[str]) -> Encoder:
    settings = recipe.model
    changes = settings.model_dump(exclude={"name", "init", "init_head", "head_bias"}, exclude_none=True)
    if not settings.arguments:
        del changes["arguments"]
    changes["image_size"] = recipe.data.image_size
    if settings.init:
        source = load_model(settings.init)
        names = head_classes(source.card) if settings.init_head == "mapped" else None
        if settings.init_head == "mapped" and names is None:
            raise UserError(f"{settings.init} does not name its classes. Set model.init_head=zero.")
        model = adapt(source, classes, names, **changes)
        model.card = source.card  # for the run's record of where its weights came from
        return model
    model = build(adjusted(named_config(settings.name), num_classes=len(classes), **changes))
    if isinstance(model, Baseline) and model.batch_norms():
        raise UserError(
            f"{settings.name} has batch norm, which depends on the layout. Use timm:resnetv2_50x1_bit or the like."
        )
    for name, weight in model.classifier.named_parameters():
        torch.nn.init.constant_(weight, settings.head_bias if name == "bias" else 0.0)
    return model


def _check_model(recipe: Recipe, model: Encoder) -> None:
    if any(stage.patch_drop for stage in recipe.ramp.stages) and not isinstance(model, ViT):
        raise UserError("Only a ViT can drop patches. Remove patch_drop from ramp.stages.")
    wants_blocks = (
        "muon" in recipe.optim.name or recipe.train.compile is True or recipe.parallel.activation_checkpointing
    )
    if isinstance(model, Baseline) and (wants_blocks or recipe.run.inspect_every):
        raise UserError("Muon, compiling, activation checkpointing and inspection are for ViT and Swin. Turn them off.")
    for size in (size for size in recipe.stage_sizes if size < recipe.data.image_size):
        if isinstance(model, ViT | Swin) and size % model.config.patch:
            raise UserError(f"ramp.stages: {size} px is not a multiple of the {model.config.patch} px patch.")
        if isinstance(model, Swin):
            config = model.config
            good = [
                side for side in range(config.patch, recipe.data.image_size + 1, config.patch) if config.tiles(side)
            ]
            if not config.tiles(size):
                raise UserError(f"ramp.stages: windows of {config.window} do not tile {size} px. Use one of {good}.")


def build_objective(recipe: Recipe, classes: list[str]) -> Objective:
    """The same on every rank."""
    torch.manual_seed(key(recipe.train.seed, "weights"))
    model = build_model(recipe, classes)
    _check_model(recipe, model)
    if recipe.train.objective != "caption":
        return Classification(model, recipe.train)
    from swinvit.train.captioning import Captioning

    return Captioning(model, recipe)


def _choose_precision(recipe: Recipe, launched: Launched, device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    has_bf16 = not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False)
    precision: str = recipe.train.precision
    if precision == "auto":
        precision = launched.precision or ("fp32" if not on_gpu else "bf16" if has_bf16 else "fp16")
    elif launched.precision not in (None, precision):
        say(f"Using the recipe's train.precision={precision}, not the launcher's {launched.precision}.")
    if precision == "fp16" and not on_gpu:
        raise UserError("fp16 needs a GPU. Set train.precision=fp32 or bf16.")
    if precision == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Set train.precision=fp16.")
    return precision


def choose_layout(recipe: Recipe, device: torch.device) -> Layout:
    """The recipe decides. Where it is silent, `accelerate launch` does."""
    on_gpu = device.type == "cuda"
    launched, zero = read_launcher(recipe, on_gpu), recipe.parallel.zero
    if zero is None:
        zero = launched.zero or 0
    elif launched.zero not in (None, zero):
        say(f"Using the recipe's parallel.zero={zero}, not the launcher's stage {launched.zero}.")
    if recipe.parallel.offload and not zero:
        raise UserError("parallel.offload needs ZeRO. Set parallel.zero to 1, 2 or 3.")
    offload = bool(zero) and (recipe.parallel.offload or launched.offload)
    precision = _choose_precision(recipe, launched, device)
    return Layout(zero, offload, precision, on_gpu, zero_tuning=launched.zero_tuning)
