"""Timed cases compile side by side, and then each waits for its turn to have the machine alone."""

import gc
import sys
from functools import cache

import torch
import torch._dynamo
import torch._functorch.config
from step import our_step

from gpu.setting import DEVICE, GPU, blank_objective
from swinvit.recipe.loading import with_settings

READY = "ready"


@cache
def wait_for_turn():
    print(READY, flush=True)
    sys.stdin.readline()


def wait_once_compiled():
    """For a model that is compiled whole: its first step compiles both passes, and waits before it takes memory."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._dynamo.callback.on_compile_end(lambda _: wait_for_turn())


def free_memory():
    gc.collect()
    if GPU:
        torch.cuda.empty_cache()


def random_batch(recipe, classes):
    batch, size = recipe.train.batch_size, recipe.data.image_size
    return torch.randn(batch, 3, size, size, device=DEVICE), torch.randint(classes, (batch,), device=DEVICE)


def _forget(tensor):
    return (tensor.shape, tensor.stride(), tensor.dtype) if tensor.is_floating_point() else tensor


def _invent(kept):
    if isinstance(kept, torch.Tensor):
        return kept
    shape, stride, dtype = kept
    return torch.empty_strided(shape, stride, dtype=dtype, device=DEVICE)


def compile_our_blocks(recipe):
    """In little memory: like blocks share their code, so a shallow model will do, and it keeps no activations."""
    depth = blank_objective(recipe).model.config.depth
    shallow = {"model.depth": 2 if isinstance(depth, int) else [2] * len(depth), "train.cuda_graphs": False}
    step, _ = our_step(with_settings(recipe, shallow), *random_batch(recipe, 2), 2, "bf16")
    with torch.autograd.graph.saved_tensors_hooks(_forget, _invent):
        step()
    del step
    free_memory()
