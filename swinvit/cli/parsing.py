"""Reading a command without running it, for pipelines and for the checks that come before a job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import typer

from swinvit.errors import UserError

if TYPE_CHECKING:  # `--help` should not wait for the recipe's schema
    from swinvit.jobs.command import Command


def parse_command(context: typer.Context, words: Sequence[str]) -> "Command":
    from swinvit.jobs.command import Command

    root = context.find_root()
    group: Any = root.command  # typer has no public name for the class that has get_command
    try:
        command = group.get_command(root, words[0])
        parsed = command.make_context(words[0], list(words[1:]), parent=root)
    except Exception as error:  # typer has no public name for a usage error
        if not hasattr(error, "format_message"):
            raise
        raise UserError(f"`swinvit {words[0]}`: {error.format_message()}") from None
    return Command(list(words), parsed.params)
