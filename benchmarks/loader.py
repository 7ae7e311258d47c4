"""python benchmarks/loader.py PHOTOS [CASE ...]: images/s on one core, from shards to normalised batches.

Every side reads the same images, crops and flips at random, and resizes with antialiased bicubic filtering. The peers
read shards without block maps, which they would only have to skip. Each is timed in several settings, and its best counts.
"""

import sys
import tempfile
from itertools import islice
from pathlib import Path

from common import best_of, on_one_core

on_one_core()
import timm.data
import torch
import webdataset

import swinvit
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions

BATCH, COPIES, ROUNDS = 64, 8, 2
STEPS = 32  # an epoch, so that every side reads as much as it decodes. The first is a warm-up
AUGMENTED = ["augment.randaugment=9", "augment.mixup=0.8", "augment.cutmix=1", "augment.erase=0.25"]


def ours(folder, size, *more):
    settings = [f"data.train={folder}", f"data.image_size={size}", "augment.crop_area=0.08", "train.epochs=99"]
    return swinvit.train_batches(swinvit.load_recipe("tiny_vit", [*settings, f"train.batch_size={BATCH}", *more]))


def with_timm(shards, size, augmented=False):
    """With timm's prefetcher split: uint8 from the workers, then normalisation and erasing on whole batches."""
    policy = "rand-m9-mstd0.5-inc1" if augmented else None
    transform = timm.data.create_transform(
        size, True, color_jitter=None, auto_augment=policy, interpolation="bicubic", use_prefetcher=True
    )
    stream = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(64)
    samples = stream.decode("pil").to_tuple("jpg", "cls")
    collate = timm.data.FastCollateMixup(0.8, 1.0, num_classes=250) if augmented else timm.data.loader.fast_collate
    erase = timm.data.random_erasing.RandomErasing(0.25, mode="pixel", device="cpu") if augmented else lambda x: x
    for images, labels in torch.utils.data.DataLoader(samples.map_tuple(transform, int), BATCH, collate_fn=collate):
        yield erase(images.float().sub_(127.5).div_(127.5)), labels


def with_dali(shards, size, batch=BATCH, fused=False):
    """It decodes only the crop's columns. A smaller batch stays in the cache, and `fused` flips while it resizes."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(
        batch_size=batch, num_threads=1, device_id=None, prefetch_queue_depth=1, exec_async=False, exec_pipelined=False
    )
    def pipeline():
        data, labels = fn.readers.webdataset(paths=shards, ext=["jpg", "cls"], random_shuffle=True, initial_fill=64)
        crops = fn.decoders.image_random_crop(data, device="cpu", random_area=[0.08, 1], num_attempts=10)
        filtering = {"interp_type": types.INTERP_CUBIC, "antialias": True}
        flips = fn.random.coin_flip()
        if fused:
            resized = fn.resize_crop_mirror(crops, size=[size, size], mirror=flips, **filtering)
            return fn.crop_mirror_normalize(resized, mean=127.5, std=127.5), labels
        resized = fn.resize(crops, size=[size, size], **filtering)
        return fn.crop_mirror_normalize(resized, mean=127.5, std=127.5, mirror=flips), labels

    running = pipeline()
    while True:
        yield [running.run() for _ in range(BATCH // batch)]


def peers(shards, size):
    return {
        "timm": with_timm(shards, size),
        "DALI": with_dali(shards, size),
        "DALI, batches of 8, fused flip": with_dali(shards, size, batch=8, fused=True),
    }


def compare(title, own, others):
    def drain(batches):
        sum(1 for _ in islice(batches, STEPS))
        return lambda: sum(1 for _ in islice(batches, STEPS))

    times = best_of(ROUNDS, **{name: drain(batches) for name, batches in (own | others).items()})
    best_peer = min(times[name] for name in others)
    print(title)
    for name, seconds in times.items():
        print(f"  {name:32} {BATCH * STEPS / seconds:6,.0f} images/s  {best_peer / seconds:.2f}x", flush=True)


def compare_on(title, mapped, plain, cases):
    shards = sorted(map(str, plain.glob("*.tar")))
    if "224" in cases:
        own = {"swinvit": ours(mapped, 224), "swinvit, no block maps": ours(plain, 224)}
        compare(f"{title}, to 224 px", own, peers(shards, 224))
    if "augmented" in cases:
        own = {"swinvit": ours(mapped, 224, *AUGMENTED)}
        compare(f"{title}, with RandAugment, mixing and erasing", own, {"timm": with_timm(shards, 224, True)})
    if "96" in cases:
        stages = {f"swinvit, {n} repeats": f"ramp.stages=[{{until: 0.99, repeats: {n}}}]" for n in (1, 2, 4, 8)}
        compare(
            f"{title}, to 96 px", {name: ours(mapped, 96, each) for name, each in stages.items()}, peers(shards, 96)
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as work:
        photos = sorted(path for path in Path(sys.argv[1]).absolute().rglob("*") if path.is_file())
        listed = Path(work) / "photos.csv"
        listed.write_text("".join(f"{path},{number % 250}\n" for number, path in enumerate(photos)) * COPIES)
        for title, side in {"Original size": None, "256 px": 256}.items():
            folders = [Path(work) / f"{side}-{kind}" for kind in ("mapped", "plain")]
            for folder, block_maps in zip(folders, (True, False)):
                pack(str(listed), folder, PackOptions(short_side=side, block_maps=block_maps))
            compare_on(title, *folders, sys.argv[2:] or ["224", "augmented", "96"])
