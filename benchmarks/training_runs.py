"""python benchmarks/training_runs.py DATA OUT SIDE RECIPE [key=value ...]: one timed run on Tiny ImageNet.

SIDE is swinvit or timm. A run is one process with one thread, and is charged all its CPU time from opening the data to
saving the weights. It trains on 25,000 images. Settings are chosen on the official validation set, and results are
scored on 5,000 other images, which are held out of the training set.
"""

import json
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

HELD_OUT_A_CLASS = 50


@dataclass(frozen=True)
class Result:
    seconds: float
    tuning_top1: float  # in per cent
    top1: float


def folder_of(out, side, recipe, settings):
    return out / "-".join([side, recipe, *settings]).replace(" ", "")


def result_of(data, out, side, recipe, *settings):
    """Makes the run, unless it is there already."""
    path = folder_of(out, side, recipe, settings) / "result.json"
    if not path.exists():
        subprocess.run([sys.executable, __file__, data, out, side, recipe, *settings], check=True)
    return Result(**json.loads(path.read_text()))


def packed(data, out):
    """Returns the folders of the training images, which holds those to score on, and of the images for tuning."""
    from swinvit.prepare.pack import pack
    from swinvit.prepare.pack_plan import PackOptions

    folders = out / "train", out / "tuning"
    for split, folder, held_out in zip(("train", "val"), folders, (HELD_OUT_A_CLASS, 0)):
        if not folder.exists():
            pack(str(data / "tiny-imagenet" / split), folder, PackOptions(holdout=held_out))
    return folders


def run(data, out, side, name, settings):
    import timm_training
    import torch

    import swinvit
    from swinvit.partials import remove
    from swinvit.transfer.evaluation import Evaluation, evaluate

    torch.set_num_threads(1)
    train, tuning = packed(data, out)
    folder = folder_of(out, side, name, settings)
    remove(folder)  # a continued run would be charged for only part
    weights = folder / "weights"
    fixed = [
        f"data.train={train}",
        "data.val=none",
        f"run.dir={weights}",
        "run.checkpoint_every=0",
        "run.log_every=200",
    ]
    recipe = swinvit.load_recipe(name, [*fixed, *settings])
    began = time.process_time()
    if side == "timm":
        timm_training.train(recipe, weights)
    else:
        swinvit.pretrain(recipe)
    seconds = time.process_time() - began

    scores = [100 * evaluate(Evaluation(str(weights), str(images)))["top1"] for images in (tuning, train / "val")]
    result = Result(seconds, *scores)
    (folder / "result.json").write_text(json.dumps(asdict(result)))
    print(folder.name, result, flush=True)


if __name__ == "__main__":
    run(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), sys.argv[3], sys.argv[4], sys.argv[5:])
