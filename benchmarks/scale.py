"""The loader at ImageNet-21K's size and ten times that.

    python benchmarks/scale.py trace          one epoch of the reader's requests, on 8, 56 and 512 ranks
    python benchmarks/scale.py start PHOTOS   time to the first batch, workers' memory, and a slow disk

For `start`, the index is full size, and every shard in it is a link to one real shard of 3,418 photos.
"""

import os
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch
from common import seconds
from synthetic import synthetic, trace_epoch

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.dataset import Shard
from swinvit.data.fields import Fields
from swinvit.data.loading.loader import load_steps
from swinvit.data.shards.merging import merge_parts
from swinvit.data.shards.parts import write_part
from swinvit.data.shards.writer import Sample, write_shard

PER_SHARD, CLASSES, CPU = 3418, 21_841, torch.device("cpu")


def write_index(work, photos, count):
    images = [path.read_bytes() for path in sorted(photos.glob("*/*"))]
    shard, scan = write_shard(
        work / "real.tar", (Sample(f"n{i:08d}_{i}", images[i % 250], [0]) for i in range(PER_SHARD))
    )
    random, shards = np.random.default_rng(0), []
    for number in range(256):  # enough variety for the labels to count as shuffled
        scan.rows = [
            (*row[:3], label) for row, label in zip(scan.rows, random.integers(CLASSES, size=PER_SHARD).tolist())
        ]
        write_part(work / f"part{number}", shard, scan)
    for number in range(count):
        (link := work / f"{count}-{number}.tar").symlink_to("real.tar")
        shards.append(Shard(str(link), link.name))
    merge_parts(shards, [work / f"part{number % 256}" for number in range(count)], work / "index", None, Fields())
    return work / "index"


def start(index, step, share, workers):
    recipe = swinvit.load_recipe("vit_l16_21k", [f"data.train={index}", "data.exclude=none"])
    batches = load_steps(open_corpus(recipe), share, range(step, step + 999), workers, CPU)
    next(batches)
    return batches


def private_mb(process):
    return process.memory_full_info().uss / 1e6


def measure(photos):
    for count in (4096, 40_960):
        with tempfile.TemporaryDirectory() as work:
            index = write_index(Path(work), photos, count)
            first = {
                step: min(seconds(lambda s=step, i=index: start(i, s, range(512), 2).close()) for _ in range(2))
                for step in (0, 250_000)
            }
            print(
                f"{count * PER_SHARD:,} samples, one of 8 ranks. Seconds to the first batch, by step: {first}",
                flush=True,
            )
            batches = start(index, 0, range(512), 2)
            peaks = [max(map(private_mb, psutil.Process().children())) for _ in islice(batches, 16)]
            print(f"  a worker's private memory, with 32 lanes of read buffer in it: {max(peaks):.0f} MB", flush=True)
            batches.close()
            if count == 4096:
                rates, pread = {}, os.pread
                for delay in (0.0, 0.02, 0.0, 0.02):
                    with mock.patch("os.pread", lambda *request, d=delay, read=pread: time.sleep(d) or read(*request)):
                        batches = start(index, 0, range(64), 0)
                        rates[delay] = max(
                            rates.get(delay, 0), 64 * 40 / seconds(lambda b=batches: [0 for _ in islice(b, 40)])
                        )
                print(
                    f"  with 20 ms added to each read: {rates[0.02] / rates[0]:.0%} of {rates[0]:.0f} images/s",
                    flush=True,
                )


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "trace":
        dataset = synthetic([PER_SHARD] * 4096)
        for ranks in (8, 56, 512):
            print(ranks, "ranks:", trace_epoch(dataset, ranks), flush=True)
    else:
        measure(Path(sys.argv[2]))
