"""python benchmarks/commands.py FOLDERS: each command's time and peak memory on 2,000 and on 20,000 small images."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMANDS = [
    "--help",
    "pack {images} packed",
    "index packed",
    "audit packed",
    "dedup packed --against {test} --out dedup",
    "plan tiny_vit data.train=packed --gpus 1",
    "pretrain tiny_vit data.train=packed data.image_size=32 train.steps=5 run.dir=run",
    "status run",
    "evaluate run packed",
    "transfer run --task t=packed --protocol knn --out run/transfer/t",
    "export run export",
    "inspect run --images packed --out inspect",
    "report run --out report.html",
]
paths, columns = sorted(Path(sys.argv[1]).absolute().glob("*/*")), []
for count in (2000, 20_000):
    with tempfile.TemporaryDirectory() as work:
        for name, chosen in {"images": paths[:: len(paths) // count][:count], "test": paths[1::100]}.items():
            Path(work, f"{name}.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in chosen))
        columns.append([])
        for command in COMMANDS:
            words, began = command.format(images="images.csv", test="test.csv").split(), time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "swinvit", *words],
                cwd=work,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, command
            columns[-1].append(f"{time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1e3:,.0f} MB")
for command, *cells in zip(COMMANDS, *columns):
    print(f"| `{command.split()[0]}` | " + " | ".join(cells) + " |")
