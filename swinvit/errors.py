"""The errors that are shown without a traceback."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches

USER_ERROR_STATUS = 2
OUTAGE_STATUS = 69  # EX_UNAVAILABLE, on which the Slurm scripts requeue any command
MAX_LISTED_CHOICES = 40


class UserError(Exception):
    """Something that running again would not mend. The message names the file or key, and the remedy."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that offers the choice closest to a misspelt word, or else lists the choices."""
    choices = list(choices)
    if close := get_close_matches(word, choices, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(choices[:MAX_LISTED_CHOICES])}."


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, and then each one that it wraps."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        context = None if cause.__suppress_context__ else cause.__context__
        cause = cause.__cause__ or context


class RunFailure(Exception):
    """Another rank, or its machine, failed. Running again may well succeed."""


class Outage(RunFailure):
    """Remote storage has not answered for as long as swinvit waits for it."""


class Diverged(UserError):
    """The loss or the model's output is no longer finite."""


class Stopped(Exception):
    """A run saved and left before its end, as it was asked to. The same command continues it."""


def exit_status(error: Exception) -> int:
    if isinstance(error, Outage):
        return OUTAGE_STATUS
    return USER_ERROR_STATUS if isinstance(error, UserError) else 1
