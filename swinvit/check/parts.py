"""The parts of the check, and their cases."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

from swinvit.check import kernels, training
from swinvit.check.setting import GPU, MODELS, Figures

Cases = dict[str, Callable[[Path], Figures]]  # by title; each is given the folder with the data
STAGES = {0: "DDP", 1: "ZeRO-1", 2: "ZeRO-2", 3: "ZeRO-3"}
OPTIONS = {
    "offloaded": ["parallel.zero=2", "parallel.offload=true"],
    "recomputed": ["parallel.zero=3", "parallel.activation_checkpointing=true"],
    "recomputed selectively": ["parallel.zero=0", "parallel.activation_checkpointing=selective"],
}


def _network() -> Cases:
    return {"collectives": training.collectives}


def _half_precisions() -> list[str]:
    if not GPU:
        return []
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return ["bf16", "fp16"]
    return ["fp16"]


def _kernel() -> Cases:
    halves = _half_precisions()
    cases: Cases = {"augmentation": kernels.augmentation}
    for precision in [*halves, "fp32"]:
        cases[f"window attention in {precision}"] = partial(kernels.window_attention, precision=precision)
    if kernels.is_hopper():
        for precision in halves:
            cases[f"Hopper's kernels in {precision}"] = partial(kernels.hopper_kernels, precision=precision)
    return cases


def _gradients(model: str, settings: list[str]) -> Callable[[Path], Figures]:
    return lambda work: training.gradients(work, model, *settings)


def _zero() -> Cases:
    cases: Cases = {}
    for model in MODELS:
        for zero, stage in STAGES.items():
            cases[f"{model} under {stage}"] = _gradients(model, [f"parallel.zero={zero}"])
    return cases


def _muon() -> Cases:
    cases: Cases = {}
    for model in MODELS:
        for zero, stage in STAGES.items():
            cases[f"{model} under {stage}"] = partial(training.muon, model=model, zero=zero)
    return cases


def _options() -> Cases:
    options = dict(OPTIONS)
    if GPU:
        options["in fp16"] = ["parallel.zero=2", "train.precision=fp16"]
    cases: Cases = {}
    for model, title in zip(cycle(MODELS), options):  # each is compiled anew, so the models take turns
        cases[f"{model} {title}"] = _gradients(model, options[title])
    return cases


def _resume() -> Cases:
    return {
        "Swin": partial(training.resume, model="Swin", exactly=False),
        "ViT with Muon, bit for bit": partial(training.resume, model="ViT", exactly=True),
    }


def _sweep() -> Cases:
    return {model: partial(training.sweep, model=model) for model in MODELS}


def _auto() -> Cases:
    return {"the flagship": training.auto}


PARTS: dict[str, Callable[[], Cases]] = {
    "network": _network,
    "kernel": _kernel,
    "zero": _zero,
    "muon": _muon,
    "options": _options,
    "resume": _resume,
    "sweep": _sweep,
    "auto": _auto,
}
