"""The losses that need no labels, and their gradients, against other libraries'."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.loss.swav_loss import sinkhorn
from timm.models._hub import save_for_hf
from timm.task import FeatureDistillationTask, LogitDistillationTask

import swinvit
from swinvit.data.images.draws import Draws
from swinvit.data.loading.batches import Batch, Labels
from swinvit.models.encoder import Drops, Hidden
from swinvit.models.formats import transformers_names as names
from swinvit.objectives.masking import lowest
from swinvit.parallel.ranks import Ranks
from swinvit.recipe.timeline import Timeline
from swinvit.train.building import build_objective, with_real_model

CPU = torch.device("cpu")
SIZES = {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 8}


def started(name, settings, classes=()):
    recipe = with_real_model(swinvit.load_recipe(name, settings))
    objective = build_objective(recipe, list(classes))
    objective.begin(
        SimpleNamespace(classes=list(classes), timeline=Timeline(recipe, 10)), SimpleNamespace(ranks=Ranks())
    )
    return objective


def batch_of(*views, step=0, labels=None):
    count = len(views[0])
    return Batch(list(views), Draws(0, step, range(count), CPU), np.arange(count), labels)


def randomize(module, deviation=0.1):
    for weight in module.parameters():
        weight.data.add_(deviation * torch.randn_like(weight))


def assert_agree(ours, theirs, pairs):
    """The two losses, and their gradients for each pair of weights."""
    assert ours.item() == pytest.approx(theirs.item(), abs=1e-5)
    own, other = (torch.autograd.grad(loss, side) for loss, side in zip((ours, theirs), zip(*pairs)))
    assert all(gradient.norm() > 0 for gradient in own)
    torch.testing.assert_close([each.flatten() for each in own], [each.flatten() for each in other], atol=1e-5, rtol=0)


@pytest.mark.parametrize("normalize", [False, True])
def test_mae_equals_transformers_with_the_published_weights(hub, normalize):
    from safetensors.torch import load_file

    from swinvit.models.formats.weights import download

    repo = "facebook/vit-mae-base"
    ours = started(
        "vit_b16_mae", [f"model.init={hub(repo)}", "model.positions=null", f"mae.normalize_targets={normalize}"]
    )
    theirs = transformers.ViTMAEForPreTraining.from_pretrained(repo, norm_pix_loss=normalize).eval()
    stored, state = load_file(download(repo, ["model.safetensors"]) / "model.safetensors"), {}
    outer = {"embed": "decoder_embed", "norm": "decoder_norm", "predict": "decoder_pred", "mask_token": "mask_token"}
    for name, weight in ours.decoder.named_parameters():
        first, dot, rest = name.partition(".")
        parts = [outer[first] + dot + rest] if first in outer else names.their_names(name, names.VIT)
        parts = [stored["decoder." + part.replace("encoder.layer", "decoder_layers")] for part in parts]
        state[name] = torch.cat(parts).view_as(weight)
    ours.decoder.load_state_dict(state)
    for norm in ours.decoder.modules():
        norm.eps = 1e-12  # as the published config has it

    batch = batch_of(torch.nn.functional.interpolate(torch.randn(1, 3, 20, 20), 224, mode="bicubic"))
    noise = torch.tensor(batch.random.on_host("hidden patches", 196))
    pairs = [
        (ours.model.cls_token, theirs.vit.embeddings.cls_token),
        (ours.model.patch_embed.proj.weight, theirs.vit.embeddings.patch_embeddings.projection.weight),
        (ours.decoder.mask_token, theirs.decoder.mask_token),
        (ours.decoder.predict.weight, theirs.decoder.decoder_pred.weight),
    ]
    assert_agree(ours(batch).mean(), theirs(batch.images, noise=noise).loss, pairs)


@pytest.mark.parametrize("family", ["Swin", "ViT"])
def test_simmim_equals_transformers(tmp_path, family):
    if family == "Swin":
        config = transformers.SwinConfig(
            image_size=32,
            embed_dim=8,
            depths=[2, 2],
            num_heads=[1, 2],
            window_size=4,
            encoder_stride=8,
            drop_path_rate=0.0,
        )
    else:
        sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
        config = transformers.ViTConfig(image_size=32, patch_size=8, encoder_stride=8, **sizes)
    theirs = getattr(transformers, f"{family}ForMaskedImageModeling")(config).eval()
    randomize(theirs)
    encoder = theirs.base_model
    encoder.save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    ours = started(
        "finetune", [f"model.init={tmp_path}", "train.objective=simmim", "simmim.cell=8", "data.image_size=32"]
    )
    pairs = [
        (ours.mask_token, encoder.embeddings.mask_token),
        (ours.decoder.weight, theirs.decoder[0].weight),
        (ours.decoder.bias, theirs.decoder[0].bias),
        (ours.model.patch_embed.proj.weight, encoder.embeddings.patch_embeddings.projection.weight),
    ]
    for own, other in pairs:
        own.data = other.data.view_as(own)

    batch = batch_of(torch.randn(3, 3, 32, 32))
    cells = torch.tensor(lowest(batch.random.on_host("hidden cells", 16), 10)).view(3, 4, 4)
    repeats = 8 // config.patch_size
    patches = cells.repeat_interleave(repeats, 1).repeat_interleave(repeats, 2).flatten(1)
    assert_agree(ours(batch).mean(), theirs(batch.images, bool_masked_pos=patches).loss, pairs)


@pytest.fixture
def student_and_teacher(tmp_path):
    """In timm, and saved. The teacher is wider, and normalises its images in another way."""
    student = timm.create_model("vit_tiny_patch16_224", num_classes=3, **SIZES)
    teacher = timm.create_model("deit3_small_patch16_224", num_classes=3, **SIZES | {"embed_dim": 32})
    for name, model in (("student", student), ("teacher", teacher)):
        randomize(model)
        save_for_hf(model, tmp_path / name, {"label_names": list("abc")}, safe_serialization=True)
    assert student.pretrained_cfg["mean"] != teacher.pretrained_cfg["mean"]
    return (
        student,
        teacher,
        [f"model.init={tmp_path}/student", f"distill.teacher={tmp_path}/teacher", "data.image_size=32"],
    )


def test_feature_distillation_equals_timms(student_and_teacher):
    student, teacher, settings = student_and_teacher
    ours = started(
        "finetune", [*settings, "train.objective=distill", "distill.patch_weight=0", "distill.masked_weight=0"]
    )
    theirs = FeatureDistillationTask(student, teacher, verbose=False)
    theirs.trainable_module.projection = ours.feature_head
    batch = batch_of(torch.randn(4, 3, 32, 32))
    pairs = [
        (ours.model.get_parameter(name), weight) for name, weight in student.named_parameters() if "head" not in name
    ]
    assert_agree(ours(batch).mean(), theirs(batch.images, torch.zeros(4).long())["kd_loss"], pairs)


def test_logit_distillation_equals_timms_and_goes_by_the_classes_names(student_and_teacher):
    student, teacher, settings = student_and_teacher
    settings += [
        "model.init_head=mapped",
        "train.label_smoothing=0",
        "distill.logit_weight=0.7",
        "distill.temperature=3",
    ]
    ours = started("finetune", settings, classes="cba")
    theirs = LogitDistillationTask(student, teacher, distill_loss_weight=0.7, temperature=3, verbose=False)
    labels = torch.tensor([0, 2, 1, 2])
    batch = batch_of(torch.randn(4, 3, 32, 32), labels=Labels(2 - labels[:, None], torch.ones(4, 1)))
    pairs = [
        (ours.model.get_parameter(name), weight) for name, weight in student.named_parameters() if "head" not in name
    ]
    assert_agree(ours(batch).mean(), theirs(batch.images, labels)["loss"], pairs)


def test_dino_equals_the_sum_of_lightlys_three_terms_over_two_steps():
    sizes = ["model.dim=24", "model.depth=2", "model.pool=token", "dino.local_views=3", "dino.prototypes=40"]
    published = ["dino.centring=logits", "dino.ibot_weight=1", "dino.teacher_temperature=[0.04,0.07]"]
    quick = ["dino.frozen_prototypes=0", "dino.temperature_warmup=2", "dino.momentum=0.98"]
    ours = started("tiny_vit_dino", [*sizes, *published, *quick, "train.group_size=4"])
    randomize(ours)
    of_views, of_patches, koleo = DINOLoss(40), IBOTPatchLoss(40), KoLeoLoss()
    for step, temperature in enumerate((0.04, 0.055)):
        batch = batch_of(*torch.randn(2, 8, 3, 32, 32), *torch.randn(3, 8, 3, 16, 16), step=step)
        masks = [torch.tensor(ours._hidden_tokens(batch, view)).view(8, 4, 4) for view in range(2)]
        mask = torch.cat(masks)
        assert 0 < mask.flatten(1).any(1).sum() < 16

        taught = torch.cat([ours.average.tokens(view) for view in batch.views[:2]])
        hidden = [Drops(hidden=Hidden(each, ours.mask_token)) for each in masks]
        own = torch.cat([ours.model.tokens(view, drops) for view, drops in zip(batch.views, hidden)])
        features = [*own[:, 0].chunk(2), *(ours.model(view) for view in batch.views[2:])]
        teacher_views = list(ours.average_head(taught[:, 0]).chunk(2))
        expected = of_views(teacher_views, list(map(ours.head, features)), teacher_temp=temperature)
        patches = ours.average_head(taught[:, 1:][mask.flatten(1)]), ours.head(own[:, 1:][mask.flatten(1)])
        expected += of_patches(*patches, mask, teacher_temp=temperature)
        expected += 0.1 * sum(koleo(group) for view in features[:2] for group in view.chunk(2)) / 2

        assert_agree(ours(batch).mean(), expected, [(each, each) for each in ours.parameters() if each.requires_grad])
        before = ours.average.norm.weight.clone()
        with torch.no_grad():
            ours.after_step(step, Ranks())
        torch.testing.assert_close(
            ours.average.norm.weight, 0.98 * before + 0.02 * ours.model.norm.weight, atol=1e-5, rtol=0
        )


def test_centring_the_probabilities_of_a_repeated_batch_is_a_round_of_sinkhorn():
    ours = started("tiny_vit_dino", ["model.dim=24", "dino.prototypes=40"])
    logits, batch = 0.1 * torch.randn(16, 40), batch_of(torch.zeros(16, 3, 8, 8))
    ours._targets(logits, ours.view_centre, batch)
    ours.view_centre.finish_step(Ranks())
    wanted = sinkhorn((logits / 0.04).log_softmax(1), 1, epsilon=1)
    torch.testing.assert_close(ours._targets(logits, ours.view_centre, batch), wanted)
