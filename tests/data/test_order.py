"""The order of samples, and the loader that follows it."""

import os
import time
from contextlib import closing
from itertools import islice
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from helpers import EVERYTHING_ON, labelled, picture, write_tar
from hypothesis import given
from hypothesis import strategies as st
from synthetic import synthetic, trace_epoch

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.loading.loader import load_steps
from swinvit.data.loading.ring import PixelRing
from swinvit.data.randomness import key, uniform
from swinvit.data.sampling.order import VERSION, Order, split_evenly
from swinvit.errors import UserError
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions

CPU = torch.device("cpu")


def recipe_for(data, *more):
    return swinvit.load_recipe("tiny_vit", [f"data.train={data}", "data.image_size=16", *more])


@st.composite
def orders(draw):
    counts = draw(st.lists(st.integers(0, 60), min_size=1, max_size=8).filter(lambda counts: sum(counts) > 1))
    dropped = draw(st.sets(st.integers(0, sum(counts) - 1), max_size=sum(counts) // 2))
    kept = np.array(sorted(set(range(sum(counts))) - dropped), np.uint32)
    batch, lanes, window = draw(st.integers(1, len(kept))), draw(st.integers(1, 9)), draw(st.floats(0.01, 3))
    return Order(synthetic(counts), kept if dropped else None, batch, draw(st.integers(0, 99)), lanes, window), kept


@given(orders(), st.integers(0, 3))
def test_an_epoch_holds_each_kept_sample_once_less_than_a_batch(case, epoch):
    order, kept = case
    rows = order.batches(epoch * order.steps_per_epoch, order.steps_per_epoch).ravel()
    assert len(set(rows)) == len(rows) > len(kept) - order.batch_size and set(rows) <= set(kept)


@given(orders(), st.integers(0, 40))
def test_starting_at_a_step_equals_arriving_there(case, step):
    assert np.array_equal(case[0].batches(step, 3), case[0].batches(0, step + 3)[step:])


@given(st.integers(1, 200), st.integers(1, 20), st.sampled_from([1, 2]))
def test_shares_cover_the_batch_and_keep_pairs(size, parts, unit):
    shares = split_evenly(range(size), parts, unit)
    assert [position for share in shares for position in share] == list(range(size))
    assert all(share.start % unit == 0 for share in shares if share)
    assert max(map(len, shares)) - min(map(len, shares)) < 2 * unit


def test_the_order_has_not_changed_under_its_version():
    dataset = synthetic([30, 7, 50])
    order = Order(dataset, None, 6, 1, 3, 5.5 * (dataset.image_bytes // 87 + 2048) / 2**20)
    assert (VERSION, order.batches(17).tolist()) == (1, [[5, 7, 64, 70, 35, 34]])
    assert uniform(key(1, "crop", 2), [3], 1).item() == 0.2764371126357611


@pytest.mark.parametrize("ranks", [8, 56, 512])
def test_the_reader_makes_few_long_reads(ranks):
    """A sixteenth of ImageNet-21K. benchmarks/scale.py traces all of it."""
    trace = trace_epoch(synthetic([3418] * 256), ranks)
    assert trace["most times seen"] == 1 and trace["left over"] < 4096 and trace["steps"] == [213]
    assert trace["bytes read / data"] <= 1.3 and trace["mean read MB"] >= 4 and trace["buffer MB a lane"] < 8


@pytest.mark.parametrize("sizes", [(7, 50, 1), (58,)])
def test_uneven_shards_on_four_ranks_with_two_workers(tmp_path, sizes):
    for number, (start, size) in enumerate(zip(np.cumsum((0, *sizes)), sizes)):
        write_tar(tmp_path / f"s-{number}.tar", labelled(range(start, start + size), classes=2))
    corpus = open_corpus(recipe_for(tmp_path, "train.batch_size=8"))
    by_rank = [list(load_steps(corpus, share, range(7), 2, CPU)) for share in split_evenly(range(8), 4)]
    rows = np.hstack([[batch.rows for batch in batches] for batches in by_rank])
    assert np.array_equal(rows, corpus.order.batches(0, 7)) and len(set(rows.ravel())) == 56


def test_workers_do_not_change_the_batches_and_each_epoch_has_a_new_order(shapes):
    settings = [*EVERYTHING_ON, "train.batch_size=25", "train.epochs=3"]
    runs = [
        list(swinvit.train_batches(recipe_for(shapes / "packed", *settings, f"data.workers={n}"))) for n in (0, 1, 3)
    ]
    assert len(runs[0]) == 15 and runs[0][0][0].shape == (25, 3, 16, 16)
    torch.testing.assert_close(runs[0][0][1].sum(1), torch.ones(25))
    for other in runs[1:]:
        torch.testing.assert_close(other, runs[0], atol=0, rtol=0)
    order = open_corpus(recipe_for(shapes / "packed", *settings)).order
    assert len({tuple(sorted(order.batches(5 * epoch)[0])) for epoch in range(3)}) == 3


def test_workers_that_run_ahead_never_overwrite_a_batch_that_is_still_to_be_copied(shapes):
    settings = ["train.batch_size=6", "train.steps=12", "ramp.stages=[{until: 0.5, image_size: 8}]"]
    corpus, copy_to = open_corpus(recipe_for(shapes / "packed", *settings)), PixelRing.copy_to
    expected = [batch.views[0] for batch in load_steps(corpus, range(6), range(12), 0, CPU)]

    def slowly(*arguments):
        time.sleep(0.05)
        return copy_to(*arguments)

    with mock.patch.object(PixelRing, "copy_to", slowly):
        got = [batch.views[0] for batch in load_steps(corpus, range(6), range(12), 3, CPU)]
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_many_short_epochs_leave_memory_and_open_files_flat(shapes):
    process, usage = psutil.Process(), []
    with closing(
        swinvit.train_batches(recipe_for(shapes / "packed", "train.batch_size=60", "train.epochs=99"))
    ) as batches:
        for _ in range(2):
            assert sum(1 for _ in islice(batches, 60)) == 60
            usage.append((process.memory_info().rss, len(os.listdir("/proc/self/fd"))))
    assert usage[1][0] - usage[0][0] < 20e6 and usage[1][1] - usage[0][1] <= 8  # reads in flight


def distinct_classes(recipe):
    return np.mean([len(targets.unique()) for _, targets in islice(swinvit.train_batches(recipe), 10)])


def test_one_class_tars_mix_or_are_refused_with_the_remedy(tmp_path):
    image = picture(0)
    for label in range(200):
        write_tar(tmp_path / "raw" / f"n{label:08d}.tar", [(f"n{label:08d}_{i}.JPEG", image) for i in range(10)])
    assert distinct_classes(recipe_for(tmp_path / "raw", "train.batch_size=64")) > 50
    with pytest.raises(UserError, match="sorted by class.*swinvit pack"):
        open_corpus(recipe_for(tmp_path / "raw", "train.batch_size=64", "data.lanes=4", "data.window_mb=0.02"))
    pack(str(tmp_path / "raw"), tmp_path / "packed", PackOptions())
    packed = recipe_for(tmp_path / "packed", "train.batch_size=64", "data.lanes=4", "data.window_mb=0.02")
    assert distinct_classes(packed) == pytest.approx(55, abs=2.5)


def test_a_fraction_is_balanced_seeded_and_nested(shapes):
    def rows(*more):
        corpus = open_corpus(recipe_for(shapes / "packed", "train.batch_size=5", *more))
        return set(corpus.selections[0].kept.tolist()), np.bincount(
            corpus.mixture.datasets[0].samples["label"][corpus.selections[0].kept]
        )

    fifth, counts = rows("data.fraction=0.2")
    assert counts.tolist() == [5] * 5
    assert fifth == rows("data.fraction=0.2", "train.seed=1")[0] < rows("data.fraction=0.6")[0]
    assert fifth != rows("data.fraction=0.2", "data.subset_seed=1")[0]
