"""One recipe on real images, trained by swinvit and by timm from the same initial weights.

Both have the same crops, steps, rates, decay, smoothing, drop-path and precision, and nothing was tuned for either.
So the times differ by the implementation alone, and the accuracies show whether it trains as well.
"""

import io
import math
import os
import time

import numpy as np
import timm.data
import timm.optim
import torch
from PIL import Image
from step import timm_model

import swinvit
from gpu.setting import DEVICE, GPU, metrics_of
from gpu.turns import compile_our_blocks, wait_for_turn, wait_once_compiled
from swinvit.data.corpus import open_corpus
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.optim.schedule import learning_rate
from swinvit.parallel.inference import Runner, accuracy
from swinvit.parallel.ranks import join
from swinvit.processes import usable_cores
from swinvit.train.building import build_objective
from swinvit.train.launch import run_recipe

LOG_EVERY = 50 if GPU else 2  # the clock starts after the first of these stretches, which compiles
SETTINGS = [
    "augment.randaugment=0",
    "augment.mixup=0",
    "augment.cutmix=0",
    "augment.erase=0",
    "augment.crop_area=0.25",
    "model.drop_path=0.1",
    "data.val_crop=1.0",
    "data.exclude=none",
    "train.precision=bf16",
    "optim.warmup=10%",
    "run.val_every=0",
    f"run.log_every={LOG_EVERY}",
]


def _recipe(work, name, epochs, *more):
    batch = 512 if GPU else 8
    settings = [f"data.train={os.environ['TRAIN']}", f"data.val={os.environ['VAL']}", f"run.dir={work}/runs/accuracy"]
    settings += [f"train.epochs={epochs}", f"train.batch_size={batch}", f"train.micro_batch_size={batch}"]
    return swinvit.load_recipe(name, [*SETTINGS, *settings, *more])


def by_swinvit(work, name, epochs):
    recipe = _recipe(work, name, epochs)
    compile_our_blocks(recipe)
    wait_for_turn()
    run_recipe(recipe)
    records = metrics_of(recipe)
    logged = [record for record in records if "loss" in record]
    images = np.diff([record["step"] for record in logged]) * recipe.train.batch_size
    seconds = sum(images / [record["images_per_s"] for record in logged[1:]])
    return {"seconds": seconds, "top-1": records[-1]["val_top1"], "losses": [record["loss"] for record in logged]}


class _Images(torch.utils.data.Dataset):
    """Held in memory, and all epochs in one, so that timm's workers never start again."""

    def __init__(self, corpus):
        recipe, rows = corpus.recipe, np.arange(len(corpus.mixture))
        self.encoded = [image.data for image in corpus.mixture.read(rows)]
        self.labels = corpus.mixture.labels(rows)[:, 0].tolist()
        self.order = corpus.order.batches(0, corpus.timeline.total).ravel()
        self.transform = timm.data.create_transform(
            recipe.data.image_size,
            is_training=True,
            scale=(recipe.augment.crop_area, 1),
            color_jitter=None,
            interpolation="bicubic",
            use_prefetcher=True,
        )

    def __len__(self):
        return len(self.order)

    def __getitem__(self, position):
        row = self.order[position]
        return self.transform(Image.open(io.BytesIO(self.encoded[row])).convert("RGB")), self.labels[row]


def _timm_loader(corpus):
    recipe, workers = corpus.recipe, usable_cores() - 1
    loader = torch.utils.data.DataLoader(
        _Images(corpus),
        recipe.train.batch_size,
        num_workers=workers,
        multiprocessing_context="fork",  # so that the workers share the images
        collate_fn=timm.data.loader.fast_collate,
        pin_memory=GPU,
    )
    return timm.data.loader.PrefetchLoader(loader, recipe.data.mean, recipe.data.std, device=DEVICE)


def by_timm(work, name, epochs):
    recipe = _recipe(work, name, epochs)
    corpus, optim = open_corpus(recipe), recipe.optim
    ours = build_objective(recipe, corpus.classes).model
    model = timm_model(recipe, ours.config, DEVICE)
    model.load_state_dict(ours.state_dict())
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", optim.lr, optim.weight_decay, fused=True)
    forward = torch.compile(model) if GPU else model
    if GPU:
        wait_once_compiled()
    else:
        wait_for_turn()
    losses, began = [], math.nan
    for done, (images, labels) in enumerate(_timm_loader(corpus), 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(corpus.timeline, done - 1)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            logits = forward(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=recipe.train.label_smoothing)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        if done % LOG_EVERY == 0 or done == corpus.timeline.total:
            losses.append(loss.item())
            ended = time.perf_counter()
        if done == LOG_EVERY:
            began = ended
    with torch.autocast(DEVICE.type, torch.bfloat16):
        top = Runner(Preprocessing.of(recipe.data), join()).predict(model.eval(), corpus.validation[0]).top
    return {"seconds": ended - began, "top-1": accuracy(top, corpus.validation[0].labels)["top1"], "losses": losses}


def residual(work, name, epochs, seed, kind):
    """Not timed: a deep ViT on the default path, or with an fp32 residual stream and PyTorch's own kernels."""
    deep = ["model.name=vit_small_patch8_64", "data.image_size=64", f"model.depth={24 if GPU else 1}"]
    plain = ["train.fp32_residual=true", "train.fused_kernels=false"]
    own = [f"train.seed={seed}", f"run.dir={work}/runs/residual-{seed}-{kind}", "data.workers=2"]
    own += ["train.batch_size=256", "train.micro_batch_size=256"] if GPU else []
    recipe = _recipe(work, name, epochs, *deep, *own, *(plain if kind == "plain" else []))
    run_recipe(recipe)
    records = metrics_of(recipe)
    return {"top-1": records[-1]["val_top1"], "losses": [record["loss"] for record in records if "loss" in record]}
