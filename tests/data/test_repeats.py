"""Several crops from one decoding, in an order that follows from the recipe alone."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_order import CPU, recipe_for

from swinvit.data.corpus import open_corpus
from swinvit.data.loading import cropping
from swinvit.data.loading.loader import load_steps
from swinvit.data.sampling.repeats import Repeats
from swinvit.errors import UserError
from swinvit.recipe.timeline import Timeline

STAGES = "ramp.stages=[{until: 0.6, image_size: 8, repeats: 3}, {until: 0.9, repeats: 2}]"


@given(
    st.integers(1, 300),
    st.lists(st.tuples(st.integers(1, 99), st.integers(1, 8)), max_size=3, unique_by=lambda s: s[0]),
)
def test_every_step_has_one_sample_in_each_position_and_it_is_decoded_in_time(steps, stages):
    text = ", ".join(f"{{until: {until / 100}, repeats: {repeats}}}" for until, repeats in sorted(stages))
    repeats = Repeats(Timeline(recipe_for("data", f"train.steps={steps}", "ramp.spell=7", f"ramp.stages=[{text}]"), 10))
    filled = Counter()
    for read in range(repeats.total_reads):
        for position, uses in enumerate(repeats.steps_of(read, range(3)).tolist()):
            used = [step for step in uses if step in repeats.spell_of_read(read).steps]
            assert used and all(read < repeats.reads_due(step) for step in used)
            filled.update((step, position) for step in used)
    assert filled == Counter((step, position) for step in range(steps) for position in range(3))
    due = [repeats.reads_due(step) for step in range(steps)]
    assert due == sorted(due) and due[-1] == repeats.total_reads


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("ramp.stages=[{until: 0.5, repeats: 9}]", "ramp.stages.0.repeats cannot be 9"),
        ("ramp.stages=[{until:0.5,repeats:2}]", "put a space after each colon"),
        ("ramp.repeats=2", "Set it for a stage"),
    ],
)
def test_a_mistyped_stage_gets_the_remedy(override, words):
    with pytest.raises(UserError, match=words):
        recipe_for("data", override)


def test_decoding_is_spread_evenly_over_the_steps():
    repeats = Repeats(Timeline(recipe_for("data", "train.steps=1000", "ramp.stages=[{until: 0.9, repeats: 4}]"), 10))
    due = np.array([repeats.reads_due(step) for step in range(500)])
    assert due[0] == 64 and set(due[4:] - due[:-4]) == {1}


@pytest.fixture(scope="module")
def corpus(shapes):
    return open_corpus(recipe_for(shapes / "packed", "train.batch_size=6", "train.steps=100", "ramp.spell=16", STAGES))


def test_each_image_is_decoded_once_for_several_different_crops(corpus):
    with mock.patch.object(cropping, "training_crops", side_effect=cropping.training_crops) as spy:
        batches = list(load_steps(corpus, range(6), range(100), 0, CPU))
    reads = corpus.order.batches(0, 20 + 15 + 10)
    assert spy.call_count == reads.size
    rows = np.array([batch.rows for batch in batches])
    assert Counter(rows[:60].ravel()) == Counter(reads[:20].repeat(3)) and np.array_equal(rows[90:], reads[35:])
    assert len({tuple(batch) for batch in rows[:48]}) == 48
    assert len({image.numpy().tobytes() for batch in batches[:60] for image in batch.views[0]}) > 0.99 * 360


@pytest.mark.parametrize(("start", "share", "workers"), [(0, range(6), 3), (29, range(2, 5), 2), (59, range(5, 6), 0)])
def test_any_start_rank_and_workers_give_the_same_batches(corpus, start, share, workers):
    expected = list(load_steps(corpus, range(6), range(100), 0, CPU))[start:95]
    for got, whole in zip(load_steps(corpus, share, range(start, 95), workers, CPU), expected, strict=True):
        assert np.array_equal(got.rows, whole.rows[share]) and torch.equal(got.views[0], whole.views[0][share])
