"""A large file that is written from front to back over several runs, any of which may be killed."""

import json
import math
import os
import time
from pathlib import Path
from typing import Any

from swinvit.console import say
from swinvit.files import flush_to_disk, read_json
from swinvit.partials import atomic

VERSION = 1
SAVE_SECONDS = 1.0  # the most work that a kill loses
REPORT_SECONDS = 60.0


class Bookmark:
    """A note beside the file that says how much of it is sound, and what its writer needs to go on from there."""

    def __init__(self, file: Path, title: str) -> None:
        """`title` begins the lines that report progress."""
        self.file = file
        self.title = title
        self.path = file.with_name(f"{file.name}.json")
        self.saved_at = -math.inf  # so that even the shortest run saves once
        self.reported_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Returns the writer's state, unless there is none or the file no longer has the bytes that it speaks of."""
        if not (self.path.exists() and self.file.exists()):
            return None
        note = read_json(self.path, VERSION)
        return note["state"] if self.file.stat().st_size >= note["length"] else None

    def is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= SAVE_SECONDS

    def save(self, descriptor: int, length: int, state: dict[str, Any]) -> None:
        os.fsync(descriptor)  # first, so that after a node's crash the note claims nothing that was lost
        with atomic(self.path) as partial:
            partial.write_text(json.dumps({"version": VERSION, "length": length, "state": state}))
            flush_to_disk(partial)
        self.saved_at = time.monotonic()
        if self.saved_at - self.reported_at >= REPORT_SECONDS:
            say(f"{self.title}: {length / 1e9:,.1f} GB written")
            self.reported_at = self.saved_at

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
