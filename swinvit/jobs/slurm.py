"""Submitting swinvit commands through slurm/job.sh, as argument lists that no shell ever reads."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from swinvit.environment import own_environment
from swinvit.errors import UserError
from swinvit.files import shipped

MAX_ARRAY = 1000  # Slurm's default limit is 1,001
CALL_SECONDS = 120
GPU_COMMANDS = ("pretrain", "transfer", "evaluate", "predict", "embed", "gpu-check")
# The values of --stage through which a command runs as arrays. None is a single array with no such option.
ARRAY_STAGES: dict[str, list[str | None]] = {
    "pack": ["scan", "merge", "hash", "write"],
    "transfer": ["sweep", "final"],
    "index": [None],
    "dedup": [None],
}


@dataclass(frozen=True)
class Submission:
    """One call of sbatch for a command. With `parts` it is an array, and each task gets `--part I/N`."""

    arguments: Sequence[str]
    on_gpus: bool = False
    parts: int = 0
    options: Sequence[str] = ()  # for sbatch


def _call(
    command: Sequence[str | Path], environment: dict[str, str], cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=CALL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"Cannot run {command[0]}: {error}. Use a machine that has Slurm's commands.") from None


def scripts() -> Path:
    """Returns the folder whose site.sh counts: the one that this job came from, else ./slurm, else the shipped one."""
    if of_this_job := os.environ.get("SWINVIT_SLURM_DIR"):
        return Path(of_this_job).absolute()
    if Path("slurm/job.sh").exists():
        return Path("slurm").absolute()
    return shipped("slurm").absolute()


def _sbatch_options(submission: Submission, name: str, logs: Path, after: Sequence[str]) -> list[str]:
    folder = str(logs.absolute()).replace("%", "%%")  # sbatch would read a % as one of its patterns
    log = "%A_%a.out" if submission.parts else "%j.out"
    options = [f"--job-name={name}", f"--output={folder}/{log}", *submission.options]
    if submission.parts:
        options.append(f"--array=0-{min(submission.parts, MAX_ARRAY) - 1}")
    if after:
        options += [f"--dependency=afterok:{':'.join(after)}", "--kill-on-invalid-dep=yes"]
    return options


def submit(
    submissions: Sequence[Submission],
    name: str,
    logs: Path,
    after: Sequence[str] = (),
    cwd: Path | None = None,
    parent: str | None = None,
) -> list[str]:
    """Submits jobs that each wait for the one before, and returns their numbers. The first waits for the jobs `after`.

    Jobs on GPUs take their partition, account and GPUs from the running job `parent`, if one is given.
    """
    logs.mkdir(parents=True, exist_ok=True)
    environment = own_environment()
    if parent:
        environment["SWINVIT_PARENT_JOB"] = parent
    jobs: list[str] = []
    for submission in submissions:
        kind = "gpu" if submission.on_gpus else "cpu"
        awaited = [jobs[-1]] if jobs else after
        options = _sbatch_options(submission, name, logs, awaited)
        result = _call(["bash", scripts() / "submit.sh", kind, *options, "--", *submission.arguments], environment, cwd)
        if result.returncode:
            settings = f"SWINVIT_{kind.upper()}_JOB and the settings beside it in {scripts() / 'site.sh'}"
            raise UserError(f"sbatch refused {name}: {result.stderr.strip()} Check {settings}.")
        jobs.append(result.stdout.strip().partition(";")[0])  # a cluster's name may follow the number
    return jobs


def is_queued(job: str) -> bool:
    """Returns whether the job is pending or running. This asks squeue, since not every site has sacct."""
    result = _call(["squeue", "--noheader", "--format=%i", f"--jobs={job}"], own_environment())
    if result.returncode and "Invalid job id" not in result.stderr:
        raise UserError(f"squeue failed: {result.stderr.strip()} Try again.")
    # Under SLURM_CLUSTERS there may also be a line that names each cluster.
    return any(line[:1].isdecimal() for line in result.stdout.splitlines())


def in_stages(arguments: Sequence[str], parts: int) -> list[Submission]:
    """Returns a command as arrays of `parts` tasks, followed by the command itself, which finds little left to do."""
    command = arguments[0]
    on_gpus = command in GPU_COMMANDS
    if not parts:
        return [Submission(arguments, on_gpus)]
    if command not in ARRAY_STAGES:
        raise UserError(f"{command} cannot run as an array. Those that can: {', '.join(ARRAY_STAGES)}.")
    arrays = []
    for stage in ARRAY_STAGES[command]:
        staged = [*arguments, f"--stage={stage}"] if stage else arguments
        tasks = 1 if stage == "merge" else parts
        arrays.append(Submission(staged, on_gpus, tasks))
    return [*arrays, Submission(arguments, on_gpus)]


def refuse_output_inside_container(output: Path | None) -> None:
    """A container's own disk may be writable, but other nodes cannot see it, and it is deleted when the job ends."""
    if output is None or "SWINVIT_IN_CONTAINER" not in os.environ:
        return
    path = output.expanduser().resolve()
    above = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    if mount is None or mount.mountpoint == "/" or mount.fstype == "tmpfs":
        raise UserError(
            f"{path} is inside this job's container, and would be lost with it. In site.sh, mount its disk: with "
            "--container-mounts in SWINVIT_SRUN_OPTIONS, or with --bind in SWINVIT_CONTAINER."
        )
