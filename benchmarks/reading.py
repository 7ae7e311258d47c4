"""python benchmarks/reading.py PHOTOS: how opening folders and packing parquet grow, and gunzip beside webdataset."""

import io
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from webdataset.tariterators import tar_file_iterator

from swinvit.data.shards import tar
from swinvit.data.shards.seekable import Copy, make_copy

PHOTOS = [path.read_bytes() for path in sorted(Path(sys.argv[1]).glob("*/*"))]


def run(title, *arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], stderr=subprocess.DEVNULL, check=True)
    print(f"{title}: {time.perf_counter() - began:.1f} s", flush=True)


def folders(work, count):
    for number in range(count):
        folder = work / f"class{number // 1000}"
        if number % 1000 == 0:
            folder.mkdir()
        (folder / f"{number}.jpg").touch()
    script = "import sys; from swinvit.data.sources.opening import open_dataset; open_dataset(sys.argv[1])"
    run(f"Opening a folder of {count:,} files", "-c", script, work)


def parquet(work, count, rows=1000):
    for part in range(count // rows):
        images = [{"bytes": PHOTOS[row % len(PHOTOS)], "path": f"{part}_{row}.jpg"} for row in range(rows)]
        table = pa.table({"image": images, "label": [row % 10 for row in range(rows)]})
        pq.write_table(table, work / f"train-{part:05d}.parquet", row_group_size=100)
    run(f"Packing {count:,} photos from parquet", "-m", "swinvit", "pack", work, work / "out")


def gunzip(work, count):
    source = work / "s-0.tar.gz"
    with tarfile.open(source, "w:gz", compresslevel=1) as archive:
        for number in range(count):
            for suffix, data in {"jpg": PHOTOS[number % len(PHOTOS)], "cls": b"1"}.items():
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))

    def theirs():
        with source.open("rb") as stream, (work / "theirs.tar").open("wb") as file:
            for member in tar_file_iterator(stream):
                data = member["data"]
                file.writelines([tar.header(member["fname"], len(data)), data, bytes(-len(data) % tar.BLOCK)])

    sides = {"swinvit": lambda: make_copy(Copy(str(source), work / "ours" / "s-0.tar"), 0), "webdataset": theirs}
    for name, side in sides.items():
        began = time.perf_counter()
        side()
        print(
            f"A .tar.gz to a plain tar, {name}: {source.stat().st_size / 1e6 / (time.perf_counter() - began):.0f} MB/s"
        )


if __name__ == "__main__":
    for part, count in [(folders, 10**5), (folders, 10**6), (parquet, 2000), (parquet, 20_000), (gunzip, 5000)]:
        with tempfile.TemporaryDirectory() as work:
            part(Path(work), count)
