"""Kills, signals, damage, locks and dead ranks."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from unittest import mock

import psutil
import pytest
import torch
from helpers import EVERYTHING_ON, ROOT, SWINVIT, call, events, last_checkpoint, series, small, train, wait_for
from readers import tensor_files
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError
from swinvit.parallel.hardware import stragglers
from swinvit.runs import lock
from swinvit.train import saving


def settings(shapes, run, *more):
    return small("tiny_vit", shapes / "packed", run, "run.val_every=0", "run.checkpoint_every=5", *more)


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    train("tiny_vit", settings(shapes, run := tmp_path_factory.mktemp("unbroken")))
    return run


def test_twenty_kills_leave_the_same_bits(shapes, tmp_path):
    recipe = "tiny_vit_fast"
    more = [*EVERYTHING_ON, "model.dropout=0.1", "train.steps=300", "run.checkpoint_every=4", "run.val_every=50"]
    more.append("ramp.stages=[{until: 0.1, image_size: 16}, {until: 0.2, patch_drop: 0.5}]")
    killed, whole = (small(recipe, shapes / "packed", tmp_path / name, *more) for name in ("killed", "whole"))
    result = subprocess.run(
        [sys.executable, ROOT / "tests" / "support" / "killed_runs.py", "20", json.dumps([(recipe, killed)])],
        capture_output=True,
        timeout=400,
    )
    kills = json.loads(result.stdout)
    assert sum(kill["killed"] for kill in kills) == 20 and sum(kill["saving"] for kill in kills) >= 3
    assert call("status", tmp_path / "killed", "--json")["state"] == "killed"
    assert train(recipe, killed) and train(recipe, whole)
    assert len({start["step"] for start in events(tmp_path / "killed", "started")}) > 4
    assert tensor_files(tmp_path / "killed") == tensor_files(tmp_path / "whole")
    for name in ("loss", "val_top1"):
        assert series(tmp_path / "killed", name) == series(tmp_path / "whole", name)


@pytest.mark.parametrize("damage", ["a file removed", "a bit flipped", "the manifest edited", "the folder removed"])
def test_damage_means_a_loud_fall_back_with_one_value_a_step(shapes, unbroken, tmp_path, capsys, damage):
    train("tiny_vit", settings(shapes, tmp_path, "run.stop_at=15"))
    newest = last_checkpoint(tmp_path)
    if damage == "a file removed":
        (newest / "moment2.safetensors").unlink()
    elif damage == "a bit flipped":
        data = (newest / "model.safetensors").read_bytes()
        (newest / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif damage == "the manifest edited":
        (newest / "checkpoint.json").write_text(
            (newest / "checkpoint.json").read_text().replace('"step": 15', '"step": 16')
        )
    else:
        shutil.rmtree(newest)
    train("tiny_vit", settings(shapes, tmp_path))
    assert "WARNING: The checkpoint of step 15 is damaged or gone. Falling back to step 10." in capsys.readouterr().err
    assert tensor_files(tmp_path) == tensor_files(unbroken) and series(tmp_path) == series(unbroken)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == list(series(unbroken).items())


def test_a_run_never_restarts_from_zero_silently(shapes, unbroken, tmp_path):
    shutil.copytree(unbroken, run := tmp_path / "run")
    for weights in run.glob("checkpoints/*/model.safetensors"):
        weights.unlink()
    with pytest.raises(UserError, match="Every checkpoint .* is damaged"):
        train("tiny_vit", settings(shapes, run))
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="had reached step 20, but its checkpoints are gone"):
        train("tiny_vit", settings(shapes, run))
    assert series(run) == series(unbroken)


def test_a_newer_format_is_not_taken_for_damage(shapes, unbroken, tmp_path):
    shutil.copytree(unbroken, run := tmp_path / "run")
    manifest = last_checkpoint(run) / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3', 1))
    with pytest.raises(UserError, match="format version 3.*Upgrade"):
        train("tiny_vit", settings(shapes, run))


def test_a_full_disk_stops_the_run_and_prunes_nothing(shapes, unbroken, tmp_path):
    write = saving.write_safetensors

    def filling(path, *tensors):
        if "step-000000010" in str(path) and "moment1" in path.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, *tensors)

    with mock.patch.object(saving, "write_safetensors", filling), pytest.raises(UserError, match="No space left"):
        train("tiny_vit", settings(shapes, tmp_path, "run.keep=1"))
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000005"]
    assert "No space left" in call("status", tmp_path, "--json")["last_error"]
    train("tiny_vit", settings(shapes, tmp_path))
    assert tensor_files(tmp_path) == tensor_files(unbroken)


def test_the_last_few_and_the_milestones_are_kept(shapes, tmp_path):
    train(
        "tiny_vit",
        settings(
            shapes,
            tmp_path,
            "run.checkpoint_every=0",
            "run.checkpoint_minutes=1e-9",
            "run.keep=2",
            "run.milestone_every=1 epoch",
        ),
    )
    assert sorted(int(name[5:]) for name in os.listdir(tmp_path / "checkpoints")) == [7, 14, 19, 20]


def test_a_change_is_refused_with_the_difference_unless_it_is_a_branch(shapes, unbroken, tmp_path):
    (tmp_path / "exclude.txt").write_text(open_dataset(str(shapes / "packed")).keys[0])
    changes = {"optim.lr=0.5": r"optim.lr: 0.002 -> 0.5", f"data.train={shapes}/folders": "data fingerprint"}
    for change, shown in (changes | {f"data.exclude={tmp_path}/exclude.txt": "excluded samples: null"}).items():
        with pytest.raises(UserError, match=rf"(?s){shown}.*run.branch_from="):
            train("tiny_vit", settings(shapes, unbroken, change))
    shutil.copytree(shapes / "packed", tmp_path / "moved")
    assert train("tiny_vit", settings(shapes, unbroken, f"data.train={tmp_path}/moved", "train.micro_batch_size=2"))


def test_a_cool_down_branches_from_a_stable_run_as_if_it_had_been_planned(shapes, tmp_path):
    wsd = ["optim.schedule=wsd", "optim.warmup=2", "optim.cooldown=5"]
    train("tiny_vit", settings(shapes, tmp_path / "long", *wsd, "train.steps=100", "run.stop_at=10"))
    train("tiny_vit", settings(shapes, tmp_path / "branch", *wsd, "train.steps=15", f"run.branch_from={tmp_path}/long"))
    train("tiny_vit", settings(shapes, tmp_path / "planned", *wsd, "train.steps=15"))
    assert tensor_files(tmp_path / "branch") == tensor_files(tmp_path / "planned")
    assert (
        swinvit.load_model(tmp_path / "branch").card.origin.flop
        == swinvit.load_model(tmp_path / "planned").card.origin.flop
    )


def test_a_deadline_saves_and_leaves(shapes, tmp_path):
    assert not train("tiny_vit", settings(shapes, tmp_path, "run.deadline=2020-01-01T12:00"))
    status = call("status", tmp_path, "--json")
    assert (status["state"], status["checkpoint"]) == ("stopped by the deadline", "step-000000001")
    (start,) = events(tmp_path, "started")
    assert start["software"]["torch"] and start["nodes"][0]["matrix_tflops"] > 0 and start["data"]["data_fingerprint"]


def test_a_lock_from_another_host_holds_while_it_is_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 1.5)
    (held := tmp_path / ".lock" / "1").parent.mkdir()
    held.write_text(json.dumps({"host": "elsewhere", "pid": 1, "job": "7", "restart": "0"}))
    threading.Timer(0.3, held.touch).start()
    with pytest.raises(UserError, match="in use by process 1 on elsewhere, Slurm job 7"), lock.Lock(tmp_path):
        pass
    with lock.Lock(tmp_path) as successor:
        (tmp_path / ".lock" / "3").touch()
        with pytest.raises(UserError, match="taken over"):
            successor.check()


def test_a_straggler_is_named():
    nodes = [
        {"host": f"n{i}", "matrix_tflops": 700 - 300 * (i == 2), "all_reduce_gb_s": 20, "read_mb_s": 500 + i}
        for i in range(4)
    ]
    assert stragglers(nodes) == ["Straggler: n2 has a matrix rate of 57% of the median."]


@contextmanager
def running(command, run):
    """A job in a process group of its own, once it is training."""
    run.parent.mkdir(exist_ok=True)
    with open(f"{run}.log", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    try:
        wait_for(
            lambda: (
                process.poll() is not None
                or ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size)
            ),
            240,
        )
        process.family = psutil.Process(process.pid).children(recursive=True)
        yield process
    finally:
        for member in [process, *getattr(process, "family", [])]:
            with suppress(psutil.Error, ProcessLookupError):
                member.kill()
        print(open(f"{run}.log").read()[-3000:])


def endless(shapes, run, *more):
    return ["tiny_vit", *settings(shapes, run, "train.steps=99999", "run.checkpoint_every=0", *more)]


def rank(job, number):
    return next(p for p in job.family if p.environ().get("RANK") == str(number) and p.ppid() == job.pid)


def nothing_is_left(job):
    return wait_for(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in job.family), 10)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_group_still_gives_a_checkpoint(shapes, tmp_path, number):
    run = tmp_path / "with spaces" / "run"
    with running([*SWINVIT, "pretrain", *endless(shapes, run, "data.workers=2"), "--procs", "2"], run) as job:
        assert call("status", run, "--json")["state"] == "running"
        with pytest.raises(UserError, match="is in use by process"):
            train("tiny_vit", endless(shapes, run)[1:])
        os.killpg(job.pid, number)
        assert job.wait(60) == 0 and nothing_is_left(job)
    assert events(run, "stopped")[0]["step"] == max(series(run)) == int(last_checkpoint(run).name[5:])


def test_the_main_job_under_accelerate_whose_death_takes_the_ranks_with_it(shapes, tmp_path):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "launch" / "zero2.yaml"]
    with running([*launch, ROOT / "launch" / "pretrain.py", *endless(shapes, run := tmp_path / "run")], run) as job:
        assert [(start["engine"], start["ranks"]) for start in events(run, "started")] == [("ZeRO-2", 2)]
        job.kill()
        assert nothing_is_left(job)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("killed", "rank 1 on {host} died or froze"),
        ("frozen", "rank 0 on {host} died or froze"),
        ("stuck", "rank 1 on {host} is stuck waiting for data at step 3"),
        ("raises", "rank 1 on {host} failed at step 3: ZeroDivisionError"),
    ],
)
def test_a_rank_in_trouble_ends_the_job_and_is_named(shapes, tmp_path, fault, message):
    action = {"stuck": "time.sleep(999)", "raises": "1 / 0"}.get(fault, "pass")
    (tmp_path / "faulty.py").write_text(
        "import os, sys, time\n"
        "from swinvit.cli import main\n"
        "from swinvit.recipe.timeline import Timeline\n"
        "size = Timeline.image_size\n"  # asked by the loader at each step
        "def faulty(self, step):\n"
        "    if step == 3 and os.environ['RANK'] == '1':\n"
        f"        {action}\n"
        "    return size(self, step)\n"
        "Timeline.image_size = faulty\n"
        "main()\n"
    )
    start = "import sys; from swinvit.processes import run_ranks; sys.exit(run_ranks(sys.argv[1:], 2))"
    arguments = endless(shapes, run := tmp_path / "run", "run.stall_minutes=0.08")
    with running(
        [sys.executable, "-c", start, sys.executable, tmp_path / "faulty.py", "pretrain", *arguments], run
    ) as job:
        began = time.monotonic()
        if fault in ("killed", "frozen"):
            rank(job, int(fault == "killed")).send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        assert job.wait(60) == 1 and time.monotonic() - began < 40 and nothing_is_left(job)
    assert message.format(host=os.uname().nodename) in call("status", run, "--json")["last_error"]


def test_accelerate_may_not_silently_run_one_process(shapes, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("with GPUs it starts them all")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2", ROOT / "launch" / "pretrain.py"]
    result = subprocess.run([*launch, *endless(shapes, tmp_path)], capture_output=True, text=True, timeout=120)
    assert result.returncode and "started one process in place of the several" in result.stderr


def test_a_job_gives_up_after_three_restarts_that_make_no_progress(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with mock.patch("swinvit.train.engine.Engine.update", side_effect=ZeroDivisionError):
        for _ in range(4):
            with pytest.raises(ZeroDivisionError):
                train("tiny_vit", settings(shapes, tmp_path))
    with pytest.raises(UserError, match="restarted 4 times at step 0"):
        train("tiny_vit", settings(shapes, tmp_path))


def test_a_short_run_that_ends_in_nan_fails(shapes, tmp_path):
    settings = small("tiny_vit", shapes / "folders", tmp_path, "train.steps=4", "optim.lr=1e30", "optim.warmup=0")
    with pytest.raises(UserError, match="last step .* not finite"):
        train("tiny_vit", settings)
    assert not events(tmp_path, "finished") and not list(tmp_path.glob("checkpoints/step-*"))
