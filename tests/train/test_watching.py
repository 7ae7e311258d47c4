"""What a run logs, and where."""

import json
import shutil
import socket

import numpy as np
import pytest
import torch
from helpers import call, events, series, small, train, wait_for
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.runs.tracking import Follower

pytestmark = pytest.mark.xdist_group("watching")


@pytest.fixture(scope="module")
def every_step(shapes, tmp_path_factory):
    run = tmp_path_factory.mktemp("watching") / "run"
    train("tiny_vit", small("tiny_vit", shapes / "packed", run))
    return run


def test_the_mean_and_maximum_cover_every_step_across_a_stop(every_step, shapes, tmp_path):
    for stop in (["run.stop_at=13"], []):
        train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, "run.log_every=10", *stop))
    for name in ("loss", "grad_norm"):
        steps = np.reshape(list(series(every_step, name).values()), (2, 10))
        assert list(series(tmp_path, f"{name}_max").values()) == steps.max(1).tolist()
        assert list(series(tmp_path, f"{name}_mean").values()) == pytest.approx(steps.mean(1).tolist())


def test_the_validation_loss_and_weight_norm_are_those_of_the_saved_model(every_step, shapes):
    import webdataset

    model = swinvit.load_model(every_step)
    shards = sorted(map(str, (shapes / "packed" / "val").glob("*.tar")))
    images, labels = zip(*webdataset.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("jpg", "cls"))
    logits = model(torch.stack(list(map(model.card.preprocessing.transform(), images))))
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
    assert series(every_step, "val_loss")[20] == pytest.approx(loss.item(), abs=1e-5)
    norm = torch.nn.utils.parameters_to_vector(model.parameters()).norm()
    assert series(every_step, "weight_norm")[20] == pytest.approx(norm.item(), rel=1e-5)


def test_tensorboard_has_groups_the_recipe_and_samples(every_step):
    board = EventAccumulator(str(every_step / "tensorboard")).Reload()
    assert {tag.partition("/")[0] for tag in board.Tags()["scalars"]} == {"train", "val", "speed", "health", "run"}
    assert b"batch_size: 16" in board.Tensors("run/recipe/text_summary")[0].tensor_proto.string_val[0]
    (image,) = board.Images("run/samples")
    assert (image.height, image.width) == (32, 8 * 32)


def test_transfer_scores_appear_in_the_training_log(shapes, tmp_path, capsys):
    schedule = [f"transfer.tasks.t={shapes}/packed", "transfer.every=5", "transfer.protocols=[knn]"]
    train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, *schedule, "run.stop_at=5"))
    call("transfer-job", tmp_path, 5, "frozen")
    train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, *schedule))
    (result,) = json.loads((tmp_path / "transfer" / "step-000000005" / "knn" / "results.json").read_text())["results"]
    assert capsys.readouterr().err.count(f"transfer at step 5: t knn k=20, top-1 {100 * result['mean']:.2f}") == 1


@pytest.fixture
def local_trackers(tmp_path, monkeypatch):
    """Everything stays on this disk."""
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {"DO_NOT_TRACK": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def wandb_losses(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # LevelDB's log format: blocks of 32 KB, with records that have headers of 7 bytes and may go on in the next block.
    data, at, pending, losses = file.read_bytes(), 7, b"", {}
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            items = {
                item.key or item.nested_key[0]: item.value_json for item in Record.FromString(pending).history.item
            }
            pending = b""
            if "train/loss" in items:
                losses[int(items["_step"])] = float(items["train/loss"])
    return losses


def test_a_killed_run_has_one_value_a_step_in_one_tracked_run(shapes, tmp_path, local_trackers):
    """It is killed after MLflow has got steps that no checkpoint has."""
    run = tmp_path / "run"
    settings = small("tiny_vit", shapes / "packed", run, "train.steps=12", "run.checkpoint_every=4")
    train("tiny_vit", [*settings, "run.stop_at=7"])
    follower = Follower(run, "mlflow", 0)
    import mlflow

    def losses():
        tracked = events(run, "tracked")
        return tracked and mlflow.MlflowClient().get_metric_history(tracked[0]["id"], "train/loss")

    wait_for(lambda: len(losses()) == 7, pause=0.2)
    follower.process.kill()
    follower.process.wait()
    shutil.rmtree(run / "checkpoints" / "step-000000007")
    assert train("tiny_vit", [*settings, "run.trackers=[mlflow,wandb]"]) and events(run, "started")[-1]["step"] == 4
    assert sorted((metric.step, metric.value) for metric in losses()) == list(series(run).items())
    (tracked,) = mlflow.search_runs(experiment_names=["swinvit"], output_format="list")
    assert (tracked.info.status, tracked.data.params["train.batch_size"]) == ("FINISHED", "16")
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert wandb_losses(file) == pytest.approx(series(run))


def test_a_trackers_outage_does_not_stop_training(shapes, tmp_path, local_trackers, monkeypatch, capfd):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:secret@127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path / "run", "run.trackers=[mlflow]"))
    log = capfd.readouterr().err
    assert "Cannot reach mlflow" in log and "swinvit track" in log and "secret" not in log
