"""The Triton kernels without a GPU: run in the interpreter, and compiled for real GPUs."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from helpers import ROOT
from triton.backends.compiler import GPUTarget

import swinvit
from swinvit.data.images.augment import draw_augmentation
from swinvit.data.images.fused_augment import apply_fused
from swinvit.kernels import fused_mlp, fused_norm, triton_augment
from swinvit.kernels.fused_windows import window_attention
from swinvit.parallel.blocks import checkpoint_blocks, compile_blocks
from swinvit.parallel.layout import Layout
from swinvit.train import fusing

pytestmark = pytest.mark.xdist_group("kernels")
# Each case is a function of kernel_checks.py, and its arguments.
ATTENTION = [("attention", 14, 14, 7, shifted, "float32") for shifted in (False, True)]
ATTENTION += [("attention", 16, 16, 8, True, "float32"), ("attention", 24, 12, 12, True, "float32", 1, 1)]
ATTENTION += [("attention", w + 2, 2 * w - 3, w, shifted, "float32") for w in (7, 8) for shifted in (False, True)]
ATTENTION += [
    ("attention", 5, 17, 7, True, "float32"),
    ("attention", 3, 3, 7, True, "float32"),
    ("attention", 9, 9, 7, True, "float32", 6, 3, 32),
    ("attention", 9, 9, 7, True, "float32", 1, 2, 40),
    ("attention", 10, 11, 9, True, "float32", 1, 2),
    ("attention", 9, 9, 9, False, "float32", 5, 1),
    ("attention", 3, 18, 16, True, "float32"),
    ("attention", 16, 16, 16, False, "float32", 1, 1),
    ("attention", 1, 37, None, False, "float32"),
    ("attention", 1, 197, None, False, "float32", 2, 2, 64),
    ("attention", 9, 14, 7, True, "float16"),
    ("attention", 13, 12, 12, True, "float16", 1, 1),
    ("attention", 1, 65, None, False, "float16"),
]
IN_HALF = [("mlp", 77, 24, 96, 1), ("mlp", 300, 96, 384, 5), ("mlp", 130, 520, 136, 1)]
IN_HALF += [("norms", 3, 50, 24, drops, residual) for drops in (False, True) for residual in ("float16", "float32")]
IN_HALF += [("norms", 3, 7, 520, True, "float16")]
SUMS = [("sums", 1, 5), ("sums", 1100, 3, 7)]
POLICIES = [
    ("augmentation", "swin_t_21k", 20, 41, "augment.randaugment_ops=3"),
    ("augmentation", "vit_l16_21k", 35, 60, "augment.randaugment_ops=1"),
    ("augmentation", "deit3_b16_21k", 20, 12),
    ("augmentation", "vit_l16_dino", 20, 8, "augment.blur=0.5", "augment.solarize=0.3"),
]
PLAIN, GELU = ("augmentation", "tiny_vit", 16, 3), ("gelu",)
MODELS = [
    ("in_a_model", "swin_tiny_patch4_window4_24", "tiny_swin", {"depth": [2, 1], "heads": [1, 1]}),
    ("in_a_model", "vit_tiny_patch8_24", "tiny_vit", {"depth": 3, "heads": 1}),
]
SWIN_V2 = ("in_a_model", "swinv2_tiny_window3_24", "tiny_swinv2", {"depth": [2, 1], "heads": [1, 1]})
CASES = [*ATTENTION, *IN_HALF, *SUMS, *POLICIES, PLAIN, GELU, *MODELS, SWIN_V2]


@pytest.fixture(scope="module")
def interpreted():
    command = [sys.executable, ROOT / "tests" / "support" / "kernel_checks.py", json.dumps(CASES)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    results = json.loads(result.stdout)
    return lambda case: results[CASES.index(case)]


@pytest.mark.parametrize("case", [*ATTENTION, *IN_HALF, *SUMS], ids=str)
def test_outputs_and_all_gradients_match_float64(interpreted, case):
    assert interpreted(case) < (3e-3 if case in IN_HALF or "float16" in case else 2e-6)


def test_the_fused_gelu_is_the_exact_one_to_below_half_precision(interpreted):
    value, slope = interpreted(GELU)
    assert value < 5e-5 and slope < 1e-4


def test_fused_augmentation_matches_the_reference_in_every_operation(interpreted):
    results = [interpreted(case) for case in POLICIES]
    assert {name for result in results for name in result["operations"]} == set(triton_augment.OPERATIONS)
    assert max(result["off"] for result in results) < 0.01
    assert interpreted(PLAIN) == {"operations": [], "off": 0}


@pytest.mark.parametrize("case", MODELS, ids=["swin", "vit"])
def test_kernels_are_used_only_after_their_check_and_work_compiled_and_checkpointed(interpreted, case):
    model = interpreted(case)
    refused, accepted = model["refused"], model["accepted"]
    assert len(refused["said"]) == len(accepted["said"]) == 3
    assert all("PyTorch reference: the kernel is off by" in line for line in refused["said"])
    assert all("fused kernel" in line for line in accepted["said"])
    assert all(accepted["in use"]) and not any(refused["in use"])
    assert model["error"] < 1e-2 and model["repeats"]


def test_swin_v2_runs_on_the_same_kernel(interpreted):
    model = interpreted(SWIN_V2)
    assert [line.partition(" runs on the fused")[0] for line in model["accepted"]["said"]] == [
        "The MLP",
        "Window attention",
    ]
    assert model["error"] < 3e-2 and model["repeats"]


@pytest.mark.parametrize(
    ("name", "sizes", "settings", "precision", "is_hopper", "usable"),
    [
        ("vit_tiny_patch16_224", {}, [], "bf16", True, ["Layer norm", "The MLP", "Attention"]),
        ("vit_tiny_patch16_224", {}, [], "bf16", False, []),
        ("vit_tiny_patch16_224", {}, [], "fp32", True, []),
        ("vit_tiny_patch16_224", {"dropout": 0.1}, [], "bf16", True, ["Attention"]),
        ("vit_tiny_patch16_224", {"layer_scale": 0.1, "heads": 2}, [], "bf16", True, ["The MLP"]),
        (
            "vit_tiny_patch16_512",
            {},
            ["data.image_size=512", "parallel.activation_checkpointing=selective"],
            "bf16",
            True,
            ["Layer norm"],
        ),
        ("vit_tiny_patch16_224", {"dim": 12, "attention_dropout": 0.1}, [], "bf16", True, ["Layer norm"]),
        ("vit_small_patch16_dinov3", {}, [], "bf16", True, ["The MLP"]),
        ("vit_tiny_patch16_224", {"norm": "rms", "gated_mlp": True}, [], "bf16", True, ["Attention"]),
        ("swinv2_tiny_window9_224", {"depth": [2], "heads": [3]}, [], "bf16", False, []),
        ("swin_tiny_patch4_window7_224", {}, [], "fp32", False, ["Window attention"]),
        ("swin_tiny_patch4_window7_224", {}, ["train.fused_windows=false"], "bf16", True, ["Layer norm", "The MLP"]),
    ],
)
def test_a_kernel_is_tried_only_on_what_it_computes(name, sizes, settings, precision, is_hopper, usable):
    with torch.device("meta"):
        model = swinvit.create_model(name, **sizes)
    recipe, layout = swinvit.load_recipe("vit_s16_1k", settings), Layout(0, False, precision, True)
    assert [each.title for each in fusing.candidates(model, recipe, layout, is_hopper) if not each.obstacle] == usable


def launch_attention(side, window, dtype=torch.bfloat16):
    qkv, bias = torch.zeros(2, side, side, 288, dtype=dtype, requires_grad=True), torch.zeros(3, window**2, window**2)
    out, _ = window_attention(qkv, torch.zeros(288), bias, 3, [window] * 2, [window // 2] * 2, 0.2)
    out.backward(out)


def launch_vit_attention():
    qkv = torch.zeros(2, 1, 197, 384, dtype=torch.bfloat16, requires_grad=True)
    out, _ = window_attention(qkv, torch.zeros(384), None, 2, [1, 197], [0, 0], 0.1)
    out.backward(out)


def launch_mlp_and_norm(dim):
    x, weight = torch.zeros(256, dim, dtype=torch.bfloat16), torch.zeros(4 * dim, dim, dtype=torch.bfloat16)
    _, slopes = fused_mlp.linear_gelu(x, weight, torch.zeros(4 * dim))
    fused_mlp.linear_gelu_backward(x, weight.T, slopes)
    x, vector, factors = x.view(2, 128, dim), torch.zeros(dim), torch.ones(2)
    fused_norm.add_norm(x, x, vector, factors, vector, vector, 1e-6, x.dtype)
    fused_norm.add_norm_backward(x, x, x, vector, factors, 1e-6, x.dtype)


def launch_augmentation():
    drawn = draw_augmentation(swinvit.load_recipe("swin_t_21k"), 0, range(2), 1.0, 224)
    apply_fused(drawn, torch.zeros(2, 3, 224, 224, dtype=torch.uint8), torch.empty(2, 3, 224, 224))


def compiled_by(launch, capability):
    """The kernels that `launch` would start on such a GPU, with the very settings that it gives them."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels, run = [], triton.JITFunction.run

    def only_compile(self, *arguments, **options):
        kernels.append(run(self, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "run", only_compile),
    ):
        launch()
    return kernels


LAUNCHES = {
    "window 7": (lambda: launch_attention(56, 7), (80, 90)),
    "window 7, padded, fp16": (lambda: launch_attention(40, 7, torch.float16), (80, 90)),
    "window 7, fp32": (lambda: launch_attention(56, 7, torch.float32), (80,)),
    "window 12": (lambda: launch_attention(96, 12), (80, 90)),
    "ViT": (launch_vit_attention, (90,)),
    "narrow": (lambda: launch_mlp_and_norm(96), (90,)),
    "wide": (lambda: launch_mlp_and_norm(1024), (90,)),
    "augmentation": (launch_augmentation, (80, 90)),
}


@pytest.mark.parametrize(
    ("name", "capability"), [(name, each) for name, (_, gpus) in LAUNCHES.items() for each in gpus]
)
def test_compiles_with_no_atomics_and_hardly_any_spills(tmp_path, name, capability):
    kernels = compiled_by(LAUNCHES[name][0], capability)
    assert kernels
    for kernel in kernels:
        assert "atom.global" not in kernel.asm["ptx"]
        assert kernel.metadata.shared <= 113 * 1024  # two programs share a multiprocessor
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert int(re.search(r"STACK:(\d+)", usage)[1]) <= 64, kernel.name


@pytest.mark.parametrize("checkpointing", [0, 1, "selective"])
@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [
        ("vit_tiny_patch8_32", {"depth": 4}, 3),
        ("swin_tiny_patch4_window4_32", {"depth": [4], "heads": [2]}, 3),
        ("vit_small_plus_patch8_dinov3_qkvb", {"depth": 3, "heads": 2, "qk_norm": True, "norm": "rms"}, 2),
        ("swinv2_tiny_window4_32", {"depth": [4], "heads": [2]}, 3),
    ],
)
def test_a_compiled_block_is_one_graph_that_like_blocks_share(name, sizes, kinds, checkpointing):
    torch._dynamo.reset()
    model, graphs = swinvit.create_model(name, 3, dim=24, drop_path=0.3, **sizes), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    checkpoint_blocks(model.all_blocks(), checkpointing)
    compile_blocks(model, counting)
    for _ in range(3):
        model(torch.randn(4, 3, 32, 32)).sum().backward()
    assert len(graphs) == kinds  # the embedding, and two kinds of block: ViT's last and Swin's shifted ones differ
