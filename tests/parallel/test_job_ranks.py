"""What a process does as one rank of a job: its GPU, its exit status, and what it hands to the jobs that it submits."""

import json
import os
import subprocess
import sys

import pytest
from helpers import cli, events, small

from swinvit.environment import own_environment
from swinvit.jobs import slurm
from swinvit.processes import STOPPED_STATUS, free_port

# Each case lists, for each of two ranks, the UUIDs of the stand-in GPUs that it sees.
VISIBLE_GPUS = {
    "unbound": [["a", "b"], ["a", "b"]],
    "bound": [["a"], ["b"]],
    "too few": [["a"], ["a"]],
    "crossed": [["a", "b"], ["b", "a"]],
}
RANK = """
import contextlib, io, json, os, sys, types
import torch
import torch.distributed as dist
from swinvit.environment import own_environment
from swinvit.errors import Outage, UserError
from swinvit.parallel import ranks

rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
outcomes = {}

def fail():
    raise Outage("The storage is down.")

try:
    ranks.join().on_leader(fail)
except Outage as error:
    outcomes["outage"] = str(error)

for case, visible in json.loads(sys.argv[1]).items():
    gpus, current = visible[rank], []
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(gpus)
    torch.cuda.set_device = lambda device: current.append(getattr(device, "index", device))
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(uuid=gpus[device.index])
    os.environ["LOCAL_RANK"] = str(rank)
    ranks.join.cache_clear()
    try:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            device = ranks.join().device
        outcomes[case] = [str(device), current, os.environ["LOCAL_RANK"], "NCCL" in said.getvalue()]
    except UserError as error:
        outcomes[case] = str(error)
print(json.dumps(outcomes), flush=True)
dist.barrier()
os._exit(0)
"""


@pytest.fixture(scope="module")
def outcomes():
    """For each case, what each rank got: its device, torch's current device, LOCAL_RANK, and whether it warned."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "ACCELERATE_USE_CPU": ""}
    job["CUDA_VISIBLE_DEVICES"] = ""  # so that a machine with real GPUs runs the same test
    command = [sys.executable, "-c", RANK, json.dumps(VISIBLE_GPUS)]
    ranks = [subprocess.Popen(command, env=os.environ | job | {"RANK": rank}, stdout=subprocess.PIPE) for rank in "01"]
    try:
        seen = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    return {case: [own[case] for own in seen] for case in seen[0]}


def test_ranks_that_see_every_gpu_take_one_each(outcomes):
    assert outcomes["unbound"] == [["cuda:0", [0], "0", False], ["cuda:1", [1], "1", False]]


def test_ranks_that_are_bound_to_a_gpu_use_it_and_tell_their_libraries_so(outcomes):
    assert outcomes["bound"] == [["cuda:0", [0], "0", True], ["cuda:0", [0], "0", False]]


@pytest.mark.parametrize("case", ["too few", "crossed"])
def test_two_ranks_never_share_a_gpu(outcomes, case):
    assert all("Ranks 0 and 1 would share a GPU" in refusal for refusal in outcomes[case])


def test_every_rank_hears_of_the_leaders_outage(outcomes):
    assert outcomes["outage"] == ["The storage is down."] * 2


def test_a_deadline_before_stop_at_asks_for_another_start_and_stop_at_does_not(shapes, tmp_path):
    command = ["pretrain", "tiny_vit", *small("tiny_vit", shapes / "packed", tmp_path, "run.stop_at=3")]
    in_job = os.environ | {"SWINVIT_STOPPED_STATUS": str(STOPPED_STATUS)}
    cli(*command, env=in_job | {"SWINVIT_DEADLINE": "1"}, status=STOPPED_STATUS)
    cli(*command, env=in_job, status=0)
    stops = [(event["step"], event["reason"]) for event in events(tmp_path, "stopped")]
    assert stops == [(1, "the deadline"), (3, "run.stop_at")]


def test_a_submitted_job_is_told_how_to_reach_slurm_and_nothing_of_this_job(monkeypatch):
    kept = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SBATCH_ACCOUNT"]
    dropped = ["SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_EXPORT_ENV", "_SLURM_SPANK_OPTION_pyxis_container_image"]
    dropped += ["CUDA_VISIBLE_DEVICES", "RANK", "MASTER_PORT", "SWINVIT_DEADLINE"]
    for name in kept + dropped:
        monkeypatch.setenv(name, "1")
    assert [name for name in kept + dropped if name in own_environment()] == kept


def test_a_line_that_names_the_cluster_is_not_a_queued_job(tmp_path, monkeypatch):
    squeue = tmp_path / "squeue"
    squeue.write_text('#!/bin/sh\necho "CLUSTER: main"\nif [ "$3" = --jobs=7 ]; then echo "7_[0-3]"; fi\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert [slurm.is_queued(job) for job in ("7", "8")] == [True, False]
