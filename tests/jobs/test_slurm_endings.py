"""When a job is requeued, and when it ends. A probe stands in for swinvit."""

import pytest
from helpers import wait_for
from slurm_cluster import cluster_fixture, work_fixture  # noqa: F401
from slurm_site import site_fixture  # noqa: F401

from swinvit.errors import OUTAGE_STATUS, USER_ERROR_STATUS
from swinvit.processes import STOPPED_STATUS

pytestmark = pytest.mark.slurm
FOR_EVER = 3000  # seconds; far longer than any test waits


def submit(site, kind, *arguments, options=()):
    return site.run("slurm/submit.sh", kind, *options, "--", *arguments)


@pytest.mark.parametrize(
    ("kind", "command", "status", "outcome"),
    [
        ("cpu", "pack a b", OUTAGE_STATUS, "requeued"),
        ("gpu", "transfer a", OUTAGE_STATUS, "requeued"),
        ("gpu", "pretrain a", OUTAGE_STATUS, "requeued"),
        ("gpu", "transfer a", STOPPED_STATUS, "requeued"),
        ("gpu", "pretrain a", 1, "requeued"),
        ("gpu", "run-stage out first 2 -- pretrain a", 1, "requeued"),
        ("gpu", "pretrain a", USER_ERROR_STATUS, USER_ERROR_STATUS),
        ("gpu", "gpu-check pretrain", 1, 1),
        ("cpu", "run-stage out pretrain 2 -- audit a", 1, 1),
    ],
)
def test_a_job_is_requeued_only_if_another_start_would_help(site, kind, command, status, outcome):
    site.behave(f"sys.exit({status})")
    assert site.cluster.outcome(submit(site, kind, *command.split())) == outcome


def test_an_outage_requeues_only_the_array_task_that_met_it(site):
    site.behave(f"sys.exit({OUTAGE_STATUS} if '--part=1/2' in sys.argv else 0)")
    job = submit(site, "cpu", "index", "a", options=["--array=0-1"])
    assert [site.cluster.outcome(f"{job}_{task}") for task in (0, 1)] == [0, "requeued"]


def test_an_outage_counts_although_it_crashes_the_other_ranks(site):
    site.behave(f"""
        from pathlib import Path
        if rank == 0:
            sys.exit({OUTAGE_STATUS})
        while not any("exit code" in log.read_text() for log in Path().glob("*.out")):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)
    """)
    assert site.cluster.outcome(submit(site, "gpu", "transfer", "a")) == "requeued"


def test_restarts_are_limited(site):
    site.configure("SWINVIT_MAX_RESTARTS=0")
    site.behave(f"sys.exit({OUTAGE_STATUS})")
    job = submit(site, "cpu", "pack", "a", "b")
    assert site.cluster.outcome(job) == OUTAGE_STATUS
    assert "Raise SWINVIT_MAX_RESTARTS" in site.log(job)


@pytest.mark.parametrize(
    ("kind", "command", "whom"), [("cpu", "pack", ["--batch"]), ("cpu", "pack", []), ("gpu", "evaluate", ["--batch"])]
)
def test_a_warning_requeues_a_command_that_has_nothing_to_save(site, kind, command, whom):
    site.behave(f"time.sleep({FOR_EVER})")
    job = submit(site, kind, command, "a", "b")
    wait_for(site.reports)
    site.run("scancel", *whom, "--signal=USR1", job)
    assert site.cluster.outcome(job) == "requeued"


def test_a_warning_while_the_environment_loads_requeues(site):
    with (site.probe.parent / "activate").open("a") as script:
        script.write("kill -USR1 $$\n")
    assert site.cluster.outcome(submit(site, "cpu", "pack", "a", "b")) == "requeued"


def test_rank_0_may_outlast_ranks_that_succeeded_but_none_outlasts_a_failure(site):
    """Both jobs run at once, each on a node of its own, since each takes half a minute."""
    site.behave(f"""
        if "fails" in sys.argv:
            time.sleep({FOR_EVER} if rank == 0 else 0)
            sys.exit({USER_ERROR_STATUS})
        if rank == 0:
            time.sleep(25)
            print("The report is written.")
    """)
    slow = submit(site, "gpu", "transfer", "a")
    failing = submit(site, "gpu", "pretrain", "fails", options=["--array=3"]) + "_3"
    assert site.cluster.outcome(slow) == 0
    assert "The report is written." in site.log(slow)
    assert site.cluster.outcome(failing) == USER_ERROR_STATUS  # not the status of the rank that had to be killed
    assert not site.cluster.ranks("n1") + site.cluster.ranks("n2")
