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

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
STRAGGLER = 0.7  # of the median rate
RATES = {"matrix_tflops": "matrix rate", "all_reduce_gb_s": "all-reduce rate", "read_mb_s": "read rate"}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def peak_tflops(name: str) -> float | None:
    return next((peak for known, peak in PEAK_TFLOPS.items() if known in name), None)


def software() -> dict[str, Any]:
    facts: dict[str, Any] = {"python": platform.python_version(), "cuda": torch.version.cuda, "commit": None}
    for package in ("swinvit", "torch", "accelerate", "deepspeed", "triton", "numpy", "pillow", "simplejpeg"):
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    if ((checkout := Path(__file__).parents[2]) / ".git").exists():
        with suppress(OSError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
            facts["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    return facts


def shadowing_cudnn() -> Path | None:
    """The folder of a cuDNN library that this process has loaded in place of the one that was installed with torch."""
    wheels = [wheel for wheel in distributions() if (wheel.name or "").startswith("nvidia-cudnn-cu")]
    own = {Path(str(wheel.locate_file("nvidia/cudnn/lib"))).resolve() for wheel in wheels}
    if not own:
        return None  # torch was built against the system's
    with suppress(RuntimeError):  # it refuses an older one, but only after loading it
        torch.backends.cudnn.version()
    loaded = [Path(region.path) for region in psutil.Process().memory_maps()]
    own_files = {library.resolve() for folder in own for library in folder.glob("libcudnn*")}
    return next((path.parent for path in loaded if path.name.startswith("libcudnn") and path not in own_files), None)


def cudnn_warnings(ranks: Ranks, hosts: list[str]) -> list[str]:
    found = ranks.gather(shadowing_cudnn() if ranks.device.type == "cuda" else None)
    first_hosts = {folder: host for folder, host in reversed(list(zip(found, hosts))) if folder}
    return [
        f"Preflight {host}: the cuDNN in {folder} is loaded in place of torch's own, which can halve attention's "
        "speed. Unload its module, or take that folder out of LD_LIBRARY_PATH."
        for folder, host in first_hosts.items()
    ]


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _all_reduce_rate(ranks: Ranks, nodes: list[int]) -> float | None:
    """With a partner on the next node and one on the last. A slow node has two slow links, its neighbours one."""
    if ranks.world == 1:
        return None
    count = max(nodes) + 1
    leaders = [nodes.index(node) for node in range(count)] if count > 1 else list(range(ranks.world))
    pairs = [(a, b) for a, b in zip(leaders, leaders[1:] + leaders[:1])][: len(leaders) if len(leaders) > 2 else 1]
    values, rates = torch.zeros(1 << (24 if ranks.device.type == "cuda" else 19), device=ranks.device), []
    for pair in pairs[::2] + pairs[1::2]:  # in two rounds of disjoint pairs
        group = dist.new_group(sorted(pair))
        if ranks.rank in pair:
            seconds = best_seconds(partial(dist.all_reduce, values, group=group), ranks.device)
            rates.append(values.nbytes / seconds / 1e9)
            dist.destroy_process_group(group)
    return max(rates, default=None)


def preflight(corpus: Corpus, ranks: Ranks, precision: str, share: range, step: int) -> list[dict[str, Any]]:
    """Each node's rates, which are its slowest rank's."""
    device, hosts = ranks.device, ranks.gather(socket.gethostname())
    names = list(dict.fromkeys(hosts))
    side = 4096 if device.type == "cuda" else 384
    matrix = torch.ones(side, side, device=device, dtype=DTYPES[precision])
    rows = next(corpus.order.windows(corpus.order.lanes_over(share).start, step))
    began = time.perf_counter()
    size = sum(map(len, corpus.mixture.read(np.asarray(rows))))
    own: dict[str, Any] = {
        "read_mb_s": size / (time.perf_counter() - began) / 1e6,
        "matrix_tflops": 2 * side**3 / best_seconds(lambda: matrix @ matrix, device) / 1e12,
        "all_reduce_gb_s": _all_reduce_rate(ranks, [names.index(host) for host in hosts]),
        "cores_per_rank": usable_cores() / ranks.sharing_cores,
    }
    everyone, nodes = ranks.gather(own), []
    for name in names:
        here = [facts for facts, host in zip(everyone, hosts) if host == name]
        lowest = {key: min((facts[key] for facts in here if facts[key] is not None), default=None) for key in own}
        nodes.append({"host": name, "ranks": len(here), "device": device_name(device), **lowest})
        say(
            f"Preflight {name}: "
            + ", ".join(f"{key} {value:.3g}" for key, value in lowest.items() if value is not None)
        )
    for warning in [*stragglers(nodes), *cudnn_warnings(ranks, hosts)]:
        warn(warning)
    return nodes


def stragglers(nodes: list[dict[str, Any]]) -> list[str]:
    found = []
    for key, label in RATES.items():
        rates = {node["host"]: node[key] for node in nodes if node[key] is not None}
        usual = statistics.median_high(rates.values()) if rates else 0
        limit = usual * (STRAGGLER if key != "read_mb_s" else STRAGGLER / 3)  # one read is a noisy sample
        found += [
            f"Straggler: {host} has a {label} of {rate / usual:.0%} of the median."
            for host, rate in rates.items()
            if rate < limit
        ]
    return found
