"""The parts of the check, and their cases."""

from collections.abc import Callable
from functools import partial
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


def _kernel() -> Cases:
    halves = []
    if GPU:
        halves = ["bf16", "fp16"] if torch.cuda.is_bf16_supported(including_emulation=False) else ["fp16"]
    cases: Cases = {"augmentation": kernels.augmentation}
    for precision in [*halves, "fp32"]:
        cases[f"window attention in {precision}"] = partial(kernels.window_attention, precision=precision)
    for precision in halves if kernels.is_hopper() else []:
        cases[f"Hopper's kernels in {precision}"] = partial(kernels.hopper_kernels, precision=precision)
    return cases


def _gradients(model: str, settings: list[str]) -> Callable[[Path], Figures]:
    return lambda work: training.gradients(work, model, *settings)


def _zero() -> Cases:
    return {
        f"{model} under {stage}": _gradients(model, [f"parallel.zero={zero}"])
        for model in MODELS
        for zero, stage in STAGES.items()
    }


def _muon() -> Cases:
    return {
        f"{model} under {stage}": partial(training.muon, model=model, zero=zero)
        for model in MODELS
        for zero, stage in STAGES.items()
    }


def _options() -> Cases:
    options = OPTIONS | ({"in fp16": ["parallel.zero=2", "train.precision=fp16"]} if GPU else {})
    # Each is compiled anew, so the models take turns.
    return {
        f"{model} {title}": _gradients(model, settings)
        for model, (title, settings) in zip([*MODELS, *MODELS], options.items())
    }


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
