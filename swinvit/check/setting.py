"""The generated data and small runs that the cases share. With no GPU they shrink to toy sizes."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

from swinvit.data.fields import Fields
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.data.sources.opening import index_source
from swinvit.files import read_records
from swinvit.parallel.ranks import join
from swinvit.recipe.loading import load_recipe
from swinvit.recipe.schema import Recipe
from swinvit.runs import checkpoints
from swinvit.runs.folder import RunFolder
from swinvit.train.launch import run_recipe

Figures = dict[str, float]
GPU = torch.cuda.is_available()
CLASSES = 101  # not a multiple of 8, as ImageNet-21K's count is not
DISTINCT_IMAGES = 256
SHARE = 16  # of a batch, for each rank
LARGE_SHARE = 1024 if GPU else 32  # more than a GPU of 80 GB can take at once of the flagship
TASK_IMAGES = 24  # in each of the task's two classes, for each rank
IMAGE_SIDE = 96
NOISE_SIDES = (6, 48)  # of its coarse and its fine layer
NOISE_LEVELS = 50  # in each layer
MAX_TINT = 150  # which leaves room for the noise in 8 bits


class Model(NamedTuple):
    recipe: str
    settings: Sequence[str]


if GPU:
    # Full width and resolution, with every kind of block and few of each.
    MODELS = {
        "ViT": Model("vit_b16_21k", ["model.depth=3"]),
        "Swin": Model("swin_t_21k", ["model.depth=[2,2]", "model.heads=[3,6]"]),
    }
    FLAGSHIP = Model("vit_l16_21k", [])
else:
    _TOY = ["data.image_size=32", "train.precision=bf16"]
    MODELS = {
        "ViT": Model("tiny_vit", [*_TOY, "model.dim=48", "model.depth=2"]),
        "Swin": Model("tiny_swin", [*_TOY, "model.dim=16", "model.depth=[2,2]", "model.heads=[1,2]"]),
    }
    FLAGSHIP = MODELS["ViT"]


class CheckFailed(Exception):
    """The machine computed something else than it should, or could not take the path that users' runs take."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise CheckFailed(failure)


def within(errors: Figures, tolerance: float) -> Figures:
    """Returns the relative errors, unless one is too large."""
    worst = max(errors, key=errors.__getitem__)
    require(errors[worst] <= tolerance, f"{worst} is off by {errors[worst]:.2g}, and may be by {tolerance}.")
    return errors


def _noise(random: np.random.Generator) -> np.ndarray:
    """Returns coarse and fine noise together, with values under 100."""
    total = np.zeros((IMAGE_SIDE, IMAGE_SIDE, 3), np.uint8)
    for side in NOISE_SIDES:
        layer = Image.fromarray(random.integers(0, NOISE_LEVELS, (side, side, 3), np.uint8))
        total += np.array(layer.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR))
    return total


def write_data(work: Path, world: int) -> None:
    """Writes shards under arbitrary labels, and a task that can be learnt at once."""
    random = np.random.default_rng(0)
    _write_shards(work, world, random)
    _write_task(work, world, random)


def _write_shards(work: Path, world: int, random: np.random.Generator) -> None:
    # Images that all looked alike would have gradients that nearly cancel, and rounding would drown what is left.
    tints = random.integers(0, MAX_TINT, (DISTINCT_IMAGES, 3), np.uint8)
    images = [simplejpeg.encode_jpeg(_noise(random) + tint) for tint in tints]
    counts = {
        "train": max(8 * SHARE, LARGE_SHARE) * world,
        "val": SHARE * world + 1,  # which the ranks cannot share evenly
    }
    for split, count in counts.items():
        labels = random.integers(CLASSES, size=count).tolist()
        samples = (Sample(str(n), images[n % len(images)], [label]) for n, label in enumerate(labels))
        write_shard(work / split / "0.tar", samples)
        index_source(str(work / split), None, Fields(), None, None)
    (work / "classes.txt").write_text("".join(f"{label}\n" for label in range(CLASSES)))


def _write_task(work: Path, world: int, random: np.random.Generator) -> None:
    for split in ("train", "test"):
        for channel, colour in enumerate(("red", "green")):
            folder = work / "task" / split / colour
            folder.mkdir(parents=True)
            for number in range(TASK_IMAGES * world):
                pixels = _noise(random)
                pixels[..., channel] += MAX_TINT
                Image.fromarray(pixels).save(folder / f"{number}.jpg")


def recipe_for(model: Model, work: Path, run: str, *more: str) -> Recipe:
    """Returns a recipe with two micro-batches on each rank, and otherwise the defaults."""
    settings = [
        f"data.train={work / 'train'}",
        f"data.classes={work / 'classes.txt'}",
        "data.exclude=none",
        "data.workers=2",
        f"train.batch_size={SHARE * join().world}",
        f"train.micro_batch_size={SHARE // 2}",
        "train.steps=6",
        "optim.warmup=0",
        f"run.dir={work / 'runs' / run}",
        "run.log_every=1",
        "run.milestone_every=0",
    ]
    return load_recipe(model.recipe, [*model.settings, *settings, *more])


class FinishedRun:
    """What a run has left in its folder."""

    def __init__(self, recipe: Recipe) -> None:
        self.folder = RunFolder(Path(recipe.run.dir or ""))

    def series(self, name: str) -> np.ndarray:
        return np.array([record[name] for record in read_records(self.folder.metrics) if name in record], float)

    def tensors(self, kind: str, newest_but: int = 0) -> dict[str, Tensor]:
        checkpoint = checkpoints.list_checkpoints(self.folder.path)[-1 - newest_but]
        return load_file(checkpoint / f"{kind}.safetensors")

    def start(self) -> dict[str, Any]:
        return self.folder.events("started")[-1]

    def delete(self) -> None:
        shutil.rmtree(self.folder.path)


def train(recipe: Recipe) -> FinishedRun:
    """A run that falls back to a slower path fails its case, since users' runs would too."""
    ranks = join()
    run = FinishedRun(recipe)
    run_recipe(recipe)
    fallbacks = ranks.on_leader(lambda: run.start()["fallbacks"])
    require(not fallbacks, " ".join(fallbacks))
    return run
