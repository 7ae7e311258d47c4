"""Which nodes, GPUs, cores and environment a job gets, on sites of several kinds. A probe stands in for swinvit."""

import os
import shutil

import pytest
from helpers import ROOT, small, train, write_images
from slurm_cluster import cluster_fixture, work_fixture  # noqa: F401
from slurm_site import one_rank_a_gpu, placement, site_fixture  # noqa: F401

pytestmark = pytest.mark.slurm
RELEASED = ROOT / "tests" / "stored" / "slurm-0.1.0"
SHARED_NODES = ["--exclusive=oversubscribe", "--mem=1G"]
SHARING_SETTINGS = ["SBATCH_EXCLUSIVE", "SBATCH_CPUS_PER_GPU", "SWINVIT_GPU_JOB"]


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    task = write_images(root / "task", 2, 10)
    transfer = [f"transfer.tasks.shapes={task}", "transfer.every=0", "transfer.final=[]"]
    train("tiny_vit", small("tiny_vit", shapes / "packed", root / "run", "train.steps=2", *transfer))
    return root / "run"


@pytest.fixture
def transfer_job(site, finished_run):
    """transfer_job(*options) is the number of the job that a training job with these sbatch options submits."""
    run = shutil.copytree(finished_run, site.folder / "run")
    site.behave(f"""
        if sys.argv[1] == "pretrain" and rank == 0:
            from pathlib import Path
            from swinvit.jobs.scheduled import start_from_training
            start_from_training(Path({str(run)!r}))
    """)

    def submit(*options, **variables):
        training = site.sbatch(*options, **variables)
        assert site.cluster.outcome(training) == 0
        assert "Started a transfer job" in site.log(training)
        return int(training) + 1

    return submit


def test_the_scripts_as_shipped_give_each_gpu_a_rank(site):
    awkward = "run.dir=a b,c $(x) 'd'"
    ranks = site.ranks(site.sbatch(arguments=[awkward]))
    assert placement(ranks) == one_rank_a_gpu()
    assert [(seen["RANK"], seen["WORLD_SIZE"], seen["MASTER_ADDR"]) for seen in ranks] == [
        (rank, "4", "n1") for rank in "0123"
    ]
    assert len({seen["MASTER_PORT"] for seen in ranks}) == 1
    assert all(seen["arguments"] == ["pretrain", "vit_l16_21k", awkward] for seen in ranks)


@pytest.mark.parametrize(
    "request_",
    [
        "--gpus-per-node=2",
        "--gpus-per-task=1 --ntasks-per-node=2",
        "--gpus-per-task=a100:1 --ntasks-per-node=2 --cpus-per-task=4",
        "--gres=gpu:2",
        "--gres=gpu:a100:2 --gpu-bind=single:1",
        "--gpus=4",
        "--gpus=4 --ntasks-per-gpu=1",
    ],
)
def test_however_gpus_are_asked_for_each_rank_sees_all_of_its_nodes(site, request_):
    assert placement(site.ranks(site.sbatch(*request_.split()))) == one_rank_a_gpu()


@pytest.mark.parametrize(
    "request_",
    [
        "--gpus-per-task=1 --ntasks-per-node=2 --cpus-per-task=3",
        "--gres=gpu:2 --cpus-per-gpu=3",
        "--gpus=4 --cpus-per-gpu=3",
    ],
)
def test_the_same_holds_on_shared_nodes(site, request_):
    assert placement(site.ranks(site.sbatch(*SHARED_NODES, *request_.split()))) == one_rank_a_gpu(cores=3)


@pytest.mark.parametrize("request_", ["--gpus-per-node=1", "--gpus=2"])
def test_a_job_uses_no_more_gpus_than_it_asked_for(site, request_):
    assert placement(site.ranks(site.sbatch(request_))) == [("n1", "0", "0", 32), ("n2", "0", "0", 32)]


def test_a_site_may_bind_each_rank_to_a_gpu(site):
    ranks = site.ranks(site.sbatch(SWINVIT_SRUN_OPTIONS="--gpus-per-task=1"))
    assert [seen["CUDA_VISIBLE_DEVICES"] for seen in ranks] == ["0", "1", "0", "1"]


def test_nodes_without_gpus_run_one_rank_each(site):
    job = site.sbatch("--partition=cpu", "--nodes=1")
    assert placement(site.ranks(job)) == [("c1", "0", None, 8)]
    assert "These nodes have no GPUs" in site.log(job)


@pytest.mark.parametrize(
    ("request_", "remedy"),
    [
        ("--gpus=3 --cpus-per-gpu=2", "Ask for them with --gpus-per-node"),
        ("--gpus-per-node=2", "Set SBATCH_CPUS_PER_GPU"),
        ("--cpus-per-task=2", "Set SBATCH_GPUS_PER_NODE"),
    ],
)
def test_an_allocation_that_cannot_work_is_refused_with_its_remedy(site, request_, remedy):
    job = site.sbatch(*SHARED_NODES, *request_.split())
    assert site.cluster.outcome(job) == 2
    assert remedy in site.log(job)


def test_a_site_that_forbids_whole_nodes(site, transfer_job):
    site.configure("export SBATCH_ACCOUNT=sharing")
    with pytest.raises(AssertionError, match="--exclusive and --mem=0 are not allowed"):
        site.sbatch()
    site.uncomment(*SHARING_SETTINGS)
    site.configure("export SBATCH_GPUS_PER_NODE=2 SBATCH_MEM_PER_NODE=2G")

    transfer = transfer_job()
    assert placement(site.ranks(transfer - 1)) == one_rank_a_gpu(cores=12)
    assert [seen[1:] for seen in placement(site.ranks(transfer))] == [("0", "0,1", 12), ("1", "0,1", 12)]
    assert [seen[2:] for seen in placement(site.ranks(site.swinvit("submit", "audit", "data")))] == [(None, 16)]


def test_transfer_jobs_go_where_training_runs(site, transfer_job):
    site.configure("export SBATCH_PARTITION=cpu SBATCH_ACCOUNT=other SBATCH_GPUS_PER_NODE=2")
    reservation = ["ReservationName=ours", "StartTime=now", "Duration=60", "Users=root", "Nodes=n[1-2]"]
    site.run("scontrol", "create", "reservation", *reservation)
    try:
        options = ["-p", "gpu", "-A", "proj", "--constraint=fast", "--reservation=ours", "--gpus-per-node=a100:1"]
        number = transfer_job(*options)
        (seen,) = site.ranks(number)
        job = site.cluster.job(number)
    finally:
        site.run("scancel", "--user=root")
        site.cluster.wait_until_idle()
        site.run("scontrol", "delete", "ReservationName=ours")
    assert [job[name] for name in ("Partition", "Account", "Features", "Reservation")] == [
        "gpu",
        "proj",
        "fast",
        "ours",
    ]
    assert job["TresPerNode"].endswith("gpu:a100:1")
    assert (seen["arguments"][0], seen["CUDA_VISIBLE_DEVICES"]) == ("transfer-job", "0")


def test_a_partition_chosen_for_transfer_jobs_takes_only_the_account(site, transfer_job):
    site.configure('SWINVIT_GPU_JOB="-p cpu --nodes=1 --mem=1G"')
    number = transfer_job("-A", "proj", "--constraint=fast", "--gres=gpu:2")
    assert [seen[0] for seen in placement(site.ranks(number))] == ["c1"]
    assert site.cluster.job(number)["Account"] == "proj"


def test_a_cpu_stage_leaves_the_gpus_of_its_node_free(site):
    site.configure("export SBATCH_GPUS_PER_NODE=2 SBATCH_GRES=gpu:2")
    number = site.swinvit("submit", "audit", "data")
    assert [seen[2:] for seen in placement(site.ranks(number))] == [(None, 16)]
    job = site.cluster.job(number)
    assert (job["Partition"], job["NumCPUs"], job["MinMemoryNode"]) == ("gpu", "16", "64G")
    assert "TresPerNode" not in job


def test_a_cpu_stage_goes_to_its_own_partition_and_fits_its_nodes(site):
    site.configure("export SBATCH_PARTITION=gpu SBATCH_CONSTRAINT=fast", "SWINVIT_CPU_PARTITION=cpu")
    site.swinvit("submit", "--parts", 2, "index", "shards")
    site.cluster.wait_until_idle(60)
    assert placement(site.reports()) == [("c1", "0", None, 8)] * 3
    assert sorted(seen["arguments"][2:] for seen in site.reports()) == [[], ["--part=0/2"], ["--part=1/2"]]


def test_a_size_with_a_unit_is_refused_by_name(site):
    with pytest.raises(AssertionError, match="SWINVIT_CPU_MEMORY_GB is '64G'. Set it to a whole number"):
        site.swinvit("submit", "audit", "data", SWINVIT_CPU_MEMORY_GB="64G")


@pytest.mark.parametrize(("export", "from_user"), [("NONE", None), ("FROM_USER", "a b")])
def test_every_kind_of_job_runs_without_the_shells_environment(site, transfer_job, export, from_user):
    site.configure(f"export SBATCH_EXPORT={export}")
    site.variables["FROM_USER"] = "a b"
    (site.folder / "p.yaml").write_text("stages: {a: {command: audit data}, b: {command: evaluate weights data}}")
    transfer_job("--nodes=1")
    site.swinvit("submit", "report", "run")
    site.swinvit("run", "p.yaml", "--slurm")
    site.cluster.wait_until_idle(60)

    leaders = [seen for seen in site.reports() if seen["RANK"] == "0"]
    assert [seen["arguments"][0] for seen in leaders] == [
        "pretrain",
        "transfer-job",
        "report",
        "run-stage",
        "run-stage",
    ]
    assert [seen.get("CUDA_VISIBLE_DEVICES") for seen in leaders] == ["0,1", "0,1", None, None, "0,1"]
    assert all("MASTER_ADDR" in seen and seen.get("FROM_USER") == from_user for seen in site.reports())


def test_a_job_asks_its_own_cluster_about_itself(site):
    """This Slurm has no other cluster, so any question that is sent there fails."""
    site.behave("sys.exit(75)")
    job = site.sbatch("--chdir=deep", "--export=ALL,SLURM_CLUSTERS=elsewhere")
    assert site.cluster.outcome(job) == "requeued"
    assert [seen["SLURM_CLUSTERS"] for seen in site.reports()] == ["elsewhere"] * 4


def test_an_environment_may_read_unset_variables_as_conda_does(site):
    with (site.probe.parent / "activate").open("a") as script:
        script.write('export FROM_USER="[$NEVER_SET]"\n')
    assert site.ranks(site.sbatch())[0]["FROM_USER"] == "[]"


def test_a_job_that_cannot_find_swinvit_says_what_to_change(site):
    site.probe.unlink()
    job = site.sbatch()
    assert site.cluster.outcome(job) == 2
    assert "Make swinvit_environment" in site.log(job)


def test_gpu_check_runs_as_training_does(site):
    job = site.run("sbatch", "--parsable", "../slurm/gpu_check.sh", "kernels", "a b", cwd=site.folder / "deep")
    ranks = site.ranks(job)
    assert placement(ranks) == one_rank_a_gpu()
    assert all(seen["arguments"] == ["gpu-check", "kernels", "a b"] for seen in ranks)
    assert site.cluster.job(job)["TimeLimit"] == "01:10:00"

    submitted = site.ranks(site.swinvit("submit", "gpu-check", "kernels"))
    assert [(seen["arguments"], seen["CUDA_VISIBLE_DEVICES"]) for seen in submitted] == [
        (["gpu-check", "kernels"], "0,1")
    ] * 2


@pytest.mark.parametrize("kept", [["site.sh"], sorted(os.listdir(RELEASED))])
def test_a_users_copies_of_the_released_scripts_go_on_working(site, transfer_job, kept):
    for name in kept:
        shutil.copy(RELEASED / name, site.folder / "slurm")
    site.configure("export SBATCH_GPUS_PER_NODE=2", 'SWINVIT_CPU_JOB="--partition=cpu --cpus-per-task=2 --mem=1G"')
    transfer = transfer_job()
    assert placement(site.ranks(transfer - 1)) == one_rank_a_gpu()
    assert [seen[2] for seen in placement(site.ranks(transfer))] == ["0,1", "0,1"]
    assert placement(site.ranks(site.swinvit("submit", "audit", "data"))) == [("c1", "0", None, 2)]
