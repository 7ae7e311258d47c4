"""A user's copy of the Slurm scripts, with a probe in place of swinvit that tells what each rank sees."""

import json
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import ROOT, SWINVIT

PROBE = """#!{python}
import json, os, sys, time
seen = dict(os.environ, arguments=sys.argv[1:], cwd=os.getcwd())
print("PROBE", json.dumps({{name: value for name, value in seen.items() if name in {names}}}), flush=True)
rank = int(os.environ["RANK"])
sys.path.insert(0, {root!r})
{behaviour}
"""
REPORTED = [
    *("arguments", "cwd", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_CPUS_PER_TASK", "SLURMD_NODENAME", "SLURM_CLUSTERS", "FROM_USER"),
]


def write_probe(path, behaviour=""):
    """`behaviour` is Python that each rank runs after its report."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = PROBE.format(python=sys.executable, names=REPORTED, root=str(ROOT), behaviour=textwrap.dedent(behaviour))
    path.write_text(text)
    path.chmod(0o755)


class Site:
    """The probe lies in .venv beside the scripts, and no swinvit is on PATH, so that site.sh has to find it."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.probe = folder / ".venv" / "bin" / "swinvit"
        write_probe(self.probe)
        (self.probe.parent / "activate").write_text(f"export PATH={shlex.quote(str(self.probe.parent))}:$PATH\n")
        folders = [path for path in os.environ["PATH"].split(":") if not Path(path, "swinvit").exists()]
        self.variables = {"PATH": ":".join(folders)}

    def behave(self, behaviour):
        write_probe(self.probe, behaviour)

    def configure(self, *lines):
        """Puts lines at the top of site.sh."""
        path = self.folder / "slurm" / "site.sh"
        path.write_text("".join(f"{line}\n" for line in lines) + path.read_text())

    def uncomment(self, *names):
        """Turns on site.sh's own examples of these settings."""
        path = self.folder / "slurm" / "site.sh"
        text, count = re.subn(rf"^# ((export )?({'|'.join(names)})=)", r"\1", path.read_text(), flags=re.MULTILINE)
        assert count == len(names)
        path.write_text(text)

    def run(self, *command, cwd=None, **variables):
        """Runs a command in a shell that has sourced site.sh, as the docs say to."""
        shell = ["bash", "-c", 'source "$0" && "$@"', self.folder / "slurm" / "site.sh"]
        return self.cluster.run(*shell, *command, cwd=cwd or self.folder, **(self.variables | variables))

    def sbatch(self, *options, script="pretrain_vit_l.sh", arguments=(), **variables):
        path = self.folder / "slurm" / script
        return self.run("sbatch", "--parsable", "--nodes=2", *options, path, *arguments, **variables)

    def swinvit(self, *arguments, **variables):
        """Runs the real command."""
        return self.run(*SWINVIT, *arguments, **variables)

    def log(self, job):
        return Path(
            self.cluster.run("scontrol", "show", "job", job).partition("StdOut=")[2].splitlines()[0]
        ).read_text()

    def ranks(self, job):
        """What each rank of a job saw, once the job has succeeded."""
        assert self.cluster.outcome(job) == 0
        return reports_in(self.log(job))

    def reports(self):
        """What every rank of every job has seen so far."""
        return reports_in("".join(path.read_text() for path in self.folder.rglob("*.out")))


def reports_in(log):
    reports = [json.loads(text) for text in re.findall(r"^PROBE (.*)\n", log, re.MULTILINE)]
    return sorted(reports, key=lambda report: (int(report["SLURM_JOB_ID"]), int(report["RANK"])))


def placement(ranks):
    """Each rank's node, local rank, visible GPUs and cores."""
    return [
        (
            seen["SLURMD_NODENAME"],
            seen["LOCAL_RANK"],
            seen.get("CUDA_VISIBLE_DEVICES"),
            int(seen["SLURM_CPUS_PER_TASK"]),
        )
        for seen in ranks
    ]


def one_rank_a_gpu(cores=16, nodes=("n1", "n2")):
    """The placement in which each node has two ranks, and both see both of its GPUs."""
    return [(node, local_rank, "0,1", cores) for node in nodes for local_rank in "01"]


@pytest.fixture(name="site")
def site_fixture(cluster, work):
    return Site(cluster, work)
