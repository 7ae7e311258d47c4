"""python benchmarks/checkpoint.py: how long a save of ViT-L's weights and AdamW state holds up training."""

import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from common import batch_of, seconds

import swinvit
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.runs.checkpoints import Manifest, ScalerState
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.preparing import Prepared
from swinvit.train.saving import Saver

recipe = swinvit.load_recipe("vit_l16_21k", ["train.compile=false"])
objective = build_objective(recipe, [str(label) for label in range(21_841)])
layout = Layout(0, False, "fp32", False)
engine = Engine(Prepared(objective, layout, Ranks()), layout, Ranks())
batch = batch_of(torch.randn(1, 3, 224, 224), torch.zeros(1, dtype=torch.long))
manifest = Manifest(step=3, milestone=False, transfer=[], recipe={}, identity={}, card={}, guard=ScalerState())
steps = [seconds(lambda: engine.update([batch], 1e-4)) for _ in range(3)]

saver, accelerator, optimizer = Saver(engine), Accelerator(cpu=True), torch.optim.AdamW(objective.parameters())
for weight in objective.parameters():  # the very same tensors
    moments = {
        name: engine.optimizer.slots[kind][weight] for name, kind in (("exp_avg", "moment1"), ("exp_avg_sq", "moment2"))
    }
    optimizer.state[weight] = {"step": torch.tensor(3.0), **moments}
accelerator.prepare(objective, optimizer)
for _ in range(3):
    with tempfile.TemporaryDirectory() as work:
        stall = seconds(lambda work=work: saver.save(Path(work) / "ours", manifest))
        beside = seconds(lambda: engine.update([batch], 1e-4))
        rest = seconds(saver.wait)
        theirs = seconds(lambda work=work: accelerator.save_state(f"{work}/theirs"))
    print(
        f"stall {stall:.2f} s, save_state {theirs:.2f} s, ratio {theirs / stall:.1f}. Whole and flushed after "
        f"{stall + beside + rest:.1f} s. A step takes {min(steps):.2f} s, and {beside:.2f} s beside the writer."
    )
