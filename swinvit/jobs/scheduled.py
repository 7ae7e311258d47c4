"""Transfer evaluations that a run's checkpoints are due for, each done once, by a job that training never waits for.

`runs/due.py` says what is due, a numbered claim says that a job has been started, and results.json says
that it is done. So anyone may call `start_due` at any time.
"""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Literal, TypedDict

from swinvit.console import say, warn
from swinvit.environment import own_environment
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.jobs import slurm
from swinvit.processes import birth_of
from swinvit.recipe.schema import Recipe, Transfer
from swinvit.runs import checkpoints
from swinvit.runs.due import Due, Versions, request_of, transfer_folder
from swinvit.runs.folder import RunFolder
from swinvit.transfer.names import RULES_WITH_A_GRID, rule_on
from swinvit.transfer.options import FROZEN, Options, options_from

MAX_ATTEMPTS = 2
CLAIM_SECONDS = 600  # how long a claim may stay empty while its job is being submitted
RATES_IN_A_GRID = 4  # that the vit rule chooses from. The other rules have one rate
FROZEN_GROUP = "frozen"


class _Claim(TypedDict, total=False):
    """What a claim's file says of its job, which is either on Slurm or a plain process."""

    jobs: list[str]  # Slurm's numbers, in the order in which they run
    host: str
    pid: int
    born: int | None
    request: str


def options_of(transfer: Transfer) -> Options:
    return options_from(transfer.options, "transfer.options")


def task_specs(transfer: Transfer) -> list[str]:
    return [f"{name}={path}" for name, path in transfer.tasks.items()]


def versions_of(transfer: Transfer) -> Versions:
    if not transfer.tasks:
        return {}
    from swinvit.transfer.results import data_of
    from swinvit.transfer.tasks import open_tasks

    return {task.name: data_of(task) for task in open_tasks(task_specs(transfer))}


def check_tasks(recipe: Recipe) -> Versions:
    """Finds a mistake before the run, and not in a job five epochs into it. Returns the tasks' versions."""
    if recipe.transfer.tasks and (recipe.model.name or "").startswith("__main__:"):
        raise UserError("An evaluation job cannot load a model from your script or notebook. Name it as file.py:Name.")
    unfollowed = options_of(recipe.transfer).unfollowed([*recipe.transfer.protocols, *recipe.transfer.final])
    if unfollowed and recipe.transfer.tasks:
        warn(f"transfer.options: {unfollowed}")  # a recipe may have inherited it
    return versions_of(recipe.transfer)


def _started_in(run: Path) -> Path:
    """Returns the folder where the recipe's relative paths start."""
    return Path(RunFolder(run).events("started")[-1]["cwd"])


def current_versions(run: Path) -> Versions:
    """Returns the versions of the data that the run's tasks have now."""
    if not (saved := checkpoints.list_checkpoints(run)):
        return {}
    transfer = Due(run, saved[-1]).transfer
    with chdir(_started_in(run) if transfer.tasks else "."):
        return versions_of(transfer)


def _is_live(path: Path) -> bool:
    if not path.stat().st_size:
        return time.time() - path.stat().st_mtime < CLAIM_SECONDS
    claim: _Claim = read_json(path)
    if "jobs" in claim:
        return slurm.is_queued(claim["jobs"][-1])
    if "pid" not in claim:
        return False
    if claim["host"] != socket.gethostname():
        return True  # a process on another machine cannot be looked at
    born = birth_of(claim["pid"])
    return born is not None and born == claim["born"]


def _finetuning_arrays(transfer: Transfer, group: str, arguments: list[str]) -> list[slurm.Submission]:
    """Returns an array with a task for each run that chooses a rate, and one with a task for each final run."""
    options = options_of(transfer)
    tasks = len(transfer.tasks)
    if options.lr:
        rates = len(options.lr)
    elif group == "finetune" and any(rule_on(name, options.rule) in RULES_WITH_A_GRID for name in transfer.tasks):
        rates = RATES_IN_A_GRID
    else:
        rates = 1
    runs = {"sweep": tasks * rates if rates > 1 else 0, "final": tasks * options.finetuning_seeds}
    arrays = []
    for stage, count in runs.items():
        if count:
            arrays.append(slurm.Submission([*arguments, f"--stage={stage}"], on_gpus=True, parts=count))
    return arrays


def _start_process(arguments: list[str], log_path: Path, cwd: Path) -> _Claim:
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a") as log:
        # It shares the cores with training, which two sets of spinning OpenMP threads can slow twentyfold.
        variables = own_environment() | {"OMP_WAIT_POLICY": "PASSIVE"}
        command = [sys.executable, "-m", "swinvit", *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=cwd, start_new_session=True
        )
    return _Claim(host=socket.gethostname(), pid=process.pid, born=birth_of(process.pid))


def _launch(due: Due, group: str, on_slurm: bool, parent: str | None) -> _Claim:
    cwd = _started_in(due.run)
    arguments = ["transfer-job", str(due.run.absolute()), str(due.step), group]
    logs = transfer_folder(due.run, due.step, "logs")
    if not on_slurm:
        return _start_process(arguments, logs / f"{group}.out", cwd)
    arrays = [] if group == FROZEN_GROUP else _finetuning_arrays(due.transfer, group, arguments)
    submissions = [*arrays, slurm.Submission(arguments, on_gpus=True)]
    return _Claim(jobs=slurm.submit(submissions, f"transfer-{due.step}", logs, cwd=cwd, parent=parent))


def group_of(protocol: str) -> str:
    """Returns the name of the protocol's job. Those on frozen features share one, and so one pass over the images."""
    return FROZEN_GROUP if protocol in FROZEN else protocol


def _pending_groups(due: Due, versions: Versions | None) -> list[str]:
    return list(dict.fromkeys(map(group_of, due.pending(versions))))


def _failed_attempts(due: Due, group: str, claims: list[Path]) -> int:
    """Counts the jobs that were started for what is wanted now, and after the last that succeeded."""
    results = [due.results(protocol) for protocol in due.protocols if group_of(protocol) == group]
    succeeded_at = max((path.stat().st_mtime for path in results if path.exists()), default=0)
    attempts = 0
    for claim in claims:
        is_recent = claim.stat().st_size > 0 and claim.stat().st_mtime > succeeded_at
        if is_recent and read_json(claim).get("request") in (None, request_of(due.transfer)):
            attempts += 1
    return attempts


def _start(
    due: Due, group: str, versions: Versions | None, retry: bool, launch: Callable[[], _Claim]
) -> Literal["started", "running", "failed"] | None:
    """Returns what has become of that job, or None if it has just finished."""
    folder = transfer_folder(due.run, due.step, "claims")
    count = len(list(folder.glob(f"{group}-*")))
    claims = [folder / f"{group}-{number}" for number in range(1, count + 1)]
    if claims and _is_live(claims[-1]):
        return "running"
    if not checkpoints.folder_for(due.run, due.step).exists() or group not in _pending_groups(due, versions):
        return None
    if _failed_attempts(due, group, claims) >= MAX_ATTEMPTS and not retry:
        return "failed"
    folder.mkdir(parents=True, exist_ok=True)
    claim = folder / f"{group}-{count + 1}"
    try:
        claim.touch(exist_ok=False)
    except FileExistsError:
        return "running"
    try:
        write_json(claim, launch() | {"request": request_of(due.transfer)})
    except (UserError, OSError):
        claim.unlink()
        raise
    return "started"


def all_due(run: Path) -> Iterator[Due]:
    for checkpoint in checkpoints.list_checkpoints(run):
        try:
            checkpoints.read_manifest(checkpoint)
        except UserError:
            continue  # pruned just now, or damaged
        yield Due(run, checkpoint)


def start_due(
    run: Path, on_slurm: bool, retry: bool = False, parent: str | None = None, versions: Versions | None = None
) -> dict[str, list[str]]:
    """Starts what is due and neither done nor under way. After two failures that takes `retry`.

    On Slurm the jobs go where the running job `parent` is, if one is given. Results on other `versions` of the tasks'
    data do not count as done.
    """
    report: dict[str, list[str]] = {"started": [], "running": [], "failed": []}
    for due in all_due(run):
        for group in _pending_groups(due, versions):
            launch = partial(_launch, due, group, on_slurm, parent)
            if state := _start(due, group, versions, retry, launch):
                report[state].append(f"step-{due.step:09d} {group}")
    return report


def start_from_training(run: Path, versions: Versions | None = None) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    try:
        report = start_due(run, on_slurm=job is not None, parent=job, versions=versions)
        for name in report["started"]:
            say(f"Started a transfer job: {name}")
    except (UserError, OSError) as error:
        warn(f"{error} Training goes on and keeps the checkpoint; `swinvit transfer-due {run}` evaluates it.")
