"""Running those of a pipeline's stages that are not done, here or as Slurm jobs."""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from swinvit.console import say
from swinvit.data.remote.addresses import redact
from swinvit.files import read_json, write_json
from swinvit.jobs import slurm
from swinvit.jobs.ledger import VERSION, Ledger
from swinvit.jobs.pipeline import PipelineStage
from swinvit.processes import STOPPED_STATUS, die_with_parent, forward_stop_signals


def _shown(stage: PipelineStage) -> str:
    return shlex.join(["swinvit", *map(redact, stage.command.words)])


def _run_in_a_child(stage: PipelineStage) -> int:
    command = [sys.executable, "-m", "swinvit", *stage.command.words]
    variables = os.environ | {"SWINVIT_STOPPED_STATUS": str(STOPPED_STATUS)}
    process = subprocess.Popen(command, env=variables, preexec_fn=die_with_parent)
    forward_stop_signals([process])
    return process.wait()


def run_here(out: Path, stages: Sequence[PipelineStage], dry_run: bool) -> int:
    """Returns the exit status of the first stage that does not finish."""
    ledger = Ledger(out)
    redone: set[str] = set()
    for stage in stages:
        # A dry run changes no input, so the ledger cannot tell what an earlier stage would outdate.
        would_be_outdated = dry_run and not redone.isdisjoint(stage.after)
        if not would_be_outdated and ledger.is_done(stage):
            say(f"[{stage.name}] done")
            continue
        say(f"[{stage.name}] {_shown(stage)}")
        redone.add(stage.name)
        if dry_run:
            continue
        ledger.begin(stage)
        status = _run_in_a_child(stage)
        if status == STOPPED_STATUS:
            return 0
        if status != 0:
            return max(1, status)  # it is negative after a signal
        ledger.finish(stage)
    return 0


def _queued_job(record: Path) -> str | None:
    """Returns the job that was last submitted for a stage, if it is still pending or running."""
    if not record.exists():
        return None
    job = read_json(record, VERSION)["job"]
    return job if slurm.is_queued(job) else None


def _submit(out: Path, stage: PipelineStage, after: list[str]) -> str:
    """Submits a stage's jobs, each through `swinvit run-stage`, and returns the number of the last."""
    words = stage.command.words
    # The command travels in the job's arguments, so that no credentials are written to the pipeline's folder.
    wrapper = ["run-stage", str(out), stage.name, str(len(words)), "--"]
    submissions = [
        replace(submission, arguments=[*wrapper, *submission.arguments], options=stage.sbatch)
        for submission in slurm.in_stages(words, stage.parts)
    ]
    return slurm.submit(submissions, stage.name, out / "logs", after)[-1]


def run_on_slurm(out: Path, stages: Sequence[PipelineStage], dry_run: bool) -> None:
    ledger = Ledger(out)
    jobs: dict[str, str] = {}  # of the stages that have yet to finish, by name
    for stage in stages:
        after = [jobs[name] for name in stage.after if name in jobs]
        record = ledger.path(stage, "job")
        queued = _queued_job(record)
        if queued is not None:
            say(f"[{stage.name}] already queued as job {queued}")
            jobs[stage.name] = queued
        elif not after and ledger.is_done(stage):
            say(f"[{stage.name}] done")
        elif dry_run:
            say(f"[{stage.name}] {_shown(stage)}")
            jobs[stage.name] = stage.name
        else:
            if not after:
                ledger.begin(stage)
            job = _submit(out, stage, after)
            jobs[stage.name] = job
            write_json(record, {"version": VERSION, "job": job})
            say(f"[{stage.name}] job {job}: {_shown(stage)}")
