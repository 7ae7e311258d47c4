"""Dealing a rank's samples among its decoding workers, and the processes that do the work."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from collections import Counter
from contextlib import closing
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from helpers import wait_for
from hypothesis import given
from hypothesis import strategies as st
from synthetic import synthetic, trace_epoch
from test_order import CPU, orders, recipe_for

from swinvit.data.corpus import open_corpus
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.data.loading import cropping, loader
from swinvit.data.loading.dealing import Hand
from swinvit.data.loading.workers import in_rounds
from swinvit.data.sampling.order import Order, split_evenly
from swinvit.errors import RunFailure

GPU = torch.device("cuda")


def dealt(order, share, workers, steps):
    """For each of the rank's samples in those steps: its row, its worker, and how many workers were given it."""
    rows, owners, times = np.zeros((3, len(steps), len(share)), int)
    for worker in range(workers):
        hand = Hand(order, share, worker, workers)
        for lane in hand.lanes():
            for part in hand.parts(lane, steps.start):
                wanted = part.steps < steps.stop
                places = part.steps[wanted] - steps.start, part.positions[wanted] - share.start
                rows[places], owners[places] = part.rows[wanted], worker
                times[places] += 1
                if part.whole_steps >= steps.stop:
                    break
    return rows, owners, times


@given(orders(), st.integers(1, 5), st.integers(1, 30), st.integers(0, 20))
def test_each_sample_goes_to_one_worker_and_keeps_its_place(case, ranks, workers, start):
    order, _ = case
    for share in filter(None, split_evenly(range(order.batch_size), ranks)):
        rows, _, times = dealt(order, share, workers, range(start, start + 4))
        assert (times == 1).all()
        assert np.array_equal(rows, order.batches(start, 4)[:, share.start : share.stop])


@pytest.fixture(scope="module", params=[110_000, 25_000], ids=["original", "resized"])
def flagship_order(request):
    return Order(synthetic([3418] * 256, request.param), None, 4096, 0, 512, 6.0)


@pytest.mark.parametrize("cores", [8, 12, 14, 28])
@pytest.mark.parametrize("ranks", [8, 16, 24, 32, 56, 64, 128, 256, 512])
def test_every_spare_core_gets_equal_work(flagship_order, ranks, cores):
    with mock.patch.object(loader, "usable_cores", lambda: cores):
        workers = loader.default_workers(GPU)
    assert workers == cores - 1
    shares = split_evenly(range(4096), ranks, 2)
    for share in (shares[1], shares[-1]):
        steps = range(3, 3 + 1000 * workers // len(share))
        rows, owners, _ = dealt(flagship_order, share, workers, steps)
        work = np.bincount(owners.ravel(), minlength=workers)
        assert work.min() > 0.9 * work.max()
        assert np.array_equal(rows[:2], flagship_order.batches(3, 2)[:, share.start : share.stop])


@pytest.mark.parametrize(("ranks", "workers", "least_mb"), [(32, 13, 2), (512, 7, 0.6)])
def test_workers_that_share_a_lane_read_nothing_twice(ranks, workers, least_mb):
    trace = trace_epoch(synthetic([3418] * 128), ranks, workers)
    alone = trace_epoch(synthetic([3418] * 128), ranks)
    assert trace["most times seen"] == 1 and trace["steps"] == alone["steps"]
    # How far the read-ahead has got into the next epoch depends on the threads' timing.
    assert trace["bytes read / data"] < alone["bytes read / data"] + 0.02 and trace["mean read MB"] > least_mb


def decoders_of(module, function, log):
    """Notes which process decodes each image."""

    def noting(*arguments):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return original(*arguments)

    original = getattr(module, function)
    return mock.patch.object(module, function, noting)


def test_seven_real_workers_share_one_lane_and_four_images_a_step(shapes, tmp_path):
    settings = ["train.batch_size=4", "data.lanes=1", "train.steps=100", "ramp.stages=[{until: 0.5, image_size: 8}]"]
    corpus = open_corpus(recipe_for(shapes / "packed", *settings))
    expected = list(loader.load_steps(corpus, range(4), range(2, 100), 0, CPU))
    with decoders_of(cropping, "training_crops", tmp_path / "log"):
        got = list(loader.load_steps(corpus, range(4), range(2, 100), 7, CPU))
    work = Counter((tmp_path / "log").read_text().split()).values()
    assert len(work) == 7 and sum(work) == 98 * 4 and min(work) > 0.8 * max(work)
    assert np.array_equal([batch.rows for batch in got], corpus.order.batches(2, 98))
    assert all(torch.equal(a.views[0], b.views[0]) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("batch_size", [3, 50, 500])
def test_evaluation_uses_every_worker_whatever_its_batch_size(shapes, tmp_path, batch_size):
    corpus = open_corpus(recipe_for(shapes / "packed", "train.batch_size=4"))
    rows, inputs = np.tile(np.arange(123), 3), Preprocessing.of(corpus.recipe.data)
    expected = torch.cat(list(loader.load_rows(corpus.samples_to_show()[0], rows, inputs, 7, 0, CPU)))
    with decoders_of(loader, "evaluation_crop", tmp_path / "log"):
        got = list(loader.load_rows(corpus.samples_to_show()[0], rows, inputs, batch_size, 4, CPU))
    work = Counter((tmp_path / "log").read_text().split()).values()
    assert len(work) == 4 and min(work) > 0.85 * max(work)
    assert torch.equal(torch.cat(got), expected) and len(got[0]) == min(batch_size, len(rows))


def own_pid():
    while True:
        yield os.getpid()


def test_a_killed_worker_gives_the_remedy_and_the_others_end():
    rounds = in_rounds([own_pid] * 3, in_process=False)
    workers = [psutil.Process(pid) for pid in next(rounds)]
    workers[1].send_signal(signal.SIGKILL)
    with pytest.raises(RunFailure, match="killed, most likely for lack of host memory.*data.workers"):
        list(rounds)
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in workers), 10)


def test_an_error_in_a_worker_arrives_with_its_line():
    def failing():
        yield 1 / 0

    with pytest.raises(RuntimeError, match=r"(?s)1 / 0.*ZeroDivisionError"):
        next(in_rounds([failing], in_process=False))


def test_a_program_can_exit_while_its_workers_wait():
    script = "from swinvit.data.loading.workers import in_rounds; r = in_rounds([lambda: iter(range(99))], False); print(next(r))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).stdout == b"[0]\n"


def test_a_worker_never_collects_its_parents_garbage():
    class Cycle:
        pass

    def collecting():
        gc.collect()
        yield reference() is not None

    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself, reference = garbage, weakref.ref(garbage)
        del garbage
        with closing(in_rounds([collecting], in_process=False)) as rounds:
            assert next(rounds) == [True]
    finally:
        gc.enable()
