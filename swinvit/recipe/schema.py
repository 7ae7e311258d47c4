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
    "distill": "swinvit.objectives.distillation:Distillation",
    "mae": "swinvit.objectives.mae:MaskedAutoencoding",
    "simmim": "swinvit.objectives.simmim:SimMIM",
    "dino": "swinvit.objectives.dino:SelfDistillation",
}
DEFAULT_MODEL = "vit_base_patch16_224"
# The keys of `model` that weights decide.
ARCHITECTURE_KEYS = (
    "dim", "depth", "heads", "mlp_ratio", "gated_mlp", "pool", "positions", "registers", "norm", "qk_norm",
    "pre_logits", "layer_scale", "qkv_bias", "qk_scale",
)  # fmt: skip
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
Resumable = Annotated[T, MAY_CHANGE]  # as a `type` statement, it would hide the mark from pydantic's fields
Duration = Annotated[int | str, AfterValidator(_check_duration)]
Probability = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
ValueRange = Annotated[tuple[float, float], AfterValidator(_check_rises)]
Address = str | list[str]
Protocol = Literal["fewshot", "fewshot_big_vision", "knn", "linear", "finetune", "vtab"]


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
    name: str | None = None
    """The model is a ViT or Swin by timm's name, `timm:<name>` for any of timm's, or your own as `file.py:Name`. If
    unset, it is that of `model.init`, or else `vit_base_patch16_224`."""
    init: str | None = None
    """Training starts from these weights. They decide the architecture, and a key that contradicts them is refused.
    They also replace `data.mean` and `data.std`."""
    init_head: Literal["zero", "mapped"] = "zero"
    """With `model.init`, `zero` starts a new head, and `mapped` copies the old head's rows by class name."""
    init_pool: Literal["token", "mean"] | None = None
    """With `model.init`, a ViT's new head reads the class token or the patches' mean. If unset, it reads what the old
    one did."""
    dim: PositiveInt | None = None
    """Set this for a width other than the named model's. For Swin it is the width of the first stage."""
    depth: PositiveInt | list[PositiveInt] | None = None
    """The model has this many blocks. Swin takes a list with one number for each stage."""
    heads: PositiveInt | list[PositiveInt] | None = None
    """Each block has this many attention heads. Swin takes a list with one number for each stage."""
    mlp_ratio: Positive | None = None
    """The MLP is this many times as wide as the model, or 4 times if unset."""
    gated_mlp: bool | None = None
    """If true, a ViT's MLP is SwiGLU. It then has three matrices, so a `model.mlp_ratio` of 2.667 keeps its size."""
    window: PositiveInt | None = None
    """Set this to give Swin a window size other than that of its name or its weights."""
    pool: Literal["token", "mean", "attention", "token_and_mean"] | None = None
    """A ViT pools its tokens in this way. It uses the class token if unset."""
    positions: Literal["learned", "learned_2d", "sinusoidal", "sincos2d", "rotary", "none"] | None = None
    """A ViT gets this kind of position embedding. It is learned and one-dimensional if unset. `sinusoidal` has MAE's
    wavelengths and `sincos2d` big_vision's. `rotary` is DINOv3's, whose keys have no bias."""
    registers: Count | None = None
    """A ViT has this many extra tokens that nothing reads at the end (Darcet et al., 2024)."""
    norm: Literal["layer", "rms"] | None = None
    """A ViT uses LayerNorm, or RMSNorm if this is `rms`."""
    qk_norm: bool | None = None
    """If true, a ViT normalises each head's queries and keys."""
    pre_logits: bool | None = None
    """If true, a ViT has the paper's tanh layer before its head."""
    layer_scale: Positive | None = None
    """A ViT's LayerScale factors start at this value. It has no LayerScale if unset."""
    qkv_bias: bool | None = None
    """The query, key and value projections have biases unless this is false."""
    qk_scale: Positive | None = None
    """Attention logits are multiplied by this, or by one over the root of the head width if unset."""
    weight_init: Literal["normal", "xavier", "big_vision"] | None = None
    """Matrices start `normal` with a deviation of 0.02, as in timm and by default, or `xavier`. `big_vision` is
    `xavier` with that library's patch embedding, positions and pre-logits layer."""
    arguments: dict[str, Any] = {}
    """These keyword arguments go to a model of your own, or to timm's `create_model`."""
    freeze: list[str] = []
    """The weights listed here are not trained. Name a weight or a layer, or give a pattern such as `blocks.*`."""
    dropout: Rate = 0.0
    """Dropout at this rate follows the position embedding and each dense layer of a block, except for qkv."""
    attention_dropout: Rate = 0.0
    """Attention weights are dropped at this rate."""
    drop_path: Rate = 0.0
    """The rate of stochastic depth rises linearly from 0 at the first block to this at the last."""
    uniform_drop_path: bool = False
    """If true, every block has the full rate of `model.drop_path`."""
    head_bias: float = 0.0
    """The head's bias starts at this value, and its weights start at zero."""


class Data(Section):
    train: Resumable[Address | None] = None
    """Training reads this packed folder, index, set of shards, folder of classes or `path,label` list. Write `[a,b]` to
    train on a mixture of several."""
    weights: list[Positive] | None = None
    """The sources of a mixture fill a batch in these proportions, such as `[3,1]`, or by their sizes if unset."""
    val: Resumable[Address | None] = None
    """Validation reads this data. If unset, it reads the `val/` of a packed `data.train`, such as the one that
    `pack --holdout` leaves. `none` turns validation off."""
    index: Resumable[str | None] = None
    """If `data.train` names the shards themselves, give the folder of `swinvit index --out` here."""
    classes: Resumable[str | None] = None
    """This file names the classes, one on each line, in the order of their labels."""
    image_field: Resumable[str | None] = None
    """Name the file of each sample that is its image, if swinvit cannot tell by itself."""
    label_field: Resumable[str | None] = None
    """Name the file or `.json` key that holds the label, if swinvit cannot tell. `none` ignores labels."""
    caption_field: Resumable[str | None] = None
    """Name the file or `.json` key that holds the caption, if swinvit cannot tell. `none` ignores captions."""
    value_range: ValueRange | None = None
    """In images of more than 8 bits, these two values become black and white. An example is `[0,1023]`."""
    exclude: Resumable[Address | None] = None
    """The samples in these lists, which `swinvit dedup` writes, are left out. A recipe that says `required` does not
    start until you give a list or `none`."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Training uses this fraction of every class. A smaller fraction is a subset of a larger one."""
    holdout: Rate = 0.0
    """This fraction of every class of `data.train` is set aside for validation."""
    subset_seed: Count = 0
    """This seed chooses the samples of `data.fraction` and `data.holdout`."""
    image_size: PositiveInt = 224
    """The model's input is a square with this many pixels on each side. If it ends within a patch, it is padded."""
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Pixels are scaled to [0, 1], and then this is subtracted from each channel."""
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    """Each channel is divided by this after `data.mean` has been subtracted."""
    val_crop: Annotated[float, Field(gt=0, le=1)] = 0.875
    """Validation resizes an image, and keeps this fraction of its shorter side around the centre."""
    val_squash: bool = False
    """If true, validation resizes both sides to the same length and does not keep the aspect ratio."""
    workers: Resumable[Count | None] = None
    """Each rank has this many processes to decode images. If unset, a rank on a GPU has one for each spare core, and a
    rank on a CPU has none."""
    lanes: PositiveInt = 512
    """A batch is drawn from at most this many places in the data, called lanes. It changes the sample order."""
    window_mb: Positive = 6.0
    """Each lane reads and shuffles this many megabytes at a time. It changes the sample order."""
    max_bad: Resumable[Count | None] = None
    """The run stops when more images than this cannot be decoded. If unset, the limit is 10 or one in a thousand,
    whichever is more."""
    cache_dir: Resumable[str | None] = None
    """Each node keeps its copies of shards in this local folder, or under `$TMPDIR` if unset."""
    cache_gb: Resumable[Positive] = 400.0
    """The copies of shards take at most this many gigabytes on each node."""
    stage: Resumable[bool] = False
    """If true, local shards are copied into the cache as remote ones are, which helps on a slow shared disk."""
    patience_minutes: Resumable[Amount] = 10.0
    """A run waits this long for remote shards during an outage. Then it saves and exits, to be requeued."""


class Augment(Section):
    crop: Literal["area", "inception", "square", "shift", "none"] = "area"
    """`area` crops a random area and aspect ratio as torchvision does, and `inception` as TensorFlow does, whose crops
    are smaller. `square` takes the largest square at a random place. `shift` squashes the image to a square, and crops
    the fraction `augment.crop_area` of it at a random place. `none` keeps the whole image."""
    crop_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    """A crop covers at least this fraction of the image's area."""
    max_crop_area: Annotated[float, Field(gt=0, le=1)] = 1.0
    """An `area` crop covers at most this fraction of it."""
    flip: bool = True
    """If true, half of the images are mirrored."""
    randaugment: Annotated[float, Field(ge=0, le=30)] = 0.0
    """RandAugment runs at this magnitude, and 0 turns it off."""
    randaugment_ops: PositiveInt = 2
    """RandAugment draws this many operations for each image."""
    randaugment_policy: Literal["timm", "big_vision"] = "timm"
    """The operations and their strengths are those of `timm` (`rand-mstd0.5-inc1`) or of `big_vision`."""
    three_augment: bool = False
    """If true, each image is made grey, solarised or blurred, at even odds, as in DeiT III."""
    color_jitter: Probability = 0.0
    """Brightness, contrast and saturation each change by up to this fraction, in a random order."""
    saturation_jitter: Probability | None = None
    """Saturation changes by up to this fraction, or by that of `augment.color_jitter` if unset."""
    hue_jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """With `augment.color_jitter`, the hue also turns by up to this fraction of the circle."""
    jitter_chance: Probability = 1.0
    """An image's colours are jittered with this probability."""
    grey: Probability = 0.0
    """An image is then made grey with this probability."""
    blur: Probability = 0.0
    """It is then blurred with this probability, by a deviation of 0.1 to 2 pixels."""
    solarize: Probability = 0.0
    """It is then solarised with this probability."""
    mixup: Amount = 0.0
    """Mixup draws its proportions from a Beta distribution with this parameter, and 0 turns it off."""
    cutmix: Amount = 0.0
    """CutMix draws its areas from a Beta distribution with this parameter, and 0 turns it off. If mixup is on too, each
    pair of images gets one of the two at even odds."""
    erase: Probability = 0.0
    """With this probability, a box in the image is filled with noise."""
    custom: Annotated[str, AfterValidator(_check_code)] | None = None
    """Name an augmentation of your own as `file.py:Name`. It runs after the crop and flip, and before the rest."""
    arguments: dict[str, Any] = {}
    """These keyword arguments go to `augment.custom`."""


class Stage(Section):
    until: Annotated[float, Field(gt=0, lt=1)]
    image_size: PositiveInt | None = None
    patch_drop: Rate = 0.0
    repeats: Annotated[int, Field(ge=1, le=8)] = 1


class Ramp(Section):
    stages: list[Stage] = []
    """Training begins with these cheaper stages, such as `[{until: 0.4, image_size: 96, patch_drop: 0.25}]`. `until` is
    a fraction of the run, and no stage's images are larger than `data.image_size`. With `repeats`, up to 8, each
    decoded image gives that many crops to different steps, so that fewer cores can feed a GPU."""
    spell: PositiveInt = 64
    """An image's repeats come about this many steps apart. Fewer cost accuracy, and more cost host memory, since each
    rank holds its crops for this many steps times `repeats`."""
    augment_from: Probability = 1.0
    """RandAugment's magnitude, the colour jitter and the chances of mixing and erasing start at this fraction of
    their values, and rise linearly to the full values."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        ends = [stage.until for stage in self.stages]
        if ends != sorted(set(ends)):
            raise ValueError("the `until` values of ramp.stages must rise")
        return self


class Train(Section):
    steps: PositiveInt | None = None
    """The run takes this many optimiser steps. Setting it clears an inherited `train.epochs`."""
    epochs: Positive | None = None
    """The run makes this many passes over the data. Setting it clears an inherited `train.steps`."""
    batch_size: PositiveInt = 4096
    """Each step trains on this many images, counted over all ranks."""
    micro_batch_size: Resumable[PositiveInt | Literal["auto"]] = "auto"
    """A rank passes at most this many images through the model at once. `auto` finds the most that fit."""
    group_size: PositiveInt = 1
    """This many neighbours in a batch always share a micro-batch, so that a loss may compare them with each other."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed decides the initial weights, the sample order and every random draw."""
    objective: Annotated[str, AfterValidator(_check_objective)] = "softmax"
    """The loss is `softmax`, `sigmoid` summed over the classes, `caption`, or your own as `file.py:Name`. `distill`,
    `mae`, `simmim` and `dino` need no labels."""
    arguments: dict[str, Any] = {}
    """These keyword arguments, such as `{gamma: 2}`, go to an objective of your own."""
    label_smoothing: Rate = 0.0
    """This fraction of each target is spread evenly over all classes."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The model computes in `fp32`, `bf16` or `fp16`. `auto` follows the launcher if that has chosen. Otherwise it
    takes bf16 on a GPU that has it, fp16 on other GPUs, and fp32 on a CPU."""
    compile: Resumable[bool | Literal["auto"]] = "auto"
    """If true, each block is compiled, which needs a C compiler and Python's headers. `auto` compiles on a GPU,
    provided that a small trial succeeds."""
    fused_windows: Resumable[bool] = True
    """Swin's attention runs as one kernel that has passed its check: on a GPU, or on a CPU with `onednn`."""
    fused_kernels: Resumable[bool] = True
    """On a GPU, attention, the MLP, layer norm and augmentation run on Triton kernels. For a CPU see `onednn`."""
    onednn: Resumable[bool] = False
    """On a CPU, dense layers run on oneDNN, and attention and GELU on fused kernels. They round differently."""
    cuda_graphs: Resumable[bool] = True
    """On a GPU, compiled blocks are replayed as CUDA graphs, so that the host need not launch each kernel."""
    fp32_residual: Resumable[bool] = False
    """If true, what passes from block to block stays in fp32 under bf16. That is slower and needs more memory."""
    ema: Rate = 0.0
    """The run keeps a moving average of the weights with this decay, or none if it is 0."""
    deterministic: Resumable[bool] = False
    """If true, only deterministic GPU kernels are used. That is slower, but a resumed run repeats bit for bit."""
    max_skipped: Resumable[PositiveInt] = 10
    """The run stops after this many steps in a row whose gradient is not finite."""

    def has_bf16_residual(self, precision: str) -> bool:
        """Given the precision that the run really has, which `auto` leaves open."""
        return precision == "bf16" and not self.fp32_residual


class Optim(Section):
    name: Literal["adamw", "sgd", "lamb", "muon", "muon_all"] = "adamw"
    """The optimiser is `adamw`, `sgd`, `lamb` or Muon. `muon` gives Muon the blocks' matrices, and `muon_all` the
    weights of every dense layer. As in timm, LAMB adapts only the weights that decay. AdamW updates the rest."""
    lr: Amount = 1e-3
    """The learning rate peaks at this value. It is never rescaled for the batch size."""
    muon_lr: Amount | None = None
    """Muon's matrices have this peak rate, or `optim.lr` if unset. Their updates are scaled to the size of AdamW's."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The head learns at the full rate, and each block at this fraction of the rate of the layer after it."""
    encoder_lr_factor: Positive = 1.0
    """All of the image model but its classifier learns at this fraction of the rate."""
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    """AdamW's and LAMB's two moving averages decay at these rates."""
    eps: Positive = 1e-8
    """AdamW and LAMB add this to the denominator of their update."""
    momentum: Rate = 0.9
    """SGD and Muon use this momentum."""
    weight_decay: Amount = 0.0
    """Only the weights of dense and convolutional layers decay. As in torch, this is multiplied by the learning
    rate."""
    final_weight_decay: Amount | None = None
    """If set, the weight decay moves to this value along a cosine over the run."""
    clip: Annotated[Amount, BeforeValidator(lambda value: value or 0)] = 1.0
    """Gradients are clipped to this global norm, and 0 turns clipping off."""
    schedule: Literal["cosine", "linear", "wsd", "steps"] = "cosine"
    """After the warm-up, the rate follows a `cosine` or `linear` decay. `wsd` holds the peak until the cool-down, and
    `steps` divides the rate by ten at each of `optim.drops`."""
    warmup: Duration = 0
    """The warm-up lasts this many steps, or a duration such as `5 epochs` or `10%`."""
    cooldown: Duration = "20%"
    """The `wsd` schedule ends with a linear decay of this duration."""
    drops: list[Duration] = []
    """The `steps` schedule divides the rate by ten after each of these durations."""
    start_lr: Amount = 0.0
    """The warm-up begins at this rate."""
    final_lr: Amount = 0.0
    """The decay ends at this rate."""


class Caption(Section):
    tokenizer: str = "hf:google-t5/t5-small"
    """Name the tokenizer as `hf:<repo>`, or give the path of a `tokenizer.json`."""
    max_tokens: PositiveInt = 64
    """Captions are cut to this many tokens, counting the end token."""
    depth: PositiveInt = 6
    """The decoder has this many blocks, which are as wide as the encoder."""
    heads: PositiveInt = 12
    """Each block of the decoder has this many attention heads."""


class Distill(Section):
    teacher: Resumable[str | None] = None
    """These frozen weights teach. `distill` learns their features, and `softmax` or `sigmoid` their logits."""
    teacher_model: Resumable[str | None] = None
    """If the teacher is a model of your own, name its code as `file.py:Name`."""
    teacher_size: PositiveInt | None = None
    """The teacher sees the images at this size, or at that of its own preprocessing if unset."""
    stored: bool = False
    """If true, the teacher sees each whole image once at a run's start, and its standardised features are kept."""
    patch_weight: Amount = 1.0
    """The error of the patches counts this many times as much as that of the pooled features."""
    masked_weight: Amount = 1.0
    """The same holds for the error of hidden patches, which takes a second pass of the student."""
    logit_weight: Amount = 1.0
    """In supervised training, the divergence from the teacher's logits is added with this weight."""
    temperature: Positive = 1.0
    """The logits of both are divided by this for that divergence."""


class Mae(Section):
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """This fraction of the patches is hidden from the encoder."""
    normalize_targets: bool = True
    """If true, each patch's pixels are standardised by their own mean and variance."""
    decoder_dim: PositiveInt = 512
    """The decoder has this width."""
    decoder_depth: PositiveInt = 8
    """The decoder has this many blocks."""
    decoder_heads: PositiveInt = 16
    """Each of them has this many attention heads."""


class Simmim(Section):
    cell: PositiveInt = 32
    """The image is cut into square cells with this many pixels on each side."""
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.6
    """This fraction of the cells is hidden."""


class Dino(Section):
    local_views: Count = 8
    """Each image gives this many small views, besides two large ones with the recipe's size and crop."""
    local_size: PositiveInt = 96
    """A small view has this many pixels on each side."""
    local_area: tuple[Probability, Probability] = (0.05, 0.32)
    """A small view covers between these fractions of the image."""
    blur: tuple[Probability, Probability, Probability] = (1.0, 0.1, 0.5)
    """The first large view, the second, and each small one are blurred with these probabilities."""
    solarize: Probability = 0.2
    """The second large view is solarised with this probability."""
    hidden_dim: PositiveInt = 2048
    """The head's two hidden layers have this width."""
    bottleneck_dim: PositiveInt = 256
    """The head's output is compared with the prototypes at this width."""
    prototypes: PositiveInt = 65_536
    """The head has this many prototypes."""
    momentum: Rate = 0.992
    """The teacher's moving average starts with this momentum, which rises to 1 over the run."""
    teacher_temperature: tuple[Positive, Positive] = (0.04, 0.07)
    """The teacher's temperature rises from the first of these values to the second."""
    temperature_warmup: Duration = "30%"
    """That rise has this duration."""
    centring: Literal["logits", "probabilities"] = "logits"
    """The teacher's output is corrected by the moving average of these. `probabilities` keeps more prototypes used."""
    frozen_prototypes: Duration = "1%"
    """The prototypes stay as they are for this long."""
    head_warmup: Duration = 0
    """Only the head learns for this long, which protects the weights of `model.init` while it is random."""
    ibot_weight: Amount = 1.0
    """iBOT's loss on hidden patches has this weight."""
    koleo_weight: Amount = 0.1
    """KoLeo, which spreads the features of each `train.group_size` samples apart, has this weight."""


class Parallel(Section):
    zero: Annotated[int, Field(ge=0, le=3)] | None = None
    """Choose a stage of DeepSpeed's ZeRO, or 0 for DDP. If unset, it follows `accelerate launch`, or else is 0."""
    offload: bool = False
    """If true, the optimiser's state stays in host memory, and under ZeRO-3 so do the weights."""
    within_nodes: bool = False
    """Under ZeRO-3, each node holds a copy of the weights, which then cross the network only once a step."""
    activation_checkpointing: Count | Literal["selective"] = 0
    """A number n recomputes every n-th block in the backward pass, and `true` recomputes all of them. `selective`
    recomputes all blocks but keeps their matrix products."""


class Run(Section):
    dir: str | None = None
    """The run is kept in this folder, or in `runs/<recipe>` if unset."""
    log_every: PositiveInt = 50
    """A line is logged after every so many steps."""
    trackers: list[Literal["wandb", "mlflow"]] = []
    """The logged values also go to these, as in `[wandb, mlflow]`. Each needs the extra of its name."""
    val_every: Duration = "1 epoch"
    """This duration passes between validations. With 0, the run validates only at its end."""
    checkpoint_every: Count = 5000
    """A checkpoint is saved after every so many steps, and 0 turns that off."""
    checkpoint_minutes: Amount = 30.0
    """A checkpoint is saved after every so many minutes, and 0 turns that off."""
    keep: PositiveInt = 3
    """This many of the newest checkpoints are kept."""
    milestone_every: Duration = 0
    """This duration passes between milestones, which are checkpoints that are never deleted. 0 saves none."""
    branch_from: str | None = None
    """A new `run.dir` continues from this checkpoint or run, and may have other settings."""
    stop_at: PositiveInt | None = None
    """The run saves and exits at this step. Its schedule stays that of the whole run."""
    deadline: datetime | None = None
    """The run saves and exits at this time, such as `2030-05-01T18:00`."""
    stall_minutes: Positive = 15.0
    """The job ends when a rank has made no progress for this long."""
    profile_at: PositiveInt | None = None
    """The profiler traces three steps, starting at this one, into `profile/`."""
    inspect_every: Duration = 0
    """The figures of `swinvit inspect` go to TensorBoard each time this duration has passed. 0 draws none."""
    peak_tflops: Positive | None = None
    """Give the GPU's dense bf16 peak to have its utilisation (MFU) logged, if swinvit does not know that GPU."""


class Transfer(Section):
    tasks: dict[str, str] = {}
    """Give each downstream task a name and a path, as in `transfer.tasks.cifar10=/data/cifar10`."""
    every: Duration = 0
    """This duration passes between evaluations. With 0, only the last checkpoint is evaluated."""
    protocols: list[Protocol] = ["fewshot"]
    """These protocols run at each evaluation, including that of the last checkpoint."""
    final: list[Protocol] = []
    """These protocols run on the last checkpoint only."""
    options: dict[str, Any] = {}
    """The evaluations get these options of `swinvit transfer`, such as `{rule: swin, seeds: 3}`."""
    submit: bool = True
    """The training process starts the evaluations itself. Turn this off if cron runs `swinvit transfer-due`."""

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
    distill: Distill = Distill()
    mae: Mae = Mae()
    simmim: Simmim = Simmim()
    dino: Dino = Dino()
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
        group = self.train.group_size
        if self.train.batch_size % group or (micro != "auto" and micro % group):
            raise ValueError(
                f"train.batch_size and train.micro_batch_size must be multiples of train.group_size={group}. "
                "For a small batch, lower that"
            )
        if self.augment.crop_area > self.augment.max_crop_area:
            raise ValueError("augment.crop_area must not exceed augment.max_crop_area")
        if self.optim.final_weight_decay and not self.optim.weight_decay:
            raise ValueError("optim.final_weight_decay needs an optim.weight_decay above 0 to start from")
        if self.parallel.offload and self.parallel.zero == 0:
            raise ValueError("parallel.offload needs ZeRO; set parallel.zero to 1, 2 or 3")
        if self.augment.arguments and not self.augment.custom:
            raise ValueError("augment.arguments is for augment.custom; name that, or remove the arguments")
        if self.model.init_pool and (self.model.init is None or self.model.init_head == "mapped"):
            raise ValueError("model.init_pool is for a new head on model.init; use model.pool, or unset it")
        if self.data.holdout and self.data.val:
            raise ValueError("data.holdout and data.val both name the validation set; keep one")
        return self
