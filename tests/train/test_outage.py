"""Whole runs on remote shards, through outages of a server on loopback."""

import os
import subprocess
import threading
import time

import pytest
from helpers import SWINVIT, call, cli, events, labelled, last_checkpoint, series, small, train, wait_for, write_tar
from shard_server import ShardServer

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.errors import OUTAGE_STATUS, Outage

pytestmark = pytest.mark.xdist_group("outage")
SHARDS, STEPS = 40, 50


def overrides(data, run, *more):
    """Short windows in two lanes, so that new shards are needed all the way through."""
    order = ["train.batch_size=8", f"train.steps={STEPS}", "data.lanes=2", "data.window_mb=0.01"]
    return small("tiny_vit", data, run, *order, f"data.cache_dir={run}-cache", *more)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outage")
    for number in range(SHARDS):
        write_tar(folder / "served" / f"s-{number:02d}.tar", labelled(range(12 * number, 12 * number + 12), classes=2))
    write_tar(folder / "served" / "val" / "v.tar", labelled(range(900, 910), classes=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield folder


@pytest.fixture(scope="module")
def unbroken(folder):
    train("tiny_vit", overrides(f"{folder}/served/s-*.tar", folder / "unbroken"))
    return series(folder / "unbroken")


def failing_midway(server):
    """The shards' address. The server answers 503 for those that the first steps do not need."""
    address = f"{server.url}/s-{{00..{SHARDS - 1}}}.tar"
    call("index", address)
    corpus = open_corpus(swinvit.load_recipe("tiny_vit", overrides(address, "unused")))
    early = {
        f"/s-{number:02d}.tar" for number in corpus.mixture.datasets[0].shard_of(corpus.order.batches(0, 25).ravel())
    }
    server.status, server.spares = 503, lambda method, path: method == "HEAD" or path in early
    server.requests.clear()
    return address


def has_refused(server):
    return any(not server.spares(request.method, request.target) for request in server.requests)


@pytest.fixture(scope="module")
def long_outage(folder):
    """It takes two real minutes, with the default patience, so it goes on while the other tests run."""

    def outage():
        wait_for(lambda: has_refused(server), 300)
        time.sleep(60)
        server.refuse()
        time.sleep(60)
        logged.append(len(series(folder / "long")))
        server.recover()

    with ShardServer(folder / "served") as server, open(folder / "long.log", "w") as log:
        arguments = overrides(failing_midway(server), folder / "long", "data.workers=2", "run.stall_minutes=1")
        process, logged = subprocess.Popen([*SWINVIT, "pretrain", "tiny_vit", *arguments], stderr=log), []
        threading.Thread(target=outage, daemon=True).start()
        yield process, logged
        process.kill()


@pytest.fixture
def server(folder, long_outage):
    with ShardServer(folder / "served") as server:
        yield server


@pytest.mark.parametrize(("procs", "workers"), [(1, 0), (2, 2)])
def test_past_its_patience_a_run_saves_and_exits_to_be_requeued(server, unbroken, tmp_path, procs, workers):
    more = [f"data.workers={workers}", "data.patience_minutes=0.03", "parallel.zero=1"]
    command = ["pretrain", "tiny_vit", *overrides(failing_midway(server), run := tmp_path / "run", *more)]
    failed = cli(*command, "--procs", procs, status=OUTAGE_STATUS)
    (stopped,) = events(run, "stopped")
    assert stopped["reason"] == "a storage outage" and "503" in failed.stderr and "Traceback" not in failed.stderr
    assert 0 < stopped["step"] == max(series(run)) == int(last_checkpoint(run).name[5:]) < STEPS
    server.recover()
    train("tiny_vit", [*command[2:], "parallel.zero=0"])
    assert series(run) == pytest.approx(unbroken, abs=1e-4)


@pytest.mark.parametrize("fault", ["errors", "silence"])
def test_a_signal_ends_the_wait_and_the_run_saves(server, tmp_path, fault):
    arguments = overrides(failing_midway(server), run := tmp_path / "run", "data.workers=2")
    with subprocess.Popen([*SWINVIT, "pretrain", "tiny_vit", *arguments]) as process:
        try:
            wait_for(lambda: has_refused(server) and (run / "metrics.jsonl").exists() and series(run), 240)
            if fault == "silence":
                server.stall_after, server.status = 10, None
            time.sleep(3)  # until it has used up what it had
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
    (stopped,) = events(run, "stopped")
    assert stopped["reason"] == "SIGTERM" and stopped["step"] == int(last_checkpoint(run).name[5:]) < STEPS


def test_an_outage_during_validation_saves_too_unless_it_is_the_final_one(
    server, folder, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", "7")  # however often it is requeued for an outage, it does not give up
    call("index", address := f"{server.url}/val/v.tar")
    server.status, server.spares = 503, lambda method, path: method == "HEAD"
    more = [f"data.val={address}", "data.patience_minutes=0", "train.steps=4", "run.val_every=3"]
    arguments = overrides(f"{folder}/served/s-*.tar", run := tmp_path / "run", *more)
    for _ in range(6):
        with pytest.raises(Outage):
            train("tiny_vit", arguments)
        assert os.listdir(run / "checkpoints") == ["step-000000003"]
    assert "Step 3 has no validation" in capsys.readouterr().err
    server.recover()
    assert train("tiny_vit", arguments) and series(run, "val_n") == {4: 10}


def test_a_run_outlasts_two_minutes_of_outage_with_the_same_losses(long_outage, unbroken, folder):
    process, logged = long_outage
    assert process.wait(400) == 0, (folder / "long.log").read_text()
    assert 0 < logged[0] < STEPS and len(events(folder / "long", "started")) == 1
    assert series(folder / "long") == unbroken
