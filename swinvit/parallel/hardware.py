"""What a run is running on: recorded, and checked in a few seconds before it begins."""

import platform
import socket
import statistics
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist

from swinvit.console import say, warn
from swinvit.data.corpus import Corpus
from swinvit.parallel.layout import DTYPES
from swinvit.parallel.ranks import Ranks
from swinvit.processes import usable_cores

STRAGGLER = 0.7  # of the median rate
READ_STRAGGLER = STRAGGLER / 3  # since one read is a noisy sample
TIMED_REPEATS = 4
# The work that is timed: enough to reach the full rate, and little enough to take a moment.
GPU_MATRIX_SIDE = 4096
CPU_MATRIX_SIDE = 384
GPU_ALL_REDUCE_VALUES = 1 << 24
CPU_ALL_REDUCE_VALUES = 1 << 19
RATES = {"matrix_tflops": "matrix rate", "all_reduce_gb_s": "all-reduce rate", "read_mb_s": "read rate"}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def _commit() -> str | None:
    """Returns the commit of the checkout that swinvit runs from, if it runs from one."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


def software() -> dict[str, str | None]:
    facts = {"python": platform.python_version(), "cuda": torch.version.cuda, "commit": _commit()}
    for package in ("swinvit", "torch", "accelerate", "deepspeed", "triton", "numpy", "pillow", "simplejpeg"):
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts


def shadowing_cudnn() -> Path | None:
    """Returns the folder of a cuDNN library that this process has loaded in place of the one installed with torch."""
    wheels = [wheel for wheel in distributions() if (wheel.name or "").startswith("nvidia-cudnn-cu")]
    own = {Path(str(wheel.locate_file("nvidia/cudnn/lib"))).resolve() for wheel in wheels}
    if not own:
        return None  # torch was built against the system's
    with suppress(RuntimeError):  # it refuses an older one, but only after loading it
        torch.backends.cudnn.version()
    loaded = [Path(region.path) for region in psutil.Process().memory_maps()]
    own_files = {library.resolve() for folder in own for library in folder.glob("libcudnn*")}
    for path in loaded:
        if path.name.startswith("libcudnn") and path not in own_files:
            return path.parent
    return None


def cudnn_warnings(ranks: Ranks, hosts: list[str]) -> list[str]:
    found = ranks.gather(shadowing_cudnn() if ranks.device.type == "cuda" else None)
    first_hosts = {}
    for folder, host in reversed(list(zip(found, hosts))):  # so that each folder ends up with its first host
        if folder:
            first_hosts[folder] = host
    return [
        f"Preflight {host}: the cuDNN in {folder} is loaded in place of torch's own, which can halve attention's "
        "speed. Unload its module, or take that folder out of LD_LIBRARY_PATH."
        for folder, host in first_hosts.items()
    ]


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(TIMED_REPEATS):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _ring_pairs(nodes: list[int]) -> list[tuple[int, int]]:
    """Returns neighbours in a ring of each node's first rank, or of all ranks on one node. `nodes` is by rank."""
    first_ranks = [nodes.index(node) for node in range(max(nodes) + 1)]
    all_ranks = list(range(len(nodes)))
    ring = first_ranks if len(first_ranks) > 1 else all_ranks
    if len(ring) == 2:
        return [(ring[0], ring[1])]
    return list(zip(ring, ring[1:] + ring[:1]))


def _all_reduce_rate(ranks: Ranks, nodes: list[int]) -> float | None:
    """Returns the GB/s of the faster of this rank's two links. A slow node has two slow links, its neighbours one."""
    if ranks.world == 1:
        return None
    pairs = _ring_pairs(nodes)
    count = GPU_ALL_REDUCE_VALUES if ranks.device.type == "cuda" else CPU_ALL_REDUCE_VALUES
    values = torch.zeros(count, device=ranks.device)
    rates = []
    for pair in pairs[::2] + pairs[1::2]:  # in two rounds of disjoint pairs
        group = dist.new_group(sorted(pair))
        if ranks.rank in pair:
            seconds = best_seconds(partial(dist.all_reduce, values, group=group), ranks.device)
            rates.append(values.nbytes / seconds / 1e9)
            dist.destroy_process_group(group)
    return max(rates, default=None)


def _read_mb_s(corpus: Corpus, share: range, step: int) -> float:
    first_lane = corpus.order.lanes_over(share).start
    rows = next(corpus.order.windows(first_lane, step))
    began = time.perf_counter()
    size = sum(len(image.data) for image in corpus.mixture.read(np.asarray(rows)))
    return size / (time.perf_counter() - began) / 1e6


def _matrix_tflops(device: torch.device, precision: str) -> float:
    side = GPU_MATRIX_SIDE if device.type == "cuda" else CPU_MATRIX_SIDE
    matrix = torch.ones(side, side, device=device, dtype=DTYPES[precision])
    flop = 2 * side**3
    return flop / best_seconds(lambda: matrix @ matrix, device) / 1e12


def _lowest(of_each_rank: list[dict[str, float | None]]) -> dict[str, float | None]:
    lowest = {}
    for key in of_each_rank[0]:
        values = [rates[key] for rates in of_each_rank]
        lowest[key] = min((value for value in values if value is not None), default=None)
    return lowest


def preflight(corpus: Corpus, ranks: Ranks, precision: str, share: range, step: int) -> list[dict[str, Any]]:
    """Returns each node's rates, which are its slowest rank's."""
    hosts = ranks.gather(socket.gethostname())
    node_names = list(dict.fromkeys(hosts))
    own = {
        "read_mb_s": _read_mb_s(corpus, share, step),
        "matrix_tflops": _matrix_tflops(ranks.device, precision),
        "all_reduce_gb_s": _all_reduce_rate(ranks, [node_names.index(host) for host in hosts]),
        "cores_per_rank": usable_cores() / ranks.sharing_cores,
    }
    everyone = ranks.gather(own)
    nodes = []
    for name in node_names:
        here = [rates for rates, host in zip(everyone, hosts) if host == name]
        lowest = _lowest(here)
        nodes.append({"host": name, "ranks": len(here), "device": device_name(ranks.device), **lowest})
        shown = [f"{key} {value:.3g}" for key, value in lowest.items() if value is not None]
        say(f"Preflight {name}: {', '.join(shown)}")
    for warning in [*stragglers(nodes), *cudnn_warnings(ranks, hosts)]:
        warn(warning)
    return nodes


def stragglers(nodes: list[dict[str, Any]]) -> list[str]:
    found = []
    for key, label in RATES.items():
        rates = {node["host"]: node[key] for node in nodes if node[key] is not None}
        if not rates:
            continue
        median = statistics.median_high(rates.values())
        least_share = READ_STRAGGLER if key == "read_mb_s" else STRAGGLER
        for host, rate in rates.items():
            if rate < median * least_share:
                found.append(f"Straggler: {host} has a {label} of {rate / median:.0%} of the median.")
    return found
