"""Switching to fused kernels, once each has agreed with its PyTorch reference on every rank's own device."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swinvit.data.images.augment import Apply, apply_plainly, draw_augmentation
from swinvit.models.attention import Attention
from swinvit.models.cost import BlockShape
from swinvit.models.encoder import Encoder
from swinvit.models.layers import Block, DropPath, LayerNorm, LayerScale, Mlp, PostNormBlock
from swinvit.models.swin import WindowAttention
from swinvit.models.swin_v2 import CosineAttention
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.schema import Recipe
from swinvit.train.choices import Choices, first_fault

TOLERANCE = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # of a tensor's norm
AUGMENT_TOLERANCE = 0.1  # of an image's norm; a warp that takes the nearest pixel may round a few the other way
# Kernels that take the place of cuBLAS or cuDNN do so only where they were measured to be faster.
HOPPER = 9
MAX_VIT_TOKENS = 577
MAX_VIT_HEAD_DIM = 64
TRIAL_TOKENS = 197  # as many as a ViT has, which fills no tile exactly
TRIAL_SIDE = 7
# Kernels are named as module:name, since importing one needs Triton or numba.
GPU_ATTENTION = "swinvit.kernels.fused_windows:window_attention"
GPU_MLP = "swinvit.kernels.fused_mlp:mlp"
CPU_ATTENTION = "swinvit.kernels.cpu_attention:window_attention"
CPU_MLP = "swinvit.kernels.cpu_mlp:mlp"
Kernel = Callable[..., Any]


class Case(NamedTuple):
    """A layer, and the shape of one image's input to it."""

    layer: Any  # an Attention, Mlp or Block
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Candidate:
    """A kernel, the layers that could run on it, and the cases that it must pass first."""

    title: str
    kernel: str
    layers: list[Any]
    cases: list[Case]
    obstacle: str | None


def disagreement(case: Case, kernel: Kernel, layout: Layout, device: torch.device) -> float:
    """The largest relative error of the kernel's output and gradients, against the reference in fp32."""
    generator = torch.Generator().manual_seed(0)
    inputs, d_out = torch.randn(2, 2, *case.shape, generator=generator).to(device)
    inputs.requires_grad_()
    drawn = {}
    for weight in case.layer.parameters():  # a new layer's attention is too even to show a mistake
        drawn[id(weight)] = nn.Parameter(torch.randn(weight.shape, generator=generator) * weight.shape[-1] ** -0.5)
    trial = copy.deepcopy(case.layer, drawn).eval().to(device)

    # A block is tried with drop-path, with factors that show if they go to the wrong image or branch.
    paths = DropPath(d_out.new_tensor([0.5, 1.5])), DropPath(d_out.new_tensor([1.25, 0.75]))
    arguments = [inputs, paths] if isinstance(trial, Block) else [inputs]

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [out.float(), *torch.autograd.grad(out, [inputs, *trial.parameters()], d_out.to(out.dtype))]

    expected = with_gradients(trial(*arguments))
    trial.kernel = kernel
    with layout.autocast():
        out = trial(*arguments)
    errors = [(got - wanted).norm() / wanted.norm() for got, wanted in zip(with_gradients(out), expected)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def augment_disagreement(apply: Apply, recipe: Recipe, size: int, device: torch.device, count: int = 128) -> float:
    """The largest relative error of any of `count` images, which are enough to meet every operation."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(0)).to(device)
    pixels = (255 * torch.nn.functional.interpolate(coarse, size, mode="bilinear")).to(torch.uint8)
    drawn = draw_augmentation(recipe, 0, range(count), 1.0, size)
    got, wanted = torch.full((2, *pixels.shape), torch.nan, device=device)
    apply(drawn, pixels, got)
    apply_plainly(drawn, pixels, wanted)
    errors = (got - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1).clamp(min=size)
    return errors.nan_to_num(torch.inf).max().item()


def _checked(
    title: str, name: str, error_of: Callable[[Kernel], float], tolerance: float, ranks: Ranks, choices: Choices
) -> Kernel | None:
    """The kernel of that name, if it passes on every rank. Says which, and why not."""
    kernel, error = None, 0.0

    def trial() -> str | None:
        nonlocal kernel, error
        module, _, attribute = name.partition(":")
        kernel = getattr(import_module(module), attribute)
        error = error_of(kernel)
        return f"the kernel is off by {error:.2g} on this device" if error > tolerance else None

    if fault := first_fault(trial, ranks):
        choices.fall_back(f"{title} runs on the slower PyTorch reference: {fault}")
        return None
    choices.note(f"{title} runs on the fused kernel, which is within {error:.1g} of the reference here.")
    return kernel


def _image_sizes(recipe: Recipe) -> list[int]:
    return sorted({recipe.data.image_size, *recipe.stage_sizes})


def _inputs_of_blocks(model: Encoder, recipe: Recipe) -> list[tuple[Block, BlockShape]]:
    """Each of swinvit's own blocks, with each shape of its input in the run. A subclass may compute anything."""
    stages = [(size, stage.patch_drop) for size, stage in zip(recipe.stage_sizes, recipe.ramp.stages)]
    found: list[tuple[Any, BlockShape]] = []
    for size, patch_drop in sorted({(recipe.data.image_size, 0.0), *stages}):
        pairs = zip(model.all_blocks(), model.block_shapes(size, patch_drop))
        found += [(block, shape) for block, shape in pairs if type(block) in (Block, PostNormBlock)]
    return found


def _of_kind(inputs: list[tuple[Block, BlockShape]], part: str, kind: type) -> list[tuple[Any, BlockShape]]:
    layers = [(block.get_submodule(part), shape) for block, shape in inputs]
    return [(layer, shape) for layer, shape in layers if type(layer) is kind]


def _candidate(title: str, kernel: str, cases: list[Case], obstacle: str | None) -> Candidate:
    """Layers that are alike in their shapes and their shift are tried once."""
    distinct = {(case.shape, getattr(case.layer, "shifted", False)): case for case in reversed(cases)}
    layers = list(dict.fromkeys(case.layer for case in cases))
    return Candidate(title, kernel, layers, list(reversed(distinct.values())), obstacle)


def _window_attention(inputs: list[tuple[Block, BlockShape]], kernel: str) -> Candidate:
    layers = _of_kind(inputs, "attn", WindowAttention) + _of_kind(inputs, "attn", CosineAttention)
    cases = [Case(layer, (*shape.grid, shape.dim)) for layer, shape in layers]
    suited = [case for case in cases if case.layer.suits_kernel(case.layer.windows_over(*case.shape[:2]))]
    obstacle = None
    if any(case.layer.attention_dropout for case in cases):
        obstacle = "the kernel has no attention dropout"
    elif not suited:
        obstacle = "the windows do not tile the maps"
    cases = suited or cases
    return _candidate("Window attention", kernel, cases, obstacle)


def _global_attention(inputs: list[tuple[Block, BlockShape]], kernel: str) -> Candidate:
    layers = _of_kind(inputs, "attn", Attention)
    obstacle = None
    if any(layer.attention_dropout for layer, _ in layers):
        obstacle = "the kernel has no attention dropout"
    elif any(layer.changes_qk for layer, _ in layers):
        obstacle = "the kernel has no QK-norm and no rotary positions"
    elif any(shape.tokens > MAX_VIT_TOKENS or layer.head_dim > MAX_VIT_HEAD_DIM for layer, shape in layers):
        obstacle = f"the kernel is for up to {MAX_VIT_TOKENS} tokens and heads up to {MAX_VIT_HEAD_DIM} wide"
    cases = [Case(layer, (shape.tokens, shape.dim)) for layer, shape in layers]
    return _candidate("Attention", kernel, cases, obstacle)


def _mlp(inputs: list[tuple[Block, BlockShape]], kernel: str, recipe: Recipe) -> Candidate:
    cases = [Case(layer, (TRIAL_TOKENS, shape.dim)) for layer, shape in _of_kind(inputs, "mlp", Mlp)]
    obstacle = None
    if any(case.layer.drop.p for case in cases):
        obstacle = "the kernel has no dropout"
    elif recipe.parallel.activation_checkpointing == "selective":
        obstacle = "selective checkpointing keeps the product that the kernel never stores"
    elif any(case.layer.fc1.in_features % 8 or case.layer.fc1.out_features % 8 for case in cases):
        obstacle = "the kernel needs widths that are multiples of 8"
    return _candidate("The MLP", kernel, cases, obstacle)


def _is_plain(block: Block) -> bool:
    if type(block) is not Block or getattr(block.attn, "changes_qk", False):
        return False
    kinds = [type(part) for part in (block.norm1, block.attn, block.norm2, block.mlp)]
    return kinds in ([LayerNorm, Attention, LayerNorm, Mlp], [LayerNorm, WindowAttention, LayerNorm, Mlp])


def _norms(inputs: list[tuple[Block, BlockShape]]) -> Candidate:
    cases = []
    for block, shape in inputs:
        if _is_plain(block):
            grid = (TRIAL_SIDE, TRIAL_SIDE) if shape.has_windows else (TRIAL_SIDE**2,)
            cases.append(Case(block, (*grid, shape.dim)))
    obstacle = None
    if any(case.layer.mlp.drop.p or isinstance(case.layer.ls1, LayerScale) for case in cases):
        obstacle = "the kernel has no dropout and no LayerScale"
    return _candidate("Layer norm", "swinvit.kernels.fused_norm:block", cases, obstacle)


def candidates(model: Encoder, recipe: Recipe, layout: Layout, is_hopper: bool) -> list[Candidate]:
    """Whole blocks come first, so that their reference has no kernel inside it yet."""
    inputs, found = _inputs_of_blocks(model, recipe), []
    if is_hopper and layout.precision != "fp32":
        found += [_norms(inputs), _mlp(inputs, GPU_MLP, recipe), _global_attention(inputs, GPU_ATTENTION)]
    if recipe.train.fused_windows:
        found.append(_window_attention(inputs, GPU_ATTENTION))
    return [candidate for candidate in found if candidate.layers]


def cpu_candidates(model: Encoder, recipe: Recipe) -> list[Candidate]:
    inputs = _inputs_of_blocks(model, recipe)
    found = [_mlp(inputs, CPU_MLP, recipe), _global_attention(inputs, CPU_ATTENTION)]
    if recipe.train.fused_windows:
        found.append(_window_attention(inputs, CPU_ATTENTION))
    return [candidate for candidate in found if candidate.layers]


def fuse(candidate: Candidate, layout: Layout, ranks: Ranks, choices: Choices) -> None:
    if candidate.obstacle:
        choices.note(f"{candidate.title} runs without swinvit's kernel, since {candidate.obstacle}.")
        return

    def error_of(kernel: Kernel) -> float:
        return max(disagreement(case, kernel, layout, ranks.device) for case in candidate.cases)

    kernel = _checked(candidate.title, candidate.kernel, error_of, TOLERANCE[layout.precision], ranks, choices)
    for layer in candidate.layers:
        layer.kernel = kernel


def fuse_layers(model: Encoder, recipe: Recipe, layout: Layout, ranks: Ranks, choices: Choices) -> None:
    if not (layout.on_gpu and recipe.train.fused_kernels):
        return
    is_hopper = all(ranks.gather(torch.cuda.get_device_capability(ranks.device)[0] == HOPPER))
    for candidate in candidates(model, recipe, layout, is_hopper):
        fuse(candidate, layout, ranks, choices)


def fuse_cpu_layers(model: Encoder, recipe: Recipe, layout: Layout, ranks: Ranks, choices: Choices) -> None:
    if not recipe.train.fused_kernels:
        return
    has_avx512 = all(ranks.gather(torch.backends.cpu.get_cpu_capability() == "AVX512"))
    for candidate in cpu_candidates(model, recipe):
        obstacle = candidate.obstacle if has_avx512 else "the kernel is for processors with AVX-512"
        fuse(replace(candidate, obstacle=obstacle), layout, ranks, choices)


def choose_augmentation(recipe: Recipe, ranks: Ranks, choices: Choices) -> Apply:
    if not (ranks.device.type == "cuda" and recipe.train.fused_kernels):
        return apply_plainly

    def error_of(apply: Apply) -> float:
        return max(augment_disagreement(apply, recipe, size, ranks.device) for size in _image_sizes(recipe))

    name = "swinvit.data.images.fused_augment:apply_fused"
    return _checked("Augmentation", name, error_of, AUGMENT_TOLERANCE, ranks, choices) or apply_plainly
