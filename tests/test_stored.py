"""What earlier versions wrote still opens. tests/stored holds one small sample of each format, never regenerated."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, call, series, train

from swinvit.data.reader import Reader
from swinvit.data.sources import open_dataset
from swinvit.dedup.fingerprint import fingerprint
from swinvit.dedup.scan import Fingerprints


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


def test_a_run_continues_on_its_index_and_exclusion_list(v1):
    train("recipe.yaml", [])
    assert series(v1 / "run") == pytest.approx(
        {int(s): v for s, v in json.loads((v1 / "losses.json").read_text()).items()}, abs=1e-4
    )
    assert call("evaluate", "run", "packed", "--leaks", "dedup", "--json")["n"] == 8


def test_fingerprints_are_those_that_would_be_made_today(v1):
    prints = Fingerprints(open_dataset("packed"), v1)
    prints.folder.mkdir(parents=True)
    shutil.copy(v1 / "dedup" / "fingerprints.npy", prints.path(prints.blocks()[0]))
    fresh = np.stack([fingerprint(data) for data in Reader(prints.dataset).read(np.arange(8))])
    assert np.abs(prints.take(np.arange(8))["picture"].astype(int) - fresh).max() <= 1


def test_results_make_a_report(v1):
    call("report", "results", "--out", "report.html")
    assert "fewshot,1-shot,packed,done" in (v1 / "report.csv").read_text()
