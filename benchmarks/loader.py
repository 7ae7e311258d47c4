"""python benchmarks/loader.py PHOTOS: images/s on one core, from shards to normalised 224 px batches.

Every side reads the same shards, crops and flips at random, and resizes with antialiased bicubic filtering.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

from common import best_of, on_one_core, show_rates

on_one_core()
import timm.data
import torch
import webdataset

import swinvit
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions

BATCH, STEPS, COPIES = 64, 8, 8
AUGMENTED = ["augment.randaugment=9", "augment.mixup=0.8", "augment.cutmix=1", "augment.erase=0.25"]


def ours(folder, augmented):
    settings = [f"data.train={folder}", "data.image_size=224", "augment.crop_area=0.08", f"train.batch_size={BATCH}"]
    return swinvit.train_batches(
        swinvit.load_recipe("tiny_vit", [*settings, "train.epochs=99", *AUGMENTED * augmented])
    )


def with_timm(shards, augmented):
    """With timm's prefetcher split: uint8 from the workers, then normalisation and erasing on whole batches."""
    policy = "rand-m9-mstd0.5-inc1" if augmented else None
    transform = timm.data.create_transform(
        224, True, color_jitter=None, auto_augment=policy, interpolation="bicubic", use_prefetcher=True
    )
    samples = (
        webdataset.WebDataset(shards, resampled=True, shardshuffle=False)
        .shuffle(64)
        .decode("pil")
        .to_tuple("jpg", "cls")
    )
    collate = timm.data.FastCollateMixup(0.8, 1.0, num_classes=250) if augmented else timm.data.loader.fast_collate
    erase = timm.data.random_erasing.RandomErasing(0.25, mode="pixel", device="cpu") if augmented else lambda x: x
    for images, labels in torch.utils.data.DataLoader(samples.map_tuple(transform, int), BATCH, collate_fn=collate):
        yield erase(images.float().sub_(127.5).div_(127.5)), labels


def with_dali(shards):
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(
        batch_size=BATCH, num_threads=1, device_id=None, prefetch_queue_depth=1, exec_async=False, exec_pipelined=False
    )
    def pipeline():
        data, labels = fn.readers.webdataset(paths=shards, ext=["jpg", "cls"], random_shuffle=True, initial_fill=64)
        crops = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1], num_attempts=10)
        resized = fn.resize(crops, size=[224, 224], interp_type=types.INTERP_CUBIC, antialias=True)
        return fn.crop_mirror_normalize(resized, mean=127.5, std=127.5, mirror=fn.random.coin_flip()), labels

    running = pipeline()
    while True:
        yield running.run()


def compare(title, **loaders):
    def drain(batches):
        return lambda: sum(1 for _ in islice(batches, STEPS))

    show_rates(title, BATCH * STEPS, best_of(3, **{name: drain(batches) for name, batches in loaders.items()}))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        photos = sorted(Path(sys.argv[1]).absolute().glob("*/*"))
        (listed := Path(work) / "photos.csv").write_text("".join(f"{p},{p.parent.name}\n" for p in photos) * COPIES)
        for title, side in {"original size": None, "256 px": 256}.items():
            pack(str(listed), folder := Path(work) / title, PackOptions(short_side=side))
            shards = sorted(map(str, folder.glob("*.tar")))
            compare(
                f"{title}, crop and flip",
                swinvit=ours(folder, False),
                timm=with_timm(shards, False),
                DALI=with_dali(shards),
            )
            compare(f"{title}, RandAugment, mixing", swinvit=ours(folder, True), timm=with_timm(shards, True))
