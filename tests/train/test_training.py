"""The loop on one process, against torch's own optimisers."""

import copy
import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import EVERYTHING_ON, call, cli, events, last_checkpoint, series, small, train
from readers import assert_exports_agree
from safetensors.torch import load_file

import swinvit
from swinvit.errors import UserError
from swinvit.models.layers import Block
from swinvit.parallel.layout import Layout
from swinvit.parallel.ranks import Ranks
from swinvit.train.building import build_objective
from swinvit.train.engine import Engine
from swinvit.train.memory import peak_bytes, read_ahead_bytes
from swinvit.train.preparing import Prepared

CLASSES = [f"class{label}" for label in range(5)]


def engine_for(objective, recipe, precision):
    layout = Layout(0, False, precision, False)
    return Engine(Prepared(objective, recipe, layout, Ranks()), recipe, layout, Ranks())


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


def test_two_steps_of_the_flagship(real, tmp_path):
    overrides = [
        f"data.train={real('photos')}",
        "data.exclude=none",
        "train.steps=2",
        "train.batch_size=2",
        "train.compile=false",
    ]
    cli("pretrain", "vit_l16_21k", *overrides, "run.log_every=1", f"run.dir={tmp_path}")
    assert events(tmp_path, "started")[0]["engine"] == "ZeRO-1"
    assert series(tmp_path)[1] == pytest.approx(10 + 250 * F.softplus(torch.tensor(-10.0)).item(), abs=1e-4)
    for library in ("timm", "transformers"):
        call("export", tmp_path, tmp_path / library, "--format", library)
    assert_exports_agree({tmp_path / library: tmp_path for library in ("timm", "transformers")}, tmp_path)
    for large in tmp_path.rglob("*.safetensors"):
        large.unlink()


def test_no_value_is_read_back_on_a_step_that_does_not_log(shapes, tmp_path):
    """On the meta device any read raises, where on a GPU it would only wait."""
    from swinvit.data.corpus import open_corpus
    from swinvit.data.loading.batches import make_batch
    from swinvit.data.loading.loader import load_steps

    meta, share = torch.device("meta"), range(16)
    more = [*EVERYTHING_ON, "optim.name=muon", "ramp.stages=[{until: 0.9, patch_drop: 0.5}]"]
    recipe = swinvit.load_recipe("tiny_vit", small("tiny_vit", shapes / "packed", tmp_path, *more))
    corpus, objective = open_corpus(recipe), build_objective(recipe, CLASSES)
    engine = engine_for(objective, recipe, "fp32")
    on_meta = copy.deepcopy(engine.prepared.blank).to(meta)
    reads = ["item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu"]
    for step, decoded in enumerate(load_steps(corpus, share, range(8), 0, torch.device("cpu"))):
        on_meta(
            *on_meta.inputs(
                corpus, make_batch(corpus, decoded._replace(pixels=decoded.pixels.to(meta)), step, share, share)
            )
        ).backward()
        inputs = objective.inputs(corpus, make_batch(corpus, decoded, step, share, share))
        with mock.patch.multiple(torch.Tensor, **dict.fromkeys(reads, mock.Mock(side_effect=AssertionError("a read")))):
            loss, _ = engine.update([(inputs, True)], 1e-3)
    assert loss.isfinite()


def test_fp16_lowers_its_scale_until_the_gradient_fits_and_then_follows_fp32(shapes, tmp_path):
    recipe = swinvit.load_recipe(
        "tiny_vit", small("tiny_vit", shapes, tmp_path, "optim.name=sgd", "train.batch_size=1")
    )
    inputs = torch.randn(8, 3, 32, 32), None, None, torch.zeros(8, 1, dtype=torch.long), torch.ones(8, 1)
    engines = [engine_for(build_objective(recipe, CLASSES), recipe, p) for p in ("fp16", "fp32")]
    norms = [engines[0].update([(inputs, True)], 0.01)[1] for _ in range(8)]
    guard = engines[0].guard.read()
    assert (
        guard["skipped"] >= 2
        and guard["loss_scale"] == 2 ** (16 - guard["skipped"])
        and guard["most_skipped_in_a_row"] == 0
    )
    expected = [engines[1].update([(inputs, True)], 0.01)[1] for _ in range(8 - int(guard["skipped"]))]
    torch.testing.assert_close([norm for norm in norms if norm.isfinite()], expected, rtol=0.01, atol=0)


@pytest.mark.parametrize("checkpointing", [0, 2, "selective", 1])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(checkpointing):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    from swinvit.models.cost import activation_bytes
    from swinvit.parallel.blocks import checkpoint_blocks

    with FakeTensorMode():
        model, tracker = swinvit.create_model("vit_small_patch16_224"), MemTracker()
        checkpoint_blocks(model, checkpointing)
        with tracker:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.empty(512, 3, 224, 224)).sum()
            loss.backward()
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    assert 512 * activation_bytes(model.config, 224, True, checkpointing) == pytest.approx(peak, rel=0.2)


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
    assert sum(event.get("name") == "Optimizer.step#Update.step" for event in trace["traceEvents"]) == 3
    flop = swinvit.load_model(tmp_path).card.origin["flop"] / 6 / 16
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
    engine = engine_for(objective, recipe, "bf16")
    for block in objective.modules():
        if isinstance(block, Block):
            block.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    engine.update([(objective.largest_inputs(2, 64, torch.device("cpu")), True)], 1e-3)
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
    planned = peak_bytes(objective, recipe, zero, 1, 0, batch) - read_ahead_bytes(recipe, batch, batch)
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
