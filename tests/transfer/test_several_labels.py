"""Tasks whose images have several labels, with scikit-learn as the oracle."""

import numpy as np
import pytest
import torch
from helpers import call, picture, small, train
from hypothesis import given
from hypothesis import strategies as st
from published import put
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score

from swinvit.transfer import probes
from swinvit.transfer.metrics import mean_average_precision


def padded(multi_hot):
    return np.sort(np.where(multi_hot, np.arange(multi_hot.shape[1]), -1))[:, ::-1].copy()


@given(st.integers(0, 1000), st.integers(2, 40))
def test_mean_average_precision_with_ties(seed, levels):
    random = np.random.default_rng(seed)
    truth, scores = (
        np.vstack([np.eye(4, dtype=bool), random.random((20, 4)) < 0.4]),
        random.integers(levels, size=(24, 4)),
    )
    assert mean_average_precision(scores, padded(truth)) == pytest.approx(average_precision_score(truth, scores))


def test_ridge_regresses_onto_every_label():
    random = np.random.default_rng(0)
    x, truth = random.normal(size=(50, 6)), random.random((50, 4)) < 0.4
    standard = np.pad((x - x.mean(0)) / (x.std(0) + 1e-5), ((0, 0), (0, 1)), constant_values=100)
    wanted = Ridge(1024, fit_intercept=False).fit(standard, 2.0 * truth - 1).predict(standard)
    probe = probes.ridge(torch.tensor(x), torch.tensor(padded(truth)), 4, [1024])
    np.testing.assert_allclose(probe.classifier(torch.tensor(x)), wanted)


def test_every_protocol_reports_mean_average_precision(shapes, tmp_path):
    """An image is tinted with each of the colours that it is labelled with."""
    for split, numbers in {"train": range(70), "test": range(70, 105)}.items():
        rows = []
        for number in numbers:
            put(tmp_path / "task" / "images" / f"{number}.jpg", picture(number, number % 7))
            colours = [name for bit, name in enumerate(["red", "green", "blue"]) if (number % 7 + 1) >> bit & 1]
            rows.append(f"images/{number}.jpg,{' '.join(colours)}\n")
        put(tmp_path / "task" / f"{split}.csv", "".join(rows))
    train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path / "run"))
    protocols = [f"--protocol={name}" for name in ("fewshot", "knn", "linear", "finetune")]
    tuning = ["--lr=0.1", "--lr=1e-9", "--set=train.steps=30", "--set=data.image_size=32", "--shots=10", "--seeds=1"]
    arguments = [tmp_path / "run", f"--task=t={tmp_path}/task", "--out", tmp_path / "out", *protocols, *tuning]
    results = call("transfer", *arguments, "--json")["results"]
    assert [(entry["metric"], entry["mean"] > 0.9) for entry in results] == [("map", True)] * 4  # chance is 0.57
    assert results[-1]["recipe"]["train.objective"] == "sigmoid" and results[-1]["lr"] == 0.1
    assert call("transfer", *arguments, "--json")["results"] == results
    (tuned,) = (tmp_path / "out").glob("finetune/*/final-*-seed-0")
    assert call("evaluate", tuned, tmp_path / "task", "--json")["map"] == pytest.approx(results[-1]["mean"])
