"""A real Slurm, each of whose hosts has network, UTS and mount namespaces of its own.

The partition `gpu` has the nodes n1 and n2, with two stand-in GPUs each. The partition `cpu` has c1, with none.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import ROOT, unavailable, wait_for

HOSTS = {"ctl": "10.77.0.1", "n1": "10.77.0.2", "n2": "10.77.0.3", "c1": "10.77.0.4"}
NODES = ("n1", "n2", "c1")
CONFIG = """
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
ReturnToService=2
SlurmdTimeout=20
KillWait=20
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/ctl.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/ctl.log
SlurmdLogFile={root}/%n.log
JobSubmitPlugins=lua
NodeName=n[1-2] CPUs=32 RealMemory=256000 Gres=gpu:a100:2 Features=fast
NodeName=c1 CPUs=8 RealMemory=16000
PartitionName=gpu Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
PartitionName=cpu Nodes=c1 MaxTime=INFINITE State=UP
"""
GPUS = """
NodeName=n[1-2] Name=gpu Type=a100 File=/dev/full
NodeName=n[1-2] Name=gpu Type=a100 File=/dev/zero
"""  # any character devices will do
# Sites that forbid whole nodes do it in this way. Here the rule holds for one account.
SITE_RULES = """
function slurm_job_submit(job)
  if job.account == "sharing" and (job.shared == 0 or job.min_mem_per_node == 0) then
    slurm.log_user("--exclusive and --mem=0 are not allowed")
    return slurm.ERROR
  end
  return slurm.SUCCESS
end

function slurm_job_modify()
  return slurm.SUCCESS
end
"""


def is_installed():
    return os.geteuid() == 0 and all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter")))


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


class Cluster:
    def __init__(self, root):
        self.root, self.holders = root, {}
        self.spaces = {host: f"swinvit{os.getpid()}{host}" for host in HOSTS}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.environment = os.environ | {"SLURM_CONF": str(root / "slurm.conf"), "PATH": path}

    def start(self):
        root = self.root
        (root / "slurm.conf").write_text(CONFIG.format(root=root))
        (root / "gres.conf").write_text(GPUS)
        (root / "job_submit.lua").write_text(SITE_RULES)
        (root / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{address} {host}\n" for host, address in HOSTS.items())
        )
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        hub = self.spaces["ctl"]
        for host, space in self.spaces.items():
            ip(f"netns add {space}")
            if host == "ctl":
                ip(f"-n {hub} link add eth0 type bridge")
            else:
                ip(f"-n {hub} link add {host} type veth peer name eth0 netns {space}")
                ip(f"-n {hub} link set {host} master eth0 up")
            ip(f"-n {space} address add {HOSTS[host]}/24 dev eth0")
            ip(f"-n {space} link set eth0 up")
            ip(f"-n {space} link set lo up")
            script = 'hostname "$1" && mount --bind "$2/hosts" /etc/hosts && touch "$2/$1.ready" && exec sleep infinity'
            command = [
                "nsenter",
                f"--net=/run/netns/{space}",
                "unshare",
                "--uts",
                "--mount",
                "sh",
                "-c",
                script,
                "sh",
                host,
                root,
            ]
            self.holders[host] = subprocess.Popen(command)
            wait_for((root / f"{host}.ready").exists)
        files = [
            f"--{kind}={root}/munge.{name}"
            for kind, name in (
                ("socket", "socket"),
                ("key-file", "key"),
                ("pid-file", "pid"),
                ("log-file", "log"),
                ("seed-file", "seed"),
            )
        ]
        self.run("munged", "--force", *files)
        self.run("slurmctld")
        for node in NODES:
            self.run("slurmd", host=node)
        wait_for(lambda: self.run("sinfo", "--noheader", "--format=%t", check=False) == "idle", 60, pause=0.2)

    def run(self, *command, host="ctl", cwd=None, check=True, **variables):
        enter = [
            "nsenter",
            f"--target={self.holders[host].pid}",
            "--net",
            "--uts",
            "--mount",
            "env",
            "-C",
            cwd or self.root,
        ]
        result = subprocess.run(
            [*enter, *map(str, command)], env=self.environment | variables, capture_output=True, text=True, timeout=120
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def job(self, number):
        return dict(word.split("=", 1) for word in self.run("scontrol", "show", "job", number).split() if "=" in word)

    def wait_until_idle(self, seconds=600):
        wait_for(lambda: not self.run("squeue", "--noheader"), seconds, pause=0.25)

    def outcome(self, number, seconds=120):
        """Waits for the end of a job's first start. Returns "requeued", or else its exit status."""

        def ended():
            job = self.job(number)
            return (
                job if job["Restarts"] != "0" or job["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") else None
            )

        job = wait_for(ended, seconds, pause=0.1)
        if job["Restarts"] != "0":
            return "requeued"
        status, signal_number = map(int, job["ExitCode"].split(":"))
        return 128 + signal_number if signal_number else status

    def processes(self, host):
        """Everything in a host's namespace, all of which this cluster started."""
        found = subprocess.run(
            ["ip", "netns", "pids", self.spaces[host]], capture_output=True, text=True
        ).stdout.split()
        return [int(pid) for pid in found if int(pid) != self.holders[host].pid]

    def ranks(self, host):
        found = []
        for pid in self.processes(host):
            with suppress(OSError):
                if b"python" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[0]:
                    found.append(pid)
        return found

    def send(self, pids, number):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def stop(self):
        for host, holder in self.holders.items():
            self.send(self.processes(host), signal.SIGKILL)
            holder.kill()
            holder.wait()
        for space in self.spaces.values():
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


@pytest.fixture(scope="module", name="cluster")
def cluster_fixture():
    if not is_installed():
        unavailable("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    with tempfile.TemporaryDirectory(prefix="slurm") as root:  # short, for the sockets' sake
        cluster = Cluster(Path(root))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture(name="work")
def work_fixture(cluster, tmp_path):
    """A user's folder with awkward characters in its name, and the scripts copied into it."""
    folder = tmp_path / "my runs, é $(x)"
    shutil.copytree(ROOT / "slurm", folder / "slurm")
    (folder / "deep" / "down").mkdir(parents=True)
    yield folder
    cluster.run("scancel", "--user=root")
    print(*(f"--- {log}\n{log.read_text()[-3000:]}" for log in sorted(tmp_path.rglob("*.out"))), sep="\n")
    cluster.wait_until_idle()
