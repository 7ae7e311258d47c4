"""python benchmarks/commands.py FOLDERS: each command and API call on 5,000 and on 50,000 images from class folders.

Prints wall time, the largest process's peak memory, and the longest that anything kept a terminal waiting in silence.
"""

import os
import pty
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TRAIN = "data.train=packed data.image_size=32"
TUNING = "--set train.steps=20 --set data.image_size=32 --set train.batch_size=128 --lr 0.01"
COMMANDS = {
    "--help": "--help",
    "init": "init",
    "pack": "pack images.csv packed",
    "index": "index packed",
    "audit": "audit packed",
    "dedup": "dedup packed --against test.csv --out dedup",
    "plan": f"plan tiny_vit {TRAIN} --gpus 1",
    "pretrain": f"pretrain tiny_vit {TRAIN} train.steps=20 run.dir=run",
    "status": "status run",
    "track": "track run mlflow",
    "evaluate": "evaluate run packed",
    "stage": "stage --task t=packed",
    "transfer, frozen": "transfer run --task t=packed --protocol fewshot --protocol knn --protocol linear --out run/transfer/t",
    "transfer, fine-tuned": f"transfer run --task t=packed --protocol finetune {TUNING} --out tuned",
    "transfer-due": "transfer-due run",
    "predict": "predict run images.csv --out labels.csv",
    "embed": "embed run images.csv --out features --patches",
    "export": "export run export",
    "export --format onnx": "export run onnx --format onnx",
    "inspect": "inspect run --images packed --out inspect",
    "report": "report run --out report.html",
    "run demo": "run demo images=images.csv settings=data.image_size=32 settings=train.steps=20",
}
EVERY_IMAGE = "(PIL.Image.open(line.split(',')[0]) for line in open('images.csv'))"
CALLS = {
    "load_recipe": "swinvit.load_recipe('vit_l16_21k')",
    "create_model": "swinvit.create_model('vit_base_patch16_224')",
    "load_model": "swinvit.load_model('run')",
    "pretrain": f"swinvit.pretrain('tiny_vit', '{TRAIN} train.steps=20 run.dir=second'.split())",
    "train_batches": f"for _ in swinvit.train_batches(swinvit.load_recipe('tiny_vit', '{TRAIN} train.epochs=1'.split())): pass",
    "transform() and feature_maps": (
        "import PIL.Image, itertools, torch; model = swinvit.load_model('run'); torch.set_grad_enabled(False)\n"
        f"inputs = map(model.card.preprocessing.transform(), {EVERY_IMAGE})\n"
        "while batch := list(itertools.islice(inputs, 256)): model.feature_maps(torch.stack(batch))"
    ),
}


def measure(arguments, work):
    reading, terminal = pty.openpty()
    times, output = [time.perf_counter()], b""
    environment = os.environ | {"MLFLOW_TRACKING_URI": f"sqlite:///{work}/mlflow.db"}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=work, env=environment, stdout=terminal, stderr=terminal
    )
    os.close(terminal)
    with suppress(OSError):  # how a terminal ends
        while chunk := os.read(reading, 1 << 16):
            times.append(time.perf_counter())
            output += chunk
    _, status, usage = os.wait4(process.pid, 0)
    times.append(time.perf_counter())
    os.close(reading)
    assert status == 0, output.decode()
    return times[-1] - times[0], usage.ru_maxrss / 1e3, max(b - a for a, b in zip(times, times[1:]))


cases = {name: ["-m", "swinvit", *command.split()] for name, command in COMMANDS.items()}
cases |= {f"swinvit.{name}": ["-c", f"import swinvit\n{code}"] for name, code in CALLS.items()}
paths, columns = sorted(Path(sys.argv[1]).absolute().glob("*/*")), []
for count in (5000, 50_000):
    with tempfile.TemporaryDirectory() as work:
        for name, chosen in {"images": paths[:: len(paths) // count][:count], "test": paths[1::100]}.items():
            Path(work, f"{name}.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in chosen))
        columns.append([measure(arguments, work) for arguments in cases.values()])
for name, *figures in zip(cases, *columns):
    cells = [f"{seconds:.1f} s, {megabytes:,.0f} MB" for seconds, megabytes, _ in figures]
    print(f"| `{name}` | {' | '.join(cells)} | {max(silence for *_, silence in figures):.1f} s |")
