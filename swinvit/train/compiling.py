"""Deciding whether blocks are compiled, by compiling something small on each rank's device."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from swinvit.errors import UserError
from swinvit.objectives.contract import Objective
from swinvit.parallel.ranks import Ranks
from swinvit.train.choices import Choices, first_fault


def _sample(x: Tensor) -> Tensor:
    return x.sin().square().sum(1)


def _compile_sample(device: torch.device) -> str | None:
    x = torch.linspace(0, 1, 256, device=device).view(4, 64)
    if torch.allclose(torch.compile(_sample, fullgraph=True)(x), _sample(x), rtol=1e-3):
        return None
    return "compiled code gave another result than PyTorch"


def _remedy(device: torch.device) -> str:
    compiler = "gcc" if device.type == "cuda" else "g++"
    header = Path(sysconfig.get_path("include")) / "Python.h"
    missing = "" if header.exists() else f", but there is no {header} here"
    return f"Compiling needs {compiler} and Python's headers on every node{missing}"


def should_compile(objective: Objective, ranks: Ranks, choices: Choices) -> bool:
    wanted = objective.recipe.train.compile
    if wanted is False or (wanted == "auto" and ranks.device.type != "cuda"):
        return False
    if not objective.all_blocks():
        choices.note("Nothing is compiled: swinvit does not know this model's blocks.")
        return False
    fault = first_fault(lambda: _compile_sample(ranks.device), ranks)
    if fault is None:
        choices.note("The blocks are compiled, since a trial compiled on every rank.")
        return True
    explanation = f"{fault.rstrip('.')}. {_remedy(ranks.device)}"
    if wanted is True:
        raise UserError(
            f"train.compile is set, but a trial failed: {explanation}. Mend it, or set train.compile=false."
        )
    choices.fall_back(f"The blocks are not compiled, which is much slower, since a trial failed: {explanation}.")
    return False
