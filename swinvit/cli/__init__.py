"""The command line: arguments in, text out. Each command imports what it needs, so that --help is quick."""

import os
import re
import sys
import traceback
from collections.abc import Sequence

import typer

from swinvit.cli import checking, data, evaluation, labelling, training
from swinvit.cli.parsing import parse_command
from swinvit.console import say
from swinvit.disks import explain
from swinvit.errors import RunFailure, Stopped, UserError, exit_status

# What a rank that waits for another is told when that one fails, as on a full disk.
LOST_RANK = re.compile(r"gloo.*Connection (closed|reset) by peer")

app = typer.Typer(
    help="Pretrain ViT and Swin on webdataset shards, free of test-set leaks, and evaluate their transfer.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (data, training, evaluation, labelling, checking):
    app.add_typer(module.commands)


def _in_plain_words(error: Exception) -> Exception:
    """Returns a UserError or RunFailure for a failure that is no fault in the code, and otherwise the error itself."""
    if isinstance(error, UserError | RunFailure):
        return error
    if of_the_disk := explain(error):
        return of_the_disk
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError):
        return UserError(f"cannot use {error.filename}: {error.strerror}. Check the path.")
    if isinstance(error, RuntimeError) and LOST_RANK.search(str(error)):
        return RunFailure("Another rank has ended. Its own message says why, unless it was killed.")
    return error


def _report(error: Exception) -> int:
    """Tells the user what went wrong, and returns the exit status."""
    error = _in_plain_words(error)
    if isinstance(error, UserError | RunFailure):
        say(f"Error: {error}", every_rank=True)
        return exit_status(error)
    from swinvit.user_code import line_in_user_code

    traceback.print_exception(error)
    if line := line_in_user_code(error):
        say(f"Error: {type(error).__name__} in your code, at {line}", every_rank=True)
    return 1


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    # `pretrain` checks its folder itself, since Python may call it too, and so does each stage of a pipeline.
    if "SWINVIT_IN_CONTAINER" in os.environ and context.invoked_subcommand not in ("pretrain", "run-stage"):
        from swinvit.jobs.slurm import refuse_output_inside_container

        refuse_output_inside_container(parse_command(context, sys.argv[1:]).output)


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is not None:
        sys.argv[1:] = arguments  # from which `on_ranks` starts the same command again
    status = 0
    try:
        app(prog_name="swinvit")
    except SystemExit as request:
        status = int(request.code or 0)
    except Stopped:
        status = int(os.environ.get("SWINVIT_STOPPED_STATUS", 0))  # Slurm scripts and pipelines ask to be told
    except Exception as error:
        status = _report(error)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        sys.stdout.flush()
        os._exit(status)  # an orderly exit can wait for ever on a rank that has gone
    sys.exit(status)
