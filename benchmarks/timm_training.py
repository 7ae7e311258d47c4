"""A swinvit recipe, trained with timm's model, transforms and optimiser. Its images are held in memory."""

import io
import math
from dataclasses import replace

import timm.data
import timm.layers
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F
import webdataset
from PIL import Image
from safetensors.torch import save_file

from swinvit.data.corpus import open_corpus
from swinvit.data.images.preprocessing import Preprocessing
from swinvit.files import write_json
from swinvit.models.card import Card
from swinvit.models.formats import timm_format
from swinvit.optim.schedule import learning_rate
from swinvit.train.building import build_objective


class Crops(torch.utils.data.Dataset):
    """Gives uint8 pixels, which are normalised a batch at a time, as timm's own loader has it."""

    def __init__(self, corpus):
        shards = [shard.address for shard in corpus.mixture.shards]
        self.samples = [(each["jpg"], int(each["cls"])) for each in webdataset.WebDataset(shards, shardshuffle=False)]
        settings = {"scale": (corpus.recipe.augment.crop_area, 1), "color_jitter": None, "interpolation": "bicubic"}
        self.transforms = {
            phase.image_size: timm.data.create_transform(phase.image_size, True, use_prefetcher=True, **settings)
            for phase in corpus.timeline.phases()
        }

    def __getitem__(self, request):
        row, size = request
        data, label = self.samples[row]
        return self.transforms[size](Image.open(io.BytesIO(data)).convert("RGB")), label


def batches(corpus):
    timeline, batch_size = corpus.timeline, corpus.recipe.train.batch_size
    epochs = math.ceil(timeline.total / timeline.steps_per_epoch)
    shuffles = [torch.randperm(corpus.order.size)[: timeline.steps_per_epoch * batch_size] for _ in range(epochs)]
    rows = torch.cat(shuffles).view(-1, batch_size)[: timeline.total].tolist()
    requests = [[(row, timeline.image_size(step)) for row in batch] for step, batch in enumerate(rows)]
    return torch.utils.data.DataLoader(Crops(corpus), batch_sampler=requests, collate_fn=timm.data.loader.fast_collate)


def new_model(corpus):
    """Returns timm's model with our initial weights, pooling and positions, and the config.json that describes it."""
    recipe = corpus.recipe
    ours = build_objective(recipe, corpus.classes).model
    config, state = ours.config, ours.state_dict()
    if recipe.model.positions == "sinusoidal":  # timm holds them as a table
        config, state = replace(config, positions="learned"), ours.state_with_learned_positions(config.grid)
    card = Card(config, Preprocessing.of(recipe.data), corpus.classes)
    files, state = timm_format.write(card, state)
    stored = files["config.json"]
    any_size = {"dynamic_img_size": True} if ours.config.family == "vit" else {}
    timm.layers.set_fused_attn(True, experimental=True)
    arguments = stored["model_args"] | any_size
    model = timm.create_model(stored["architecture"], num_classes=len(corpus.classes), **arguments)
    model.load_state_dict(state)
    if recipe.model.positions == "sinusoidal":
        model.pos_embed.requires_grad_(False)
    return model, stored


def new_optimizer(model, optim):
    if optim.name == "adamw":
        options = {"opt": "adamw", "fused": True}
    else:
        options = {"opt": "muon", "momentum": optim.momentum, "nesterov": True}
    return timm.optim.create_optimizer_v2(
        model, lr=optim.lr, weight_decay=optim.weight_decay, betas=optim.betas, **options
    )


def resize_swin(model, optimizer, size, window):
    """timm makes new position tables for a stage whose window changes, and the optimiser must be given those."""
    names = {weight: name for name, weight in model.named_parameters()}
    model.set_input_size((size, size), window_size=window)
    weights = dict(model.named_parameters())
    for group in optimizer.param_groups:
        group["params"] = [weights[names[weight]] for weight in group["params"]]


def train(recipe, out):
    corpus = open_corpus(recipe)
    torch.manual_seed(recipe.train.seed)
    model, config = new_model(corpus)
    optimizer = new_optimizer(model, recipe.optim)
    window = config["model_args"].get("window_size")
    size = recipe.data.image_size
    for step, (pixels, labels) in enumerate(batches(corpus)):
        if window and pixels.shape[-1] != size:
            size = pixels.shape[-1]
            resize_swin(model, optimizer, size, window)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(corpus.timeline, step)
        images = pixels.float().sub_(255 * recipe.data.mean[0]).div_(255 * recipe.data.std[0])
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        timm.utils.dispatch_clip_grad(model.parameters(), recipe.optim.clip)
        optimizer.step()
    write_json(out / "config.json", config)
    save_file(model.state_dict(), out / "model.safetensors")
