"""Transfer evaluations that a run's checkpoints are due for, each done once, by a job that training never waits for.

`train/due.py` says what is due, a numbered claim says that a job has been started, and results.json says
that it is done. So anyone may call `start_due` at any time.
"""

import fcntl
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

from swinvit.console import say, warn
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.jobs import slurm
from swinvit.partials import remove, scratch_folder
from swinvit.processes import ArrayTask, StopSignals, birth_of
from swinvit.recipe.schema import Recipe, Transfer
from swinvit.runs import checkpoints
from swinvit.runs.due import Due, Versions, model_code_of, request_of, transfer_folder
from swinvit.runs.folder import RunFolder
from swinvit.transfer.options import FROZEN, Options, options_from

MAX_ATTEMPTS = 2
CLAIM_SECONDS = 600  # how long a claim may stay empty while its job is being submitted
RATES_IN_A_GRID = 4


def _options(transfer: Transfer) -> Options:
    return options_from(transfer.options, "transfer.options")


def task_specs(transfer: Transfer) -> list[str]:
    return [f"{name}={path}" for name, path in transfer.tasks.items()]


def _versions(transfer: Transfer) -> Versions:
    if not transfer.tasks:
        return {}
    from swinvit.transfer.results import data_of
    from swinvit.transfer.tasks import open_tasks

    return {task.name: data_of(task) for task in open_tasks(task_specs(transfer))}


def check_tasks(recipe: Recipe) -> Versions:
    """So that a mistake is found before the run, and not by a job five epochs into it. Returns the tasks' versions."""
    if recipe.transfer.tasks and recipe.model.name.startswith("__main__:"):
        raise UserError("An evaluation job cannot load a model from your script or notebook. Name it as file.py:Name.")
    _options(recipe.transfer)
    return _versions(recipe.transfer)


def _started_in(run: Path) -> Path:
    """Where the recipe's relative paths start."""
    return Path(RunFolder(run).events("started")[-1]["cwd"])


def current_versions(run: Path) -> Versions:
    """Those of the data that the run's tasks have now."""
    if not (saved := checkpoints.list_checkpoints(run)):
        return {}
    transfer = Due(run, saved[-1]).transfer
    with chdir(_started_in(run) if transfer.tasks else "."):
        return _versions(transfer)


def _is_live(claim: Path) -> bool:
    if not claim.stat().st_size:
        return time.time() - claim.stat().st_mtime < CLAIM_SECONDS
    facts = read_json(claim)
    if "jobs" in facts:
        return slurm.is_queued(facts["jobs"][-1])
    return "pid" in facts and (
        facts["host"] != socket.gethostname() or birth_of(facts["pid"]) == facts["born"] is not None
    )


def _launch(due: Due, group: str, on_slurm: bool, parent: str | None) -> dict[str, Any]:
    run, step, cwd = due.run, due.step, _started_in(due.run)
    arguments, logs = ["transfer-job", str(run.absolute()), str(step), group], transfer_folder(run, step, "logs")
    if on_slurm:
        steps = [slurm.Step(arguments, on_gpus=True)]
        if group != "frozen":
            options, tasks = _options(due.transfer), len(due.transfer.tasks)
            rates = len(options.lr) or (RATES_IN_A_GRID if group == "finetune" and options.rule == "vit" else 1)
            sizes = {"sweep": tasks * rates * (rates > 1), "final": tasks * (options.seeds or 1)}
            steps[:0] = [
                slurm.Step([*arguments, f"--stage={stage}"], True, size) for stage, size in sizes.items() if size
            ]
        return {"jobs": slurm.submit(steps, f"transfer-{step}", logs, cwd=cwd, parent=parent)}
    logs.mkdir(parents=True, exist_ok=True)
    with (logs / f"{group}.out").open("a") as log:
        # It shares the cores with training, which two sets of spinning OpenMP threads can slow twentyfold.
        variables = slurm.own_environment() | {"OMP_WAIT_POLICY": "PASSIVE"}
        command = [sys.executable, "-m", "swinvit", *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, cwd=cwd, start_new_session=True
        )
    return {"host": socket.gethostname(), "pid": process.pid, "born": birth_of(process.pid)}


def _group(protocol: str) -> str:
    """The protocols on frozen features share one job, and so one pass over the images."""
    return "frozen" if protocol in FROZEN else protocol


def _failed_attempts(due: Due, group: str, claims: list[Path]) -> int:
    """The jobs that were started for what is wanted now, and after the last that succeeded."""
    results = [due.results(protocol) for protocol in due.protocols if _group(protocol) == group]
    succeeded_at = max((path.stat().st_mtime for path in results if path.exists()), default=0)
    requests = [
        read_json(claim).get("request")
        for claim in claims
        if claim.stat().st_size and claim.stat().st_mtime > succeeded_at
    ]
    return sum(request in (None, request_of(due.transfer)) for request in requests)


def _start(due: Due, group: str, versions: Versions, retry: bool, launch: Callable[[], dict[str, Any]]) -> str | None:
    """Returns what has become of that job, unless it has just finished."""
    folder = transfer_folder(due.run, due.step, "claims")
    claims = [folder / f"{group}-{number + 1}" for number in range(len(list(folder.glob(f"{group}-*"))))]
    if claims and _is_live(claims[-1]):
        return "running"
    if not checkpoints.folder_for(due.run, due.step).exists() or group not in map(_group, due.pending(versions)):
        return None
    if _failed_attempts(due, group, claims) >= MAX_ATTEMPTS and not retry:
        return "failed"
    folder.mkdir(parents=True, exist_ok=True)
    claim = folder / f"{group}-{len(claims) + 1}"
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
        for group in dict.fromkeys(map(_group, due.pending(versions))):
            if state := _start(due, group, versions or {}, retry, partial(_launch, due, group, on_slurm, parent)):
                report[state].append(f"step-{due.step:09d} {group}")
    return report


def start_from_training(run: Path, versions: Versions | None = None) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    try:
        for name in start_due(run, on_slurm=job is not None, parent=job, versions=versions)["started"]:
            say(f"Started a transfer job: {name}")
    except (UserError, OSError) as error:
        warn(f"{error} Training goes on and keeps the checkpoint; `swinvit transfer-due {run}` evaluates it.")


def _to_tensorboard(run: Path, step: int, protocol: str, entries: list[dict[str, Any]]) -> None:
    """One file with a fixed name, so that a second attempt replaces it and readers meet the steps in order."""
    from torch.utils.tensorboard import SummaryWriter

    (board := run / "tensorboard" / "transfer").mkdir(parents=True, exist_ok=True)
    with scratch_folder(run) as scratch:
        with SummaryWriter(str(scratch)) as writer:
            for entry in entries:
                writer.add_scalar(
                    f"transfer/{entry['task']}/{protocol} {entry['setting']}".strip(), entry["mean"], step
                )
        next(scratch.iterdir()).replace(board / f"events.out.tfevents.{step:010d}.{protocol}")


def run_job(run: Path, step: int, group: str, stage: str | None, task: ArrayTask, signals: StopSignals | None) -> None:
    checkpoint = checkpoints.folder_for(run, step)
    with open(Path(tempfile.gettempdir()) / f"swinvit-transfer-{os.getuid()}.lock", "a") as turn:
        if "SLURM_JOB_ID" not in os.environ:
            fcntl.flock(turn, fcntl.LOCK_EX)  # one at a time beside training
        if checkpoint.exists():
            _evaluate(run, checkpoint, group, stage, task, signals)


def _evaluate(
    run: Path, checkpoint: Path, group: str, stage: str | None, task: ArrayTask, signals: StopSignals | None
) -> None:
    from swinvit.parallel.ranks import join
    from swinvit.report.page import write_report
    from swinvit.transfer import protocols

    due = Due(run, checkpoint)
    features = transfer_folder(run, due.step, "features")
    options = _options(due.transfer).model_copy(update={"features": features, "model": model_code_of(run)})
    pending = join().on_leader(lambda: due.pending(_versions(due.transfer)))
    for protocol in [protocol for protocol in pending if _group(protocol) == group]:
        specs, out = task_specs(due.transfer), due.results(protocol).parent
        transfer = protocols.Transfer(str(checkpoint), specs, out, options, signals, request_of(due.transfer))
        if stage:
            return transfer.run_share(protocol, stage, task)
        results = transfer.run([protocol])
        if transfer.ranks.leads:
            _to_tensorboard(run, due.step, protocol, results["results"])
        transfer.write(results)
    if join().leads:
        if group == "frozen":
            remove(features)
        write_report([run], run / "report.html")
    return None
