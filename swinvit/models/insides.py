"""What a model shows of itself to `inspect`."""

from dataclasses import dataclass, field

from torch import Tensor

from swinvit.kernels.windows import Windows


@dataclass(frozen=True)
class AttentionPlaces:
    """Where in the image the tokens are that one layer's attention weights connect."""

    tokens: Tensor  # [windows, N]: each one's number in the map, row by row, or -1 if it is at no place
    width: int  # of the map
    pixels: int  # along the side of a token
    heads: int


@dataclass(frozen=True)
class Insides:
    filters: Tensor  # of the patch embedding, [dim, 3, patch, patch]
    attention: list[AttentionPlaces]  # one for each block
    is_global: bool = False  # whether every block attends among the same tokens, so that attention can be rolled out
    reads_first_token: bool = False  # alone, so that the rollout starts there and not at the patches' mean
    positions: Tensor | None = None  # [rows, columns, dim]
    bias_tables: list[Tensor] = field(default_factory=list)  # for each stage, [blocks, heads, rows, columns]
    shifted: Windows | None = None  # the windows of the first block that shifts them
