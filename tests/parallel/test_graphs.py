"""Replaying regions, with a recorder that does on a CPU what a CUDA graph does: repeat kernels on fixed tensors."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import swinvit
from swinvit.models.encoder import Drops
from swinvit.parallel.graphs import Graphs, graph_obstacle
from swinvit.parallel.layout import Layout


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, tree_leaves(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, results in self.calls:
            for fixed, fresh in zip(results, tree_leaves(operator(*arguments, **options))):
                if fixed is not None:
                    fixed.data.copy_(fresh)


class TapeRecorder:
    made = 0
    rehearsing = nullcontext

    @contextmanager
    def recording(self):
        TapeRecorder.made += 1
        with Tape() as tape:
            yield tape.replay


MODELS = {
    "vit_tiny_patch8_32": {"dim": 24, "depth": 3},
    "swin_tiny_patch4_window4_32": {"dim": 12, "depth": [2, 1], "heads": [1, 2]},
}


def pair_of(name):
    torch.manual_seed(0)
    plain = swinvit.create_model(name, 3, drop_path=0.4, **MODELS[name])
    plain.skips_dropped = False
    replayed = copy.deepcopy(plain)
    return plain, replayed, Graphs(replayed, TapeRecorder)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_replays_train_as_the_plain_model_does_over_micro_batches_and_a_change_of_size(name, batch):
    plain, replayed, graphs = pair_of(name)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (plain, replayed)]
    random, made_before = np.random.default_rng(0), TapeRecorder.made
    for size in (16, 16, 32, 32):
        for _ in range(2):
            images, draws = torch.randn(batch, 3, size, size), Drops(random.random((batch, plain.branches)))
            plain(images, draws).square().mean().backward()
            with graphs.one_pass(images.shape):
                logits = replayed(images, draws)
            logits.square().mean().backward()
        for expected, got in zip(plain.parameters(), replayed.parameters()):
            torch.testing.assert_close(got.grad, expected.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert TapeRecorder.made - made_before == 2 * 2 * len(graphs.calls) > 0  # two sizes, forward and backward


def test_weights_that_moved_are_refused_and_not_read_stale():
    _, model, graphs = pair_of("vit_tiny_patch8_32")
    images = torch.randn(2, 3, 32, 32)
    with graphs.one_pass(images.shape):
        model(images).sum().backward()
    weight = model.blocks[1].mlp.fc1.weight
    weight.data = weight.data.clone()
    with pytest.raises(RuntimeError, match="moved"), graphs.one_pass(images.shape):
        model(images)


@pytest.mark.parametrize(
    ("settings", "layout", "share", "reason"),
    [
        ([], {}, 16, None),
        ([], {"micro_steps": 4}, 16, None),
        ([], {"micro_steps": 3}, 16, "equal micro-batches"),
        ([], {"zero": 3}, 16, "ZeRO-3"),
        ([], {"compiled": False}, 16, "not compiled"),
        (["parallel.activation_checkpointing=true"], {}, 16, "activation checkpointing"),
        (["model.dropout=0.1"], {}, 16, "dropout"),
    ],
)
def test_the_reason_why_graphs_are_not_used(settings, layout, share, reason):
    usual = {"zero": 1, "offload": False, "precision": "bf16", "on_gpu": True, "compiled": True}
    recipe = swinvit.load_recipe("tiny_vit", [*settings, f"train.batch_size={2 * share}"])
    obstacle = graph_obstacle(recipe, Layout(**usual | layout), 2)
    assert reason in obstacle if reason else obstacle is None


def test_ranks_with_unequal_shares_agree_on_graphs():
    layout = Layout(1, False, "bf16", True, micro_steps=2, compiled=True)
    assert "7 images" in graph_obstacle(swinvit.load_recipe("tiny_vit", ["train.batch_size=15"]), layout, 2)
