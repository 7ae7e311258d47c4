"""Fetching through outages, against servers on loopback. Pauses and limits are scaled down."""

import os
import random
import shlex
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate
from unittest import mock

import aiohttp
import psutil
import pytest
from helpers import cli, labelled, wait_for, write_tar
from shard_server import ShardServer

from swinvit.data.dataset import Shard
from swinvit.data.remote import download as downloading
from swinvit.data.remote import transports
from swinvit.data.remote.cache import ShardCache
from swinvit.data.remote.download import download
from swinvit.errors import Outage, UserError
from swinvit.recipe.schema import Data

DATA = random.Random(0).randbytes(40_000)
BRIEFLY = 0.005  # minutes


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(downloading, "FIRST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(downloading, "LONGEST_PAUSE_SECONDS", 0.04)
    monkeypatch.setattr(downloading, "DOUBT_SECONDS", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "s.tar").write_bytes(DATA)
    with ShardServer(tmp_path / "served") as server:
        yield server


@pytest.fixture
def fetch(server, tmp_path):
    def fetch(address=f"{server.url}/s.tar", size=None, patience_minutes=1):
        download(address, tmp_path / "copy", size, patience_minutes)
        return (tmp_path / "copy").read_bytes()

    return fetch


@contextmanager
def once(condition, action):
    """Does `action` from another thread, as soon as `condition` holds."""
    thread = threading.Thread(target=lambda: (wait_for(condition), action()), daemon=True)
    thread.start()
    yield
    thread.join()


def ranges(server):
    return [request.headers["Range"] for request in server.requests]


def test_a_busy_server_is_waited_for_and_the_log_says_so_once(server, fetch, capsys):
    server.next_statuses.extend([503, 429, 500, 502, 504, 408] * 2)
    assert fetch() == DATA
    warning, recovery = capsys.readouterr().err.splitlines()
    assert "s.tar (HTTP 503 Service Unavailable). Waiting up to" in warning and "is back" in recovery


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, fetch, as_date):
    server.next_statuses.append(429)
    not_before = time.time() + 1
    server.retry_after = formatdate(not_before + 1, usegmt=True) if as_date else 1
    assert fetch() == DATA and time.time() >= not_before


def test_a_server_that_asks_for_more_than_the_patience_is_not_asked_again(server, fetch):
    server.status, server.retry_after = 503, 3600
    with pytest.raises(Outage, match="s.tar.*503"):
        fetch(patience_minutes=BRIEFLY)
    assert len(server.requests) == 1


def test_refused_connections(server, fetch, capsys):
    server.refuse()
    with pytest.raises(Outage, match="Connection refused"):
        fetch(patience_minutes=BRIEFLY)
    capsys.readouterr()
    with once(lambda: "Waiting" in capsys.readouterr().err, server.recover):
        assert fetch() == DATA


@pytest.mark.parametrize(("status", "remedy"), [(401, "credentials"), (403, "credentials"), (404, "address")])
def test_a_final_answer_is_not_asked_for_twice(server, fetch, status, remedy):
    server.status = status
    with pytest.raises(UserError, match=f"s.tar.*HTTP {status}.*Check the {remedy}"):
        fetch()
    assert len(server.requests) == 1


def test_a_shard_of_another_size_is_final(server, fetch):
    with pytest.raises(UserError, match="40,000 bytes where the index expects 512"):
        fetch(size=512)
    assert len(server.requests) == 1


def test_an_unknown_host_is_an_outage_only_if_the_address_has_worked(fetch, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(UserError, match="host's name is not known"):
        fetch("http://mistyped.invalid/s.tar")
    with pytest.raises(Outage):
        fetch("http://mistyped.invalid/s.tar", len(DATA), BRIEFLY)


@pytest.mark.parametrize("fault", ["cut_after", "stall_after"])
def test_a_broken_download_continues_where_it_stopped(server, fetch, monkeypatch, fault):
    monkeypatch.setattr(transports, "STALL_SECONDS", 0.3)
    setattr(server, fault, 15_000)
    assert fetch(size=len(DATA)) == DATA
    assert {"bytes=15000-", "bytes=30000-"} <= set(ranges(server))


@pytest.mark.parametrize("lacks", ["ranges", "etags"])
def test_it_starts_again_where_continuing_is_impossible_or_unsafe(server, fetch, lacks):
    setattr(server, lacks, False)
    server.cut_after = 15_000
    with pytest.raises(Outage):  # the same bytes over and over are no progress
        fetch(patience_minutes=BRIEFLY)
    server.requests.clear()
    with once(lambda: len(server.requests) > 1, server.recover):
        assert fetch() == DATA


@pytest.mark.parametrize("if_range", [True, False])
def test_two_versions_of_a_file_are_never_spliced(server, fetch, tmp_path, monkeypatch, if_range):
    def replace():
        (tmp_path / "new").write_bytes(DATA[::-1])
        (tmp_path / "new").replace(server.folder / "s.tar")
        server.recover()

    server.if_range, server.stall_after = if_range, 15_000
    append = mock.create_autospec(downloading._File.append, side_effect=downloading._File.append)
    monkeypatch.setattr(downloading._File, "append", append)
    with once(lambda: append.called, replace):
        assert fetch() == DATA[::-1]
    assert ranges(server)[1] == "bytes=15000-"


def test_a_slow_but_healthy_download_has_no_time_limit(server, fetch, monkeypatch):
    monkeypatch.setattr(aiohttp.client, "DEFAULT_TIMEOUT", aiohttp.ClientTimeout(total=0.2))  # 300 s, scaled
    monkeypatch.setattr(transports, "STALL_SECONDS", 1.5)
    server.seconds_per_kb = 0.05
    assert fetch(patience_minutes=0) == DATA and len(server.requests) == 1


def test_a_signed_url_is_sent_as_given_also_after_a_redirect(server, fetch):
    signed = "/%73.tar?Credential=a%2Fb%2f&Signature=x%3D%2B+~%7E:/"
    server.redirects = {"/moved": signed}
    assert fetch(server.url + signed) == fetch(f"{server.url}/moved") == DATA
    assert [request.target for request in server.requests] == [signed, "/moved", signed]


def test_spaces_and_other_alphabets_work_and_their_secrets_stay_hidden(server, fetch, capsys):
    (server.folder / "my é 100%.tar").write_bytes(DATA)
    server.redirects = {"/moved": "/my é 100%.tar".encode().decode("latin-1")}
    address = f"http://me:hunter2@{server.host}/my é 100%.tar?note=a b&token=hunter2"
    assert fetch(address) == fetch(f"{server.url}/moved") == DATA
    assert server.requests[0].headers["Authorization"] == "Basic bWU6aHVudGVyMg=="
    server.status = 503
    with pytest.raises(Outage) as outage:
        fetch(address, patience_minutes=BRIEFLY)
    assert "hunter2" not in str(outage.value) + capsys.readouterr().err


def test_a_mistyped_command_is_final_and_a_failing_one_is_waited_for(server, fetch, tmp_path):
    with pytest.raises(UserError, match="status 127"):
        fetch("pipe:no-such-command s.tar", len(DATA))
    with pytest.raises(UserError, match="No such file"):
        fetch(f"pipe:LC_ALL=C cat {tmp_path}/missing.tar", len(DATA))
    with pytest.raises(UserError, match="status 1"):  # no index says that it has ever worked
        fetch("pipe:false s.tar")
    for command in ("false s.tar", "false s.tar || true"):
        with pytest.raises(Outage):
            fetch(f"pipe:{command}", len(DATA), BRIEFLY)
    with pytest.raises(Outage, match="error: 503") as outage:
        fetch("pipe:echo 'hunter2: The requested URL returned error: 503' >&2; exit 22", None, BRIEFLY)
    assert "hunter2" not in str(outage.value)
    with pytest.raises(UserError, match="cut or has changed"):
        fetch(f"pipe:cat {server.folder}/s.tar", 512)
    marker = shlex.quote(str(tmp_path / "failed"))
    assert fetch(f"pipe:test -e {marker} && cat {server.folder}/s.tar || ! touch {marker}", len(DATA)) == DATA


def test_a_command_that_hangs_is_ended(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr(transports, "STALL_SECONDS", 0.1)
    with pytest.raises(Outage, match="nothing has come"):
        fetch(f"pipe:sleep 600 & echo $! > {tmp_path}/pid; wait", None, 0.02)
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 30)


def test_s3_outages_and_refusals(server, fetch, monkeypatch):
    import s3fs

    variables = {"AWS_ENDPOINT_URL": server.url, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
    for name, value in (variables | {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    monkeypatch.setattr(transports, "STORE_RANGE_BYTES", 3000)
    (server.folder / "bucket").symlink_to(server.folder)
    server.next_statuses.extend([503] * 6 + [None] * 9 + [500] * 4)  # at the start, and after the first 8 ranges
    assert fetch("s3://bucket/s.tar") == DATA and ranges(server).count("bytes=0-2999") == 1
    server.status = 403
    with pytest.raises(UserError, match="403.*credentials"):
        fetch("s3://bucket/s.tar")
    server.refuse()
    with pytest.raises(Outage):
        fetch("s3://bucket/s.tar", None, BRIEFLY)


def test_hf_addresses(hub, fetch):
    repo = hub("timm/resnet18.a1_in1k", ["config.json"]).removeprefix("hf:")
    assert b'"resnet18"' in fetch(f"hf://{repo}/config.json")
    with pytest.raises(UserError, match="Check the address"):
        fetch(f"hf://{repo}/missing.tar")


def test_those_who_queue_for_a_shard_share_one_wait(server, tmp_path, capsys):
    cache = ShardCache.of(Data(cache_dir=str(tmp_path / "cache"), patience_minutes=0.03))
    shard = Shard(f"{server.url}/s.tar", "s.tar", len(DATA))
    server.status, server.retry_after = 503, 3600  # so that one wait is one request
    with ThreadPoolExecutor(6) as pool:
        opened = [pool.submit(cache.open, shard) for _ in range(6)]
    assert all(isinstance(future.exception(), Outage) for future in opened)
    assert len(server.requests) == 1 and capsys.readouterr().err.count("WARNING") == 1
    server.recover()
    with os.fdopen(cache.open(shard), "rb") as file:
        assert file.read() == DATA


@pytest.mark.parametrize("fault", [{"status": 503, "retry_after": 500}, {"stall_after": 10}])
def test_waiting_threads_do_not_keep_a_process_alive(server, tmp_path, fault):
    script = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from swinvit.data.remote.cache import ShardCache
from swinvit.data.dataset import Shard

pool = ThreadPoolExecutor(2)
for _ in range(2):  # one fetches, and one queues
    pool.submit(ShardCache(Path(sys.argv[1]), 10**9).open, Shard(sys.argv[2], "s.tar", 40_000))
sys.stdin.read()
"""
    vars(server).update(fault)
    process = subprocess.Popen([sys.executable, "-c", script, tmp_path, f"{server.url}/s.tar"], stdin=subprocess.PIPE)
    try:
        wait_for(lambda: server.requests)
        process.communicate(timeout=50)
        assert process.returncode == 0
    finally:
        process.kill()


@pytest.mark.parametrize("command", ["index", "pack"])
def test_a_command_exits_with_69_after_an_outage_and_then_continues(server, tmp_path, command):
    for number in range(20):
        write_tar(server.folder / f"s-{number}.tar", labelled([number]))
    arguments = [command, f"{server.url}/s-{{0..19}}.tar", *(["--out"] if command == "index" else []), tmp_path / "out"]
    server.spares = lambda method, path: method == "HEAD" or path in ("/s-0.tar", "/s-1.tar", "/s-2.tar")
    server.status, server.retry_after = 429, 3600
    failed = cli(*arguments, "--patience-minutes", 0.02, status=69)
    assert "429" in failed.stderr and "Traceback" not in failed.stderr
    server.recover()
    server.requests.clear()
    cli(*arguments)
    assert len(server.downloads) == 17
