"""The processes of a job, and the host-side messages between them."""

import os
import re
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.console import warn
from swinvit.errors import Outage, UserError
from swinvit.processes import die_with_parent, free_port, reuse_freed_memory, usable_cores

CPU = torch.device("cpu")
TIMEOUT = timedelta(hours=6)  # the watchdog ends a stuck job long before, and can say why


@dataclass(frozen=True)
class Circle:
    """Ranks that send to one another directly."""

    group: dist.ProcessGroup | None  # None for all ranks
    size: int
    place: int  # of this rank among them


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    world: int = 1
    device: torch.device = CPU
    host_group: dist.ProcessGroup | None = None  # gloo, so that agreeing on something never waits for the GPU
    saving_group: dist.ProcessGroup | None = None  # for the thread that writes checkpoints
    # This rank's node, and then the ranks at its place in every node. Where nodes are not alike, all ranks as one.
    circles: tuple[Circle, ...] = ()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def sharing_cores(self) -> int:
        """How many ranks divide `usable_cores()` between them. Slurm's own tasks each have theirs."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @property
    def node_size(self) -> int:
        """The number of ranks in each node, or 0 unless there are several nodes that are alike."""
        return self.circles[0].size if len(self.circles) > 1 else 0

    def gather[T](self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank. Another thread than the main one needs a group of its own."""
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value, group or self.host_group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place. The tensor is on this rank's device."""
        if self.world > 1:
            dist.all_reduce(tensor)
        return tensor

    def on_leader[T](self, work: Callable[[], T]) -> T:
        """Rank 0 does the work while the others wait. All get its result, its refusal or its outage."""
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome[0] = work()
            except (UserError, Outage) as error:
                outcome[0] = error
        if self.world > 1:
            dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], UserError | Outage):
            raise outcome[0]
        return outcome[0]

    def leader_first[T](self, work: Callable[[], T]) -> T:
        """Every rank does the work, the others once rank 0 has downloaded, converted or indexed what it needs."""
        own: list[T] = []
        self.on_leader(lambda: own.append(work()))
        return own[0] if own else work()


def _refuse_lone_process() -> None:
    """On a CPU, `accelerate launch --num_processes 2` starts one process and says nothing."""
    parent = psutil.Process().parent()
    if parent is None or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return
    # It does not pass the number on, so only its own command line tells.
    asked = re.search(r"--num[-_]processes[= ](\d+)", " ".join(parent.cmdline()))
    if asked and int(asked[1]) > 1:
        raise UserError(
            "accelerate started one process in place of the several asked for. Add --use_deepspeed or --multi_gpu, "
            "use a config from launch/, or run `swinvit pretrain --procs N`."
        )


def _start_group(device: torch.device) -> None:
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)


def _new_gloo_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    return group


def circles_for(hosts: list[str], rank: int) -> tuple[Circle, ...]:
    """`hosts` has that of each rank. All ranks must call this together."""
    world, size = len(hosts), hosts.count(hosts[0])
    nodes = [list(range(first, first + size)) for first in range(0, world, size)]
    are_alike = hosts == [host for host in dict.fromkeys(hosts) for _ in range(size)]
    if not are_alike or size in (1, world):
        return (Circle(None, world, rank),)
    node, _ = dist.new_subgroups_by_enumeration(nodes, TIMEOUT)
    across, _ = dist.new_subgroups_by_enumeration([list(places) for places in zip(*nodes)], TIMEOUT)
    assert isinstance(node, dist.ProcessGroup) and isinstance(across, dist.ProcessGroup)
    return Circle(node, size, rank % size), Circle(across, len(nodes), rank // size)


@contextmanager
def as_a_group(device: torch.device) -> Iterator[None]:
    """DeepSpeed needs a process group and a launcher's variables, even in a process that is on its own."""
    alone = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    missing = {} if "RANK" in os.environ else {name: str(value) for name, value in alone.items()}
    os.environ.update(missing)
    try:
        _start_group(device)
        yield
    finally:
        for name in missing:
            del os.environ[name]


def _choose_device() -> torch.device:
    if torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true"):
        # A rank that is bound to its own GPU, as by srun's --gpus-per-task=1, sees only that one, as number 0.
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        if "LOCAL_RANK" in os.environ:
            os.environ["LOCAL_RANK"] = str(index)  # accelerate and DeepSpeed take it for the device's number
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if "SLURM_JOB_ID" in os.environ and os.environ.get("CUDA_VISIBLE_DEVICES") and os.path.exists("/dev/nvidiactl"):
        raise UserError(
            f"This job has GPUs on {socket.gethostname()}, but torch cannot use them. Check its CUDA build."
        )
    return torch.device("cpu")


class _GpuUse(NamedTuple):
    host: str
    uuid: str  # a GPU's number differs between ranks that see different GPUs, and its UUID does not
    visible: int  # how many GPUs the rank sees


def _check_gpus(ranks: Ranks) -> None:
    """Refuses ranks that share a GPU, and warns of ranks that cannot see their neighbours' GPUs."""
    uuid = str(torch.cuda.get_device_properties(ranks.device).uuid)
    uses = ranks.gather(_GpuUse(socket.gethostname(), uuid, torch.cuda.device_count()))
    first_user: dict[tuple[str, str], int] = {}
    for rank, use in enumerate(uses):
        other = first_user.setdefault((use.host, use.uuid), rank)
        if other != rank:
            raise UserError(
                f"Ranks {other} and {rank} would share a GPU on {use.host}, which has too few GPUs for its ranks. "
                "Ask for more GPUs, or start fewer ranks with --procs or SWINVIT_RANKS_PER_NODE."
            )
    ranks_on = Counter(use.host for use in uses)
    if any(use.visible < ranks_on[use.host] for use in uses):
        warn(
            "Ranks cannot see the GPUs of the other ranks on their node, so NCCL may be slow or fail to connect them. "
            "Give srun --gpus-per-node, and neither --gpus-per-task nor --gpu-bind."
        )


@cache
def join() -> Ranks:
    """Joins the job that the launcher's environment describes, if any."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    device = _choose_device()
    if device.type == "cpu":
        reuse_freed_memory()
    if world == 1:
        _refuse_lone_process()
        return Ranks(device=device)
    _start_group(device)
    ranks = Ranks(dist.get_rank(), world, device, host_group=_new_gloo_group(), saving_group=_new_gloo_group())
    if device.type == "cuda":
        _check_gpus(ranks)  # over gloo, before NCCL first connects
        torch.set_num_threads(1)
    else:
        torch.set_num_threads(max(1, usable_cores() // ranks.sharing_cores))
    return replace(ranks, circles=circles_for(ranks.gather(socket.gethostname()), ranks.rank))
