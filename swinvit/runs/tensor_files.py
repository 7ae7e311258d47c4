"""Writing and reading safetensors files, one tensor at a time."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open
from torch import Tensor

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
    """Returns the file's checksum. Unlike `save_file`, this copies nothing and leaves the GIL to the training loop.

    `blanks` give the names, shapes and types `in_file_order`, and `values` follow in that order.
    """
    header = _header(blanks, metadata)
    state = xxhash.xxh3_64(header)
    with path.open("wb") as file:
        file.write(header)
        for tensor in values:
            data = tensor.reshape(-1).view(torch.uint8).numpy().data
            state.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return state.hexdigest()


def read_blanks(path: Path) -> dict[str, Tensor]:
    """Its tensors, without their values."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).to("meta") for name in file.keys()}  # noqa: SIM118  it is no dict


def read_tensor(path: Path, name: str) -> Tensor:
    """It maps the file anew, so that the pages that it reads leave this process with the tensor."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)
