"""Full and read-only disks, on real mounts, and killed workers."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import ROOT, SWINVIT, call, labelled, unavailable, wait_for, write_images, write_tar
from readers import shard_bytes
from shard_server import ShardServer

from swinvit import processes
from swinvit.disks import explain
from swinvit.errors import RunFailure, UserError
from swinvit.partials import atomic

RUN = ROOT / "tests" / "stored" / "v1" / "run"


class Disk:
    """A tmpfs in a mount namespace of its own, which ends with the process that holds it."""

    def __init__(self, path, holder):
        self.path = path
        self.inside = ["nsenter", "--mount", f"--target={holder.pid}", "--"]
        self.from_outside = path.parents[-1] / f"proc/{holder.pid}/root{path}"

    def remount(self, options):
        subprocess.run([*self.inside, "mount", "-o", f"remount,{options}", self.path], check=True)

    def run(self, *arguments, program=SWINVIT, **variables):
        """A variable that is None is unset."""
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        command = [*self.inside, *program, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)


@pytest.fixture
def disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    script = 'mount -t tmpfs -o size=4k tmpfs "$0" && echo mounted && read _'
    with subprocess.Popen(
        ["unshare", "--mount", "sh", "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not holder.stdout.readline():
            unavailable("needs the right to mount")
        yield Disk(path, holder)


def assert_explained(result, place, *words):
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    [message] = [line for line in result.stderr.splitlines() if line.startswith("Error: Cannot")]
    assert message.startswith(f"Error: Cannot write {place}") and ".partial" not in message
    assert all(word in message for word in words), message


def finished_files(disk):
    """Stored features and shards, with their times. A shard is finished once its part of the index is written."""
    out = disk.from_outside / "out"
    parts = [f"train-{int(part.name[6:]):05d}.tar" for part in out.glob(".packing/*/*/train-*")]
    paths = [*(out / name for name in parts), *disk.from_outside.rglob("*.npz")]
    return {(path, path.stat().st_mtime_ns) for path in paths}


def fails_until_there_is_room(disk, arguments, sizes_kb):
    """Returns what could not be written. The last size has to be enough."""
    places = []
    for size in sizes_kb:
        disk.remount(f"size={size}k")
        before = finished_files(disk)
        result = disk.run(*arguments)
        assert all(path.stat().st_mtime_ns == time for path, time in before)
        if result.returncode == 0:
            return places
        assert_explained(result, disk.path, "No space left on device", "Make room")
        places.append(re.search(r"Cannot write (\S+):", result.stderr)[1])
    raise AssertionError(result.stderr)


def test_pack_explains_a_full_disk_at_every_step_and_loses_nothing(disk, tmp_path):
    source = write_tar(tmp_path / "in.tar.gz", labelled(range(100)))
    call("pack", source, tmp_path / "plain", "--holdout", 2)
    arguments = ["pack", source, disk.path / "out", "--holdout", 2]
    places = fails_until_there_is_room(disk, arguments, [100, *range(480, 1300, 80), 4000])
    assert places[0].endswith("in.tar.gz") and any("train-" in place for place in places)
    assert shard_bytes(disk.from_outside / "out") == shard_bytes(tmp_path / "plain")


def test_an_index_that_does_not_fit_is_no_bus_error(disk, tmp_path):
    source = write_tar(tmp_path / "s-0.tar", [(f"{number:080}.jpg", b"x") for number in range(2000)])
    arguments = ["index", source, "--out", disk.path / "index"]
    # The scan's part takes 240 kB, and the index, which is written through memory maps, nearly as much again.
    assert fails_until_there_is_room(disk, arguments, [320, 1000]) == [str(disk.path / "index")]


def test_dedup_on_a_full_disk(disk, tmp_path):
    images = write_images(tmp_path / "images", 1, 2)  # so few that NumPy's own write would report nothing
    disk.run("sh", "-c", f"echo full > {disk.path}/filler", program=[])
    places = fails_until_there_is_room(
        disk, ["dedup", images, "--within", "--out", disk.path / "out"], [4, 12, 16, 4000]
    )
    assert any(place.endswith(".npy") for place in places)


def test_export_on_a_full_disk(disk):
    arguments = ["export", RUN, disk.path / "out", "--backbone"]
    assert fails_until_there_is_room(disk, arguments, [8, 4000]) == [str(disk.path / "out")]


def test_transfer_on_a_full_disk_with_a_rank_that_only_sees_the_other_leave(disk, tmp_path):
    for split in ("train", "test"):
        write_images(tmp_path / "task" / split, 2, 60, seed=len(split) * 100)
    arguments = ["transfer", RUN, "--task", f"toy={tmp_path}/task", "--protocol", "knn", "--out", disk.path / "out"]
    assert fails_until_there_is_room(disk, [*arguments, "--procs", 2], [4, 4000])


def test_a_full_temporary_folder_or_shard_cache_names_its_setting(disk, tmp_path):
    write_tar(tmp_path / "served" / "s.tar", labelled(range(20)))
    with ShardServer(tmp_path / "served") as server:
        address = f"{server.url}/s.tar"
        variables = {"TMPDIR": disk.path, "no_proxy": "127.0.0.1"}
        assert_explained(disk.run("index", address, **variables), disk.path, "set TMPDIR")
        assert len(server.downloads) == 1  # it is no outage
        assert disk.run("index", address, no_proxy="127.0.0.1").returncode == 0
        result = disk.run("dedup", address, "--within", "--out", tmp_path / "out", **variables)
        assert_explained(result, disk.path, "data.cache_dir", "data.cache_gb")


def home_on(disk):
    disk.remount("ro")
    unset = ["XDG_CACHE_HOME", "SWINVIT_CACHE", "HF_HOME", "HF_HUB_CACHE", "NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"]
    return dict.fromkeys(unset) | {"HOME": disk.path}


def test_a_read_only_home_names_the_variable_that_moves_the_cache(disk, tmp_path, hub):
    source, variables = write_tar(tmp_path / "s.tar", labelled(range(5))), home_on(disk)
    arguments = ["dedup", source, "--within", "--out", tmp_path / "out"]
    assert_explained(disk.run(*arguments, **variables), disk.path, "Read-only file system", "SWINVIT_CACHE")
    assert_explained(disk.run("pack", source, disk.path / "out"), disk.path, "choose another path")
    weights = hub("timm/resnet18.a1_in1k", ["config.json"])
    assert_explained(disk.run("export", weights, tmp_path / "export", **variables), disk.path, "HF_HOME")


def test_dedups_kernels_compile_where_nothing_can_be_cached(disk):
    disk.remount("size=8m")
    shutil.copytree(ROOT / "swinvit", disk.from_outside / "swinvit", ignore=shutil.ignore_patterns("__pycache__"))
    script = "import helpers, swinvit.dedup.scan as scan\n"
    script += "print(scan.stored.fingerprint.fingerprint(helpers.picture(0)).picture.any())"
    variables = home_on(disk) | {"PYTHONPATH": f"{disk.path}:{ROOT / 'tests' / 'support'}"}
    result = disk.run("-c", script, program=[sys.executable], **variables)
    assert result.stdout == "True\n" and result.stderr.count("NUMBA_CACHE_DIR") == 1, result.stderr


@pytest.mark.parametrize(
    ("statement", "variable"),
    [
        ("from triton.runtime.cache import FileCacheManager as Cache; Cache('key').put(bytes(9000), 'a')", "TRITON"),
        ("from swinvit.dedup.align import halved; import numpy; halved(numpy.zeros((4, 4), 'f'))", "NUMBA"),
    ],
)
def test_a_compilers_full_cache_is_named(disk, statement, variable):
    script = f"import swinvit.cli as cli; cli.app = lambda **_: exec({statement!r}); cli.main()"
    result = disk.run("-c", script, program=[sys.executable], **{f"{variable}_CACHE_DIR": disk.path})
    assert_explained(result, disk.path, f"{variable}_CACHE_DIR")


@pytest.mark.parametrize(
    "error", [OSError(errno.EDQUOT, "Disk quota exceeded"), OSError("9000 requested and 4096 written")]
)
def test_a_quota_and_numpys_short_write_are_full_disks(tmp_path, error):
    with pytest.raises(OSError) as raised, atomic(tmp_path / "file"):
        raise error
    assert re.match(f"Cannot write {tmp_path}/file: .* Make room", str(explain(raised.value)))
    assert explain(OSError(errno.EIO, "Input/output error")) is None


@pytest.fixture
def two_workers(monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 2)


@pytest.mark.parametrize(("number", "words"), [(signal.SIGKILL, "lack of memory"), (signal.SIGBUS, "bus error")])
def test_a_killed_worker_is_explained(two_workers, number, words):
    def work(item):
        if item == 3:
            signal.signal(signal.SIGBUS, signal.SIG_DFL)  # pytest would print a traceback
            os.kill(os.getpid(), number)
        return np.zeros(item)

    with pytest.raises(RunFailure, match=f"Writing shards: a worker.*{words}.*same command continues"):
        list(processes.parallel_map(work, range(20), "Writing shards"))


def test_a_failure_does_not_wait_for_the_other_workers_and_they_clean_up(two_workers, tmp_path):
    def work(item):
        if item == 0:
            wait_for(lambda: list(tmp_path.iterdir()))
            raise UserError("the first failed")
        with atomic(tmp_path / str(item)) as partial:
            partial.touch()
            time.sleep(30)

    with pytest.raises(UserError, match="the first failed"):
        list(processes.parallel_map(work, range(4), "Working"))
    assert list(tmp_path.iterdir()) == []
