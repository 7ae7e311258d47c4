"""Running the parts on all ranks within their time, so that a case that fails or hangs hides no other.

These processes never compute on a GPU. Each has a child that does, and they agree on when to replace their children.
"""

import os
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from swinvit.check.case_process import CaseProcess, log_of
from swinvit.check.parts import PARTS
from swinvit.check.results import Outcome, Results, failure, new_folder
from swinvit.check.setting import GPU, write_data
from swinvit.console import say
from swinvit.errors import RunFailure, UserError, nearest
from swinvit.parallel.hardware import device_name, software
from swinvit.parallel.ranks import Ranks
from swinvit.partials import remove
from swinvit.processes import free_port, usable_cores

PART_SECONDS = 470  # so that a part ends within 8 minutes
RESERVED_SECONDS = 25  # for each case that is still to come, so that one that hangs cannot take their time
POLL_SECONDS = 0.2
PATIENCE = timedelta(minutes=5)  # for the other supervisors


def _join_supervisors() -> Ranks:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Ranks()
    try:
        dist.init_process_group("gloo", timeout=PATIENCE)
    except RuntimeError as error:
        raise RunFailure(
            f"The ranks cannot reach one another: {str(error).splitlines()[0]} "
            "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network that joins the nodes."
        ) from None
    return Ranks(dist.get_rank(), dist.get_world_size())


def _describe_machine(ranks: Ranks) -> dict[str, object]:
    own = {"host": socket.gethostname(), "device": device_name(torch.device("cuda" if GPU else "cpu"))}
    network = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "GLOO_"))}
    return {"ranks": ranks.gather(own | {"cores": usable_cores()}), "software": software(), "network": network}


def _await_case(child: CaseProcess, title: str, seconds: float, ranks: Ranks) -> Outcome:
    """Returns rank 0's outcome once all ranks have passed, or the first failure of any."""
    deadline = time.monotonic() + seconds
    own = None
    while True:
        own = own or child.poll(title, POLL_SECONDS)
        if own is None and time.monotonic() > deadline:
            own = failure(f"It had not ended after {seconds:.0f} s.", log_of(child.folder, child.part, title))
        everyone = ranks.gather((own, socket.gethostname()))
        for rank, (outcome, host) in enumerate(everyone):
            if outcome and outcome.error:
                where = f"On rank {rank} ({host}): " if ranks.world > 1 else ""
                return replace(outcome, error=where + outcome.error)
        passed = [outcome for outcome, _ in everyone if outcome]
        if len(passed) == ranks.world:
            return passed[0]


def _run_part(part: str, folder: Path, ranks: Ranks, results: Results | None) -> None:
    titles = ranks.on_leader(lambda: list(PARTS[part]()))
    ends_at = time.monotonic() + PART_SECONDS
    child = None
    try:
        for number, title in enumerate(titles):
            began = time.monotonic()
            if child is None:
                child = CaseProcess(folder, part, titles[number:], ranks.on_leader(free_port), GPU)
            seconds = _time_for_a_case(ends_at - began, cases_after=len(titles) - number - 1)
            outcome = _await_case(child, title, seconds, ranks)
            if results:
                results.add(f"{part}: {title}", outcome, round(time.monotonic() - began, 1))
            if outcome.error:
                child.kill()
                child = None
    finally:
        if child:
            child.kill()


def _time_for_a_case(seconds_left: float, cases_after: int) -> float:
    """Returns most of what is left, since a model's first case compiles for all, and at least an equal share."""
    return max(seconds_left / (cases_after + 1), seconds_left - RESERVED_SECONDS * cases_after)


def check_names(parts: Sequence[str]) -> None:
    for part in parts:
        if part not in PARTS:
            timed = "The timed parts, such as steps, run in a clone with `make gpu-check PARTS=steps`."
            raise UserError(f"gpu-check has no part {part}. {nearest(part, PARTS)} {timed}")


def run_check(parts: Sequence[str], out: Path) -> bool:
    """Returns whether every case passed. No `parts` means all."""
    ranks = _join_supervisors()
    folder = ranks.on_leader(lambda: new_folder(out))
    machine = _describe_machine(ranks)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that the generated data is deleted
    results = Results(folder, machine, GPU) if ranks.leads else None
    try:
        ranks.on_leader(lambda: write_data(folder / "work", ranks.world))
        if not all(ranks.gather((folder / "work").exists())):
            raise UserError(f"Not every node sees {folder}. Give --out a folder on the shared disk.")
        for part in PARTS:
            if part in parts or not parts:
                _run_part(part, folder, ranks, results)
    except KeyboardInterrupt:
        say(f"The check was interrupted. The cases that had ended are in {folder / 'results.json'}")
        raise
    finally:
        if ranks.leads:
            remove(folder / "work")
    return ranks.on_leader(lambda: results is not None and results.conclude())
