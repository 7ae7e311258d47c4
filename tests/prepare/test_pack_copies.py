"""Packing gzipped and remote tars: as an array, and when it is cut off again and again."""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from helpers import SWINVIT, call, labelled, picture, wait_for, write_tar
from readers import contents, shard_bytes
from shard_server import ShardServer

from swinvit.data.remote import resumable
from swinvit.data.shards import gunzip
from swinvit.data.shards.seekable import Copy, make_copy
from swinvit.data.sources.layouts.finding import find_source
from swinvit.errors import UserError
from swinvit.files import digest, write_json
from swinvit.prepare import pack
from swinvit.prepare.pack_plan import PackOptions
from swinvit.prepare.pack_receipt import Receipt, pack_output


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ShardServer(tmp_path / "in") as server:
        yield server


def write_outer(path, labels, each=6):
    """A tar of per-class tars, as ImageNet-21K ships."""
    members = []
    for label in labels:
        images = [(f"n{label:08d}_{i}.JPEG", picture(100 * label + i, label, (160, 160))) for i in range(each)]
        members.append((f"whole/n{label:08d}.tar", write_tar(path.with_name("inner"), images).read_bytes()))
    return write_tar(path, members)


def stage_arguments(stage, tasks):
    count = 1 if stage == "merge" else tasks
    return [["--stage", stage, "--part", f"{number}/{count}"] for number in reversed(range(count))]


@pytest.mark.parametrize(("kinds", "tasks"), [("g", 4), ("grpzp", 2), ("pgr", 7)])
def test_an_array_packs_any_mix_of_sources_like_one_process(server, tmp_path, kinds, tasks):
    """Sources are gzipped, remote, plain, or remote and zipped."""
    addresses = []
    for number, kind in enumerate(kinds):
        name = f"part{number}.tar" + (".gz" if kind in "gz" else "")
        path = write_outer(server.folder / name, range(3 * number, 3 * number + 3))
        addresses.append(f"{server.url}/{name}" if kind in "rz" else str(path))
    source = "::".join(addresses)
    call("pack", source, tmp_path / "plain", "--holdout", 1)
    server.requests.clear()
    for stage in pack.STAGES:
        for arguments in stage_arguments(stage, tasks):
            call("pack", source, tmp_path / "array", "--holdout", 1, *arguments)
        if stage == "scan":  # it leaves the merge nothing to scan
            assert len(list(tmp_path.glob("array/.packing/*/source/.parts/*"))) == 3 * len(kinds)
    call("pack", source, tmp_path / "array", "--holdout", 1)
    assert shard_bytes(tmp_path / "array") == shard_bytes(tmp_path / "plain")
    assert len(contents(tmp_path / "array")) == 15 * len(kinds)
    assert len(server.downloads) == kinds.count("r") + kinds.count("z")


def test_tasks_may_run_at_once_and_even_twice(tmp_path):
    source = write_outer(tmp_path / "whole.tar.gz", range(5))
    call("pack", source, tmp_path / "plain")
    command = [*SWINVIT, "pack", source, tmp_path / "array"]
    tasks = [subprocess.Popen([*command, *arguments]) for arguments in stage_arguments("scan", 2) * 2]
    assert [task.wait() for task in tasks] == [0] * 4
    call("pack", source, tmp_path / "array")
    assert shard_bytes(tmp_path / "array") == shard_bytes(tmp_path / "plain")


def test_of_different_requests_at_once_only_one_gets_the_folder(tmp_path):
    def claim(out, seed):
        start.wait()
        Receipt(pack_output(out), source, PackOptions(seed=seed))

    source = find_source(str(write_tar(tmp_path / "s.tar", labelled(range(2)))))
    start = threading.Barrier(8)
    for attempt in range(5):
        with ThreadPoolExecutor(8) as pool:
            claims = [pool.submit(claim, tmp_path / str(attempt), number % 2) for number in range(8)]
        assert [type(claim.exception()) for claim in claims].count(UserError) == 4


def repetitive(size, seed=0):
    """Compressible, so that blocks begin within bytes and refer back to earlier ones, with a part that is not."""
    generator = random.Random(seed)
    words = [generator.randbytes(generator.randrange(2, 12)) for _ in range(500)]
    return b"".join(generator.choices(words, k=size // 6))[:size] + generator.randbytes(size // 8)


def members(*parts):
    return b"".join(gzip.compress(part, mtime=0) for part in parts)


class Killed(BaseException):
    pass


@pytest.fixture
def cut_off(monkeypatch):
    """Runs make_copy for as long as two short stretches take, far too short to reach its old position again."""
    monkeypatch.setattr(gunzip, "STRETCH_BYTES", 1)
    monkeypatch.setattr(resumable, "SAVE_SECONDS", 0)
    inflate_stretch = gunzip._inflate_stretch

    def run(source, copy):
        allowed = [True, False]

        def limited(*arguments):
            point = inflate_stretch(*arguments)
            if not allowed.pop(0):
                raise Killed
            return point

        monkeypatch.setattr(gunzip, "_inflate_stretch", limited)
        try:
            make_copy(Copy(str(source), copy), 0)
        except Killed:
            return False
        return True

    return run


def runs_needed(cut_off, source, copy):
    return next(number for number in range(1, 200) if cut_off(source, copy))


def test_decompression_gets_there_however_often_it_is_cut_off(cut_off, tmp_path):
    parts = [repetitive(600_000), b"", b"x", repetitive(300_000, 1), bytes(3_000_000)]
    (tmp_path / "in.gz").write_bytes(members(*parts[:2]) + bytes(700) + members(*parts[2:]) + bytes(200_000))
    assert runs_needed(cut_off, tmp_path / "in.gz", tmp_path / "work" / "copy") > 10
    assert (tmp_path / "work" / "copy").read_bytes() == b"".join(parts)


@pytest.mark.parametrize("damage", ["flipped", "crc", "length", "cut", "no trailer", "junk"])
def test_damage_is_found_across_restarts_and_a_mended_file_then_works(cut_off, tmp_path, damage):
    data = repetitive(300_000)
    sound = gzip.compress(data, 0 if damage == "flipped" else 6)  # in a stored block only the CRC shows a flip
    damaged = bytearray({"cut": sound[:-5000], "no trailer": sound[:-8], "junk": sound + b"junk"}.get(damage, sound))
    if offset := {"flipped": 100, "crc": -6, "length": -2}.get(damage):
        damaged[offset] ^= 1
    source, copy = tmp_path / "in.gz", tmp_path / "work" / "copy"
    source.write_bytes(damaged)
    os.utime(source, (1, 1))
    with pytest.raises(UserError, match=r"in.gz, offset \d+.*Fetch it again"):
        runs_needed(cut_off, source, copy)
    source.write_bytes(sound)
    os.utime(source, (1, 1))  # as wget and rsync would
    runs_needed(cut_off, source, copy)
    assert copy.read_bytes() == data


def test_a_source_that_changes_midway_is_decompressed_afresh(cut_off, tmp_path, capsys):
    source, copy = tmp_path / "in.gz", tmp_path / "work" / "copy"
    source.write_bytes(members(repetitive(300_000)))
    assert not cut_off(source, copy)
    source.write_bytes(members(repetitive(310_000, 1)))
    runs_needed(cut_off, source, copy)
    assert copy.read_bytes() == repetitive(310_000, 1) and "has changed" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_pack_that_is_really_killed_keeps_what_it_decompressed(tmp_path, number):
    """The process is killed by the clock of its own work: as it begins its third stretch."""
    script = f"""
import itertools, os
from swinvit import cli
from swinvit.data.remote import resumable; from swinvit.data.shards import gunzip

def fatal(*arguments, calls=itertools.count(), inflate=gunzip._inflate_stretch):
    if next(calls) == 2:
        os.kill(os.getpid(), {int(number)})
    return inflate(*arguments)

gunzip._inflate_stretch, gunzip.STRETCH_BYTES, resumable.SAVE_SECONDS = fatal, 50_000, 0
cli.main()
"""
    source = write_outer(tmp_path / "whole.tar.gz", range(6), each=24)
    call("pack", source, tmp_path / "plain")
    command = [sys.executable, "-c", script, "pack", source, tmp_path / "killed"]
    statuses = []
    while 0 not in statuses and len(statuses) < 20:
        statuses.append(subprocess.run(command).returncode)
    assert statuses[:2] == [-number, -number] and statuses[-1] == 0
    assert shard_bytes(tmp_path / "killed") == shard_bytes(tmp_path / "plain")


def test_a_killed_download_is_continued(server, tmp_path):
    source = write_outer(server.folder / "whole.tar.gz", range(3))
    call("pack", source, tmp_path / "plain")
    server.stall_after = 5000
    process = subprocess.Popen([*SWINVIT, "pack", f"{server.url}/whole.tar.gz", tmp_path / "killed"])
    try:
        [bookmark] = wait_for(lambda: list((tmp_path / "killed").rglob("fetching.json")))
    finally:
        process.kill()
        process.wait()
    kept = json.loads(bookmark.read_text())["length"]
    server.recover()
    call("pack", f"{server.url}/whole.tar.gz", tmp_path / "killed")
    assert kept and [request.headers["Range"] for request in server.downloads] == [None, f"bytes={kept}-"]
    assert shard_bytes(tmp_path / "killed") == shard_bytes(tmp_path / "plain")


def test_what_the_first_release_left_unfinished_is_not_trusted(server, tmp_path):
    source = write_outer(server.folder / "whole.tar.gz", range(3))
    left = tmp_path / "out" / ".packing" / "sources" / "0"
    left.mkdir(parents=True)
    request = asdict(PackOptions()) | {"source": digest([f"{server.url}/whole.tar.gz"])}
    write_json(tmp_path / "out" / "pack.json", {"version": 1, "request": request})
    (left / "fetched").write_bytes(source.read_bytes()[:4000])
    partial = left / ".whole.tar.gz.0123abcd.partial"
    partial.write_bytes(zlib.decompress(source.read_bytes(), 31)[:4000])
    call("pack", f"{server.url}/whole.tar.gz", tmp_path / "out", "--stage", "merge")
    assert not partial.exists()  # it can be as large as the data
    call("pack", f"{server.url}/whole.tar.gz", tmp_path / "out")
    assert len(contents(tmp_path / "out")) == 18
