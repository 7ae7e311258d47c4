"""Run by test_rehearsal.py: real runs of full-size recipes on the fake GPU. Prints what became of each."""

import gc
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import fake_gpu  # before torch
import numpy as np
import torch
from fake_gpu import GPU

from swinvit import load_recipe
from swinvit.data.loading.batches import BatchMaker
from swinvit.files import read_records
from swinvit.objectives.classification import Sigmoid, Softmax
from swinvit.parallel.inference import Runner
from swinvit.parallel.ranks import Ranks
from swinvit.train import checkpointing, compiling, fusing, launch
from swinvit.train.engine import Engine
from swinvit.train.replicas import replica
from swinvit.train.run import Run
from swinvit.train.validation import Validator

RANKS, FORWARD = Ranks(device=GPU), Softmax.forward
FAULTS = {
    "mixed devices": lambda self, *inputs: FORWARD(self, *inputs) * torch.ones(2).sum(0, keepdim=True),
    "read-back": lambda self, *inputs: (loss := FORWARD(self, *inputs)) * bool(loss.isfinite().all()),
}
device = fake_gpu.install()
build, update = launch.build_objective, Engine.update
validate, close = Validator.validate, Run.close
make = BatchMaker.make
outcome = {}


def build_on_the_device(*arguments):
    """Drawing a large model's weights on the host would take longer than all the rest."""
    with torch.device("meta"):
        return build(*arguments).to(GPU)


def update_without_reading(*arguments, **options):
    with device.forbidding_reads():
        result = update(*arguments, **options)
    outcome["on the device"] = result.loss.is_cuda and result.gradient_norm.is_cuda
    return result


def counting_augmentation(*arguments, **options):
    operations, uploads = device.operations, device.uploads
    batch = make(*arguments, **options)
    outcome["operations a view"] = (device.operations - operations) / len(batch.views)
    outcome["uploads a view"] = (device.uploads - uploads) / len(batch.views)
    return batch


def noting_assessment(validator, done):
    with mock.patch.object(validator.monitor, "write", lambda step, values: outcome.update(assessed=bool(values))):
        validate(validator, done)


def extract_features_and_close(run):
    model, runner = replica(run.engine).result, Runner(run.card.preprocessing, RANKS, 0, precision="tf32")
    features = runner.apply(model.features, run.corpus.samples_to_show()[0], np.arange(3))
    outcome["has features"] = features.shape == (3, model.feature_dim)
    close(run)


def once_for_each(trial, kind_of):
    """A kernel's trial is the same for many recipes."""
    results = {}

    def remembering(*arguments):
        kind = kind_of(*arguments)
        if kind not in results:
            results[kind] = trial(*arguments)
        return results[kind]

    return remembering


def rehearse(name, overrides, fault=None):
    recipe = load_recipe(name, overrides)
    outcome.clear()
    try:
        kind = Sigmoid if recipe.train.objective == "sigmoid" else Softmax
        with mock.patch.object(kind, "forward", FAULTS.get(fault, kind.forward)), device:
            launch.run_recipe(recipe)
    except Exception:
        return {"error": traceback.format_exc()}
    return outcome | {"started": read_records(Path(recipe.run.dir) / "events.jsonl")[0]}


layer_trial = once_for_each(fusing.disagreement, lambda case, kernel, *_: (type(case.layer), len(case.shape), kernel))
augment_trial = once_for_each(fusing.augment_disagreement, lambda apply, recipe, *_: repr(recipe.augment))
gc.freeze()  # every run collects garbage, and need not look through the libraries
with (
    mock.patch.multiple(fusing, disagreement=layer_trial, augment_disagreement=augment_trial),
    mock.patch.multiple(launch, join=lambda: RANKS, build_objective=build_on_the_device),
    mock.patch.object(compiling, "_compile_sample", lambda device: None),
    mock.patch.object(BatchMaker, "make", counting_augmentation),
    mock.patch.object(Engine, "update", update_without_reading),
    mock.patch.object(Validator, "validate", noting_assessment),
    mock.patch.object(Run, "close", extract_features_and_close),
    mock.patch.object(checkpointing, "Saver"),  # which would write gigabytes of zeros
):
    print(json.dumps({title: rehearse(*case) for title, case in json.loads(sys.argv[1]).items()}))
