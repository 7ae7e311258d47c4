"""Submitting swinvit commands through slurm/job.sh, as argument lists that no shell ever reads."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from swinvit.errors import UserError
from swinvit.files import shipped

MAX_ARRAY = 1000  # Slurm's default limit is 1,001
_OF_THE_PARENT = (
    "SLURM_",
    "SRUN_",
    "ACCELERATE_",
    "TORCHELASTIC_",
    "MASTER_",
    "LOCAL_",
    "SWINVIT_DEADLINE",
    "SWINVIT_STOPPED",
)


@dataclass(frozen=True)
class Step:
    """A command. With `parts` it is an array, and each task gets `--part I/N`."""

    arguments: Sequence[str]
    on_gpus: bool = False
    parts: int = 0
    options: Sequence[str] = ()  # for sbatch


def own_environment() -> dict[str, str]:
    """This process's, less what would make a child take itself for one of its ranks or steps."""
    inherited = {
        "RANK",
        "WORLD_SIZE",
        "GROUP_RANK",
        *(("CUDA_VISIBLE_DEVICES", "TMPDIR") if "SLURM_JOB_ID" in os.environ else ()),
    }
    return {
        name: value
        for name, value in os.environ.items()
        if name == "SLURM_CONF" or not (name.startswith(_OF_THE_PARENT) or name in inherited)
    }


def _call(command: Sequence[str | Path], cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, env=own_environment(), cwd=cwd, timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"Cannot run {command[0]}: {error}. Use a machine that has Slurm's commands.") from None


def scripts() -> Path:
    """The folder whose site.sh counts: the one that this job came from, else ./slurm, else the shipped one."""
    folder = os.environ.get("SWINVIT_SLURM_DIR") or ("slurm" if Path("slurm/job.sh").exists() else shipped("slurm"))
    return Path(folder).absolute()


def submit(
    steps: Sequence[Step], name: str, logs: Path, after: Sequence[str] = (), cwd: Path | None = None
) -> list[str]:
    """Each step waits for the one before it. Returns their job numbers."""
    logs.mkdir(parents=True, exist_ok=True)
    jobs: list[str] = []
    for step in steps:
        log = str(logs.absolute()).replace("%", "%%") + ("/%A_%a.out" if step.parts else "/%j.out")
        options = [f"--job-name={name}", f"--output={log}", *step.options]
        if step.parts:
            options.append(f"--array=0-{min(step.parts, MAX_ARRAY) - 1}")
        if waits := jobs[-1:] or after:
            options += [f"--dependency=afterok:{':'.join(waits)}", "--kill-on-invalid-dep=yes"]
        result = _call(
            ["bash", scripts() / "submit.sh", "gpu" if step.on_gpus else "cpu", *options, "--", *step.arguments], cwd
        )
        if result.returncode:
            raise UserError(f"sbatch refused {name}: {result.stderr.strip()} Check {scripts() / 'site.sh'}.")
        jobs.append(result.stdout.strip().partition(";")[0])
    return jobs


def is_queued(job: str) -> bool:
    """Pending or running. This asks squeue, since not every site has sacct."""
    result = _call(["squeue", "--noheader", "--format=%i", f"--jobs={job}"])
    if result.returncode and "Invalid job id" not in result.stderr:
        raise UserError(f"squeue failed: {result.stderr.strip()} Try again.")
    return bool(result.stdout.strip())


def in_stages(arguments: Sequence[str], parts: int) -> list[Step]:
    """A command as arrays of `parts` tasks, followed by the command itself, which finds little left to do."""
    stages = {"pack": ["scan", "merge", "hash", "write"], "transfer": ["sweep", "final"], "index": [""], "dedup": [""]}
    on_gpus = arguments[0] in ("pretrain", "transfer", "evaluate")
    if parts and arguments[0] not in stages:
        raise UserError(f"{arguments[0]} cannot run as an array. Those that can: {', '.join(stages)}.")
    arrays = [
        Step([*arguments, f"--stage={stage}"] if stage else arguments, on_gpus, 1 if stage == "merge" else parts)
        for stage in (stages[arguments[0]] if parts else [])
    ]
    return [*arrays, Step(arguments, on_gpus)]
