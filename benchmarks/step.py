"""python benchmarks/step.py [CASE ...]: an fp32 training step on the CPU, beside timm with fused attention and AdamW."""

import sys

import timm
import torch
from common import batch_of, best_of, show_rates

import swinvit
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.models.card import Card
from swinvit.models.formats import timm_format
from swinvit.parallel.graphs import with_micro_batch
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.preparing import Prepared

CASES = {
    "tiny_vit": ("tiny_vit", 128, []),
    "tiny_swin": ("tiny_swin", 128, []),
    "ViT-S/16": ("vit_s16_1k", 8, []),
    "Swin-T": ("swin_t_1k", 8, []),
    "Swin V2-T": ("swin_t_1k", 4, ["model.name=swinv2_tiny_window8_256", "data.image_size=256"]),
    "DeiT III-S": ("deit3_s16_21k", 8, ["optim.name=adamw", "model.uniform_drop_path=false"]),
    "DINOv2-S with registers": ("finetune", 4, ["model.init=null", "model.name=vit_small_patch14_reg4_dinov2"]),
    "DINOv3-S+": ("finetune", 4, ["model.init=null", "model.name=vit_small_plus_patch16_dinov3"]),
    "ViT-S/16, QK-norm, RMSNorm": ("vit_s16_1k", 4, ["model.qk_norm=true", "model.norm=rms"]),
}


def our_step(recipe, images, labels, classes, precision="fp32"):
    objective = build_objective(recipe, [str(label) for label in range(classes)])
    layout = Layout(0, False, precision, images.is_cuda, compiled=images.is_cuda)
    layout = with_micro_batch(layout, recipe, 1, recipe.train.batch_size)
    ranks = Ranks(device=images.device)
    engine = Engine(Prepared(objective, layout, ranks), layout, ranks)
    batch = batch_of(images, labels)
    return lambda: engine.update([batch], 1e-4), objective.model.config


def timm_model(recipe, config, device, fused_attention=True):
    """timm's model of the same architecture."""
    stored = timm_format.write(Card(config, Preprocessing.of(recipe.data)), {})[0]["config.json"]
    timm.layers.set_fused_attn(True, experimental=fused_attention)  # Swin's is off unless asked for
    options = {"num_classes": config.num_classes, "drop_path_rate": config.drop_path, **stored["model_args"]}
    model = timm.create_model(stored["architecture"], **options).to(device).train()
    if device.type == "cuda":
        model.to(memory_format=torch.channels_last)  # as its --channels-last does
    if recipe.train.has_bf16_residual(recipe.train.precision):
        # timm has no setting for a bf16 residual stream, but a hook gives it one.
        blocks = model.blocks if hasattr(model, "blocks") else model.layers
        blocks.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return model


def timm_step(recipe, config, images, labels, best=True, compiled=False, half=False):
    model = timm_model(recipe, config, images.device, best)
    fused = best or images.is_cuda
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused or None, capturable=images.is_cuda)
    forward = torch.compile(model) if compiled else model
    if images.is_cuda:
        images = images.contiguous(memory_format=torch.channels_last)

    def step():
        with torch.autocast(images.device.type, torch.bfloat16, half):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    for title in sys.argv[1:] or CASES:
        name, batch, settings = CASES[title]
        recipe = swinvit.load_recipe(name, [f"train.batch_size={batch}", "train.compile=false", *settings])
        images, labels = (
            torch.randn(batch, 3, recipe.data.image_size, recipe.data.image_size),
            torch.randint(100, (batch,)),
        )
        ours, config = our_step(recipe, images, labels, 100)
        peers = {
            "timm": timm_step(recipe, config, images, labels),
            "timm_default": timm_step(recipe, config, images, labels, False),
        }
        show_rates(title, batch, best_of(5, swinvit=ours, **peers))
