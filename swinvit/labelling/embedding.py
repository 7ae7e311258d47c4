"""`swinvit embed`: the features of each image, and its patch tokens if they are wanted, as NumPy files."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from swinvit.labelling.images import Done, Place, Request, run_over_images

FEATURES, PATCHES, KEYS = "embeddings.npy", "patches.npy", "keys.txt"


def _write_array(path: Path, length: int, blocks: Iterator[np.ndarray]) -> None:
    """Holds one block at a time."""
    first = next(blocks)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (length, *first.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        for block in chain([first], blocks):
            file.write(np.ascontiguousarray(block, "<f4").data)


def _on_one_line(key: str) -> str:
    return key if key.splitlines() == [key] and not key.startswith('"') else json.dumps(key)


def embed(request: Request, out: Path, with_patches: bool) -> dict[str, object]:
    place = Place.of(out, "embeddings", [FEATURES, KEYS, PATCHES], "unreadable.csv")
    model = request.open_model()
    dim = model.feature_dim

    def features_and_patches(images: Tensor) -> Tensor:
        encoded = model.encode(images)
        return torch.cat([encoded.features, encoded.patches.flatten(1)], dim=1)

    def write(done: Done, folder: Path) -> None:
        _write_array(folder / FEATURES, len(done), (chunk[:, :dim] for chunk in done.chunks.values()))
        if with_patches:
            width = model.token_dim
            shaped = (c[:, dim:].reshape(len(c), (c.shape[1] - dim) // width, width) for c in done.chunks.values())
            _write_array(folder / PATCHES, len(done), shaped)
        with (folder / KEYS).open("w", encoding="utf-8") as file:
            file.writelines(f"{_on_one_line(key)}\n" for key in done.readable_keys())

    function = features_and_patches if with_patches else model.features
    return run_over_images(request, model, place, function, ("embed", with_patches), write) | {"out": str(out)}
