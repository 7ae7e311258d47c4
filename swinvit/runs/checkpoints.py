"""The checkpoint folder: safetensors files of whole, named tensors, and the JSON that vouches for them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.files import NewerFormat, checksum, digest, flush_to_disk, read_json, write_json
from swinvit.runs.provenance import Origin

VERSION = 2  # which may have a kind of state in several files. One that has none such still says 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class ScalerState:
    loss_scale: float = 1.0
    steps_at_scale: float = 0
    skipped: float = 0  # steps whose gradient was not finite
    skipped_in_a_row: float = 0
    most_skipped_in_a_row: float = 0


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = 1
    step: int
    milestone: bool  # whether it is kept for good
    transfer: list[str]  # the protocols that were due on it
    recipe: dict[str, Any]  # by dotted keys
    identity: dict[str, Any]
    card: dict[str, Any]  # `models/catalog.py` reads it, since that knows the families of models
    guard: ScalerState
    unlogged: list[tuple[float | None, float | None]] = []  # loss and gradient norm, by step since the last line
    files: dict[str, str] = {}  # the checksum of each

    @property
    def origin(self) -> Origin:
        return Origin.model_validate(self.card["origin"])

    def files_of(self, kind: str) -> list[str]:
        return [name for name in self.files if _holds(name, kind)]

    def checksum_of(self, kind: str) -> str | None:
        checksums = [self.files[name] for name in self.files_of(kind)]
        return digest(checksums) if len(checksums) > 1 else next(iter(checksums), None)

    def with_files(self, files: dict[str, str]) -> "Manifest":
        has_parts = any("-of-" in name for name in files)
        return self.model_copy(update={"files": files, "version": VERSION if has_parts else 1})


def file_name(kind: str, part: int, parts: int) -> str:
    """`part` counts from 0."""
    return f"{kind}.safetensors" if parts == 1 else f"{kind}-{part + 1}-of-{parts}.safetensors"


def _holds(name: str, kind: str) -> bool:
    return re.fullmatch(rf"{re.escape(kind)}(-\d+-of-\d+)?\.safetensors", name) is not None


def folder_for(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:09d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name))


def read_manifest(checkpoint: Path) -> Manifest:
    try:
        return Manifest.model_validate(read_json(checkpoint / MANIFEST, VERSION))
    except ValidationError:
        raise UserError(f"{checkpoint / MANIFEST} is not a checkpoint's manifest. Restore it.") from None


def write_manifest(checkpoint: Path, manifest: Manifest) -> None:
    stored = manifest.model_dump(mode="json")
    write_json(checkpoint / MANIFEST, stored | {"checksum": digest(stored)})
    flush_to_disk(checkpoint / MANIFEST)


def damage(checkpoint: Path, only: str | None = None) -> str | None:
    """What is wrong with a checkpoint, or with `only` one kind of its state."""
    try:
        manifest = read_json(checkpoint / MANIFEST, VERSION)
    except NewerFormat:
        raise
    except UserError:
        return f"{MANIFEST} is missing or unreadable"
    if manifest.pop("checksum", None) != digest(manifest):
        return f"{MANIFEST} fails its checksum"
    for name, expected in manifest["files"].items():
        if only and not _holds(name, only):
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
        fault = damage(checkpoint, only)
        if not fault:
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
