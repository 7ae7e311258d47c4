"""The environment of a child that is no part of this job's ranks."""

import os

# How the names of environment variables begin that describe this process as a rank, or as a part of a job.
_OF_A_RANK = ("ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "SWINVIT_DEADLINE", "SWINVIT_STOPPED")
_OF_A_JOB = ("SLURM_", "_SLURM_", "SRUN_", "SWINVIT_IN_CONTAINER")
_RANK_NAMES = ("RANK", "WORLD_SIZE", "GROUP_RANK")
_JOB_NAMES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TMPDIR")
_HOW_TO_REACH_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


def _describes_this_process(name: str) -> bool:
    if name.startswith(_OF_A_RANK) or name in _RANK_NAMES:
        return True
    if "SLURM_JOB_ID" not in os.environ or name in _HOW_TO_REACH_SLURM:
        return False
    return name.startswith(_OF_A_JOB) or name in _JOB_NAMES


def own_environment() -> dict[str, str]:
    """Returns this process's environment, less what would make a child take itself for one of its ranks or steps."""
    return {name: value for name, value in os.environ.items() if not _describes_this_process(name)}
