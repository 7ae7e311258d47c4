"""gpu-check."""

from pathlib import Path
from typing import Annotated

import typer

from swinvit.cli.common import on_ranks

commands = typer.Typer()


@commands.command()
def gpu_check(
    parts: Annotated[
        list[str] | None, typer.Argument(help="network, kernel, zero, muon, options, resume, sweep or auto; else all.")
    ] = None,
    procs: Annotated[int | None, typer.Option(min=1, help="Ranks to start here; else one for each GPU.")] = None,
    out: Annotated[Path, typer.Option(help="A new folder in this one gets the results.")] = Path("runs/gpu-check"),
) -> None:
    """Test that training is right on this machine or cluster. Exits with status 1 if a case fails."""
    import torch

    from swinvit.check.supervisor import check_names, run_check

    check_names(parts or [])
    on_ranks(procs or torch.cuda.device_count())
    has_passed = run_check(parts or [], out)
    raise typer.Exit(0 if has_passed else 1)
