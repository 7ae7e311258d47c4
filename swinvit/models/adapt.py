"""Carrying weights over to another resolution, window or set of classes."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinvit.console import warn
from swinvit.errors import UserError
from swinvit.models.catalog import adjusted, build
from swinvit.models.encoder import Encoder
from swinvit.models.vit import ViT


def resize_bias_table(table: Tensor, rows: int) -> Tensor:
    """[(2w-1)^2, heads] for another window, bicubically, as Swin's authors do."""
    old, new = round(len(table) ** 0.5), round(rows**0.5)
    planes = F.interpolate(table.T.reshape(1, -1, old, old), (new, new), mode="bicubic")
    return planes[0].flatten(1).T.contiguous()


def _resized(source: Encoder, name: str, tensor: Tensor, wanted: Tensor) -> Tensor:
    if tensor.shape == wanted.shape:
        return tensor
    if name.endswith("relative_position_bias_table"):
        return resize_bias_table(tensor, len(wanted))
    if isinstance(source, ViT) and name == "pos_embed":
        grid = round((wanted.shape[1] - source.prefix) ** 0.5)
        return torch.cat([tensor[:, : source.prefix], source.position_table(grid, grid).flatten(0, 1)[None]], dim=1)
    if isinstance(source, ViT) and name in ("pos_rows", "pos_columns"):
        columns, rows = source.position_table(len(wanted), len(wanted)).chunk(2, dim=-1)
        return rows[:, 0] if name == "pos_rows" else columns[0]
    raise UserError(
        f"{name} cannot be resized from {list(tensor.shape)} to {list(wanted.shape)}. Keep the weights' size."
    )


def with_learned_positions(model: ViT) -> Encoder:
    """The same function, with its position embedding as one table: the only kind that other libraries have."""
    if model.config.positions == "learned":
        return model
    grid = model.config.grid
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("pos_")}
    state["pos_embed"] = F.pad(model.position_table(grid, grid).detach().flatten(0, 1), (0, 0, model.prefix, 0))[None]
    result = build(replace(model.config, positions="learned"))
    result.load_state_dict(state)
    result.card = replace(model.card, config=result.config)
    return result


@torch.no_grad()
def adapt(source: Encoder, classes: list[str], head_classes: list[str] | None = None, **changes: Any) -> Encoder:
    """`source` with the `changes` to its config and a head for `classes`.

    The head is zero, and replaces the pre-logits layer too, unless `head_classes` names the old head's rows.
    """
    if isinstance(source, ViT):
        if source.config.positions == "sinusoidal":
            source = with_learned_positions(source)  # another grid would give the same places other sinusoids
        if head_classes is None:
            changes["pre_logits"] = False
    model = build(adjusted(source.config, num_classes=len(classes), **changes))
    old, new = source.state_dict(), model.state_dict()
    head = [f"{model.head_name}.weight", f"{model.head_name}.bias"]
    if missing := [name for name in new if name not in old and name not in head]:
        raise UserError(f"model.init has no {missing[0]}. Remove the `model` keys that change its architecture.")
    if unused := [name for name in old if name not in new and name not in head and not name.startswith("pre_logits")]:
        raise UserError(
            f"model.init's {unused[0]} would be lost. Remove the `model` keys that change its architecture."
        )
    state = {name: _resized(source, name, old[name], wanted) for name, wanted in new.items() if name not in head}
    state |= {name: torch.zeros_like(new[name]) for name in head if name in new}
    if head_classes is not None:
        row_of = {name: row for row, name in enumerate(head_classes)}
        pairs = [(row, row_of[name]) for row, name in enumerate(classes) if name in row_of]
        if not pairs:
            raise UserError("The weights' head shares no class name with the data. Set model.init_head=zero.")
        if absent := [name for name in classes if name not in row_of]:
            warn(
                f"The weights' head has no row for {len(absent)} classes, which start at zero: {', '.join(absent[:10])}"
            )
        to, of = torch.tensor(pairs).T
        for name in head:
            state[name][to] = old[name][of]
    model.load_state_dict(state)
    return model
