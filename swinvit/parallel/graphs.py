"""Replaying each region's forward and backward pass as a CUDA graph.

The host needs longer to launch a block's kernels than a fast GPU needs to run them, unless the micro-batch is large.
A graph launches them all in one call. Each region has its own two, and not the whole model one, so gradients still
reach DDP and ZeRO block by block and travel while the backward pass goes on.

A graph reads and writes fixed addresses. One region's output is the next one's input as it lies, and all graphs share
a pool of memory, which is safe as long as every pass calls the regions in the order in which they were recorded.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from swinvit.data.sampling.order import split_evenly
from swinvit.models.layers import Region
from swinvit.parallel.blocks import wrap_forward
from swinvit.parallel.choosing import backend_for
from swinvit.parallel.layout import Layout, micro_steps_for, shares, unit_of
from swinvit.recipe.schema import Recipe

AMPLE_MEMORY = 0.25  # of the GPU's; with this much free, validation has room beside the graphs


def graph_obstacle(recipe: Recipe, layout: Layout, world: int) -> str | None:
    """Why a GPU cannot use graphs, if it cannot. The answer is the same on every rank."""
    if not layout.compiled:
        return "the blocks are not compiled"
    if not layout.is_built_in:
        return "swinvit cannot know that this model or objective is safe to record"
    if backend_for(layout).moves_weights:
        return "ZeRO-3 moves the weights"
    if recipe.parallel.activation_checkpointing:
        return "they would hold memory that activation checkpointing is meant to free"
    if recipe.model.dropout or recipe.model.attention_dropout:
        return "dropout would not repeat after a resume"
    for images in sorted({len(share) for share in shares(recipe, world)}):
        if len({len(part) for part in split_evenly(range(images), layout.micro_steps, unit_of(recipe))}) > 1:
            return f"{images} images do not make {layout.micro_steps} equal micro-batches"
    return None


def with_micro_batch(layout: Layout, recipe: Recipe, world: int, micro_batch_size: int) -> Layout:
    """The layout with all that follows from that size: how many micro-batches, and whether they are replayed."""
    layout = replace(layout, micro_steps=micro_steps_for(recipe, world, micro_batch_size))
    wanted = layout.on_gpu and recipe.train.cuda_graphs
    return replace(layout, graphed=wanted and graph_obstacle(recipe, layout, world) is None)


class Recorder:
    """Records graphs on one stream into one pool of memory."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For a first run, since compiling and tuning kernels cannot be recorded."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            yield

    @contextmanager
    def recording(self) -> Iterator[Callable[[], None]]:
        """Yields the function that will replay what is launched inside."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on using the GPU meanwhile.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            yield graph.replay


class _Call:
    """One call of a region: its two graphs, and the tensors that they read and write."""

    def __init__(self, region: Region, arguments: Any, recorder: Recorder, is_first: bool) -> None:
        self.region, self.recorder, self.is_first = region, recorder, is_first
        self.weights = [weight for weight in region.parameters() if weight.requires_grad]
        self.addresses = [weight.data_ptr() for weight in self.weights]
        # Stand-ins share the weights' memory and none of their hooks, which must not run while recording.
        stand_ins: dict[str, Tensor] = {
            name: nn.Parameter(w.detach(), w.requires_grad) for name, w in region.named_parameters()
        }
        arguments = pytree.tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), arguments)
        self.inputs = _tensors_in(arguments)
        self.sources = [tensor for tensor in (*self.inputs, *stand_ins.values()) if tensor.requires_grad]
        run = partial(torch.func.functional_call, region, stand_ins, *arguments)

        with recorder.rehearsing():
            out = run()
            with torch.autocast(out.device.type, enabled=False):
                torch.autograd.grad(out, self.sources, torch.zeros_like(out))
            del out
        with recorder.recording() as self.replay_forward:
            self.out = run()
        self.replay_backward: Callable[[], None] | None = None

    def forward(self, inputs: list[Tensor]) -> Tensor:
        if [weight.data_ptr() for weight in self.weights] != self.addresses:
            raise RuntimeError("The weights have moved since they were recorded. Set train.cuda_graphs=false.")
        for fixed, given in zip(self.inputs, inputs, strict=True):
            _put(fixed, given)
        self.replay_forward()
        return self.out.detach()

    def backward(self, d_out: Tensor) -> list[Tensor | None]:
        """The gradients of the inputs, and then of the weights."""
        if self.replay_backward is None:
            self.d_out = d_out.contiguous()
            with self.recorder.recording() as self.replay_backward:
                self.gradients = torch.autograd.grad(self.out, self.sources, self.d_out)
        _put(self.d_out, d_out)
        self.replay_backward()
        gradients = iter(self.gradients)
        # Autograd may keep a gradient that leaves the regions, and the next replay would overwrite it, so those are
        # copied. Multiplying by one does that for all weights in one launch.
        hand_over = Tensor.clone if self.is_first else Tensor.detach
        of_inputs = [hand_over(next(gradients)) if tensor.requires_grad else None for tensor in self.inputs]
        of_weights = torch._foreach_mul(list(gradients), 1.0) if self.weights else ()
        return [*of_inputs, *of_weights]


def _tensors_in(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _put(fixed: Tensor, given: Tensor) -> None:
    if given.data_ptr() != fixed.data_ptr():
        fixed.data.copy_(given)  # through `data`, or autograd would take this for a change to what it saved


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs_and_weights: Tensor) -> Tensor:
        ctx.call = call
        return call.forward(list(inputs_and_weights[: len(call.inputs)]))

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(*d_outs)


class Graphs:
    """Takes over the regions of a model. Within `one_pass` they are replayed, and outside it they run as before."""

    def __init__(self, model: nn.Module, new_recorder: Callable[[], Recorder] = Recorder) -> None:
        self.new_recorder = new_recorder
        self.recorder: Recorder | None = None
        self.calls: list[_Call] = []
        self.shapes: Hashable = None
        self.position: int | None = None  # of the next call, during a pass
        for region in model.modules():
            if isinstance(region, Region):
                self._take_over(region)

    def _take_over(self, region: Region) -> None:
        wrap_forward(region, lambda forward: partial(self._call, region, forward))

    @contextmanager
    def one_pass(self, shapes: Hashable) -> Iterator[None]:
        """Around one forward pass. Other `shapes` than the last pass had are recorded anew."""
        if shapes != self.shapes:
            self.forget()
            self.shapes, self.recorder = shapes, self.new_recorder()
        self.position = 0
        try:
            yield
        finally:
            self.position = None

    def forget(self) -> None:
        """Frees the graphs' memory, which nothing else can use while they exist."""
        self.calls, self.shapes, self.recorder = [], None, None
        gc.collect()  # now, because destroying an old graph while a new one is recorded is an error

    def make_room(self) -> None:
        """Frees the graphs before other work on the GPU, unless there is ample memory: recording again takes time."""
        free, total = torch.cuda.mem_get_info()
        if free < AMPLE_MEMORY * total:
            self.forget()

    def _call(self, region: Region, forward: Callable[..., Tensor], *positional: Any, **named: Any) -> Tensor:
        position = self.position
        if position is None or not torch.is_grad_enabled():
            return forward(*positional, **named)
        inputs = _tensors_in((positional, named))
        if not any(tensor.requires_grad for tensor in chain(inputs, region.parameters())):
            return forward(*positional, **named)  # it is frozen, and so is all before it
        if position == len(self.calls):
            assert self.recorder
            self.position = None  # recording calls the region itself
            is_first = not self.calls or region is self.calls[0].region  # an objective may run the model twice
            self.calls.append(_Call(region, (positional, named), self.recorder, is_first))
        call = self.calls[position]
        if call.region is not region:
            raise RuntimeError("The model calls its blocks in a changing order. Set train.cuda_graphs=false.")
        self.position = position + 1
        return _Replay.apply(call, *inputs, *call.weights)
