"""Transfer evaluations that a run's checkpoints are due for, each done once, by a job that training never waits for.

A checkpoint's manifest says what is due, a numbered claim says that a job has been started, and results.json says
that it is done. So anyone may call `start_due` at any time.
"""

import fcntl
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from swinvit import checkpoints
from swinvit.console import say, warn
from swinvit.errors import UserError
from swinvit.files import read_json, remove, write_json
from swinvit.jobs import slurm
from swinvit.processes import ArrayTask, StopSignals, birth_of
from swinvit.recipe.loading import validate
from swinvit.recipe.schema import Recipe
from swinvit.train.run_folder import RunFolder, pending_transfers, transfer_folder, without_credentials
from swinvit.transfer.options import FROZEN, Options, options_from

MAX_ATTEMPTS = 2
CLAIM_SECONDS = 600  # how long a claim may stay empty while its job is being submitted
RATES_IN_A_GRID = 4


def _recipe(checkpoint: Path) -> Recipe:
    # Redacted again, so that no command written into a checkpoint can ever run.
    return validate(without_credentials(checkpoints.read_manifest(checkpoint)["recipe"]), str(checkpoint))


def _options(recipe: Recipe) -> Options:
    return options_from(recipe.transfer.options, "transfer.options")


def task_specs(recipe: Recipe) -> list[str]:
    return [f"{name}={path}" for name, path in recipe.transfer.tasks.items()]


def check_tasks(recipe: Recipe) -> None:
    """So that a mistake is found before the run, and not by a job five epochs into it."""
    _options(recipe)
    if recipe.transfer.tasks:
        from swinvit.transfer.tasks import open_task, parse_all

        for parsed in parse_all(task_specs(recipe)):
            open_task(*parsed)


def _is_live(claim: Path) -> bool:
    if not claim.stat().st_size:
        return time.time() - claim.stat().st_mtime < CLAIM_SECONDS
    facts = read_json(claim)
    if "jobs" in facts:
        return slurm.is_queued(facts["jobs"][-1])
    return "pid" in facts and (
        facts["host"] != socket.gethostname() or birth_of(facts["pid"]) == facts["born"] is not None
    )


def _launch(run: Path, checkpoint: Path, group: str, on_slurm: bool, parent: str | None) -> dict[str, Any]:
    step, recipe = checkpoints.step_of(checkpoint), _recipe(checkpoint)
    arguments, logs = ["transfer-job", str(run.absolute()), str(step), group], transfer_folder(run, step, "logs")
    cwd = Path(RunFolder(run).events("started")[-1]["cwd"])  # the recipe's relative paths start there
    if on_slurm:
        steps = [slurm.Step(arguments, on_gpus=True)]
        if group != "frozen":
            options, tasks = _options(recipe), len(recipe.transfer.tasks)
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


def start_due(run: Path, on_slurm: bool, retry: bool = False, parent: str | None = None) -> dict[str, list[str]]:
    """Starts what is due and neither done nor under way. After two failures that takes `retry`.

    On Slurm the jobs go where the running job `parent` is, if one is given.
    """
    report: dict[str, list[str]] = {"started": [], "running": [], "failed": []}
    for checkpoint in checkpoints.list_checkpoints(run):
        try:
            groups = dict.fromkeys(map(_group, pending_transfers(run, checkpoint)))
        except UserError:
            continue  # pruned just now, or damaged
        for group in groups:
            folder = transfer_folder(run, checkpoints.step_of(checkpoint), "claims")
            name, attempts = f"{checkpoint.name} {group}", len(list(folder.glob(f"{group}-*")))
            if attempts and _is_live(folder / f"{group}-{attempts}"):
                report["running"].append(name)
            elif not checkpoint.exists() or group not in map(_group, pending_transfers(run, checkpoint)):
                continue  # it finished while we looked
            elif attempts >= MAX_ATTEMPTS and not retry:
                report["failed"].append(name)
            else:
                folder.mkdir(parents=True, exist_ok=True)
                claim = folder / f"{group}-{attempts + 1}"
                try:
                    claim.touch(exist_ok=False)
                except FileExistsError:
                    report["running"].append(name)
                    continue
                try:
                    write_json(claim, _launch(run, checkpoint, group, on_slurm, parent))
                except (UserError, OSError):
                    claim.unlink()
                    raise
                report["started"].append(name)
    return report


def start_from_training(run: Path) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    try:
        for name in start_due(run, on_slurm=job is not None, parent=job)["started"]:
            say(f"Started a transfer job: {name}")
    except (UserError, OSError) as error:
        warn(f"{error} Training goes on and keeps the checkpoint; `swinvit transfer-due {run}` evaluates it.")


def _to_tensorboard(run: Path, step: int, protocol: str, entries: list[dict[str, Any]]) -> None:
    """One file with a fixed name, so that a second attempt replaces it and readers meet the steps in order."""
    from torch.utils.tensorboard import SummaryWriter

    (board := run / "tensorboard" / "transfer").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=run, prefix=".") as scratch:
        with SummaryWriter(scratch) as writer:
            for entry in entries:
                writer.add_scalar(
                    f"transfer/{entry['task']}/{protocol} {entry['setting']}".strip(), entry["mean"], step
                )
        next(Path(scratch).iterdir()).replace(board / f"events.out.tfevents.{step:010d}.{protocol}")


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
    from swinvit.report.page import write_report
    from swinvit.transfer.protocols import Transfer

    recipe, step = _recipe(checkpoint), checkpoints.step_of(checkpoint)
    features = transfer_folder(run, step, "features")
    options = _options(recipe).model_copy(update={"features": features})
    for protocol in [due for due in pending_transfers(run, checkpoint) if _group(due) == group]:
        transfer = Transfer(str(checkpoint), task_specs(recipe), transfer_folder(run, step, protocol), options, signals)
        if stage:
            return transfer.run_share(protocol, stage, task)
        results = transfer.run([protocol])
        if transfer.ranks.leads:
            _to_tensorboard(run, step, protocol, results["results"])
        transfer.write(results)
    if os.environ.get("RANK", "0") == "0":
        if group == "frozen":
            remove(features)
        write_report([run], run / "report.html")
    return None
