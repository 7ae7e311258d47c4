"""What a run tries and chooses on its device: the micro-batch, compiling, TF32. A CPU stands in for the GPU."""

import gc
import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import ROOT, call, events, series, small, train, unavailable, write_images

import swinvit
from swinvit.data.loading.batches import BatchMaker
from swinvit.errors import UserError
from swinvit.objectives.classification import Softmax
from swinvit.parallel import hardware, tf32
from swinvit.parallel.ranks import Ranks
from swinvit.train import compiling, micro_batch
from swinvit.train.building import build_objective
from swinvit.train.choices import Choices

GPU = torch.device("cuda", 0)


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter) and not t.is_meta]
    tensors += [t.grad for t in tensors if t.is_leaf and t.grad is not None]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.fixture
def as_a_gpu(monkeypatch):
    monkeypatch.setattr(micro_batch, "gpu_bytes", lambda device: 1 << 30)
    monkeypatch.setattr(micro_batch, "HEADROOM", 0)


def watching_forward(watch):
    """`watch` is given the objective, its images, and whether this is a trial, whose images are blank."""
    forward = Softmax.forward

    def watched(self, batch):
        watch(self, batch.images, not batch.images.any())
        return forward(self, batch)

    return mock.patch.object(Softmax, "forward", watched)


def running_out_above(trial, step):
    def watch(objective, images, in_trial):
        if len(images) > (trial if in_trial else step):
            raise torch.OutOfMemoryError

    return watching_forward(watch)


def short_run(shapes, run, *more):
    return train("tiny_vit", small("tiny_vit", shapes / "packed", run, "train.steps=3", "data.val=none", *more))


def test_sizes_cut_the_share_into_equal_parts():
    assert micro_batch.largest_that_fits(128, 2, lambda count: True) == 128
    assert micro_batch.largest_that_fits(128, 2, lambda count: count <= 50) == 44


def test_the_trial_is_the_real_pass_and_holds_what_a_real_step_does(shapes, tmp_path, as_a_gpu):
    seen, before = {}, live_bytes()

    def watch(objective, images, in_trial):
        if len(images) > 4:
            raise torch.OutOfMemoryError
        run = next((o for o in gc.get_objects() if type(o).__name__ == "Saver"), None)
        on_host = run.snapshot.nbytes if run else 0
        seen[in_trial] = objective, objective.model.residual_dtype, live_bytes() - before - on_host

    with watching_forward(watch):
        short_run(shapes, tmp_path, "model.dim=384", "train.precision=bf16")
    assert seen[True][:2] == seen[False][:2] == (seen[False][0], torch.bfloat16)
    assert seen[True][2] == pytest.approx(seen[False][2], rel=0.05)


def test_the_trial_changes_no_loss(shapes, tmp_path, request):
    more = ["model.dropout=0.1", "model.drop_path=0.2"]
    short_run(shapes, tmp_path / "estimated", *more)
    request.getfixturevalue("as_a_gpu")
    short_run(shapes, tmp_path / "tried", *more)
    assert "a pass with that many fits" in events(tmp_path / "tried", "started")[0]["choices"][0]
    assert series(tmp_path / "tried") == series(tmp_path / "estimated")


def test_steps_that_run_out_go_smaller_and_the_next_start_remembers(shapes, tmp_path, as_a_gpu, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")  # going smaller is no fruitless restart
    with running_out_above(trial=99, step=2):
        short_run(shapes, tmp_path, "run.stop_at=1")
        assert short_run(shapes, tmp_path)
    starts = events(tmp_path, "started")
    assert [start["micro_batch_size"] for start in starts] == [16, 8, 6, 4, 3, 2, 2]
    assert "a step with 3 ran out of memory before" in starts[-1]["choices"][0] and len(series(tmp_path)) == 3


def test_when_nothing_fits_or_the_size_was_given_the_remedy_is_named(shapes, tmp_path, as_a_gpu):
    with running_out_above(0, 0), pytest.raises(UserError, match="Not even 1 images fit.*activation_checkpointing"):
        short_run(shapes, tmp_path / "nothing")
    with running_out_above(4, 4), pytest.raises(UserError, match="with 8 images. Lower train.micro_batch_size"):
        short_run(shapes, tmp_path / "given", "train.micro_batch_size=8")


def test_the_next_steps_inputs_are_made_before_this_steps_backward_pass(shapes, tmp_path):
    order, make, backward = [], BatchMaker.make, torch.Tensor.backward

    def making(self, decoded, step, *arguments, **options):
        order.append(f"inputs {step}")
        return make(self, decoded, step, *arguments, **options)

    def going_back(self, *arguments, **options):
        order.append("backward")
        return backward(self, *arguments, **options)

    with mock.patch.object(BatchMaker, "make", making), mock.patch.object(torch.Tensor, "backward", going_back):
        short_run(shapes, tmp_path, "train.steps=2")
    assert order == ["inputs 0", "inputs 1", "backward", "backward"]


def test_auto_falls_back_with_the_reason_when_a_real_compiler_lacks_a_header(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *.cpp*|*.h*) echo "x.cpp:1: fatal error: Python.h: No such file" >&2; exit 1;; esac\n'
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    variables = {
        "CXX": str(compiler),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": f"{ROOT}:{ROOT}/tests/train:{ROOT}/tests/support",
    }
    script = "import test_device_choices as tests; tests.print_the_choice_on_a_gpu()"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    compiled, (sentence,) = json.loads(result.stdout)
    assert not compiled and sentence in result.stderr
    assert "not compiled" in sentence and "Python.h: No such file" in sentence and "Python's headers" in sentence


def print_the_choice_on_a_gpu():
    recipe, choices, sample = swinvit.load_recipe("tiny_vit"), Choices(), compiling._compile_sample
    with mock.patch.object(compiling, "_compile_sample", lambda device: sample(torch.device("cpu"))):
        compiled = compiling.should_compile(build_objective(recipe, ["a", "b"]), Ranks(device=GPU), choices)
    print(json.dumps([compiled, choices.fallbacks]))


@pytest.mark.parametrize(("capability", "expected"), [((7, 0), "fp32"), ((8, 0), "tf32"), ((9, 0), "tf32")])
def test_gpus_that_have_tf32_use_it_for_transfer(capability, expected):
    with mock.patch("torch.cuda.get_device_capability", lambda device: capability):
        assert tf32.transfer_precision(GPU) == expected
    assert tf32.transfer_precision(torch.device("cpu")) == "fp32"


def test_features_and_sweeps_run_in_tf32_and_say_so_while_evaluate_stays_exact(shapes, tmp_path):
    short_run(shapes, run := tmp_path / "run")
    task, modes = write_images(tmp_path / "task", 2, 20, seed=500), []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: None if module.training else modes.append(torch.get_float32_matmul_precision())
    )

    def transfer(protocol, *more):
        modes.clear()
        call("transfer", run, "--task", f"t={task}", "--protocol", protocol, "--out", tmp_path / "out", *more)
        entries = json.loads((tmp_path / "out" / "results.json").read_text())["results"]
        return {entry["precision"] for entry in entries if entry["protocol"] == protocol}, set(modes)

    with hook:
        assert transfer("knn") == ({"fp32"}, {"highest"})
        with (
            mock.patch("swinvit.transfer.protocols.transfer_precision", lambda device: "tf32"),
            mock.patch("swinvit.transfer.finetune.transfer_precision", lambda device: "tf32"),
        ):
            assert transfer("knn") == ({"tf32"}, {"high"})  # and not from the cache of fp32 features
            sweep = ["--lr", 0.1, "--lr", 0.2, "--set", "train.steps=1", "--set", "data.image_size=32"]
            assert transfer("finetune", *sweep) == ({"tf32"}, {"high"})
        assert transfer("finetune", *sweep)[0] == {"tf32"}  # what the stored predictions were made in
        assert call("evaluate", run, shapes / "packed" / "val", "--json")["precision"] == "fp32"
    assert torch.get_float32_matmul_precision() == "highest"


def test_a_cudnn_that_is_loaded_in_place_of_torchs_own_is_named(tmp_path):
    if not (find_spec("nvidia") and (spec := find_spec("nvidia.cudnn"))):
        unavailable("needs torch's CUDA build")
    assert hardware.shadowing_cudnn() is None
    own = Path(next(iter(spec.submodule_search_locations))) / "lib"
    (library,) = own.glob("libcudnn.so.*")
    variables = {"LD_PRELOAD": shutil.copy(library, tmp_path), "LD_LIBRARY_PATH": str(own)}
    script = (
        "import torch; from swinvit.parallel import hardware, ranks;"
        "print(*hardware.cudnn_warnings(ranks.Ranks(device=torch.device('cuda')), ['n1']))"
    )
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert f"Preflight n1: the cuDNN in {tmp_path} is loaded in place of torch's own" in result.stdout, result.stderr
