"""Messages and progress, all on standard error: bars on a terminal, plain lines in a log file."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import ClassVar, Self

BAR_REFRESH_SECONDS = 0.1
PLAIN_PROGRESS_SECONDS = 10  # between the lines that a log file gets


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str, every_rank: bool = False) -> None:
    if every_rank or _speaks():
        sys.stderr.write(message + "\n")
        sys.stderr.flush()


def warn(message: str, every_rank: bool = False) -> None:
    say(f"WARNING: {message}", every_rank)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    _showing: ClassVar[list["Progress"]] = []  # those with a bar. Only the innermost is drawn

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self.title = title
        self.total = total
        self.done = done
        self.done_before = done
        self.began = time.monotonic()
        self.last_line = self.began
        self.bar = None
        if sys.stderr.isatty() and _speaks():
            from rich import progress
            from rich.console import Console

            # No refresh thread: workers are forked while the bar is up.
            columns = [*progress.Progress.get_default_columns(), progress.MofNCompleteColumn()]
            self.bar = progress.Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True)
            self.task = self.bar.add_task(title.replace("[", r"\["), total=total, completed=done)

    def __enter__(self) -> Self:
        if self.bar:
            self._switch(to=[*self._showing, self])
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self._switch(to=[each for each in self._showing if each is not self])

    def _switch(self, to: list["Progress"]) -> None:
        if self._showing and (old := self._showing[-1].bar):
            old.stop()
        self._showing[:] = to
        if to and (new := to[-1].bar):
            new.start()

    def advance(self, count: int = 1, quiet: bool = False) -> None:
        self.done += count
        now = time.monotonic()
        if self.bar and now - self.last_line > BAR_REFRESH_SECONDS:
            self.bar.update(self.task, completed=self.done, refresh=True)
            self.last_line = now
        elif not quiet and now - self.last_line > PLAIN_PROGRESS_SECONDS:
            seconds_each = (now - self.began) / max(self.done - self.done_before, 1)
            left = seconds_each * (self.total - self.done)
            say(f"{self.title}: {self.done:,} of {self.total:,}, {duration(left)} left")
            self.last_line = now


def track[T](items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with Progress(title, total) as progress:
        for item in items:
            yield item
            progress.advance()
