"""Which tensors go into which of a checkpoint's files, and which rank writes each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from swinvit.runs.checkpoints import file_name
from swinvit.runs.tensor_files import in_file_order

PART_BYTES = 1_500_000_000  # a ViT-L's weights are still one file
MAX_PARTS = 8  # of each kind of state
CHUNK_BYTES = 16 << 20  # that a writer joins at a time, unless one tensor is larger


@dataclass(frozen=True)
class File:
    name: str
    kind: str
    blanks: dict[str, Tensor]  # its tensors in order, without their values
    writer: int

    def chunks(self) -> Iterator[list[str]]:
        names: list[str] = []
        size = 0
        for name, blank in self.blanks.items():
            if names and size + blank.nbytes > CHUNK_BYTES:
                yield names
                names, size = [], 0
            names.append(name)
            size += blank.nbytes
        yield names


def _parts(blanks: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """They are of about equal size, and do not depend on the layout."""
    total = sum(blank.nbytes for blank in blanks.values())
    count = min(MAX_PARTS, math.ceil(total / PART_BYTES))
    parts: dict[int, dict[str, Tensor]] = {}
    before = 0
    for name, blank in in_file_order(blanks).items():
        parts.setdefault(min(count - 1, before * count // total), {})[name] = blank
        before += blank.nbytes
    return list(parts.values())


def plan_files(blanks_by_kind: dict[str, dict[str, Tensor]], world: int) -> list[File]:
    """Rank 0 writes a small checkpoint alone. The files of a large one are spread over the ranks, and so the nodes."""
    parts_by_kind = {kind: _parts(blanks) for kind, blanks in blanks_by_kind.items()}
    count = sum(map(len, parts_by_kind.values()))
    writers = world if count > len(parts_by_kind) else 1
    files: list[File] = []
    for kind, parts in parts_by_kind.items():
        for number, blanks in enumerate(parts):
            files.append(File(file_name(kind, number, len(parts)), kind, blanks, len(files) * writers // count))
    return files
