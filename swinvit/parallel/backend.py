"""The contract of a back end: it holds the weights as fragments, runs a step, and tells its memory and traffic.

Weights, gradients and optimiser state are fp32 on every back end, and half precision is autocast. So a back end
changes where the numbers lie, and not what they are.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import clear_environment
from torch import Tensor, nn

from swinvit.parallel.fragments import Fragment, Piece
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks

FP32_BYTES, HALF_BYTES = 4, 2
BACKWARD_SHARE = 2 / 3  # of a pass's computing, behind which gradients can travel


@dataclass(frozen=True)
class ModelSize:
    """In elements."""

    trained: int
    frozen: int
    optimizer_state: int
    muon: int  # those of `trained` that Muon updates

    @property
    def weights(self) -> int:
        return self.trained + self.frozen


@dataclass(frozen=True)
class StateBytes:
    """On each rank's device, at the point of a step where it holds the most gradients."""

    weights: int
    gradients: int
    optimizer: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


@dataclass(frozen=True)
class Traffic:
    """The bytes that a rank sends in a step, on many ranks."""

    overlapped: float
    cover: float  # the share of the step's computing that those can hide behind
    exposed: float = 0


class Backend(ABC):
    """Making one costs nothing, which is all that `plan` needs. `attach` starts it."""

    is_sharded = False  # whether ranks hold different fragments
    moves_weights = False  # whether a weight is whole only while its block runs

    ranks: Ranks
    accelerator: Accelerator
    wrapped: Any  # what accelerate has made of the module
    holders: list[list[Tensor]]  # for each of the optimiser's groups, the tensors that it really steps
    fragments: list[Fragment]

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abstractmethod
    def state_bytes(self, size: ModelSize, world: int) -> StateBytes: ...

    def kept_weight_bytes(self, size: ModelSize) -> int:
        """The backward pass keeps the weights that the forward pass used, if those were a copy."""
        return 0 if self.layout.precision == "fp32" else HALF_BYTES * size.weights

    @abstractmethod
    def traffic(self, size: ModelSize, node_share: float) -> Traffic:
        """`node_share` is the share of all ranks whose own messages leave by one link."""

    @abstractmethod
    def attach(
        self, module: nn.Module, optimizer: torch.optim.Optimizer, names: dict[Tensor, str], ranks: Ranks
    ) -> None:
        """Takes the module over, and sets `holders` and `fragments`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What really runs, read from the objects that do."""

    @abstractmethod
    def micro_step(self, is_last: bool) -> AbstractContextManager[None]:
        """Around a micro-batch's `wrapped(batch)` and `backward`."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Gradients are averaged over the ranks."""

    @abstractmethod
    def gradient_norm(self) -> Tensor:
        """Over all ranks. The optimiser asks for it during its step."""

    @abstractmethod
    def finish_step(self) -> Tensor:
        """After the last backward pass. Returns the gradient's norm, once the weights are updated."""

    def own_part(self, weight: Tensor, name: str) -> tuple[Piece, Tensor]:
        """Of a frozen weight, which has no fragment."""
        return Piece(name, 0, weight.numel()), weight.detach().view(-1)

    def close(self) -> None:
        """Lets go of the weights and their state, so that a sweep in one process does not pile them up."""
        forget_accelerator()

    def require_running(self, name: str) -> None:
        """accelerate can fall back to another engine, or to one process, and say nothing."""
        found = self.name, self.accelerator.num_processes
        if found != (name, self.ranks.world):
            raise RuntimeError(f"Asked for {name} on {self.ranks.world} ranks, and got {found[0]} on {found[1]}.")


def forget_accelerator() -> None:
    """accelerate keeps its settings for the life of the process, and has no public way to start afresh."""
    AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def accelerate_settings(**changes: str | None) -> Iterator[None]:
    """accelerate reads its settings from the environment, where the launcher's may not be the recipe's."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    variables.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
    forget_accelerator()
    with clear_environment(), redirect_stdout(None):
        os.environ.update({name: value for name, value in (variables | changes).items() if value is not None})
        yield
