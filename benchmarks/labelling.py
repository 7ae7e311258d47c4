"""python benchmarks/labelling.py DATA: `predict` and `embed` beside timm's usual loop, from weights on disk to a file.

DATA holds the sets. Both sides have all cores, and timm's takes the better of no worker and one.
"""

import csv
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from common import best_of, show_rates
from helpers import call
from timm.models._hub import save_for_hf

DATA = Path(sys.argv[1])
TINY = {"img_size": 64, "patch_size": 8, "embed_dim": 96, "depth": 4, "num_heads": 3}
CASES = {
    "tiny_vit, CIFAR-10": ("vit_tiny_patch16_224", TINY, DATA / "cifar10" / "test"),
    "ViT-S/16, photos": ("vit_small_patch16_224", {}, DATA / "photos"),
}


@torch.inference_mode()
def timms_loop(command, weights, images, out, workers):
    model = timm.create_model(f"local-dir:{weights}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = timm.data.ImageDataset(str(images), transform=transform)
    batch_size = (1 << 19) // model.pretrained_cfg["input_size"][-1] ** 2  # as ours
    start = "fork" if workers else None  # any other way, each worker would first import torch again
    loader = torch.utils.data.DataLoader(dataset, batch_size, num_workers=workers, multiprocessing_context=start)
    batches = (batch for batch, _ in loader)
    if command == "embed":
        np.save(out, torch.cat([model.forward_head(model.forward_features(batch), True) for batch in batches]))
        return
    probabilities, labels = torch.cat([model(batch).softmax(1) for batch in batches]).max(1)
    with out.open("w") as file:
        csv.writer(file).writerows(zip(dataset.filenames(), labels.tolist(), probabilities.tolist()))


for title, (name, sizes, images) in CASES.items():
    with tempfile.TemporaryDirectory() as work:
        weights, size = Path(work, "weights"), sizes.get("img_size", 224)
        model = timm.create_model(name, **sizes, pretrained_cfg_overlay={"input_size": (3, size, size)})
        save_for_hf(model, weights, model_args=sizes, safe_serialization=True)
        for command in ("predict", "embed"):
            theirs = partial(timms_loop, command, weights, images, Path(work, "theirs"))
            ours = partial(call, command, weights, images, "--out", Path(work, command), statuses=(0,))
            times = best_of(2, swinvit=ours, timm=partial(theirs, 0), timm_with_a_worker=partial(theirs, 1))
            show_rates(f"{command}: {title}", len(timm.data.ImageDataset(str(images))), times)
