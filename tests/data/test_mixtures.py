"""Training on several data sets at once."""

from collections import Counter

import numpy as np
import pytest
from helpers import call, labelled, on_ranks, picture, series, small, train, write_images, write_tar
from hypothesis import given
from hypothesis import strategies as st
from published import put
from synthetic import synthetic

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.sampling.weighted_order import Weighted, WeightedOrder
from swinvit.errors import UserError

SETS = {"a": ["highway", "industrial", "river"], "b": ["forest", "highway"]}


def corpus_of(address, *more):
    return open_corpus(swinvit.load_recipe("tiny_vit", [f"data.train={address}", "train.batch_size=4", *more]))


@pytest.fixture
def two(tmp_path, monkeypatch):
    """Class folders a and b, and packs of them. Returns each image's class."""
    monkeypatch.chdir(tmp_path)
    truth = {}
    for folder, names in SETS.items():
        for name in names:
            for number in range(6):
                truth[data := picture(len(truth))] = name
                put(tmp_path / folder / name / f"{name}{number}.jpg", data)
        call("pack", folder, f"{folder}-packed", "--holdout", 1)
    return truth


@pytest.mark.parametrize(
    "address",
    [
        "[a-packed,b-packed]",
        "a-packed::b-packed",
        "[a-packed/*.tar,b-packed/*.tar]",
        "*-packed/*.tar",
        "[a,b-packed]",
        "a::b",
    ],
)
def test_every_image_keeps_its_own_class(two, address):
    corpus = corpus_of(address)
    rows = np.arange(len(corpus.mixture))
    assert corpus.classes == ["forest", "highway", "industrial", "river"] and len(rows) >= 25
    assert [two[data] for data, _ in corpus.mixture.read(rows)] == [
        corpus.classes[n] for n in corpus.mixture.labels(rows)[:, 0]
    ]
    epoch = corpus.order.batches(0, corpus.order.steps_per_epoch).ravel()
    assert len(set(epoch)) == len(epoch) > len(rows) - 4
    for split in corpus.validation:
        assert [two[data] for data in split.reader.read(split.rows)] == [corpus.classes[n] for n in split.labels[:, 0]]


def test_numbers_are_joined_only_under_a_list_of_classes(two, tmp_path):
    write_tar(tmp_path / "numbered" / "s-0.tar", labelled(range(8), classes=2))
    with pytest.raises(UserError, match="labels of .*numbered are numbers.*data.classes"):
        corpus_of("[a,numbered]")
    with pytest.raises(UserError, match="has numbers for labels, while other shards have names"):
        corpus_of("a-packed::numbered")
    put(tmp_path / "classes.txt", "river\nsea\nhighway\nindustrial\n")
    corpus = corpus_of("[a,numbered]", "data.classes=classes.txt")
    assert corpus.mixture.labels(np.array([0, 18, 19]))[:, 0].tolist() == [2, 0, 1]


def test_each_source_has_its_own_exclusions_and_all_must_be_clean(two, tmp_path):
    put(tmp_path / "t" / "1.jpg", (tmp_path / "a/river/river0.jpg").read_bytes())
    put(tmp_path / "t" / "2.jpg", (tmp_path / "b/forest/forest0.jpg").read_bytes())
    call("dedup", "a", "--against", "t", "--against", write_images(tmp_path / "only", 1, 1, 500), "--out", "da")
    call("dedup", "b", "--against", "t", "--out", "db")
    both = corpus_of("[a,b]", "data.exclude=[db/exclude.txt,da/exclude.txt]", "data.weights=[1,1]")
    left_out = {path.read_bytes() for path in (tmp_path / "t").iterdir()}
    assert {data for data, _ in both.mixture.read(np.array(both.excluded))} == left_out
    assert not set(both.excluded) & set(both.order.batches(0, 50).ravel().tolist())
    assert [test.name for test in both.clean_against] == ["t"]
    assert not corpus_of("[a,b]", "data.exclude=da/exclude.txt").clean_against

    put(tmp_path / "mine.txt", "highway0\n")
    with pytest.raises(UserError, match="fit several sources.*# scanned: ") as refusal:
        corpus_of("[a,b]", "data.exclude=mine.txt")
    put(tmp_path / "mine.txt", str(refusal.value).split("`")[3] + "\nhighway0\n")
    assert corpus_of("[a,b]", "data.exclude=mine.txt").excluded == [24]


@given(
    st.lists(st.floats(0.01, 10), min_size=2, max_size=4), st.integers(1, 40), st.integers(1, 50), st.integers(0, 999)
)
def test_shares_are_kept_at_any_batch_size_and_from_any_step(weights, batch_size, lanes, start):
    sources = [Weighted(synthetic([30, 20]), None, 50 * n, weight) for n, weight in enumerate(weights)]
    order = WeightedOrder(sources, batch_size, 0, lanes, 0.5)
    rows = order.batches(0, 1000)
    counts = np.stack([np.bincount(batch // 50, minlength=len(weights)) for batch in rows])
    exact = np.array(weights) / sum(weights) * batch_size
    assert abs(counts - exact).max() < 1 + 1e-6 and abs(counts.mean(0) - exact).max() < 0.005
    assert np.array_equal(order.batches(start), rows[start : start + 1])


def test_a_source_goes_through_all_of_its_images_before_it_repeats_one():
    sources = [Weighted(synthetic([30, 30]), None, 0, 3), Weighted(synthetic([10]), None, 60, 1)]
    uses = Counter(WeightedOrder(sources, 8, 0, 512, 0.5).batches(0, 10).ravel().tolist())
    assert uses == dict.fromkeys(range(60), 1) | dict.fromkeys(range(60, 70), 2)


def test_three_to_one_of_real_data_on_one_and_three_ranks_and_across_a_stop(real, tmp_path):
    address = f"[{real('tiny-imagenet') / 'train'},{real('eurosat')}]"
    more = ["data.weights=[3,1]", "train.batch_size=50", "train.steps=8"]
    corpus = corpus_of(address, *more)
    assert len(corpus.classes) == 110 and (corpus.order.batches(0, 20) < 30_000).mean() == pytest.approx(
        0.75, abs=0.005
    )

    def settings(name, *last):
        return small("tiny_vit", address, tmp_path / name, *more, *last)

    train("tiny_vit", settings("one"))
    train("tiny_vit", settings("stopped", "run.stop_at=3", "data.workers=2"))
    with pytest.raises(UserError, match="data.weights"):
        train("tiny_vit", settings("stopped", "data.weights=[1,1]"))
    train("tiny_vit", settings("stopped"))
    on_ranks(3, [("tiny_vit", settings("three"))], tmp_path)
    assert series(tmp_path / "stopped") == series(tmp_path / "one")
    assert series(tmp_path / "three") == pytest.approx(series(tmp_path / "one"), abs=1e-4)
