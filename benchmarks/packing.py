"""python benchmarks/packing.py PHOTOS: `pack` beside webdataset's ShardWriter, and `index` beside tarfile, on all cores."""

import io
import random
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import webdataset
from common import best_of, show_rates
from PIL import Image

from swinvit.data.shards.indexing import build_index
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions
from swinvit.processes import parallel_map, usable_cores


def with_shard_writer(source, out, side):
    paths, classes = sorted(source.glob("*/*")), {name.name: n for n, name in enumerate(sorted(source.iterdir()))}
    random.Random(0).shuffle(paths)

    def write(worker):
        with webdataset.ShardWriter(f"{out}/{worker}-%03d.tar", maxcount=len(paths) // 8, verbose=0) as writer:
            for path in paths[worker :: usable_cores()]:
                data = path.read_bytes()
                if side and min((image := Image.open(io.BytesIO(data))).size) > side:
                    size = [round(length * side / min(image.size)) for length in image.size]
                    image.draft("RGB", size)  # Pillow's own scaled decoding
                    image.convert("RGB").resize(size, Image.Resampling.BICUBIC).save(
                        file := io.BytesIO(), "JPEG", quality=90
                    )
                    data = file.getvalue()
                writer.write({"__key__": path.stem, "jpg": data, "cls": classes[path.parent.name]})

    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    list(parallel_map(write, range(usable_cores()), "ShardWriter"))


def pack_anew(source, out, options):
    shutil.rmtree(out, ignore_errors=True)
    pack(str(source), out, options)


def with_tarfile(shards):
    def scan(shard):
        with tarfile.open(shard) as tar:
            return [
                int(tar.extractfile(m).read()) if m.name.endswith(".cls") else (m.name, m.offset_data, m.size)
                for m in tar
            ]

    return list(parallel_map(scan, shards, "tarfile"))


def copies_of(photos, folder, copies):
    for path in photos.glob("*/*"):
        (folder / path.parent.name).mkdir(parents=True)
        for copy in range(copies):
            (folder / path.parent.name / f"{path.stem}_{copy}.jpg").symlink_to(path)
    return folder, 250 * copies


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work, outs = Path(scratch), (Path(scratch) / f"out{n}" for n in range(99))
        for side, copies in ((256, 8), (None, 40)):
            source, count = copies_of(Path(sys.argv[1]).absolute(), work / f"source{copies}", copies)
            times = best_of(
                3,
                mapped=partial(pack_anew, source, work / "mapped", PackOptions(short_side=side)),
                plain=partial(pack_anew, source, work / "plain", PackOptions(short_side=side, block_maps=False)),
                theirs=partial(with_shard_writer, source, work / "theirs", side),
            )
            for kind in ("mapped", "plain"):
                show_rates(
                    f"pack, {kind}, short side {side}", count, {"swinvit": times[kind], "ShardWriter": times["theirs"]}
                )
        for writer, folder in {"pack": work / "mapped", "ShardWriter": work / "theirs"}.items():
            shards = sorted(map(str, folder.glob("*.tar")))
            times = best_of(
                3, swinvit=lambda s=shards: build_index(s, next(outs)), tarfile=lambda s=shards: with_tarfile(s)
            )
            show_rates(f"index of {writer}'s shards", count, times)
