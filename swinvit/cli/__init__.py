"""The command line: arguments in, text out. Each command imports what it needs, so that --help is quick."""

import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

import typer

from swinvit.cli import checking, data, evaluation, training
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
for module in (data, training, evaluation, checking):
    app.add_typer(module.commands)


def _report(error: Exception) -> int:
    """Tells the user what went wrong, and returns the exit status."""
    if not isinstance(error, UserError | RunFailure):
        error = explain(error) or error
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError):
        error = UserError(f"cannot use {error.filename}: {error.strerror}. Check the path.")
    if isinstance(error, RuntimeError) and LOST_RANK.search(str(error)):
        error = RunFailure("Another rank has ended. Its own message says why, unless it was killed.")
    if not isinstance(error, UserError | RunFailure):
        traceback.print_exception(error)
        return 1
    say(f"Error: {error}", every_rank=True)
    return exit_status(error)


def _check_container(arguments: Sequence[str]) -> None:
    """A run's folder is in its recipe, so `pretrain` checks that itself, as a pipeline does for its stages."""
    if "SWINVIT_IN_CONTAINER" in os.environ and arguments and arguments[0] not in ("pretrain", "run-stage"):
        from swinvit.jobs.slurm import refuse_output_inside_container
        from swinvit.jobs.stages import output_of

        refuse_output_inside_container(output_of(arguments))


def main(arguments: Sequence[str] | None = None) -> None:
    sys.argv[1:] = sys.argv[1:] if arguments is None else arguments
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # DeepSpeed's calls, at every step
    status = 0
    try:
        _check_container(sys.argv[1:])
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
