"""The checkpoint folder: safetensors files of whole, named tensors, and the JSON that vouches for them."""

import re
from pathlib import Path
from typing import Any

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import NewerFormat, checksum, digest, read_json

VERSION = 1
MANIFEST = "checkpoint.json"


def folder_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name))


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint / MANIFEST, VERSION)


def damage(checkpoint: Path, only: str | None = None) -> str | None:
    """What is wrong with a checkpoint, or with `only` one of its files."""
    try:
        manifest = read_manifest(checkpoint)
    except NewerFormat:
        raise
    except UserError:
        return f"{MANIFEST} is missing or unreadable"
    if manifest.pop("checksum", None) != digest(manifest):
        return f"{MANIFEST} fails its checksum"
    for name, expected in manifest["files"].items():
        if only not in (None, name):
            continue
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if checksum(checkpoint / name) != expected:
            return f"{name} fails its checksum"
    return None


def newest_whole(run: Path, only: str | None = None) -> Path | None:
    """None only where the run has no checkpoint at all."""
    found = list_checkpoints(run)
    for checkpoint in reversed(found):
        if not (fault := damage(checkpoint, only)):
            return checkpoint
        warn(f"Passing over the damaged checkpoint {checkpoint}: {fault}.")
    if found:
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or start again in another run.dir.")
    return None


def find_checkpoint(path: Path, only: str | None = None) -> Path:
    """A whole checkpoint, given itself or its run folder."""
    if (path / MANIFEST).exists():
        if fault := damage(path, only):
            raise UserError(f"The checkpoint {path} is damaged: {fault}. Choose another.")
        return path
    if checkpoint := newest_whole(path, only):
        return checkpoint
    raise UserError(f"{path} holds no checkpoint. Give a run folder, or one of the folders in its checkpoints/.")
