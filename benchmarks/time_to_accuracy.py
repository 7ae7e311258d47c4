"""Validation top-1 against CPU time on Tiny ImageNet: the `_fast` recipes beside timm.

    python benchmarks/time_to_accuracy.py TRAIN VAL OUT             the whole comparison; finished runs are kept
    python benchmarks/time_to_accuracy.py TRAIN VAL OUT --run SIDE FAMILY LR SEED [key=value ...]

Every run is one process with one thread, charged for all its CPU time from building the model to the last step,
loading included and validation aside. Each side tries two learning rates on seed 0, then repeats the better on seed 1.
"""

import argparse
import io
import json
import math
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import timm.data
import timm.optim
import timm.scheduler
import timm.utils
import torch
import webdataset
from PIL import Image
from safetensors.torch import save_file

from swinvit import load_recipe
from swinvit.data.corpus import open_corpus
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.files import write_json
from swinvit.models.card import Card
from swinvit.models.formats import timm_format
from swinvit.parallel.inference import Runner, accuracy
from swinvit.parallel.ranks import join
from swinvit.partials import remove
from swinvit.report.plots import log_axis
from swinvit.train.building import build_objective
from swinvit.train.launch import run_recipe
from swinvit.train.validation import Validator

RATES = {"timm": (1e-3, 2e-3), "timm_fast": (4e-3, 8e-3), "swinvit_fast": (4e-3, 8e-3)}
LABELS = {"timm": "timm, AdamW", "timm_fast": "timm, Muon + resizing + patch dropping", "swinvit_fast": "swinvit _fast"}
BASELINE = 10, [(1.0, 1, 0.0)]  # epochs, and each stage's end, share of the image size, and share of patches dropped
TIMM_FAST = {
    "vit": (5.5, [(0.75, 1 / 2, 0.0), (0.93, 3 / 4, 0.25), (1.0, 1, 0.0)]),
    "swin": (5.5, [(0.8, 1 / 2, 0.0), (1.0, 1, 0.0)]),
}
POINTS = 4


class Clock:
    def __init__(self):
        self.began, self.curve = self.now(), []

    @staticmethod
    def now():
        if not torch.cuda.is_available():
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()  # a GPU is paid for by the hour

    def validate(self, top1):
        paused = self.now()
        self.curve.append((paused - self.began, top1()))
        self.began += self.now() - paused


def train_timm(recipe, fast, lr, out, epochs, plan):
    """The same architecture, crop, batch size, decay and schedule, on timm's parts. Its images are held in memory."""
    corpus, device, full = open_corpus(recipe), join().device, recipe.data.image_size
    shards = [shard.address for shard in corpus.mixture.shards]
    samples = [(s["jpg"], int(s["cls"])) for s in webdataset.WebDataset(shards, shardshuffle=False)]
    card = Card(build_objective(recipe, corpus.classes).model.config, Preprocessing.of(recipe.data), corpus.classes)
    stored, is_vit = timm_format.write(card, {})[0]["config.json"], "vit" in recipe.model.name
    torch.manual_seed(recipe.train.seed)
    clock = Clock()
    options = {"dynamic_img_size": True, "patch_drop_rate": 0.25} if is_vit else {"strict_img_size": False}
    arguments = stored["model_args"] | (options if fast else {})
    model = timm.create_model(stored["architecture"], num_classes=len(corpus.classes), **arguments).to(device)
    optimizer = timm.optim.create_optimizer_v2(
        model, "muon" if fast else "adamw", lr, recipe.optim.weight_decay, **({} if fast else {"fused": True})
    )
    batch_size = recipe.train.batch_size
    per_epoch = len(samples) // batch_size
    total = round(epochs * per_epoch)
    schedule = timm.scheduler.CosineLRScheduler(optimizer, total, warmup_t=total // 10, t_in_epochs=False)

    class Images(torch.utils.data.Dataset):
        transforms = {}  # noqa: RUF012

        def __getitem__(self, request):
            index, size = request
            if size not in self.transforms:
                self.transforms[size] = timm.data.create_transform(
                    size,
                    is_training=True,
                    scale=(recipe.augment.crop_area, 1),
                    color_jitter=None,
                    interpolation="bicubic",
                    mean=recipe.data.mean,
                    std=recipe.data.std,
                )
            data, label = samples[index]
            return self.transforms[size](Image.open(io.BytesIO(data)).convert("RGB")), label

    stages = [next(s for s in plan if step < s[0] * total) for step in range(total)]
    order = torch.cat([torch.randperm(len(samples))[: per_epoch * batch_size] for _ in range(math.ceil(epochs))])
    requests = [[(i, int(full * s[1])) for i in rows] for rows, s in zip(order.view(-1, batch_size).tolist(), stages)]
    on_gpu = device.type == "cuda"
    loader = torch.utils.data.DataLoader(Images(), batch_sampler=requests, num_workers=12 * on_gpu, pin_memory=on_gpu)
    for step, (images, labels) in enumerate(loader):
        schedule.step_update(step)
        if fast and is_vit:
            model.patch_drop.prob = stages[step][2]
        with torch.autocast(device.type, torch.bfloat16, on_gpu):
            logits = model.train()(images.to(device, non_blocking=True))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.float(), labels.to(device, non_blocking=True)).backward()
        timm.utils.dispatch_clip_grad(model.parameters(), recipe.optim.clip)
        optimizer.step()
        if (step + 1) % math.ceil(total / POINTS) == 0 or step + 1 == total:
            runner = Runner(card.preprocessing, join())
            clock.validate(
                lambda runner=runner: accuracy(
                    runner.predict(model.eval(), corpus.validation[0]).top, corpus.validation[0].labels
                )["top1"]
            )
    write_json(out / "config.json", stored)
    save_file(model.state_dict(), out / "model.safetensors")
    return clock.curve


def train_swinvit(recipe):
    clock, assess = Clock(), Validator.validate

    def assess_off_the_clock(validator, done):
        def top1():
            assess(validator, done)
            return json.loads(validator.monitor.place.folder.metrics.read_text().splitlines()[-1])["val_top1"]

        clock.validate(top1)

    Validator.validate = assess_off_the_clock
    run_recipe(recipe)
    return clock.curve


def run_one(options, side, family, lr, seed, overrides):
    torch.set_num_threads(1)
    out = options.out / "-".join([side, family, str(lr), str(seed), *overrides]).replace(" ", "")
    if (out / "curve.json").exists():
        return
    settings = [f"data.train={options.train}", f"data.val={options.val}", f"train.seed={seed}", f"run.dir={out}"]
    if side == "swinvit_fast":
        # A little over an even share, or the last interval could end just before the final validation.
        settings += [f"optim.lr={lr}", f"run.val_every={101 / POINTS}%", "run.checkpoint_every=0", *options.set]
        settings.append(f"train.epochs={options.scale * load_recipe(f'tiny_{family}_fast').train.epochs}")
        remove(out)  # a continued run would be charged for only part
        curve = train_swinvit(load_recipe(f"tiny_{family}_fast", settings + overrides))
    else:
        recipe, fast = load_recipe(f"tiny_{family}", settings + options.set), side == "timm_fast"
        epochs, plan = TIMM_FAST[family] if fast else BASELINE
        curve = train_timm(recipe, fast, lr, out, options.scale * epochs, plan)
    write_json(out / "curve.json", curve)
    print(out.name, [(round(seconds), round(100 * top1, 2)) for seconds, top1 in curve], flush=True)


def best_runs(options, side, family):
    def curve(lr, seed):
        path = options.out / f"{side}-{family}-{lr}-{seed}" / "curve.json"
        if not path.exists():
            command = [sys.executable, __file__, options.train, options.val, options.out, f"--scale={options.scale}"]
            command += [f"--set={setting}" for setting in options.set]
            subprocess.run([*command, "--run", side, family, str(lr), str(seed)], check=True)
        return json.loads(path.read_text())

    lr = max(RATES[side], key=lambda lr: curve(lr, 0)[-1][1])
    return lr, [curve(lr, seed) for seed in range(options.seeds)]


def compare(options):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, family in zip(figure.subplots(1, len(options.families), squeeze=False)[0], options.families):
        for number, side in enumerate(options.sides):
            lr, curves = best_runs(options, side, family)
            seconds, top1 = np.array([curve[-1] for curve in curves]).T
            print(
                f"{family:5} {side:13} lr {lr:<6} {seconds.mean():6.0f} s  top-1 {np.round(100 * top1, 1)}", flush=True
            )
            for seed, curve in enumerate(np.array(curves)):
                axes.plot(
                    curve[:, 0], 100 * curve[:, 1], "o-", color=f"C{number}", label=None if seed else LABELS[side]
                )
        axes.set(title=f"tiny_{family}", xlabel="training time (s)", ylabel="validation top-1 (%)")
        log_axis(axes)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(options.out / "time-to-accuracy.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("out", type=Path)
    parser.add_argument("--families", nargs="+", default=["vit", "swin"])
    parser.add_argument("--sides", nargs="+", default=list(RATES))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--scale", type=int, default=1, help="multiplies every side's epochs")
    parser.add_argument("--set", action="append", default=[], help="key=value for every side, such as a larger model")
    parser.add_argument("--run", nargs="+")
    options = parser.parse_args()
    if options.run:
        side, family, lr, seed, *overrides = options.run
        run_one(options, side, family, float(lr), int(seed), overrides)
    else:
        compare(options)
