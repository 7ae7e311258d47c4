"""dedup's page: each pair side by side."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from swinvit.data.dataset import Dataset, blocks
from swinvit.data.images.decode import decode
from swinvit.data.shards.reader import Reader
from swinvit.dedup.results import Findings
from swinvit.processes import parallel_map
from swinvit.report.html import data_url, write_page

MAX_PAIRS_SHOWN = 10_000
THUMBNAIL = 112
TITLE = "Copies of test images"


def _thumbnail(dataset: Dataset, row: int) -> str:
    image, file = Image.fromarray(decode(Reader(dataset).read(np.array([row]))[0], THUMBNAIL)), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file, "JPEG", quality=90 if max(image.size) < THUMBNAIL else 60, optimize=True)
    return data_url(file.getvalue(), "jpeg")


def write_pairs_page(findings: Findings, path: Path) -> None:
    shown = findings.pairs[:MAX_PAIRS_SHOWN]

    def cards(block: slice) -> list[list[object]]:
        return [
            [
                *pair[:4],
                _thumbnail(findings.corpus, pair.train_row),
                _thumbnail(findings.tests[pair.test_set][0], pair.test_row),
            ]
            for pair in shown[block]
        ]

    pairs = [card for part in parallel_map(cards, list(blocks(len(shown), 128)), "Drawing the pairs") for card in part]
    hidden = len(findings.pairs) - len(shown)
    write_page(path, "pairs.html", title=TITLE, summary=findings.summary, pairs=pairs, hidden=hidden)
