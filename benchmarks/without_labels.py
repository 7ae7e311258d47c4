"""python benchmarks/without_labels.py DATA OUT PART [...]: the objectives that need no labels. DATA holds the sets.

probe RUN...      the linear probe on CIFAR-10, beside that of the same encoder untrained
finetune RUN...   fine-tuning on 5,000 of CIFAR-10's images, beside the same from scratch
continue          DINOv2-small goes on learning on EuroSAT, with k-NN scores there and on Flowers
speed             images a CPU second beside lightly, on one core and with loading
"""

import copy
import sys
import time
from pathlib import Path

import timm
import torch
from common import on_one_core
from helpers import series

import swinvit
from swinvit.transfer.options import Options
from swinvit.transfer.protocols import Transfer

DATA, OUT = Path(sys.argv[1]).absolute(), Path(sys.argv[2])
STEPS, BATCH = 40, 128


def untrained(run):
    """One step at a rate of zero."""
    folder = OUT / f"untrained-{Path(run).name}"
    settings = ["train.objective=softmax", "distill.teacher=null", "train.steps=1", "optim.lr=0", "data.val=none"]
    return swinvit.pretrain(Path(run, "recipe.yaml"), [*settings, f"run.dir={folder}"]).folder


def scores(weights, task, protocol):
    out = OUT / f"{protocol}-{Path(weights).name}"
    (entry,) = Transfer(str(weights), [task], out, Options()).run([protocol])["results"]
    return f"{100 * entry['mean']:.1f} ± {100 * (entry['std'] or 0):.1f}"


def probe(*runs):
    for run in runs:
        trained, random = (scores(each, f"cifar10={DATA}/cifar10", "linear") for each in (run, untrained(run)))
        print(f"{run}: {trained}, and untrained {random}", flush=True)


def finetune(*runs):
    for run in runs:
        for weights in (run, untrained(run)):
            folder = OUT / f"finetuned-{Path(weights).name}"
            settings = [f"model.init={weights}", f"data.train={DATA}/cifar10/train", "data.fraction=0.1"]
            settings += [f"data.val={DATA}/cifar10/test", "data.image_size=64", "train.epochs=10", "run.val_every=0"]
            settings += ["train.batch_size=64", "optim.lr=2e-3", "optim.layer_decay=1", "augment.crop_area=0.7"]
            swinvit.pretrain("finetune", [*settings, f"run.dir={folder}"])
            print(f"{weights}: {series(folder, 'val_top1')}", flush=True)


def continued():
    """k-NN chooses nothing, so the training images are the 80% of EuroSAT that `transfer` draws."""
    from swinvit.transfer.tasks import open_tasks

    (task,) = open_tasks([f"eurosat={DATA}/eurosat"])
    OUT.mkdir(parents=True, exist_ok=True)
    files = task.pool.reader.dataset.files
    (OUT / "eurosat.txt").write_text(
        "".join(f"{files[row]} {label}\n" for row, (label,) in zip(task.pool.rows, task.pool.labels))
    )
    settings = [f"data.train={OUT}/eurosat.txt", "data.image_size=70", "dino.local_size=42", "dino.local_views=2"]
    settings += ["train.steps=300", "train.batch_size=16", "run.milestone_every=75", f"run.dir={OUT}/continued"]
    run = swinvit.pretrain("dino_continue", settings).folder
    for checkpoint in sorted(run.glob("checkpoints/step-*")):  # the first has the published encoder still
        tasks = (f"{name}={DATA / name}" for name in ("eurosat", "flowers-102"))
        print(checkpoint.name, *(scores(checkpoint, each, "knn") for each in tasks), flush=True)


def our_rate(name, settings):
    folder = OUT / f"speed-{name}-{time.time_ns()}"
    settings = [*settings, f"data.train={DATA}/cifar10/train", f"train.steps={2 * STEPS}", f"run.log_every={STEPS}"]
    swinvit.pretrain(name, [*settings, "optim.name=adamw", "optim.lr=1e-3", "run.val_every=0", f"run.dir={folder}"])
    return series(folder, "images_per_s")[2 * STEPS]


def their_rate(transform, module, loss_of, after_step=lambda: None):
    from lightly.data import LightlyDataset

    loader = torch.utils.data.DataLoader(LightlyDataset(str(DATA / "cifar10" / "train"), transform), BATCH, True)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-3, fused=True)
    for step, (views, *_) in zip(range(STEPS + 5), loader):
        if step == 5:
            began = time.perf_counter()
        loss_of(views).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return STEPS * BATCH / (time.perf_counter() - began)


def their_encoder(size):
    from lightly.models.modules import MaskedVisionTransformerTIMM

    sizes = {"img_size": size, "patch_size": 8, "embed_dim": 96, "depth": 4, "num_heads": 3, "num_classes": 0}
    return MaskedVisionTransformerTIMM(timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **sizes))


def lightly_mae():
    from lightly.models import utils
    from lightly.models.modules import MAEDecoderTIMM
    from lightly.transforms import MAETransform

    encoder = their_encoder(64)
    decoder = MAEDecoderTIMM(64, 8, embed_dim=96, decoder_embed_dim=64, decoder_depth=1, decoder_num_heads=2)

    def loss_of(views):
        kept, hidden = utils.random_token_mask((BATCH, 65), 0.75)
        seen = decoder.embed(encoder.encode(views[0], idx_keep=kept))
        tokens = utils.set_at_index(utils.repeat_token(decoder.mask_token, (BATCH, 65)), kept, seen)
        guess = decoder.predict(utils.get_at_index(decoder.decode(tokens), hidden))
        target = utils.get_at_index(utils.patchify(views[0], 8), hidden - 1)
        return torch.nn.functional.mse_loss(guess, utils.normalize_mean_var(target))

    return their_rate(MAETransform(64, 0.5), torch.nn.ModuleList([encoder, decoder]), loss_of)


def lightly_dino():
    from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
    from lightly.models import utils
    from lightly.models.modules import DINOv2ProjectionHead
    from lightly.transforms import DINOTransform

    student, teacher = (torch.nn.ModuleList([their_encoder(32), DINOv2ProjectionHead(96, 256, 64, 512)]) for _ in "st")
    teacher.load_state_dict(copy.deepcopy(student.state_dict()))
    of_views, of_patches, koleo = DINOLoss(512), IBOTPatchLoss(512), KoLeoLoss()

    def loss_of(views):
        large, blocks = torch.cat(views[:2]), utils.random_block_mask((2 * BATCH, 4, 4), min_num_masks_per_block=1)
        mask = torch.nn.functional.pad(blocks.flatten(1), (1, 0))
        with torch.no_grad():
            taught = teacher[0].encode(large)
            taught_views, taught_patches = teacher[1](taught[:, 0]), teacher[1](taught[mask])
        own = student[0].encode(large, mask=mask)
        features = torch.cat([own[:, 0], student[0].encode(torch.cat(views[2:]))[:, 0]])
        loss = of_views(taught_views.chunk(2), student[1](features).chunk(len(views)))
        loss = loss + of_patches(taught_patches, student[1](own[mask]), blocks)
        return loss + 0.1 * sum(map(koleo, own[:, 0].chunk(2)))

    transform = DINOTransform(32, (0.32, 1), 16, (0.05, 0.32), n_local_views=4)
    return their_rate(transform, student, loss_of, lambda: utils.update_momentum(student, teacher, 0.98))


def speed():
    on_one_core()
    torch.set_num_threads(1)
    like_theirs = ["model.pool=token", "model.positions=sinusoidal"]
    all_views = ["dino.local_views=4", "dino.blur=[1,0.1,0.5]", "dino.solarize=0.2", "dino.prototypes=512"]
    all_views += ["data.image_size=32", "ramp.stages=[]", "augment.crop_area=0.32", "augment.jitter_chance=0.8"]
    all_views += ["augment.grey=0.2"]
    for name, settings, peer in (("tiny_vit_mae", [], lightly_mae), ("tiny_vit_dino", all_views, lightly_dino)):
        ours, plain = (our_rate(name, [*like_theirs, *settings, f"train.onednn={used}"]) for used in (True, False))
        theirs = peer()
        rates = f"swinvit {ours:.0f}, without oneDNN {plain:.0f}, lightly {theirs:.0f}"
        print(f"{name}, images/s: {rates}, ratios {ours / theirs:.2f} and {plain / theirs:.2f}", flush=True)


if __name__ == "__main__":
    {"probe": probe, "finetune": finetune, "continue": continued, "speed": speed}[sys.argv[3]](*sys.argv[4:])
