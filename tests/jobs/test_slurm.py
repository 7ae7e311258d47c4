"""Real training and packing, through the shipped scripts on a real Slurm."""

import json
import signal
import tarfile
import time
from datetime import datetime
from statistics import mean

import pytest
from helpers import ROOT, SMALL, cli, events, series, wait_for, write_images, write_tar
from readers import shell_blocks
from slurm_cluster import cluster_fixture, work_fixture  # noqa: F401

pytestmark = pytest.mark.slurm
TINY = [
    "model.name=vit_tiny_patch8_32",
    *SMALL["tiny_vit"],
    "train.batch_size=16",
    "train.compile=false",
    "optim.warmup=5",
]
TINY += ["run.log_every=1", "run.val_every=0", "run.milestone_every=0"]
CLASSES, IMAGES_A_CLASS, STEPS = 10, 60, 60
HELD_OUT = 2  # of each class, by the walk-through's pack command
COMPILED_RECIPE = f"""
model: {{name: vit_tiny_patch8_32, dim: 48, depth: 2}}
data: {{image_size: 32}}
train: {{steps: {STEPS}, batch_size: 32, compile: true, precision: bf16}}
optim: {{lr: 0.003, warmup: 5}}
parallel: {{zero: 1}}
run: {{log_every: 1}}
transfer: {{protocols: [fewshot], options: {{shots: [1]}}}}
"""


@pytest.fixture(autouse=True)
def small_site(cluster):
    """All nodes share this machine's few cores, so each runs one rank, on one core."""
    cluster.environment |= {
        "SBATCH_GPUS_PER_NODE": "1",
        "SWINVIT_SRUN_OPTIONS": "--cpus-per-task=1",
        "SWINVIT_CPU_PARTITION": "cpu",
        "SWINVIT_CPU_MEMORY_GB": "4",
        "SWINVIT_CPU_CORES": "1",
        "SWINVIT_LOCAL_DIR": str(cluster.root),
    }


def sbatch(cluster, work, options, overrides):
    script = "../../slurm/pretrain_vit_l.sh"
    return cluster.run("sbatch", "--parsable", "-N2", *options, script, *overrides, cwd=work / "deep" / "down")


def logged(run):
    return (run / "metrics.jsonl").read_text().count('"loss"') if (run / "metrics.jsonl").exists() else 0


def test_one_sbatch_outlives_its_time_limit_and_a_node_and_ends_with_every_result(cluster, work, shapes):
    run, task = work / "run", write_images(work / "task", 2, 20, seed=500)
    recipe = [*TINY, f"data.train={shapes}/packed", "data.exclude=none", "train.steps=240", "run.checkpoint_every=20"]
    options = "transfer.options={shots: [1], lr: [0.01, 0.1], set: [train.steps=2, data.image_size=32]}"
    recipe.append("run.stop_at=240")  # a time limit before it must still requeue
    job = sbatch(
        cluster,
        work,
        ["--time=1"],
        [*recipe, f"run.dir={run}", f"transfer.tasks.shapes={task}", "transfer.every=120", options],
    )

    # Held still, so that the run meets its deadline however quick this machine is.
    wait_for(lambda: logged(run) >= 5, 240)
    ranks = cluster.ranks("n1") + cluster.ranks("n2")
    cluster.send(ranks, signal.SIGSTOP)
    end = datetime.fromisoformat(cluster.job(job)["EndTime"]).timestamp()
    time.sleep(max(0, end - 13 - time.time()))
    cluster.send(ranks, signal.SIGCONT)
    (stopped,) = wait_for(lambda: events(run, "stopped"))
    assert stopped["reason"] == "the deadline"
    cluster.run("scontrol", "update", f"job={job}", "TimeLimit=10")

    wait_for(lambda: logged(run) >= 130, 240)
    cluster.send(cluster.processes("n2"), signal.SIGKILL)
    wait_for(lambda: "down" in cluster.run("sinfo", "--noheader", "--nodes=n2", "--format=%t"), pause=1)
    cluster.run("slurmd", host="n2")
    wait_for(lambda: events(run, "finished"), 400, pause=1)
    cluster.wait_until_idle()

    starts = events(run, "started")
    assert [start["step"] for start in starts] == [0, stopped["step"], 120]
    assert all(s["engine"] == "ZeRO-1" and [node["host"] for node in s["nodes"]] == ["n1", "n2"] for s in starts)
    assert "rank 1 on n2 died or froze" in events(run, "failed")[0]["error"]
    cli("pretrain", "vit_l16_21k", *recipe, f"run.dir={work}/unbroken", "--procs", 2)
    assert series(run) == series(work / "unbroken") and len(series(run)) == 240

    results = sorted(str(path.parent.relative_to(run / "transfer")) for path in run.glob("transfer/*/*/results.json"))
    assert results == ["step-000000120/fewshot", "step-000000240/fewshot", "step-000000240/finetune"]
    assert len(list(run.glob("transfer/*/claims/*"))) == len(list(run.glob("tensorboard/transfer/*"))) == 3
    assert len(list(run.glob("transfer/step-000000240/logs/*_*.out"))) == 3  # two rates and one final run, as arrays
    assert "finetune" in (run / "report.html").read_text() and "missing" not in (run / "report.csv").read_text()


def test_a_warning_requeues_and_scancel_does_not_and_leaves_no_process(cluster, work, shapes):
    run = work / "run"
    job = sbatch(
        cluster,
        work,
        [],
        [
            *TINY,
            f"data.train={shapes}/packed",
            "data.exclude=none",
            "train.steps=99999",
            f"run.dir={run}",
            "data.workers=1",
        ],
    )
    wait_for(lambda: logged(run) >= 3, 240)
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    (stopped,) = wait_for(lambda: events(run, "stopped"))
    wait_for(lambda: logged(run) > stopped["step"], 240)
    cluster.run("scancel", job)
    cluster.wait_until_idle(60)
    assert [event["reason"] for event in events(run, "stopped")] == ["SIGUSR1", "SIGTERM"]
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("CANCELLED", "1")
    assert not cluster.ranks("n1") + cluster.ranks("n2")


def test_a_users_mistake_is_not_requeued(cluster, work):
    job = sbatch(cluster, work, [], ["optim.rl=1"])
    cluster.wait_until_idle(60)
    assert (cluster.job(job)["JobState"], cluster.job(job)["Restarts"]) == ("FAILED", "0")
    assert "Did you mean optim.lr" in (work / "deep" / "down" / f"swinvit-{job}.out").read_text()


def test_a_pipeline_runs_as_jobs_through_a_requeue(cluster, work, shapes):
    task, out = write_images(work / "task", 2, 20, seed=500), work / "out"
    text = (ROOT / "pipelines" / "vit_l16_21k.yaml").read_text()
    for large in ("parts: 32", "parts: 8", "parts: 16"):
        text = text.replace(large, "parts: 2" if large == "parts: 32" else "parts: 1")
    (work / "small.yaml").write_text(text.replace("--seeds 3", "--lr 0.1 --set train.steps=2 --set data.image_size=32"))
    settings = [f"settings={setting}" for setting in (*TINY, "train.steps=120", "transfer.every=0")]
    command = [
        "swinvit",
        "run",
        "small.yaml",
        "--slurm",
        f"source={shapes}/folders",
        f"task=shapes={task}",
        f"out={out}",
        "nodes=2",
        *settings,
    ]
    cluster.run(*command, cwd=work)
    queued = cluster.run("squeue", "--noheader", "--format=%F").split()
    cluster.run(*command, cwd=work)
    assert set(cluster.run("squeue", "--noheader", "--format=%F").split()) <= set(queued)

    wait_for(lambda: logged(out / "run") >= 3, 400)
    cluster.run("scontrol", "requeue", events(out / "run", "started")[0]["job"])  # as preemption does
    cluster.wait_until_idle()
    assert len(events(out / "run", "started")) == 2 and len(series(out / "run")) == 120
    found = [json.loads(path.read_text()) for path in out.glob("run/transfer/**/results.json")]
    assert (
        sorted({entry["protocol"] for results in found for entry in results["results"]}) == ["fewshot", "finetune"]
        and len(found) == 2
    )
    assert (
        found[0]["origin"]["clean_against"][0]["name"] == "shapes" and "finetune" in (out / "report.html").read_text()
    )


def write_download(path, tiny_imagenet):
    """A .tar.gz of per-class tars, which is how ImageNet-21K comes."""
    members = []
    for class_tar in sorted((tiny_imagenet / "train").glob("*.tar"))[:CLASSES]:
        with tarfile.open(class_tar) as tar:
            files = [member for member in tar if member.isfile()][:IMAGES_A_CLASS]
            images = [(member.name, tar.extractfile(member).read()) for member in files]
        subset = write_tar(path.with_name("class.tar"), images)
        members.append((f"winter21_whole/{class_tar.name}", subset.read_bytes()))
    subset.unlink()
    write_tar(path, members)


def test_the_walk_through_takes_a_real_download_to_a_report_and_then_goes_on_with_fewer_nodes(cluster, work, real):
    write_download(work / "winter21_whole.tar.gz", real("tiny-imagenet"))
    for seed, task in enumerate(("imagenet", "cifar", "pets"), 1):
        for split, each in (("train", 8), ("val", 3)):
            write_images(work / task / split, 2, each, seed=100 * seed + 50 * (split == "val"))
    (work / "configs").mkdir()
    (work / "configs" / "vit_l16_21k.yaml").write_text(COMPILED_RECIPE)
    variables = {"RAW": "winter21_whole.tar.gz", "IMAGENET": "imagenet", "CIFAR": "cifar", "PETS": "pets", "PARTS": "2"}
    for block in shell_blocks("docs/walkthrough.md"):
        cluster.run("bash", "-ec", block, cwd=work, **variables)
        cluster.wait_until_idle()

    run = work / "runs" / "vit_l16_21k"
    (start,) = events(run, "started")
    assert (start["engine"], start["precision"], start["compiled"]) == ("ZeRO-1", "bf16", True)
    assert [node["host"] for node in start["nodes"]] == ["n1", "n2"]
    assert start["data"]["samples"] + start["data"]["excluded"] == CLASSES * (IMAGES_A_CLASS - HELD_OUT)
    assert {test["name"] for test in start["data"]["clean_against"]} >= {"imagenet", "cifar10", "pets"}
    losses = list(series(run).values())
    assert len(losses) == STEPS and mean(losses[-10:]) < mean(losses[:10]) - 0.05
    assert "fewshot" in (run / "report.html").read_text()
    assert len(list(work.glob("runs/logs/*_1.out"))) == 4  # the second task of pack's scan, hash and write, and dedup's
    assert {row.split(",")[3] for row in (work / "table.csv").read_text().splitlines()[1:]} == {
        "imagenet",
        "cifar10",
        "pets",
    }
    assert (work / "vit-l" / "model.safetensors").exists() and (work / "audit.png").exists()

    (readme_command,) = shell_blocks("README.md", "## On a cluster")[:1]
    longer = f"run.branch_from=runs/vit_l16_21k run.dir=longer train.steps={STEPS + 2}"
    cluster.run("bash", "-ec", f"{readme_command.strip().replace('-N 4', '-N 1')} {longer}", cwd=work, **variables)
    cluster.wait_until_idle()
    assert [(start["step"], start["ranks"]) for start in events(work / "longer", "started")] == [(STEPS, 1)]


def test_gpu_check_spans_the_nodes(cluster, work):
    job = cluster.run("sbatch", "--parsable", "slurm/gpu_check.sh", "network", "muon", cwd=work)
    assert cluster.outcome(job) == 0
    (path,) = work.glob("runs/gpu-check/*/results.json")
    results = json.loads(path.read_text())
    assert [rank["host"] for rank in results["machine"]["ranks"]] == ["n1", "n2"]
    assert results["passed"] and len(results["cases"]) == 9
