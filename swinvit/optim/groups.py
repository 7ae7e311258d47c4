"""Which weights are trained, by which rule, with what decay and at what share of the learning rate."""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from torch import Tensor, nn

from swinvit.errors import UserError, nearest
from swinvit.models.encoder import Encoder
from swinvit.parallel.blocks import dense_weights
from swinvit.recipe.schema import Optim

ADAMW, SGD, LAMB, MUON = "adamw", "sgd", "lamb", "muon"
MODEL, MOMENT1, MOMENT2, EMA = "model", "moment1", "moment2", "ema"  # the kinds of state, as checkpoints name them


@dataclass(frozen=True)
class Group:
    rule: str
    weight_decay: float
    lr_scale: float
    weights: list[Tensor]
    # Muon keeps one group, which its ranks can share out evenly, and scales each matrix's update by itself.
    own_scales: dict[Tensor, float] = field(default_factory=dict)
    has_momentum: bool = True

    def state_kinds(self, has_ema: bool) -> list[str]:
        kinds = [MOMENT1] if self.has_momentum else []
        if self.rule in (ADAMW, LAMB):
            kinds.append(MOMENT2)
        if has_ema:
            kinds.append(EMA)
        return kinds

    @property
    def elements(self) -> int:
        return sum(weight.numel() for weight in self.weights)


def freeze(weights: dict[str, nn.Parameter], patterns: list[str]) -> None:
    """A pattern matches a weight's name, or that of a layer which holds it."""
    for pattern in patterns:
        matching = [name for name in weights if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matching:
            raise UserError(f"model.freeze: no weight is called {pattern}. {nearest(pattern, weights)}")
        for name in matching:
            weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError("model.freeze leaves nothing to train. Remove one of its patterns.")


def _lr_scales(encoder: Encoder, optim: Optim) -> dict[Tensor, float]:
    """As in BEiT (Bao et al., 2022): the head has the full rate, and each block a fraction of the next one's."""
    depths, blocks = encoder.depths(), len(encoder.all_blocks())
    in_the_head = set(encoder.classifier.parameters())
    scales = {}
    for weight, depth in depths.items():
        factor = 1.0 if weight in in_the_head else optim.encoder_lr_factor
        scales[weight] = factor * optim.layer_decay ** (blocks + 1 - depth)
    return scales


def _rule(optim: Optim, is_dense: bool) -> str:
    """For a weight that does not go to Muon. Without decay, LAMB is Adam."""
    if optim.name == LAMB and is_dense and optim.weight_decay:
        return LAMB
    return SGD if optim.name == SGD else ADAMW


def parameter_groups(module: nn.Module, blocks: list[nn.Module], encoder: Encoder, optim: Optim) -> list[Group]:
    """Only the weights of dense layers decay, and only they can go to Muon."""
    dense = set(dense_weights(module).values())
    in_blocks = {weight for block in blocks for weight in block.parameters()}
    matrices = {"muon": dense & in_blocks, "muon_all": dense}.get(optim.name, set())
    scales = _lr_scales(encoder, optim)

    members: dict[tuple[str, bool, float], list[Tensor]] = defaultdict(list)
    for weight in module.parameters():
        if not weight.requires_grad:
            continue
        if weight in matrices:
            members[MUON, True, 1.0].append(weight)
        else:
            members[_rule(optim, weight in dense), weight in dense, scales.get(weight, 1.0)].append(weight)
    groups = []
    for (rule, decays, lr_scale), weights in sorted(members.items()):
        scaled = [weight for weight in weights if rule == MUON and scales.get(weight, 1) != 1]
        own_scales = {weight: scales[weight] for weight in scaled}
        has_momentum = rule != SGD or optim.momentum > 0
        groups.append(Group(rule, optim.weight_decay if decays else 0.0, lr_scale, weights, own_scales, has_momentum))
    return groups
