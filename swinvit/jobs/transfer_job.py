"""`swinvit transfer-job`: the job that scheduled.py starts, to evaluate one checkpoint with one group of protocols.

torch is imported late, so that a job that waits for its turn takes little memory.
"""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Any

from swinvit.jobs.scheduled import FROZEN_GROUP, group_of, options_of, task_specs, versions_of
from swinvit.partials import remove, scratch_folder
from swinvit.processes import ArrayTask, StopSignals
from swinvit.runs import checkpoints
from swinvit.runs.due import Due, model_code_of, request_of, setting_of, transfer_folder


def _to_tensorboard(run: Path, step: int, protocol: str, entries: list[dict[str, Any]]) -> None:
    """Writes one file with a fixed name, so that a second attempt replaces it and readers meet the steps in order."""
    from torch.utils.tensorboard import SummaryWriter

    board = run / "tensorboard" / "transfer"
    board.mkdir(parents=True, exist_ok=True)
    with scratch_folder(run) as scratch:
        with SummaryWriter(str(scratch)) as writer:
            for entry in entries:
                tag = f"transfer/{entry['task']}/{protocol} {setting_of(entry)}".strip()
                writer.add_scalar(tag, entry["mean"], step)
        written = next(scratch.iterdir())
        written.replace(board / f"events.out.tfevents.{step:010d}.{protocol}")


def _evaluate(
    run: Path, checkpoint: Path, group: str, stage: str | None, task: ArrayTask, signals: StopSignals | None
) -> None:
    from swinvit.parallel.ranks import join
    from swinvit.report.page import write_report
    from swinvit.transfer.protocols import Transfer

    due = Due(run, checkpoint)
    features = transfer_folder(run, due.step, "features")
    options = options_of(due.transfer).model_copy(update={"features": features, "model": model_code_of(run)})
    pending = join().on_leader(lambda: due.pending(versions_of(due.transfer)))
    for protocol in pending:
        if group_of(protocol) != group:
            continue
        out = due.results(protocol).parent
        transfer = Transfer(str(checkpoint), task_specs(due.transfer), out, options, signals, request_of(due.transfer))
        if stage:
            transfer.run_share(protocol, stage, task)
            return
        results = transfer.run([protocol])
        if transfer.ranks.leads:
            _to_tensorboard(run, due.step, protocol, results["results"])
        transfer.write(results)
    if join().leads:
        if group == FROZEN_GROUP:
            remove(features)
        write_report([run], run / "report.html")


def run_job(run: Path, step: int, group: str, stage: str | None, task: ArrayTask, signals: StopSignals | None) -> None:
    checkpoint = checkpoints.folder_for(run, step)
    lock_path = Path(tempfile.gettempdir()) / f"swinvit-transfer-{os.getuid()}.lock"
    with open(lock_path, "a") as turn:
        if "SLURM_JOB_ID" not in os.environ:
            fcntl.flock(turn, fcntl.LOCK_EX)  # one at a time beside training
        if checkpoint.exists():
            _evaluate(run, checkpoint, group, stage, task, signals)
