"""What `accelerate launch` was told, on its command line, in its config or in a DeepSpeed config file.

A run is a function of its recipe. So the launcher may choose the layout where the recipe leaves that open, and a
setting that would change the result, or that swinvit has no counterpart of, is refused unless the recipe agrees.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swinvit.console import say
from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.parallel.layout import micro_steps_for
from swinvit.recipe.loading import flatten
from swinvit.recipe.schema import Recipe

ZERO = "zero_optimization."
STAGE = ZERO + "stage"
OFFLOADED_STATE = ZERO + "offload_optimizer.device"
OFFLOADED_WEIGHTS = ZERO + "offload_param.device"
DEFAULT_STAGE = 2  # accelerate's
# accelerate's variables, under the names that a DeepSpeed config file has for them.
VARIABLES = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": STAGE,
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": OFFLOADED_STATE,
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": OFFLOADED_WEIGHTS,
    "ACCELERATE_GRADIENT_CLIPPING": "gradient_clipping",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
}
OTHER_BACK_ENDS = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}
# These change only how ZeRO sends and holds things, so they are passed on to it.
TUNING = {
    *("overlap_comm", "reduce_scatter", "allgather_partitions", "reduce_bucket_size", "allgather_bucket_size"),
    *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance"),
}
# These steer DeepSpeed's own logs, checkpoints, buffers and loss scaling, which swinvit sees to itself.
NOT_NEEDED = (
    *("steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("pin_memory", "contiguous_gradients", "sub_group_size", "stage3_gather_16bit_weights_on_model_save"),
    *("loss_scale", "loss_scale_window", "initial_scale_power", "hysteresis", "min_loss_scale"),
)
RECIPE_KEYS = {
    "gradient_clipping": "optim.clip",
    "gradient_accumulation_steps": "train.batch_size for the whole batch, and train.micro_batch_size for its parts",
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "optimizer": "optim.name and optim.lr",
    "scheduler": "optim.schedule and optim.warmup",
    "activation_checkpointing": "parallel.activation_checkpointing",
    "zero_optimization": "parallel.zero and parallel.offload",
}


@dataclass(frozen=True)
class Launched:
    """The layout that the launcher asks for. None where it does not say."""

    zero: int | None = None
    precision: str | None = None
    offload: bool = False
    zero_tuning: dict[str, Any] = field(default_factory=dict)


def _refuse_what_is_not_offered(recipe: Recipe, on_gpu: bool) -> None:
    for variable, name in OTHER_BACK_ENDS.items():
        if os.environ.get(variable, "").lower() == "true":
            raise UserError(
                f"accelerate was told to use {name}, which swinvit does not. Launch with a config from launch/, "
                "and set parallel.zero=3 to shard the weights."
            )
    if os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp8":
        raise UserError("accelerate was told to use fp8. Remove that, and set train.precision to bf16, fp16 or fp32.")
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    compiles = recipe.train.compile is True or (recipe.train.compile == "auto" and on_gpu)
    if backend != "no" and not (backend == "inductor" and compiles):
        raise UserError(f"accelerate was told to compile with {backend}. Remove that, and set train.compile=true.")


def _deepspeed_settings() -> tuple[str, dict[str, Any]]:
    """Where they come from, and the settings by their dotted names, less those that are left to us."""
    source = "accelerate's config"
    settings: dict[str, Any] = {key: os.environ[name] for name, key in VARIABLES.items() if name in os.environ}
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path != "none":
        source, document = path, read_json(Path(path))
        if not isinstance(document, dict):
            raise UserError(f"{path} is not a DeepSpeed config, which is a JSON object. Check the path.")
        settings = {STAGE: 0} | settings | dict(flatten(document))
    return source, {key: value for key, value in settings.items() if str(value).lower() not in ("auto", "none")}


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def _micro_steps(recipe: Recipe) -> int:
    size = recipe.train.micro_batch_size
    return 1 if size == "auto" else micro_steps_for(recipe, int(os.environ.get("WORLD_SIZE", 1)), size)


def _is_honoured(key: str, settings: dict[str, Any], recipe: Recipe) -> bool:
    value = settings[key]
    same_in_recipe = {
        "gradient_clipping": recipe.optim.clip,
        "train_batch_size": recipe.train.batch_size,
        "train_micro_batch_size_per_gpu": recipe.train.micro_batch_size,
    }
    if key == "gradient_accumulation_steps":
        return _number(value) in (1, _micro_steps(recipe))  # 1 is accelerate's default, which multiplies no batch
    if key == "optimizer.type":
        return str(value).lower() == recipe.optim.name
    if key in same_in_recipe:
        return _number(value) == same_in_recipe[key]
    if key == STAGE:
        return _number(value) in (0, 1, 2, 3)
    if key in (OFFLOADED_STATE, OFFLOADED_WEIGHTS):
        return value == "cpu" == settings.get(OFFLOADED_STATE)
    return key in ("bf16.enabled", "fp16.enabled") or key.removeprefix(ZERO) in TUNING


def _check(source: str, settings: dict[str, Any], recipe: Recipe) -> None:
    unused, refusals = [], []
    for key, value in settings.items():
        if _is_honoured(key, settings, recipe):
            continue
        if key.rpartition(".")[2] in NOT_NEEDED or value is False:
            unused.append(key)
        elif instead := RECIPE_KEYS.get(key.partition(".")[0]):
            refusals.append(f"  {key}: {value}. Use the recipe's {instead}.")
        else:
            refusals.append(f"  {key}: {value}. swinvit has nothing like it.")
    if refusals:
        raise UserError("\n".join([f"{source} has settings that this run would not follow. Remove them:", *refusals]))
    if unused:
        say(f"These settings of {source} change no result, and are not used: {', '.join(unused)}.")


def read_launcher(recipe: Recipe, on_gpu: bool) -> Launched:
    _refuse_what_is_not_offered(recipe, on_gpu)
    source, settings = _deepspeed_settings()
    _check(source, settings, recipe)
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION")
    precisions = [name for name in ("bf16", "fp16") if name == asked or settings.get(f"{name}.enabled") is True]
    if len(precisions) > 1:
        raise UserError(f"accelerate and {source} ask for both bf16 and fp16. Keep one, or set train.precision.")
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    return Launched(
        zero=int(settings.get(STAGE, DEFAULT_STAGE)) if uses_deepspeed else None,
        precision=precisions[0] if precisions else None,
        offload=OFFLOADED_STATE in settings,
        zero_tuning={name: settings[ZERO + name] for name in sorted(TUNING) if ZERO + name in settings},
    )
