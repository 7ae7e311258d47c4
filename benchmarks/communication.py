"""The bytes that each ZeRO stage hands to collectives, and what follows for 8 to 512 GPUs.

python benchmarks/communication.py          counts them on two CPU ranks, then prints the model
"""

import os
import sys
from collections import Counter
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import swinvit
from swinvit.data.loading.batches import largest_batch
from swinvit.data.needs import Needs
from swinvit.jobs.plan import Cluster, step_seconds
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import join
from swinvit.processes import run_ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.memory import size_of
from swinvit.train.preparing import Prepared


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sent = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "c10d":
            name = operator.name().split("::")[1].strip("_")
            whole = max(sum(t.nbytes for t in tree_leaves(a) if isinstance(t, torch.Tensor)) for a in arguments)
            self.sent[name] += whole * (2 if name.startswith("allreduce") else 1)
        return operator(*arguments, **options or {})


def count():
    ranks, recipe = join(), swinvit.load_recipe("tiny_vit", ["model.dim=384", "model.depth=12", "data.image_size=16"])
    for zero in range(4):
        for micro_steps in (1, 4):
            objective = build_objective(recipe, ["a", "b"])
            parameters = sum(weight.numel() for weight in objective.parameters())
            layout = Layout(zero, False, "fp32", False, micro_steps)
            engine = Engine(Prepared(objective, layout, ranks), layout, ranks)
            batches = [largest_batch(Needs(), 2, 16, ranks.device)] * micro_steps
            for _ in range(2):
                engine.update(batches, 1e-3)
            with Collectives() as seen:
                engine.update(batches, 1e-3)
            if ranks.leads:
                sent = {name: round(size / parameters, 1) for name, size in seen.sent.items()}
                print(
                    f"stage {zero}, {micro_steps} micro-batches: bytes a parameter {sent}",
                    flush=True,
                )
    os._exit(0)


def model():
    for name in ("vit_l16_21k", "swin_l_21k"):
        with torch.device("meta"):
            objective = build_objective(swinvit.load_recipe(name), [""] * 21_841)
        for gpus in (8, 32, 128, 512):
            cluster, share = replace(Cluster(), gpus=gpus), 4096 // gpus
            computing = 6 * objective.macs(224) * share / (312e12 * cluster.mfu)
            shares = [
                computing
                / step_seconds(
                    size_of(objective), computing, Layout(zero, False, "bf16", True, -(-share // 128)), cluster
                )
                for zero in range(4)
            ]
            print(f"| {name} | {gpus} | " + " | ".join(f"{value:.0%}" for value in shares) + " |")


if __name__ == "__main__":
    if "RANK" in os.environ:
        count()
    if not run_ranks([sys.executable, __file__], 2):
        model()
