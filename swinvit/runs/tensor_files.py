"""Writing and reading safetensors files, one tensor at a time."""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from swinvit.runs.direct_io import write_to_disk

HEADER_ALIGNMENT = 8
DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def _header(tensors: dict[str, Tensor], metadata: dict[str, str] | None) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, tensor in tensors.items():
        end = offset + tensor.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def in_file_order(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The widest types come first, which keeps all aligned."""
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    return {name: tensors[name] for name in names}


def write_safetensors(
    path: Path, blanks: dict[str, Tensor], values: Iterable[Tensor], metadata: dict[str, str] | None = None
) -> str:
    """Returns the file's checksum. Unlike `save_file`, this needs little memory and frees the GIL.

    `blanks` give the names, shapes and types `in_file_order`, and `values` follow in that order.
    """
    header = np.frombuffer(_header(blanks, metadata), np.uint8)
    contents = (tensor.reshape(-1).view(torch.uint8).numpy() for tensor in values)
    return write_to_disk(path, chain([header], contents))


def read_blanks(path: Path) -> dict[str, Tensor]:
    """Its tensors, without their values."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).to("meta") for name in file.keys()}  # noqa: SIM118  it is no dict


def read_tensor(path: Path, name: str) -> Tensor:
    """It maps the file anew, so that the pages that it reads leave this process with the tensor."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
