"""A real Slurm with a controller and two nodes, each in network, UTS and mount namespaces of its own."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from helpers import wait_for

HOSTS = {"ctl": "10.77.0.1", "n1": "10.77.0.2", "n2": "10.77.0.3"}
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
NodeName=n[1-2] CPUs=1 RealMemory=8000 Gres=gpu:1
PartitionName=all Nodes=n[1-2] Default=YES MaxTime=INFINITE State=UP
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
        self.environment = os.environ | {
            "SLURM_CONF": str(root / "slurm.conf"),
            "PATH": path,
            "SBATCH_GPUS_PER_NODE": "1",
        }

    def start(self):
        root = self.root
        (root / "slurm.conf").write_text(CONFIG.format(root=root))
        (root / "gres.conf").write_text("Name=gpu File=/dev/full\n")  # any character device will do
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
        for node in ("n1", "n2"):
            self.run("slurmd", host=node)
        wait_for(
            lambda: self.run("sinfo", "--noheader", "--Node", "--format=%t", check=False).split() == ["idle"] * 2, 60
        )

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
        wait_for(lambda: not self.run("squeue", "--noheader"), seconds, pause=1)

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
