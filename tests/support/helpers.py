import io
import json
import os
import subprocess
import sys
import tarfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("SWINVIT_SHARED", ROOT.parent / "shared"))
SWINVIT = [sys.executable, "-m", "swinvit"]
SMALL = {
    "tiny_vit": ["data.image_size=32", "model.dim=24", "model.depth=2"],
    "tiny_swin": ["data.image_size=32", "model.dim=8", "model.depth=[2,2]", "model.heads=[1,2]"],
    "tiny_swinv2": ["data.image_size=32", "model.dim=8", "model.depth=[2,2]", "model.heads=[1,2]"],
}
EVERYTHING_ON = ["augment.randaugment=9", "augment.mixup=0.8", "augment.cutmix=1", "augment.erase=0.25"]
EVERYTHING_ON += ["model.drop_path=0.2", "train.ema=0.9", "train.label_smoothing=0.1"]
NEWER_PARTS = ["model.registers=2", "model.gated_mlp=true", "model.qk_norm=true", "model.layer_scale=0.5"]
EVERY_PART = [*NEWER_PARTS, "model.positions=rotary", "model.norm=rms"]


def picture(seed, label=0, size=(48, 40), kind="JPEG"):
    """Smooth noise, tinted by its class so that there is something to learn."""
    coarse = np.random.default_rng(seed).integers(0, 130, (6, 6, 3)) + 125 * (label + 1 >> np.arange(3) & 1)
    file = io.BytesIO()
    Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC).save(file, kind)
    return file.getvalue()


def packaged_photos():
    """Those that come with scikit-learn and scikit-image, so that every contributor has them."""
    learn = files("sklearn.datasets.images")
    names = ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"]
    names += ["coins.png", "ihc.png"]
    return [learn / "china.jpg", learn / "flower.jpg", *(files("skimage.data") / name for name in names)]


def write_images(folder, classes, each, seed=0):
    for label in range(classes):
        (folder / f"class{label}").mkdir(parents=True)
        for i in range(each):
            (folder / f"class{label}" / f"c{label}_{i}.jpg").write_bytes(picture(seed + label * 10_000 + i, label))
    return folder


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w", **options) as tar:
        for name, data in members:
            data = data if isinstance(data, bytes) else str(data).encode()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def labelled(numbers, classes=5):
    return [m for i in numbers for m in ((f"s{i}.jpg", picture(i, i % classes)), (f"s{i}.cls", i % classes))]


def small(recipe, data, run, *more):
    """Overrides for a run of a few seconds."""
    sizes = SMALL[recipe.removesuffix("_fast")]
    return [
        *sizes,
        f"data.train={data}",
        f"run.dir={run}",
        "train.batch_size=16",
        "train.steps=20",
        "run.log_every=1",
        *more,
    ]


def cli(*arguments, status=0, **options):
    """A real process."""
    result = subprocess.run([*SWINVIT, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def call(*arguments, statuses=(0, 1)):
    """The same command in this process, which spares the imports. A UserError is raised, and JSON is returned."""
    from typer.testing import CliRunner

    from swinvit.cli import app

    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in statuses, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


def pipeline_stages(name, assignments):
    import typer

    from swinvit.cli import app
    from swinvit.cli.parsing import parse_command
    from swinvit.jobs.pipeline import load_pipeline

    context = typer.Context(typer.main.get_command(app))
    return load_pipeline(name, assignments, lambda words: parse_command(context, words))[1]


def train(recipe, overrides):
    from swinvit import load_recipe
    from swinvit.train.launch import run_recipe

    return run_recipe(load_recipe(recipe, overrides)).is_complete


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def series(run, name="loss"):
    values = [(r["step"], r[name]) for r in records(Path(run) / "metrics.jsonl") if name in r]
    assert len(dict(values)) == len(values), "a step was logged twice"
    return dict(values)


def events(run, kind):
    path = Path(run) / "events.jsonl"
    return [event for event in records(path) if event["event"] == kind] if path.exists() else []


def last_checkpoint(run):
    return sorted(Path(run).glob("checkpoints/step-?????????"))[-1]


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return result


def on_ranks(count, jobs, folder):
    """Runs many recipes in one launch of `count` ranks. A job is (recipe, overrides) or (recipe, overrides, probe)."""
    (folder / f"jobs-{count}.json").write_text(json.dumps(jobs))
    script = "import sys; from swinvit.processes import run_ranks; sys.exit(run_ranks(sys.argv[2:], int(sys.argv[1])))"
    command = [sys.executable, "-c", script, str(count), sys.executable, ROOT / "tests" / "support" / "rank_jobs.py"]
    result = subprocess.run([*command, folder / f"jobs-{count}.json"], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]


def unavailable(reason):
    """Elsewhere a skip; in CI a failure, so that nothing goes untested there unnoticed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
