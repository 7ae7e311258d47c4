"""The device, data and recipes that the cases share. With no GPU they shrink to toy sizes."""

import os
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

import swinvit
from swinvit.files import read_records
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions
from swinvit.processes import parallel_map
from swinvit.train.building import build_objective

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
CLASSES = 21_841 if GPU else 21
SAMPLES = 8192 if GPU else 64
SHORT_SIDE = 256


def recipe_for(name, work, run, batch, *more):
    settings = [
        f"data.train={work}/original",
        "data.exclude=none",
        f"data.classes={work}/classes.txt",
        f"run.dir={work}/runs/{run}",
        "run.milestone_every=0",
        f"train.batch_size={batch}",
        f"train.micro_batch_size={batch}",
        "train.precision=bf16",
        "optim.warmup=0",
    ]
    if not GPU:
        settings += ["data.image_size=32", "train.compile=false"]
    return swinvit.load_recipe(name, [*settings, *more])


def blank_objective(recipe):
    with torch.device("meta"):
        return build_objective(recipe, [""] * CLASSES)


def metrics_of(recipe):
    return read_records(Path(recipe.run.dir) / "metrics.jsonl")


def _noise_jpeg(number):
    """Noise at three scales, which compresses about as a photo of 500x375 does."""
    random = np.random.default_rng(number)
    layers = [Image.fromarray(random.integers(0, 85, (side, side, 3), np.uint8)) for side in (6, 60, 400)]
    return simplejpeg.encode_jpeg(sum(np.asarray(layer.resize((500, 375))) for layer in layers), 93)


def _jpegs():
    if "PHOTOS" not in os.environ:
        return list(parallel_map(_noise_jpeg, range(min(256, SAMPLES)), "Making images"))
    paths = sorted(path for path in Path(os.environ["PHOTOS"]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        raise SystemExit(f"PHOTOS={os.environ['PHOTOS']} is not a folder that holds JPEG files.")
    return [path.read_bytes() for path in paths[:SAMPLES]]


def write_data(work):
    """Shards at the images' own size and resized, under arbitrary labels."""
    jpegs, lines = _jpegs(), []
    (work / "images").mkdir()
    for number in range(SAMPLES):
        (work / "images" / f"{number}.jpg").write_bytes(jpegs[number % len(jpegs)])
        lines.append(f"images/{number}.jpg,{number * 7919 % CLASSES}\n")
    (work / "images.csv").write_text("".join(lines))
    (work / "classes.txt").write_text("".join(f"{label}\n" for label in range(CLASSES)))
    pack(str(work / "images.csv"), work / "original", PackOptions())
    pack(str(work / "images.csv"), work / "resized", PackOptions(short_side=SHORT_SIDE))
