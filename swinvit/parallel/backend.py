"""The contract of a back end: it holds the weights as fragments, runs a step, and tells its memory and traffic.

Master weights, sums of gradients and optimiser state are fp32 on every back end, and half precision is autocast. In a
bf16 run gradients and dense weights travel in bf16.
"""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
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
FORWARD_SHARE, BACKWARD_SHARE = 1 / 3, 2 / 3  # of a pass's computing
Names = dict[Tensor, str]  # of weights
# Steps one group. It is given the group's number, its holders' gradients, and the norm of all gradients on all ranks.
Update = Callable[[int, list[Tensor], Tensor], None]


@dataclass(frozen=True)
class ModelSize:
    """In elements."""

    trained: int
    frozen: int
    optimizer_state: int
    muon: int  # those of `trained` that Muon updates
    largest_region: int = 0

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
class Transfer:
    bytes: float  # that a rank sends in a step, where ranks are many
    collectives: int  # that it takes
    is_within_nodes: bool = False


@dataclass(frozen=True)
class Traffic:
    """What travels during one part of a step."""

    transfers: list[Transfer]
    cover: float  # the share of the step's computing that they can hide behind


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

    # What it costs

    @abstractmethod
    def state_bytes(self, size: ModelSize, world: int) -> StateBytes: ...

    def kept_weight_bytes(self, size: ModelSize) -> int:
        """The backward pass keeps the weights that the forward pass used, if those were a copy."""
        return 0 if self.layout.precision == "fp32" else HALF_BYTES * size.weights

    @abstractmethod
    def traffic(self, size: ModelSize, node_share: float) -> list[Traffic]:
        """`node_share` is the share of all ranks whose own messages leave by one link."""

    # Before it starts

    def build[M: nn.Module](self, make: Callable[[], M], ranks: Ranks) -> M:
        """Every rank makes the same module, on the host."""
        return make()

    def place(self, module: nn.Module, device: torch.device) -> None:
        """Once its blocks are compiled."""
        module.to(device)

    def trying_alone(self, module: nn.Module, device: torch.device) -> AbstractContextManager[None]:
        """Around a pass that a rank runs only to see whether it fits."""
        return nullcontext()

    @abstractmethod
    def attach(self, module: nn.Module, groups: list[Names], update: Update, ranks: Ranks) -> None:
        """Takes the module over, and sets `holders` and `fragments`. `groups` are the optimiser's."""

    # While it runs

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
    def finish_step(self) -> Tensor:
        """After the last backward pass. Returns the gradient's norm, once the weights are updated."""

    def editing_weights(self, module: nn.Module) -> AbstractContextManager[None]:
        """Between steps, around code that reads or changes weights element by element."""
        return nullcontext()

    def part_of(self, weight: Tensor, name: str) -> tuple[Piece, Tensor]:
        """What this rank keeps of a weight for computing with, which its master copy in `fragments` may not be."""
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
    # These are about DeepSpeed's calls and accelerate's, which a user can do nothing about.
    warnings.filterwarnings("ignore", r"`(torch\.distributed\.\w+|broadcast_buffers)` is deprecated")
    with clear_environment(), redirect_stdout(None):
        os.environ.update({name: value for name, value in (variables | changes).items() if value is not None})
        yield
