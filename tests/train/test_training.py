"""The loop on one process, against torch's own optimisers."""

import copy
import json
from dataclasses import replace
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import EVERYTHING_ON, call, cli, events, last_checkpoint, series, small, train
from readers import assert_exports_agree
from safetensors import safe_open
from safetensors.torch import load_file

import swinvit
from swinvit.data.loading.batches import BatchMaker, Labels, largest_batch
from swinvit.data.needs import Needs
from swinvit.errors import UserError
from swinvit.models.layers import Block
from swinvit.optim.muon import newton_schulz
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.memory import MemoryEstimate
from swinvit.train.preparing import Prepared

CLASSES = [f"class{label}" for label in range(5)]


def engine_for(objective, precision):
    layout = Layout(0, False, precision, False)
    return Engine(Prepared(objective, layout, Ranks()), layout, Ranks())


@pytest.mark.parametrize("name", ["adamw", "sgd", "muon", "muon_all"])
def test_the_loop_equals_a_plain_torch_one(shapes, tmp_path, name):
    more = [
        *EVERYTHING_ON,
        "model.drop_path=0",
        f"optim.name={name}",
        "optim.clip=0.5",
        "train.steps=10",
        "optim.warmup=0",
    ]
    overrides = small("tiny_vit", shapes / "packed", tmp_path, *more, "optim.schedule=steps")
    train("tiny_vit", overrides)
    recipe = swinvit.load_recipe("tiny_vit", overrides)
    model = build_objective(recipe, CLASSES).model
    average, named = copy.deepcopy(model), dict(model.named_parameters())
    dense = {key for key, weight in named.items() if key.endswith("weight") and weight.ndim > 1}
    hidden = {key for key in dense if name == "muon_all" or (key.startswith("blocks") and name == "muon")}
    groups = [
        {"params": [named[k] for k in dense - hidden], "weight_decay": 0.05},
        {"params": [named[k] for k in named.keys() - dense], "weight_decay": 0},
    ]
    optimizers = [torch.optim.SGD(groups, 2e-3, 0.9) if name == "sgd" else torch.optim.AdamW(groups, 2e-3)]
    matrices = {key: named[key].data.flatten(1) for key in hidden}  # torch's Muon takes no convolution
    if hidden:
        optimizers.append(torch.optim.Muon(matrices.values(), 2e-3, 0.05, 0.9, adjust_lr_fn="match_rms_adamw"))
    losses, tolerance = [], 2e-3 if hidden else 1e-5  # torch's Muon iterates in bf16
    for images, targets in swinvit.train_batches(recipe):
        model.zero_grad()
        (loss := F.cross_entropy(model(images), targets, label_smoothing=0.1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for key, matrix in matrices.items():
            matrix.grad = named[key].grad.flatten(1)
        for optimizer in optimizers:
            optimizer.step()
        torch._foreach_lerp_([w.data for w in average.parameters()], [w.data for w in model.parameters()], 0.1)
        losses.append(loss.item())
    assert list(series(tmp_path).values()) == pytest.approx(losses, abs=tolerance)
    for expected, ema in ((model, False), (average, True)):
        torch.testing.assert_close(
            swinvit.load_model(tmp_path, ema)(images), expected(images), atol=10 * tolerance, rtol=0
        )
    scores = call("evaluate", tmp_path, shapes / "packed" / "val", "--json")
    assert (scores["n"], scores["top1"]) == (25, series(tmp_path, "val_top1")[10])


def assert_the_heads_gradient_is_timms(recipe, run):
    """A zero head gives the same loss on any backbone, but its gradient is made of the backbone's features."""
    model = timm.create_model(f"local-dir:{run / 'timm'}", pretrained=True).requires_grad_(False)
    model.head.weight.requires_grad_()
    momentum = 0
    for (images, targets), norm in zip(swinvit.train_batches(recipe), series(run, "grad_norm").values(), strict=True):
        dense = targets if targets.ndim == 2 else F.one_hot(targets, model.num_classes).float()
        loss = F.binary_cross_entropy_with_logits(model(images), dense, reduction="sum") / len(images)
        (gradient,) = torch.autograd.grad(loss, model.head.weight)  # the warm-up has hardly moved the weights
        momentum = 0.9 * momentum + 0.1 * gradient / max(1, norm)
    with safe_open(last_checkpoint(run) / "moment1.safetensors", "pt") as stored:
        assert (stored.get_tensor("head.weight") - momentum).norm() < 0.01 * momentum.norm()


def test_two_steps_of_the_flagship(real, tmp_path):
    overrides = [
        f"data.train={real('photos')}",
        "data.exclude=none",
        "train.steps=2",
        "train.batch_size=2",
        "train.compile=false",
        "model.dropout=0",
        "model.drop_path=0",
        "model.depth=8",  # the rehearsal has all of them
    ]
    cli("pretrain", "vit_l16_21k", *overrides, "run.log_every=1", f"run.dir={tmp_path}")
    assert events(tmp_path, "started")[0]["engine"] == "ZeRO-1"
    assert series(tmp_path)[1] == pytest.approx(10 + 250 * F.softplus(torch.tensor(-10.0)).item(), abs=1e-4)
    for library in ("timm", "transformers"):
        call("export", tmp_path, tmp_path / library, "--format", library)
    assert_the_heads_gradient_is_timms(swinvit.load_recipe("vit_l16_21k", overrides), tmp_path)
    assert_exports_agree({tmp_path / library: tmp_path for library in ("timm", "transformers")}, tmp_path)
    for large in tmp_path.rglob("*.safetensors"):
        large.unlink()


def test_no_value_is_read_back_on_a_step_that_does_not_log(shapes, tmp_path):
    """On the meta device any read raises, where on a GPU it would only wait."""
    from swinvit.data.corpus import open_corpus
    from swinvit.data.loading.loader import load_steps

    meta, share = torch.device("meta"), range(16)
    more = [*EVERYTHING_ON, "optim.name=muon", "ramp.stages=[{until: 0.9, patch_drop: 0.5}]"]
    recipe = swinvit.load_recipe("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, *more))
    corpus, objective = open_corpus(recipe), build_objective(recipe, CLASSES)
    engine = engine_for(objective, "fp32")
    on_meta = copy.deepcopy(engine.prepared.blank).to(meta)
    maker = BatchMaker(corpus)
    reads = ["item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu"]
    for step, decoded in enumerate(load_steps(corpus, share, range(8), 0, torch.device("cpu"))):
        on_meta(maker.make(decoded._replace(views=[decoded.views[0].to(meta)]), step, share, share)).sum().backward()
        batch = maker.make(decoded, step, share, share)
        with mock.patch.multiple(torch.Tensor, **dict.fromkeys(reads, mock.Mock(side_effect=AssertionError("a read")))):
            result = engine.update([batch], 1e-3)
    assert result.loss.isfinite()


def test_fp16_lowers_its_scale_until_the_gradient_fits_and_then_follows_fp32(shapes, tmp_path):
    recipe = swinvit.load_recipe(
        "tiny_vit", small("tiny_vit", shapes, tmp_path, "optim.name=sgd", "train.batch_size=1")
    )
    labels = Labels(torch.zeros(8, 1, dtype=torch.long), torch.ones(8, 1))
    blank = largest_batch(Needs(), 8, 32, torch.device("cpu"))
    batch = replace(blank, views=[torch.randn(8, 3, 32, 32)], labels=labels, counts=True)
    half, full = (engine_for(build_objective(recipe, CLASSES), precision) for precision in ("fp16", "fp32"))
    norms = [half.update([batch], 0.01).gradient_norm for _ in range(8)]
    state = half.scaler.read()
    assert state.skipped >= 2 and state.loss_scale == 2 ** (16 - state.skipped) and state.most_skipped_in_a_row == 0
    expected = [full.update([batch], 0.01).gradient_norm for _ in range(8 - int(state.skipped))]
    torch.testing.assert_close([norm for norm in norms if norm.isfinite()], expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("checkpointing", [0, 2, "selective", 1])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(checkpointing):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    from swinvit.models.cost import Storage
    from swinvit.parallel.blocks import checkpoint_blocks

    with FakeTensorMode():
        model, tracker = swinvit.create_model("vit_small_patch16_224"), MemTracker()
        checkpoint_blocks(model.all_blocks(), checkpointing)
        with tracker:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.empty(512, 3, 224, 224)).sum()
            loss.backward()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert 512 * model.activation_bytes(224, Storage(True, checkpointing)) == pytest.approx(peak, rel=0.2)


def test_compiled_blocks_give_the_same_losses(shapes, tmp_path):
    for name, more in {"eager": [], "compiled": ["train.compile=true"]}.items():
        train(
            "tiny_vit", small("tiny_vit", shapes / "packed", tmp_path / name, "model.depth=1", "train.steps=5", *more)
        )
    assert series(tmp_path / "compiled") == pytest.approx(series(tmp_path / "eager"), abs=1e-5)


def test_a_profile_and_mfu_on_request(shapes, tmp_path):
    train(
        "tiny_vit",
        small("tiny_vit", shapes / "packed", tmp_path, "train.steps=6", "run.profile_at=2", "run.peak_tflops=0.1"),
    )
    trace = json.loads((tmp_path / "profile" / "step-2.json").read_text())
    assert sum(event.get("name") == "update of group 0" for event in trace["traceEvents"]) == 3
    flop = swinvit.load_model(tmp_path).card.origin.flop / 6 / 16
    assert series(tmp_path, "mfu")[6] == pytest.approx(series(tmp_path, "images_per_s")[6] * flop / 0.1e12)


def test_a_timm_resnet_trains_in_the_same_loop(shapes, tmp_path):
    resnet = ["model.dim=null", "model.depth=null", "model.heads=null", "train.steps=3"]
    narrow = "model.arguments={channels: [128, 128, 128, 128], stem_chs: 32}"
    train(
        "tiny_vit",
        small("tiny_vit", shapes / "packed", tmp_path / "run", *resnet, "model.name=timm:resnetv2_50x1_bit", narrow),
    )
    assert load_file(last_checkpoint(tmp_path / "run") / "model.safetensors")["net.head.fc.weight"].abs().sum() > 0
    assert swinvit.load_model(tmp_path / "run").features(torch.zeros(2, 3, 32, 32)).shape == (2, 128)
    with pytest.raises(UserError, match="batch norm"):
        train("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path / "other", *resnet, "model.name=timm:resnet18"))


@pytest.mark.parametrize("fp32_residual", [False, True])
@pytest.mark.parametrize("name", ["tiny_vit", "tiny_swin"])
def test_under_bf16_every_block_is_given_the_residual_precision_that_the_recipe_asks_for(name, fp32_residual):
    recipe = swinvit.load_recipe(name, [f"train.fp32_residual={fp32_residual}", "model.drop_path=0.1"])
    objective, seen = build_objective(recipe, CLASSES), set()
    engine = engine_for(objective, "bf16")
    for block in objective.modules():
        if isinstance(block, Block):
            block.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    engine.update([largest_batch(Needs(), 2, 64, torch.device("cpu"))], 1e-3)
    assert seen == {torch.float32 if fp32_residual else torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "batch", "zero", "measured_gb"),
    [
        ("swin_t_21k", 512, 0, 26.6),
        ("swin_b_21k", 256, 0, 28.8),
        ("vit_b16_21k", 512, 0, 30.6),
        ("vit_l16_21k", 256, 1, 46.2),
    ],
)
def test_plans_memory_is_near_the_peaks_measured_on_an_h100(name, batch, zero, measured_gb):
    """Those runs did not yet prepare a step ahead."""
    recipe = swinvit.load_recipe(name, [f"train.batch_size={batch}"])
    with torch.device("meta"):
        objective = build_objective(recipe, [""] * 21_841)
    estimate = MemoryEstimate(objective, Layout(zero, False, "bf16", True), 1, 0)
    planned = estimate.peak(batch) - estimate.read_ahead(batch)
    assert planned / 1e9 == pytest.approx(measured_gb, rel=0.05)


def test_under_bf16_on_a_cpu_the_norms_gradients_are_as_exact_as_the_others():
    torch.manual_seed(0)
    model, images = (
        swinvit.create_model("swin_tiny_patch4_window7_224", 5, depth=[2], heads=[3]),
        torch.randn(4, 3, 224, 224),
    )
    exact = torch.autograd.grad(model(images).sum(), list(model.parameters()))
    model.residual_dtype = torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(images).float().sum()
    for (name, _), got, wanted in zip(
        model.named_parameters(), torch.autograd.grad(loss, list(model.parameters())), exact
    ):
        assert (got - wanted).norm() <= 0.05 * wanted.norm() > 0, name


@pytest.mark.parametrize("recipe", ["tiny_vit", "tiny_swin"])
def test_the_cpus_kernels_change_only_the_rounding(shapes, tmp_path, capfd, recipe):
    settings = ["train.steps=6", "run.log_every=1", "ramp.stages=[{until: 0.5, image_size: 16, repeats: 2}]"]
    for used in (False, True):
        train(recipe, small(recipe, shapes / "packed", tmp_path / str(used), *settings, f"train.onednn={used}"))
    assert series(tmp_path / "True") == pytest.approx(series(tmp_path / "False"), abs=1e-4)
    said = "".join(capfd.readouterr())
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    assert said.count("runs on the fused kernel" if has_avx512 else "processors with AVX-512") == 2
    assert "Steps 1 to 3: images of 16 px, 2 crops from each decoding." in said


@pytest.mark.parametrize("shape", [(48, 48), (48, 200), (200, 48)])
def test_muon_applies_its_polynomial_to_each_singular_value(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -8, 48, dtype=torch.float64)
    got = newton_schulz((left * values @ right).float()[None])[0]
    values /= values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    wanted = left * values @ right * 0.2 * max(shape) ** 0.5
    assert (got - wanted).norm() < 2e-3 * wanted.norm()  # bf16's rounding
