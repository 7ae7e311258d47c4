"""What earlier versions wrote still opens. tests/stored holds one small sample of each format, never regenerated."""

import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import ROOT, call, picture, series, train

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset
from swinvit.dedup.fingerprint import fingerprint
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.recipe.loading import settings_of
from swinvit.recipe.schema import ARCHITECTURE_KEYS
from swinvit.runs.identity import training_settings
from swinvit.transfer.tasks import open_tasks


@pytest.fixture
def v1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


@pytest.fixture
def v2(v1):
    """The same shard and run, with the formats that have a second version."""
    return shutil.copytree(ROOT / "tests" / "stored" / "v2", v1, dirs_exist_ok=True)


def test_a_run_continues_on_its_index_and_exclusion_list(v1):
    train("recipe.yaml", [])
    assert series(v1 / "run") == pytest.approx(
        {int(s): v for s, v in json.loads((v1 / "losses.json").read_text()).items()}, abs=1e-4
    )
    assert call("evaluate", "run", "packed", "--leaks", "dedup", "--json")["n"] == 8


def test_a_run_continues_from_a_checkpoint_in_parts(v1):
    shutil.rmtree(v1 / "run" / "checkpoints")
    shutil.copytree(ROOT / "tests" / "stored" / "checkpoint-v2", v1 / "run" / "checkpoints" / "step-000000004")
    train("recipe.yaml", [])
    expected = json.loads((v1 / "losses.json").read_text())
    assert [series(v1 / "run")[step] for step in range(5, 9)] == pytest.approx(list(expected.values())[4:], abs=1e-4)


def test_its_list_excludes_but_proves_nothing_and_dedup_completes_its_folder(v1, capsys):
    corpus = open_corpus(swinvit.load_recipe("recipe.yaml"))
    assert len(corpus.excluded) == 1 and not corpus.clean_against
    assert "from an earlier version" in capsys.readouterr().err
    (v1 / "dedup" / "fingerprints" / "v1" / ("0" * 16)).mkdir(parents=True)
    shutil.move(v1 / "dedup" / "fingerprints.npy", v1 / "dedup" / "fingerprints" / "v1" / ("0" * 16) / "0000000.npy")
    summary = call("dedup", "packed", "--out", "dedup", "--json")  # its summary says what to guard
    assert [(test["name"], test["leaked"]) for test in summary["test_sets"]] == [("packed", 8)]


def test_the_pictures_of_fingerprints_are_those_that_would_be_made_today(v1):
    fresh = np.stack([fingerprint(data).picture for data in Reader(open_dataset("packed")).read(np.arange(8))])
    assert np.abs(np.load(v1 / "dedup" / "fingerprints.npy")["picture"].astype(int) - fresh).max() <= 1


def test_its_index_is_ours_to_replace_and_keeps_its_fingerprint(v1):
    before = open_dataset("packed").fingerprint
    call("index", "packed")
    assert open_dataset("packed").fingerprint == before and not list(v1.rglob("*edited*"))


def test_results_make_a_report(v1):
    call("report", "results", "--out", "report.html")
    assert "fewshot,1-shot (earlier rule),packed,done" in (v1 / "report.csv").read_text()


def test_a_sealed_list_still_certifies_its_data(v2):
    corpus = open_corpus(swinvit.load_recipe("recipe.yaml", ["data.exclude=dedup/exclude.txt"]))
    assert len(corpus.excluded) == 1 and [test.name for test in corpus.clean_against] == ["one"]
    assert [test["name"] for test in call("dedup", "packed", "--out", "dedup", "--json")["test_sets"]] == ["one"]
    assert not (v2 / "dedup" / "earlier").exists()


def test_weights_of_an_unsealed_list_are_clean_if_a_new_scan_excludes_the_same(v2):
    (v2 / "test" / "class1").mkdir()
    (v2 / "test" / "class1" / "new.jpg").write_bytes(picture(5))
    with pytest.raises(UserError, match="does not cover"):
        call("evaluate", "run", "test", "--leaks", "dedup")
    call("dedup", "packed", "--out", "dedup")
    assert "clean" not in call("evaluate", "run", "test", "--json")
    assert call("evaluate", "run", "test", "--leaks", "dedup", "--json")["clean"]["n"] == 2
    call("dedup", "packed", "--against", "all=packed", "--out", "dedup")
    assert call("evaluate", "run", "test", "--leaks", "dedup", "--json")["clean"]["n"] == 1


def test_a_fine_tuning_folder_is_found_under_its_first_name(v1):
    """That name covers the weights' path, so no sample can be stored. The recipe is put as the first release had it."""
    settings = ["--set=train.steps=2", "--set=data.image_size=16", "--set=optim.warmup=0", "--lr=0.01"]
    command = ["transfer", "run", "--task=t=packed", "--protocol=finetune", *settings, "--out=out"]
    call(*command)
    (run,) = v1.glob("out/finetune/*/final-*-seed-0")
    (task,) = open_tasks(["t=packed"])
    then = ["model.name=vit_base_patch16_224", *(f"model.{key}=null" for key in ARCHITECTURE_KEYS)]
    recipe = swinvit.load_recipe(run / "recipe.yaml", [*then, "optim.lr=0", "train.batch_size=512"])
    (run / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    dataset = task.pool.reader.dataset
    stamp = digest(dataset.fingerprint, 0, [shard.mtime_ns for shard in dataset.shards])
    weights = swinvit.load_model("run").card.origin.checksum
    key = digest(training_settings(settings_of(recipe)), weights, stamp, task.train.rows.tobytes())
    run.parent.rename(run.parent.with_name(f"t-vit-{key[:8]}"))
    call(*command)
    assert list(v1.glob("out/finetune/*")) == [run.parent]
