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
COMMANDS = [
    "--help",
    "pack images.csv packed",
    "index packed",
    "audit packed",
    "dedup packed --against test.csv --out dedup",
    f"plan tiny_vit {TRAIN} --gpus 1",
    f"pretrain tiny_vit {TRAIN} train.steps=20 run.dir=run",
    "status run",
    "evaluate run packed",
    "transfer run --task t=packed --protocol fewshot --protocol linear --out run/transfer/t",
    "predict run images.csv --out labels.csv",
    "embed run images.csv --out features --patches",
    "export run export",
    "inspect run --images packed --out inspect",
    "report run --out report.html",
]
CALLS = {
    "load_recipe": "swinvit.load_recipe('vit_l16_21k')",
    "create_model": "swinvit.create_model('vit_base_patch16_224')",
    "load_model": "swinvit.load_model('run')",
    "train_batches": f"for _ in swinvit.train_batches(swinvit.load_recipe('tiny_vit', '{TRAIN} train.epochs=1'.split())): pass",
}


def measure(arguments, work):
    reading, terminal = pty.openpty()
    times, output = [time.perf_counter()], b""
    process = subprocess.Popen([sys.executable, *arguments], cwd=work, stdout=terminal, stderr=terminal)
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


cases = {command.split()[0]: ["-m", "swinvit", *command.split()] for command in COMMANDS}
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
