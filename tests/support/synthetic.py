"""An index of any size over shards that take no disk, and a reader that notes its requests."""

from dataclasses import dataclass, field

import numpy as np

from swinvit.data.dataset import SAMPLE, Dataset, Shard, Strings
from swinvit.data.loading.dealing import Hand
from swinvit.data.loading.lanes import read_rounds
from swinvit.data.sampling.mixture import Component, Mixture
from swinvit.data.sampling.order import Order, split_evenly
from swinvit.data.shards.reader import Reader


def synthetic(counts, mean_bytes=110_000, classes=21_841):
    """Sizes are spread as ImageNet's are. Labels are random."""
    random, samples, shards, row = np.random.default_rng(0), np.zeros(sum(counts), SAMPLE), [], 0
    for number, count in enumerate(counts):
        part, row = samples[row : row + count], row + count
        part["size"] = random.lognormal(np.log(mean_bytes) - 0.32, 0.8, count).astype(np.uint32) + 1
        spans = (part["size"].astype(np.int64) + 511) // 512 * 512 + 1536
        part["offset"], part["label"] = np.cumsum(spans) - spans + 512, random.integers(classes, size=count)
        shards.append(Shard(f"/{number}.tar", f"{number}.tar", int(spans.sum()) + 1024, samples=count))
    total, counted = int(samples["size"].sum(dtype=np.int64)), np.bincount(samples["label"])
    return Dataset("synthetic", "", samples, Strings.of([]), counted, shards=shards, image_bytes=total)


@dataclass(frozen=True)
class TracingReader(Reader):
    lengths: list = field(default_factory=list)

    def fetch(self, request):
        self.lengths.append(request.length)
        return b""  # only the requests matter


def trace_epoch(dataset, ranks, workers=1, batch_size=4096):
    """One epoch of the real reader in every worker of every rank. It includes the read-ahead into the next."""
    order, reader = Order(dataset, None, batch_size, 0, 512, 6.0), TracingReader(dataset)
    seen, steps, buffered = np.zeros(len(dataset), np.uint8), set(), 0
    for share in split_evenly(range(batch_size), ranks, 2):
        rows, held = [], np.zeros(order.steps_per_epoch)
        for worker in range(workers):
            one_step_each = (range(step, step + 1) for step in range(order.steps_per_epoch))
            rounds = read_rounds(Mixture([Component(reader)]), Hand(order, share, worker, workers), one_step_each)
            for step, samples in enumerate(rounds):
                rows += [sample.row for sample in samples]
                if step % 97 == 0:
                    for lane in rounds.gi_frame.f_locals["lanes"]:
                        held[step] += len(lane.ready) + sum(len(part.rows) for part, _ in lane.coming)
        np.add.at(seen, rows, 1)
        steps.add(len(rows) / len(share))
        buffered = max(buffered, held.max() * order.sample_bytes / len(order.lanes_over(share)))
    return {
        "most times seen": int(seen.max()),
        "left over": int((seen == 0).sum()),
        "steps": sorted(steps),
        "bytes read / data": sum(reader.lengths) / sum(shard.size for shard in dataset.shards),
        "mean read MB": np.mean(reader.lengths) / 1e6,
        "buffer MB a lane": buffered / 1e6,
    }
