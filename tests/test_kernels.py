"""The Triton kernels without a GPU: run in the interpreter, and compiled for real GPUs."""

import json
import os
import subprocess
import sys

import pytest
import torch
import triton
from helpers import ROOT
from triton.backends.compiler import GPUTarget

import swinvit
from swinvit.kernels import fused_windows, triton_windows
from swinvit.train.regions import checkpoint_blocks, compile_blocks

pytestmark = pytest.mark.xdist_group("kernels")
CASES = [(2 * w, 2 * w, w, shifted, "float32") for w in (7, 8, 12, 16) for shifted in (False, True)]
CASES += [(w + 2, 2 * w - 3, w, shifted, "float32") for w in (7, 8, 12, 16) for shifted in (False, True)]
CASES += [
    (5, 17, 7, True, "float32"),
    (3, 3, 7, True, "float32"),
    (9, 9, 7, True, "float32", 6, 3, 32),
    (13, 13, 12, True, "float32", 5),
]
CASES += [(9, 14, 7, True, "float16"), (13, 12, 12, True, "float16")]


@pytest.fixture(scope="module")
def interpreted():
    command = [sys.executable, ROOT / "tests" / "kernel_checks.py", json.dumps(CASES)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_outputs_and_all_gradients_match_float64(interpreted, case):
    assert interpreted["errors"][CASES.index(case)] < {"float32": 2e-6, "float16": 2e-3}[case[4]]


def test_the_kernel_is_used_only_after_its_check_and_works_compiled_and_checkpointed(interpreted):
    model = interpreted["model"]
    assert "PyTorch reference: the kernel is off by" in model["refused"][0] and not model["refused"][1]
    assert "fused kernel" in model["accepted"][0] and model["accepted"][1]
    assert model["error"] < 1e-5 and model["repeats"]


def compiled(kernel, window, dtype, capability, side):
    sizes = fused_windows.constants(
        (8, side, side, 288), 3, [window] * 2, [window // 2] * 2, kernel is triton_windows.backward
    )
    kinds = {"bias": "*fp32", "d_bias": "*fp32", "d_padding": "*fp32", "scale": "fp32", "B": "i32", "RUN": "i32"}
    signature = {name: "constexpr" if name in sizes else kinds.get(name, f"*{dtype}") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    options = fused_windows.launch_options(sizes["KEYS"], torch.float32 if dtype == "fp32" else torch.bfloat16)
    source = triton.compiler.ASTSource(kernel, signature, sizes, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize(
    ("window", "dtype", "side"), [(7, "bf16", 56), (7, "fp16", 40), (7, "fp32", 56), (12, "bf16", 96), (16, "bf16", 64)]
)
def test_compiles_with_no_spills_at_window_7(tmp_path, name, capability, window, dtype, side):
    kernel = compiled(getattr(triton_windows, name), window, dtype, capability, side)
    assert "atom." not in kernel.asm["ptx"] and kernel.metadata.shared <= 160 * 1024
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert window != 7 or "STACK:0 " in usage


@pytest.mark.parametrize("checkpointing", [0, 1, "selective"])
@pytest.mark.parametrize(
    ("name", "sizes", "kinds"),
    [("vit_tiny_patch8_32", {"depth": 4}, 2), ("swin_tiny_patch4_window4_32", {"depth": [4], "heads": [2]}, 2)],
)
def test_a_compiled_block_is_one_graph_that_like_blocks_share(name, sizes, kinds, checkpointing):
    torch._dynamo.reset()
    model, graphs = swinvit.create_model(name, 3, dim=24, drop_path=0.3, **sizes), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    checkpoint_blocks(model, checkpointing)
    compile_blocks(model, counting)
    for _ in range(3):
        model(torch.randn(4, 3, 32, 32)).sum().backward()
    assert len(graphs) == kinds  # ViT's last block, and Swin's shifted ones, differ from the rest
