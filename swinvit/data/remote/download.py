"""Fetching one file, and waiting out the failures that pass."""

import concurrent.futures.thread  # noqa: F401 (see _exiting)
import ctypes
import io
import mmap
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import BinaryIO

from swinvit.console import duration, say, warn
from swinvit.data.remote import transports
from swinvit.data.remote.addresses import is_pipe, redact
from swinvit.data.remote.fetch_errors import CHECK_COMMAND, FetchError, Outlook, from_library
from swinvit.data.remote.resumable import Bookmark
from swinvit.data.remote.transports import Position, Receiver
from swinvit.errors import Outage, UserError
from swinvit.processes import is_leaving
from swinvit.recipe.schema import Data

PATIENCE_MINUTES = Data().patience_minutes
DOUBT_SECONDS = 20.0  # the patience with a failure that may just as well be a typing mistake
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 15.0  # how long GPUs may idle after the storage is back
RECOVERY_SECONDS = 10.0  # a connection that lasts this long counts as the end of an outage
LEAVING_SECONDS = 3.0  # the silence that a run puts up with once it has been told to stop
POLL_SECONDS = 0.1
Read = Callable[[str, Position, Receiver], None]

# Python joins the threads of every pool before it runs `atexit`. This hook runs before theirs, which the import of
# concurrent.futures.thread has registered, so that a thread that waits for storage does not hold up the exit.
_exiting = threading.Event()
threading._register_atexit(_exiting.set)  # type: ignore[attr-defined]

# Until when the log's last warning stands. Forked workers share it, so one outage is one line for a whole rank.
_warned_until = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))
_jitter = random.SystemRandom()  # seeded generators would keep all ranks in step
_hosts_reached: set[str] = set()


def leave_if_exiting() -> None:
    """Ends a thread that waits for a shard, once the rest of its process is done."""
    if _exiting.is_set():
        raise SystemExit


def _sleep(seconds: float) -> None:
    """A run that has been told to stop must save while there is time, so it waits no longer."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0 and not is_leaving():
        _exiting.wait(min(left, POLL_SECONDS))
        leave_if_exiting()


class _GivenUp(BaseException):
    """Ends the thread of an attempt. Libraries must not take it for an error that they can retry."""


class _File:
    """The local file, and how far it has got."""

    def __init__(self, stream: BinaryIO, bookmark: Bookmark | None) -> None:
        self.stream = stream
        self.bookmark = bookmark
        state = bookmark.load() if bookmark else None
        self.position = Position(**state) if state else Position()

    def restart_at(self, position: Position) -> None:
        if self.bookmark and not position.offset:
            self.bookmark.clear()
        self.stream.seek(position.offset)
        self.stream.truncate()
        self.position = position

    def append(self, data: bytes) -> None:
        self.stream.write(data)
        self.position = replace(self.position, offset=self.position.offset + len(data))
        if self.bookmark and self.bookmark.is_due():
            self.save()

    def save(self) -> None:
        self.stream.flush()
        if self.bookmark:
            self.bookmark.save(self.stream.fileno(), self.position.offset, asdict(self.position))

    def wanted(self) -> Position:
        """Says where to continue. A whole file asks for its last byte, to learn whether it is still current."""
        if self.position.size and self.position.offset >= self.position.size:
            return replace(self.position, offset=self.position.size - 1)
        return self.position


class _Attempt:
    """Reads in a thread of its own, which can be left behind if it hangs, whichever library it is in."""

    def __init__(self, address: str, file: _File, size: int | None, read: Read) -> None:
        self.address = address
        self.read = read
        self.file = file
        self.size = size
        self.started_at = time.monotonic()
        self.heard_at = self.started_at
        self.began = False
        self.error: Exception | None = None  # a FetchError, or the local disk's
        self.finished = threading.Event()
        self.lock = threading.Lock()
        self.over = False
        self.clean_ups = ExitStack()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        try:
            self.read(self.address, self.file.wanted(), self)
        except _GivenUp:
            pass
        except FetchError as error:
            self.error = error
        except Exception as error:  # each storage library has its own
            self.error = from_library(error, self.address)
        finally:
            self.finished.set()

    def _on_file(self, action: Callable[[], None]) -> None:
        with self.lock:
            if self.over:
                raise _GivenUp
            try:
                action()
            except OSError as error:
                self.error = error  # no fault of the remote storage
                raise _GivenUp from None
        self.heard_at = time.monotonic()

    def begin(self, position: Position) -> None:
        if None not in (self.size, position.size) and position.size != self.size:
            reason = f"it has {position.size:,} bytes where the index expects {self.size:,}"
            raise FetchError(reason, Outlook.FINAL, "Restore it, or run `swinvit index` on the data again.")
        self._on_file(lambda: self.file.restart_at(position))
        self.began = True

    def write(self, data: bytes) -> None:
        self._on_file(lambda: self.file.append(data))

    def when_over(self, clean_up: Callable[[], None]) -> None:
        with self.lock:
            self.clean_ups.callback(clean_up)
            if self.over:
                self.clean_ups.close()

    def close(self) -> None:
        """After this, the thread no longer touches the file."""
        with self.lock:
            self.over = True
            self.clean_ups.close()


class _Download:
    def __init__(self, address: str, file: _File, size: int | None, patience_seconds: float, read: Read) -> None:
        self.address = address
        self.read = read
        self.name = redact(address)
        self.host = "" if is_pipe(address) else address.partition("://")[2].partition("/")[0]
        self.file = file
        self.size = size
        self.indexed = size is not None  # a size comes from an index
        self.patience_seconds = patience_seconds
        self.furthest = file.position.offset if file.position.version else 0
        self.progress_at = time.monotonic()  # when `furthest` last grew
        self.pause = FIRST_PAUSE_SECONDS
        self.waited = False

    def run(self) -> None:
        while True:
            try:
                self._attempt()
                break
            except FetchError as error:
                self._wait_or_give_up(error)
        self._announce_recovery()

    def _attempt(self) -> None:
        attempt = _Attempt(self.address, self.file, self.size, self.read)
        try:
            self._watch(attempt)
        finally:
            attempt.close()
            # Bytes that had already come once are no progress, or a download that always breaks would never end.
            if self.file.position.offset > self.furthest:
                self.furthest = self.file.position.offset
                self.progress_at = attempt.heard_at
                self.pause = FIRST_PAUSE_SECONDS
        if attempt.began and self.host:
            _hosts_reached.add(self.host)
        if attempt.error:
            raise attempt.error
        self._check_length()

    def _watch(self, attempt: _Attempt) -> None:
        """Connections time out by themselves. A command may be silent for long and still be well, as for a tape."""
        while not attempt.finished.wait(POLL_SECONDS):
            leave_if_exiting()
            silence = time.monotonic() - attempt.heard_at
            if is_leaving() and silence > LEAVING_SECONDS:
                raise FetchError(f"nothing has come for {duration(silence)}", Outlook.PASSING)
            if silence > transports.STALL_SECONDS:
                reason = f"nothing has come for {duration(silence)}"
                if silence > self.patience_seconds:
                    raise FetchError(reason, Outlook.PASSING)
                self._warn(reason, self.patience_seconds - silence)
            elif self.file.position.offset > self.furthest and attempt.heard_at > attempt.started_at + RECOVERY_SECONDS:
                self._announce_recovery()

    def _check_length(self) -> None:
        position = self.file.position
        if position.size not in (None, position.offset):
            raise FetchError(f"the connection ended before all {position.size:,} bytes", Outlook.PASSING)
        if self.size not in (None, position.offset):
            reason = f"the index expects {self.size:,} bytes, so it was cut or has changed"
            remedy = CHECK_COMMAND if is_pipe(self.address) else "Restore it."
            raise FetchError(reason, Outlook.DOUBTFUL, f"{remedy} If it has changed, run `swinvit index` again.")

    def _is_outage(self, error: FetchError) -> bool:
        has_worked = self.indexed or self.host in _hosts_reached
        return error.outlook is Outlook.PASSING or (error.outlook is Outlook.UNLESS_MISTYPED and has_worked)

    def _wait_or_give_up(self, error: FetchError) -> None:
        if self._is_outage(error):
            patience = self.patience_seconds
        elif error.outlook is Outlook.FINAL:
            patience = 0.0
        else:
            patience = min(self.patience_seconds, DOUBT_SECONDS)
        left = self.progress_at + patience - time.monotonic()
        if left <= 0:
            raise self._verdict(error) from None
        self._warn(error.reason, left)
        jittered_pause = self.pause * _jitter.uniform(0.5, 1)
        _sleep(min(left, error.retry_after + jittered_pause))
        if error.retry_after > left or is_leaving():
            raise self._verdict(error) from None
        self.pause = min(2 * self.pause, LONGEST_PAUSE_SECONDS)

    def _verdict(self, error: FetchError) -> Exception:
        if self.waited:
            _warned_until.value = 0
        failure = f"Cannot fetch {self.name}; it stopped at offset {self.file.position.offset} ({error.reason})."
        if not self._is_outage(error):
            return UserError(f"{failure} {error.remedy}")
        waited = duration(time.monotonic() - self.progress_at)
        return Outage(f"{failure} Gave up after {waited}. Run the same command again once the storage is back.")

    def _warn(self, reason: str, seconds_left: float) -> None:
        if not self.waited and time.monotonic() > _warned_until.value:
            _warned_until.value = time.monotonic() + seconds_left
            warn(f"Cannot fetch {self.name} ({reason}). Waiting up to {duration(seconds_left)}.", every_rank=True)
        self.waited = True

    def _announce_recovery(self) -> None:
        if self.waited and _warned_until.value:
            _warned_until.value = 0
            say(f"The storage is back, and sends {self.name}.", every_rank=True)
        self.waited = False


def download(
    address: str,
    path: Path,
    size: int | None = None,
    patience_minutes: float = PATIENCE_MINUTES,
    resumable: bool = False,
) -> None:
    """Fills `path` with the file at `address`, which must have `size` bytes if that is given.

    Raises Outage once no new byte has come for `patience_minutes`, and UserError where waiting would not help.
    A `resumable` download keeps a bookmark beside `path`, from which a later process continues.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as stream:  # without emptying it
        bookmark = Bookmark(path, f"Fetching {redact(address)}") if resumable else None
        file = _File(stream, bookmark)
        if file.position.offset and file.position.version:
            say(f"Continuing to fetch {redact(address)} at byte {file.position.offset:,}, if the server allows.")
        elif file.position.offset:
            say(f"Fetching {redact(address)} from its start again, since it cannot be continued safely.")
        try:
            _Download(address, file, size, 60 * patience_minutes, transports.read).run()
        except Outage:
            file.save()
            raise
        file.save()


def probe(address: str, patience_minutes: float = PATIENCE_MINUTES, indexed: bool = False) -> Position:
    """Returns a remote file's size and version, as far as its server tells. It waits out an outage like `download`."""
    answers = []

    def ask(address: str, wanted: Position, receiver: Receiver) -> None:
        answers.append(transports.describe(address))

    nowhere = _File(io.BytesIO(), bookmark=None)
    asking = _Download(address, nowhere, size=None, patience_seconds=60 * patience_minutes, read=ask)
    asking.indexed = indexed
    asking.run()
    return answers[-1]
