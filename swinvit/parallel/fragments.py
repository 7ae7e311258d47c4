"""Where each named parameter's values lie on this rank, whatever the back end has done to them.

Under DDP a rank holds every parameter whole. Under ZeRO it holds a slice of one flat tensor for each parameter group,
which cuts across parameters. Either way the optimiser steps *holders*, and a fragment maps part of one to a name.
"""

from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """A stretch of a flattened parameter."""

    name: str
    start: int
    length: int

    @property
    def stop(self) -> int:
        return self.start + self.length


class Fragment(NamedTuple):
    piece: Piece
    holder: Tensor
    offset: int  # in the flattened holder

    def within(self, like_holder: Tensor) -> Tensor:
        """This fragment's part of the holder's values, gradient or optimiser state."""
        return like_holder.detach().view(-1)[self.offset : self.offset + self.piece.length]
