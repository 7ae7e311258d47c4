"""python benchmarks/copies.py DATA OUT [recall|real|speed ...]: copy detection beside pHash, PDQ and an embedding.

DATA holds the unpacked sets: photos, cifar10, tiny-imagenet, eurosat, flowers-102, imagenet-val, oxford-iiit-pet.
swinvit's thresholds were set on imagenet-val, the pets, 40 flowers, digits, and 12,000 of Tiny ImageNet's training images against
CIFAR-10's training images. None of those pairs is scored here. Each peer gets the loosest threshold at which it makes
no false match on the same unrelated sets. PDQ is compared by Hamming distance, in all eight orientations.
"""

import csv
import io
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import faiss
import imagehash
import numpy as np
import pdqhash
import torch
from common import seconds
from edits import HARDER, HARDEST, SINGLE, drawn, encoded, of_augly
from PIL import Image

from swinvit.data.shards.reader import Reader
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.data.sources.opening import open_dataset
from swinvit.dedup.scan import copies_between
from swinvit.dedup.stored import Fingerprints
from swinvit.files import digest

DATA, OUT = Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute()
PEER_DISTRACTORS = 3000  # peers are searched among few, which only helps them
PDQ_DISTANCE = 31  # at which Meta's own index takes two hashes for a match


def load(name):
    dataset = open_dataset(str(DATA / name))
    return Reader(dataset).read(np.arange(len(dataset))), list(dataset.keys)


def stored(images):
    """As the fingerprints of a shard that holds them."""
    path = OUT / "shards" / f"{digest(*images)}-0.tar"
    if not path.exists():
        write_shard(path, (Sample(str(number), image, []) for number, image in enumerate(images)))
    return Fingerprints.of(open_dataset(str(path)), np.arange(len(images)), OUT / "fingerprints")


def search(corpus, tests):
    """Rows of (corpus image, test image, score), by the search that `swinvit dedup` runs for edited copies."""
    with tempfile.TemporaryDirectory() as work:
        (matches,) = copies_between(stored(corpus), [stored(tests)], Path(work))
    return np.array(matches.tolist()).reshape(-1, 3)


def pil(data, side=None):
    image = Image.open(io.BytesIO(data))
    image.draft("RGB", side and (side, side))  # scaled decoding for the peers too
    return image.convert("RGB")


def phash(images):
    return np.array([[imagehash.phash(pil(data, 64)).hash.ravel()] for data in images]) * 2.0 - 1


def pdq_bits(images):
    """Returns [images, 8, 256], for the image and its turns and mirror images."""
    return np.array([pdqhash.compute_dihedral(np.asarray(pil(data, 128)))[0] for data in images], np.uint8)


def pdq(images):
    """The cosine of two of these is one less their Hamming distance over 128."""
    return pdq_bits(images) * 2.0 - 1


@torch.no_grad()
def embedding(images):
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    pixels = torch.tensor(np.stack([pil(data, 112).resize((112, 112)) for data in images])).permute(0, 3, 1, 2)
    return torch.cat([model((batch - 114.0) / 58) for batch in pixels.split(64)]).numpy()[:, None]


def cosines(first, second):
    first, second = (side / np.linalg.norm(side, axis=-1, keepdims=True) for side in (first, second))
    return (first.astype(np.float32) @ second[:, 0].T.astype(np.float32)).max(1)


def found_as_test_images(photos, edited, others):
    pairs = search(photos, edited + others)[:, :2].astype(int)
    return np.isin(np.arange(len(edited)), pairs[pairs[:, 1] % len(photos) == pairs[:, 0], 1])


def recall():
    photos, chance = load("photos")[0], random.Random(2)
    groups = {"ours, common": SINGLE | HARDER, "ours, hard": HARDEST, "AugLy's": of_augly()}
    by_group = [
        [encoded(edit(pil(data), chance)) for edit in each.values() for data in photos] for each in groups.values()
    ]
    edited = [data for group in by_group for data in group]
    others = load("cifar10/train")[0] + load("tiny-imagenet/train")[0]
    truth, found = np.arange(len(edited)) % len(photos), {}
    pairs = search(edited, photos + others)[:, :2].astype(int)
    found["copy in corpus"] = np.isin(np.arange(len(edited)), pairs[pairs[:, 1] == truth[pairs[:, 0]], 0])
    # A photo with many copies has them searched for from the other side too, which would flatter the hard edits.
    found["copy in test set"] = np.concatenate([found_as_test_images(photos, group, others) for group in by_group])
    unrelated = load("imagenet-val/val")[0], load("tiny-imagenet/val")[0][:PEER_DISTRACTORS]
    for name, describe in {"pHash": phash, "PDQ": pdq, "ResNet-18": embedding}.items():
        threshold = cosines(*map(describe, unrelated)).max()
        print(f"{name} matches above a cosine of {threshold:.3f}")
        found[name] = cosines(describe(edited), describe(photos))[np.arange(len(edited)), truth] > threshold

    print(f"Recall among {len(others) + len(photos):,} indexed images\n| Edit | " + " | ".join(found) + " |")
    by_edit = iter(np.array([hits.reshape(-1, len(photos)).mean(1) for hits in found.values()]).T)
    for title, edits in groups.items():
        rates = {name: next(by_edit) for name in edits}
        rates[f"mean of {title}"] = np.mean(list(rates.values()), axis=0)
        for name, row in rates.items():
            print(f"| {name} | " + " | ".join(f"{100 * rate:.1f}" for rate in row) + " |", flush=True)


def contact_sheet(name, pairs):
    sheet = Image.new("RGB", (10 * 138, -(-len(pairs) // 10) * 70 or 1), "white")
    for number, pair in enumerate(pairs):
        for side, data in enumerate(pair):
            sheet.paste(pil(data).resize((64, 64)), (number % 10 * 138 + 64 * side, number // 10 * 70))
    sheet.save(OUT / f"{name}.png")


def real():
    """Flags outside ciFAIR's list, and between unrelated sets, go on contact sheets to be looked at."""
    (test, test_keys), (train, train_keys) = load("cifar10/test"), load("cifar10/train")
    flowers, tiles, shapes = load("flowers-102/jpg")[0], load("eurosat")[0], [drawn(seed) for seed in range(2000)]
    tests = test + flowers[::2] + tiles[::2] + shapes[:1000]
    flags = {
        (train_keys[int(a)], test_keys[int(b)]): (train[int(a)], test[int(b)])
        for a, b, _ in search(train, tests)
        if b < len(test)
    }
    listed = {
        (row["train"][6:-4], row["test"][5:-4]): row["judgment"]
        for row in csv.DictReader((DATA / "cifar10/duplicates.csv").open())
    }
    same_shot = [pair for pair, judgment in listed.items() if judgment == "1"]
    beyond = [images for pair, images in flags.items() if pair not in listed]
    print(
        f"ciFAIR: {sum(pair in flags for pair in same_shot)} of {len(same_shot)} same-shot pairs; {len(beyond)} flags beyond its list"
    )
    contact_sheet("beyond-cifair", random.Random(0).sample(beyond, min(100, len(beyond))))

    corpus = (
        load("tiny-imagenet/train")[0]
        + load("tiny-imagenet/val")[0]
        + load("photos")[0]
        + flowers[1::2]
        + tiles[1::2]
        + shapes[1000:]
    )
    pairs = search(corpus, tests)
    print(
        f"Tiny ImageNet and others against CIFAR-10's test images and others: {len(pairs)} flags in {len(corpus) * len(tests):.2g} pairs"
    )
    contact_sheet("unrelated", [(corpus[int(a)], tests[int(b)]) for a, b, _ in pairs[np.argsort(pairs[:, 2])]])
    corpus = corpus[12_000:]
    pairs = search(corpus, train)
    print(
        f"The same, less those used for tuning, against CIFAR-10's training images: {len(pairs)} flags in {len(corpus) * len(train):.2g} pairs"
    )
    contact_sheet("unrelated-train", [(corpus[int(a)], train[int(b)]) for a, b, _ in pairs[np.argsort(pairs[:, 2])]])


def pdq_rate(images):
    """Hashes them, and searches among 90,000 hashes with the quicker of the two FAISS indexes that Meta's library has."""
    faiss.omp_set_num_threads(1)
    test_hashes = np.random.default_rng(0).integers(0, 256, (90_000, 32), np.uint8)
    multi_hash = faiss.IndexBinaryMultiHash(256, 16, 16)
    multi_hash.nflip = PDQ_DISTANCE // 16
    hashing = seconds(lambda: pdq_bits(images))
    queries = np.packbits(pdq_bits(images), axis=-1).reshape(-1, 32)
    searching = []
    for index in (multi_hash, faiss.IndexBinaryFlat(256)):
        index.add(test_hashes)
        searching.append(seconds(lambda index=index: index.range_search(queries, PDQ_DISTANCE + 1)))
    print(f"PDQ takes {hashing:.2f} s to hash {len(images):,} photos, and {np.round(searching, 2)} s to search")
    return len(images) / (hashing + min(searching))


def speed():
    """The whole command on one core. The rate is that of the added images, so it leaves out building the index."""
    photos, times = sorted(DATA.glob("photos/*/*")), {}
    against = [
        f"--against={name}={DATA / name}"
        for name in ("cifar10/train", "cifar10/test", "tiny-imagenet/train", "tiny-imagenet/val")
    ]
    against = [word.replace("/", "-", 1) for word in against]
    for copies in (1, 16, 160):  # the first only fingerprints the test images
        (listed := OUT / f"photos-{copies}.csv").write_text("".join(f"{path},0\n" for path in photos) * copies)
        command = [
            "taskset",
            "-c",
            "0",
            sys.executable,
            "-m",
            "swinvit",
            "dedup",
            listed,
            *against,
            "--out",
            OUT / "speed",
            "--json",
        ]
        began, summary = (
            time.perf_counter(),
            json.loads(subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=True).stdout),
        )
        times[summary["images"]] = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(
            f"{summary['images']:,} photos against {sum(t['images'] for t in summary['test_sets']):,}: {times[summary['images']]:.0f} s, peak {peak:.1f} GB",
            flush=True,
        )
    ours = 36_000 / (times[40_000] - times[4000])
    theirs = pdq_rate([path.read_bytes() for path in photos] * 4)
    print(f"images/s on one core: swinvit {ours:.0f}, PDQ with its search {theirs:.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    OUT.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[3:] or ["recall", "real", "speed"]:
        globals()[part]()
