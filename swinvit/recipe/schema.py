"""Every recipe key, with its type, default and meaning. docs/recipe-keys.md is generated from this file."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from swinvit.user_code import is_user_code

# A new objective is one file, and one line here. They are named as text, since importing one imports torch.
OBJECTIVES = {
    "softmax": "swinvit.objectives.classification:Softmax",
    "sigmoid": "swinvit.objectives.classification:Sigmoid",
    "caption": "swinvit.objectives.captioning:Captioning",
}
_DURATION = re.compile(r"(\d+\.?\d*(?:e\d+)?) *(steps?|epochs?|%)", re.IGNORECASE)


def _check_duration(value: int | str) -> int | str:
    if value < 0 if isinstance(value, int) else not _DURATION.fullmatch(value):
        raise ValueError("write a number of steps, or a duration such as '5 epochs' or '10%'")
    return value


def _check_rises(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("write the value for black first, and then a higher one for white")
    return bounds


def _check_objective(name: str) -> str:
    if name not in OBJECTIVES and not is_user_code(name):
        raise ValueError(f"write one of {', '.join(OBJECTIVES)}, or file.py:Name for your own")
    return name


def _check_code(name: str) -> str:
    if not is_user_code(name):
        raise ValueError("write file.py:Name or module:Name")
    return name


# Marks what may change when a run continues, since it does not decide the weights. A path of data has the mark too,
# because the data's own checksum stands for it.
MAY_CHANGE = "may change on resume"
T = TypeVar("T")
Resumable = Annotated[T, MAY_CHANGE]
Duration = Annotated[int | str, AfterValidator(_check_duration)]
Probability = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
ValueRange = Annotated[tuple[float, float], AfterValidator(_check_rises)]
Address = str | list[str]
Protocol = Literal["fewshot", "knn", "linear", "finetune", "vtab"]


def to_steps(duration: int | str, steps_per_epoch: int, total_steps: int) -> int:
    if isinstance(duration, int):
        return duration
    match = _DURATION.fullmatch(duration)
    assert match
    unit = {"s": 1, "e": steps_per_epoch, "%": total_steps / 100}[match[2][0].lower()]
    return round(float(match[1]) * unit)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class Model(Section):
    name: str = "vit_base_patch16_224"
    """This is a ViT or Swin by timm's name, `timm:<name>` for any of timm's models, or your own as `file.py:Name`."""
    init: str | None = None
    """Weights to fine-tune. They decide the architecture and the normalisation, in place of `model.name`."""
    init_head: Literal["zero", "mapped"] = "zero"
    """With `model.init`: a new zero head, or the old head's rows mapped by class name."""
    dim: PositiveInt | None = None
    """Width, where it differs from the named model's. For Swin, of the first stage."""
    depth: PositiveInt | list[PositiveInt] | None = None
    """Number of blocks. For Swin, a list with one number a stage."""
    heads: PositiveInt | list[PositiveInt] | None = None
    """Attention heads. For Swin, a list with one number a stage."""
    mlp_ratio: Positive | None = None
    """The MLP's width over the model's; 4 if unset."""
    window: PositiveInt | None = None
    """Swin's window, where it differs from the name's or the weights'."""
    pool: Literal["token", "mean", "attention"] | None = None
    """ViT's pooling; the class token if unset."""
    positions: Literal["learned", "learned_2d", "sinusoidal", "none"] | None = None
    """ViT's position embedding; learned 1-D if unset."""
    pre_logits: bool | None = None
    """Gives ViT the paper's tanh layer before the head."""
    layer_scale: Positive | None = None
    """ViT's initial LayerScale value; no LayerScale if unset."""
    qkv_bias: bool | None = None
    """Biases on the query, key and value projections; on if unset."""
    qk_scale: Positive | None = None
    """Factor on attention logits; one over the root of the head width if unset."""
    weight_init: Literal["normal", "xavier"] | None = None
    """Matrices start normal with deviation 0.02 (timm, and the default) or Xavier-uniform (big_vision)."""
    arguments: dict[str, Any] = {}
    """These are further settings for a model of your own, or for timm's `create_model`."""
    freeze: list[str] = []
    """These weights are not trained. Each is a layer's name, or a pattern such as `blocks.*`."""
    dropout: Rate = 0.0
    """After the position embedding and every dense layer of a block but the qkv projection."""
    attention_dropout: Rate = 0.0
    """On the attention weights."""
    drop_path: Rate = 0.0
    """Stochastic depth at the last block; it rises linearly from 0 at the first."""
    head_bias: float = 0.0
    """The head's initial bias. Its weights start at zero."""


class Data(Section):
    train: Resumable[Address | None] = None
    """A packed folder, an index, shards, class folders or a `path,label` list. `[a,b]` trains on a mixture of them."""
    weights: list[Positive] | None = None
    """For a mixture, each source's share of a batch, such as `[3,1]`. If unset, the shares follow their sizes."""
    val: Resumable[Address | None] = None
    """The same for validation. If unset, the split that `pack --holdout` left in `data.train`; `none` for none."""
    index: Resumable[str | None] = None
    """The folder given to `swinvit index --out`, where `data.train` names the shards themselves."""
    classes: Resumable[str | None] = None
    """A file with one class name a line, in label order."""
    image_field: Resumable[str | None] = None
    """The member of each sample that is its image, where its name does not tell."""
    label_field: Resumable[str | None] = None
    """The member or `.json` field that holds each sample's label, where its name does not tell; `none` for none."""
    caption_field: Resumable[str | None] = None
    """The member or `.json` field that holds each sample's caption, where its name does not tell; `none` for none."""
    value_range: ValueRange | None = None
    """The values that are black and white in images of more than 8 bits, such as `[0,1023]`."""
    exclude: Resumable[Address | None] = None
    """Lists of samples to leave out, from `swinvit dedup`. `required` refuses to run without one; `none` waives it."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Train on this share of every class. A smaller share is a subset of a larger."""
    holdout: Rate = 0.0
    """Validate on this share of every class of `data.train`, and train on the rest."""
    subset_seed: Count = 0
    """Seeds `data.fraction` and `data.holdout`."""
    image_size: PositiveInt = 224
    """Side of the square input, in pixels."""
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Subtracted from pixels in [0, 1]."""
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    """Divides pixels after that."""
    val_crop: Annotated[float, Field(gt=0, le=1)] = 0.875
    """The central share of the image that validation sees."""
    val_squash: bool = False
    """Validation resizes both sides to the same length, in place of keeping the aspect ratio."""
    workers: Resumable[Count | None] = None
    """Decoding processes for each rank; if unset, the rank's spare cores on a GPU and none on a CPU."""
    lanes: PositiveInt = 512
    """The most places in the data that a batch draws from at once. Part of the order."""
    window_mb: Positive = 6.0
    """How much each lane reads and shuffles at a time. Part of the order."""
    max_bad: Resumable[Count | None] = None
    """Stop after more undecodable images than this; if unset, 10 or one in a thousand, whichever is more."""
    cache_dir: Resumable[str | None] = None
    """Node-local folder for remote or staged shards; under `$TMPDIR` if unset."""
    cache_gb: Resumable[Positive] = 400.0
    """The cache's size cap."""
    stage: Resumable[bool] = False
    """Copy local shards through the cache too, for a slow shared disk."""
    patience_minutes: Resumable[Amount] = 10.0
    """How long to wait for remote shards during an outage. After that the run saves and exits, to be requeued."""


class Augment(Section):
    crop: Literal["area", "shift", "none"] = "area"
    """A random area and aspect ratio; a random `crop_area` share of the squashed image; or the whole image."""
    crop_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    """The smallest share of the image's area that a crop covers."""
    flip: bool = True
    """Mirror half of the images."""
    randaugment: Annotated[float, Field(ge=0, le=30)] = 0.0
    """Magnitude; 0 turns it off."""
    randaugment_ops: PositiveInt = 2
    """Operations drawn for each image."""
    randaugment_policy: Literal["timm", "big_vision"] = "timm"
    """Whose operations and strengths: timm's `rand-mstd0.5-inc1`, or big_vision's."""
    mixup: Amount = 0.0
    """Parameter of the Beta distribution; 0 turns it off."""
    cutmix: Amount = 0.0
    """The same. With both on, each pair of images gets one of the two at even odds."""
    erase: Probability = 0.0
    """Chance that a box is filled with noise."""
    custom: Annotated[str, AfterValidator(_check_code)] | None = None
    """This is an augmentation of your own, as `file.py:Name`. It comes after the crop and flip, and before the rest."""
    arguments: dict[str, Any] = {}
    """These are the settings of `augment.custom`."""


class Stage(Section):
    until: Annotated[float, Field(gt=0, lt=1)]
    image_size: PositiveInt | None = None
    patch_drop: Rate = 0.0


class Ramp(Section):
    stages: list[Stage] = []
    """Cheaper early stages, such as `[{until: 0.4, image_size: 96, patch_drop: 0.25}]`. `data.image_size` caps each."""
    augment_from: Probability = 1.0
    """RandAugment's magnitude and the chances of mixing and erasing rise linearly from this share to all of it."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        ends = [stage.until for stage in self.stages]
        if ends != sorted(set(ends)):
            raise ValueError("the `until` values of ramp.stages must rise")
        return self


class Train(Section):
    steps: PositiveInt | None = None
    """Length in optimiser steps. Setting it clears an inherited `train.epochs`."""
    epochs: Positive | None = None
    """Length in passes over the data. Setting it clears an inherited `train.steps`."""
    batch_size: PositiveInt = 4096
    """Images a step, over all ranks."""
    micro_batch_size: Resumable[PositiveInt | Literal["auto"]] = "auto"
    """The most images in one forward pass on one rank; `auto` finds the largest that fits."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order and every random draw."""
    objective: Annotated[str, AfterValidator(_check_objective)] = "softmax"
    """This is the loss: `softmax`, `sigmoid` summed over the classes, `caption`, or your own as `file.py:Name`."""
    arguments: dict[str, Any] = {}
    """These are the settings of an objective of your own, such as `{gamma: 2}`."""
    label_smoothing: Rate = 0.0
    """Share of each target that is spread evenly over all classes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is the launcher's choice if it made one, else bf16 on a GPU that has it, fp16 on others, fp32 on a CPU."""
    compile: Resumable[bool | Literal["auto"]] = "auto"
    """Compile each block, which needs a C compiler and Python's headers. `auto` does so on a GPU, if a trial works."""
    fused_windows: Resumable[bool] = True
    """On a GPU, run Swin's attention as one Triton kernel, once it has passed its check there."""
    fused_kernels: Resumable[bool] = True
    """On a GPU, use the Triton kernels for attention, the MLP, layer norm and augmentation."""
    cuda_graphs: Resumable[bool] = True
    """On a GPU, replay compiled blocks as CUDA graphs, so that the host need not launch each kernel."""
    fp32_residual: Resumable[bool] = False
    """Under bf16, keep what passes from block to block in fp32. Slower, and it needs more memory."""
    ema: Rate = 0.0
    """Decay of a moving average of the weights; 0 keeps none."""
    deterministic: Resumable[bool] = False
    """Use only deterministic GPU kernels, so that a resumed run repeats bit for bit. Slower."""
    max_skipped: Resumable[PositiveInt] = 10
    """Stop after this many non-finite steps in a row."""

    def has_bf16_residual(self, precision: str) -> bool:
        """Given the precision that the run really has, which `auto` leaves open."""
        return precision == "bf16" and not self.fp32_residual


class Optim(Section):
    name: Literal["adamw", "sgd", "muon", "muon_all"] = "adamw"
    """`muon` takes the blocks' matrices, and `muon_all` the weights of every dense layer. AdamW has the rest."""
    lr: Amount = 1e-3
    """Peak learning rate. It is never rescaled for the batch size."""
    muon_lr: Amount | None = None
    """Peak rate of Muon's matrices, whose updates have the size of AdamW's; `optim.lr` if unset."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each block learns at this share of the next one's rate, and the head at the full rate."""
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    """AdamW's."""
    eps: Positive = 1e-8
    """AdamW's."""
    momentum: Rate = 0.9
    """SGD's and Muon's."""
    weight_decay: Amount = 0.0
    """In torch's units (times the learning rate), on the weights of dense layers only."""
    clip: Annotated[Amount, BeforeValidator(lambda value: value or 0)] = 1.0
    """Largest global gradient norm; 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "wsd", "steps"] = "cosine"
    """What follows the warm-up. `wsd` holds the peak until `optim.cooldown`; `steps` drops tenfold at `optim.drops`."""
    warmup: Duration = 0
    """Steps, or a duration such as `5 epochs` or `10%`."""
    cooldown: Duration = "20%"
    """Length of `wsd`'s final linear decay."""
    drops: list[Duration] = []
    """When `steps` divides the rate by ten."""
    start_lr: Amount = 0.0
    """Where the warm-up begins."""
    final_lr: Amount = 0.0
    """Where the decay ends."""


class Caption(Section):
    tokenizer: str = "hf:google-t5/t5-small"
    """`hf:<repo>`, or the path of a `tokenizer.json`."""
    max_tokens: PositiveInt = 64
    """Captions are cut to this length, the end token included."""
    depth: PositiveInt = 6
    """Decoder blocks. They have the encoder's width."""
    heads: PositiveInt = 12
    """The decoder's attention heads."""


class Parallel(Section):
    zero: Annotated[int, Field(ge=0, le=3)] | None = None
    """DeepSpeed ZeRO stage, or 0 for DDP. If unset, what `accelerate launch` was told, else 0."""
    offload: bool = False
    """Keep the optimiser's state, and under ZeRO-3 the weights too, in host memory."""
    activation_checkpointing: Count | Literal["selective"] = 0
    """Recompute every n-th block (`true` is all), or `selective`: all blocks, keeping their matrix products."""


class Run(Section):
    dir: str | None = None
    """The run folder; `runs/<recipe>` if unset."""
    log_every: PositiveInt = 50
    """Steps between log lines."""
    val_every: Duration = "1 epoch"
    """Time between validations; 0 validates at the end only."""
    checkpoint_every: Count = 5000
    """Steps between checkpoints; 0 for none by steps."""
    checkpoint_minutes: Amount = 30.0
    """Minutes between checkpoints; 0 for none by time."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints to keep."""
    milestone_every: Duration = 0
    """Also keep a checkpoint for good at this interval."""
    branch_from: str | None = None
    """A checkpoint or run to continue from in a new `run.dir`, with any settings changed."""
    stop_at: PositiveInt | None = None
    """Save and leave at this step, with the schedule unchanged."""
    deadline: datetime | None = None
    """Save and leave at this time, such as `2030-05-01T18:00`."""
    stall_minutes: Positive = 15.0
    """End the job when a rank has made no progress for this long."""
    profile_at: PositiveInt | None = None
    """Write a profiler trace of three steps, from this one, to `profile/`."""
    inspect_every: Duration = 0
    """Add the figures of `swinvit inspect` to TensorBoard at this interval."""
    peak_tflops: Positive | None = None
    """The GPU's dense bf16 peak, for MFU on a card that swinvit does not know."""


class Transfer(Section):
    tasks: dict[str, str] = {}
    """Task names and their paths, as in `transfer.tasks.cifar10=/data/cifar10`."""
    every: Duration = 0
    """Time between evaluations during training; 0 for none."""
    protocols: list[Protocol] = ["fewshot"]
    """What runs at that interval and on the last checkpoint."""
    final: list[Protocol] = []
    """What runs on the last checkpoint only."""
    options: dict[str, Any] = {}
    """Options of `swinvit transfer` for these jobs, such as `{rule: swin, seeds: 3}`."""
    submit: bool = True
    """Start the jobs from the training process. Turn off where `swinvit transfer-due` runs from cron."""

    @field_validator("tasks")
    @classmethod
    def _join_splits(cls, tasks: dict[str, str]) -> dict[str, str]:
        """`pets: {train: a, test: b}` arrives as `pets.train` and `pets.test`, and becomes `train:a,test:b`."""
        joined: dict[str, str] = {}
        for key, address in tasks.items():
            name, _, part = key.rpartition(".")
            if part in ("train", "val", "test", "image", "label") and {f"{name}.train", f"{name}.test"} <= tasks.keys():
                joined[name] = ",".join(filter(None, [joined.get(name), f"{part}:{address}"]))
            else:
                joined[key] = address
        return joined


class Recipe(Section):
    model: Model = Model()
    data: Data = Data()
    augment: Augment = Augment()
    ramp: Ramp = Ramp()
    train: Train = Train()
    optim: Optim = Optim()
    caption: Caption = Caption()
    parallel: Resumable[Parallel] = Parallel()
    run: Resumable[Run] = Run()
    transfer: Resumable[Transfer] = Transfer()

    @property
    def mixes(self) -> bool:
        return bool(self.augment.mixup or self.augment.cutmix)

    @property
    def stage_sizes(self) -> list[int]:
        """The image size of each of `ramp.stages`."""
        full = self.data.image_size
        return [min(stage.image_size or full, full) for stage in self.ramp.stages]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        micro = self.train.micro_batch_size
        if (self.train.steps is None) == (self.train.epochs is None):
            raise ValueError("set one of train.steps and train.epochs")
        if self.mixes and micro != "auto" and micro % 2 and micro < self.train.batch_size:
            raise ValueError("mixup and CutMix work on pairs of images, so train.micro_batch_size must be even")
        if self.parallel.offload and self.parallel.zero == 0:
            raise ValueError("parallel.offload needs ZeRO; set parallel.zero to 1, 2 or 3")
        if self.data.holdout and self.data.val:
            raise ValueError("data.holdout and data.val both name the validation set; keep one")
        return self
