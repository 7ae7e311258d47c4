"""Remote shards, against servers on loopback."""

import json
import os
import shlex

import numpy as np
import pytest
import torch
from helpers import call, labelled, small, train, write_tar
from readers import contents, recipe_for
from shard_server import ShardServer

import swinvit
from swinvit.data.remote import cache, download
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError
from swinvit.files import digest


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(download, "DOUBT_SECONDS", 0.05)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for number in range(4):
        write_tar(tmp_path / "served" / f"s-{number}.tar", labelled(range(12 * number, 12 * number + 12), classes=2))
    return tmp_path / "served"


@pytest.fixture
def server(shards):
    with ShardServer(shards) as server:
        yield server


def batches(address, *more):
    return list(swinvit.train_batches(recipe_for(address, "train.batch_size=8", "train.epochs=2", *more)))


def test_http_with_retries_and_one_download_a_shard(shards, server):
    address = f"{server.url}/s-{{0..3}}.tar"
    server.next_statuses.extend([503, 503])
    call("index", address)
    server.requests.clear()
    torch.testing.assert_close(batches(address, "data.workers=2"), batches(shards), atol=0, rtol=0)
    assert sorted(request.target for request in server.downloads) == [f"/s-{number}.tar" for number in range(4)]


def test_s3(shards, monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{moto.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in (variables | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(name, value)
    try:
        store = fsspec.filesystem("s3")
        store.mkdir("bucket")
        store.put(f"{shards}/*.tar", "bucket/")
        torch.testing.assert_close(
            batches("s3://bucket/s-{0..3}.tar", "data.workers=1"), batches(shards), atol=0, rtol=0
        )
    finally:
        moto.stop()


def test_a_pipe_that_fails_halfway_names_shard_and_offset(shards):
    assert contents(f"pipe:cat {shlex.quote(str(shards))}/s-{{0..3}}.tar") == contents(shards)
    for ending in ("", "; false"):
        with pytest.raises(UserError, match=r"s-1.tar.* offset \d+"):
            open_dataset(f"pipe:head -c 5000 {shlex.quote(str(shards))}/s-1.tar{ending}")


def test_a_command_in_a_data_file_never_runs(shards, tmp_path):
    command = f"pipe:touch {tmp_path}/ran"
    call("index", shards, "--out", tmp_path / "index")
    manifest = json.loads((tmp_path / "index" / "manifest.json").read_text())
    manifest["shards"][0]["address"] = command
    del manifest["checksum"]
    (tmp_path / "index" / "manifest.json").write_text(json.dumps(manifest | {"checksum": digest(manifest)}))
    for name in (command, f"s-0.tar::{command}"):
        (shards / "_info.json").write_text(json.dumps({"splits": {"train": {"filenames": [name]}}}))
        for address in (tmp_path / "index", shards):
            with pytest.raises(UserError, match=r"behind a command|does not exist"):
                contents(address)
    assert not (tmp_path / "ran").exists()


def test_credentials_stay_out_of_logs_and_run_folders(server, tmp_path, capsys):
    address = f"http://me:hunter2@{server.host}/s-{{0..3}}.tar?token=hunter2"
    call("index", address, "--out", tmp_path / "out" / "index")
    train(
        "tiny_vit",
        small("tiny_vit", address, tmp_path / "out" / "run", "train.steps=2", f"data.index={tmp_path}/out/index"),
    )
    with pytest.raises(UserError, match="s-9.tar") as refusal:
        open_dataset(address.replace("{0..3}", "9"))
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert "hunter2" not in capsys.readouterr().err + str(refusal.value) and b"hunter2" not in written


def test_staging_keeps_to_the_cap(shards, tmp_path):
    dataset, size = open_dataset(str(shards)), os.path.getsize(shards / "s-0.tar")
    reader = Reader(dataset, cache.ShardCache(tmp_path / "staged", int(2.5 * size), stage=True))
    assert reader.read(np.arange(48)) == Reader(dataset).read(np.arange(48))
    assert len(list((tmp_path / "staged").glob("*.shard"))) == 2
    with pytest.raises(UserError, match="more than data.cache_gb"):
        train(
            "tiny_vit",
            small("tiny_vit", shards, tmp_path / "run", "data.stage=true", f"data.cache_gb={2.5 * size / 1e9:.9f}"),
        )


def test_pack_fetches_remote_shards(shards, server, tmp_path):
    call("pack", f"http://{server.host}/s-{{0..3}}.tar", tmp_path / "out")
    assert sorted(contents(tmp_path / "out")) == sorted(contents(shards))
