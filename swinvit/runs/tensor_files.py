"""Writing a safetensors file and its checksum in one pass."""

import json
import os
from pathlib import Path

import torch
import xxhash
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


def _header(tensors: dict[str, Tensor]) -> bytes:
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        end = offset + tensor.nbytes
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def write_safetensors(path: Path, tensors: dict[str, Tensor]) -> str:
    """Returns the file's checksum. Unlike `save_file`, this copies nothing and leaves the GIL to the training loop."""
    widest_first = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # which keeps all aligned
    tensors = {name: tensors[name] for name in widest_first}
    contents = (tensor.reshape(-1).view(torch.uint8).numpy().data for tensor in tensors.values())
    state = xxhash.xxh3_64()
    with path.open("wb") as file:
        for data in (memoryview(_header(tensors)), *contents):
            state.update(data)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return state.hexdigest()
