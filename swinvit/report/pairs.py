"""dedup's page: each pair side by side."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from swinvit.data.dataset import Dataset, blocks
from swinvit.data.images.decode import decode
from swinvit.data.shards.reader import Reader
from swinvit.dedup.pair import Pair
from swinvit.dedup.results import Findings
from swinvit.processes import parallel_map
from swinvit.report.html import data_url, write_page

MAX_PAIRS_SHOWN = 10_000
THUMBNAIL = 112
QUALITY = 60  # low, since the page holds every thumbnail
SMALL_IMAGE_QUALITY = 90  # the page enlarges these, and their artefacts with them
DRAWN_AT_ONCE = 128
TITLE = "Copies of test images"


def _thumbnail(dataset: Dataset, row: int) -> str:
    (data,) = Reader(dataset).read(np.array([row]))
    image = Image.fromarray(decode(data, THUMBNAIL))
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    quality = SMALL_IMAGE_QUALITY if max(image.size) < THUMBNAIL else QUALITY
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, optimize=True)
    return data_url(file.getvalue(), "jpeg")


def _card(findings: Findings, pair: Pair) -> list[object]:
    """Returns what the page's script shows of a pair, in the order that it expects."""
    test, _ = findings.tests[pair.test_set]
    return [*pair.cells, _thumbnail(findings.corpus, pair.train_row), _thumbnail(test, pair.test_row)]


def write_pairs_page(findings: Findings, path: Path) -> None:
    shown = findings.pairs[:MAX_PAIRS_SHOWN]

    def draw(block: slice) -> list[list[object]]:
        return [_card(findings, pair) for pair in shown[block]]

    cards = []
    for drawn in parallel_map(draw, list(blocks(len(shown), DRAWN_AT_ONCE)), "Drawing the pairs"):
        cards += drawn
    hidden = len(findings.pairs) - len(shown)
    write_page(path, "pairs.html", title=TITLE, summary=findings.summary, pairs=cards, hidden=hidden)
