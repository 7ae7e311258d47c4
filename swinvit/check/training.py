"""Real runs on all ranks, each compared with a plainer way of getting the same numbers."""

from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from swinvit.check.setting import (
    FLAGSHIP,
    GPU,
    LARGE_SHARE,
    MODELS,
    SHARE,
    Figures,
    FinishedRun,
    recipe_for,
    require,
    train,
    within,
)
from swinvit.optim.muon import newton_schulz
from swinvit.parallel.hardware import best_seconds
from swinvit.parallel.ranks import as_a_group, join
from swinvit.runs.folder import OUT_OF_MEMORY
from swinvit.transfer.evaluation import Evaluation, evaluate
from swinvit.transfer.options import Options
from swinvit.transfer.protocols import Transfer

RUN_TOLERANCE = 0.1  # half precision's rounding comes to a few per cent in the smallest tensors
MUON_TOLERANCE = 0.3  # orthogonalising in bf16 magnifies rounding; a misplaced piece is off by 1.4
LEARNT = 0.9  # top-1 on the task of telling red from green
TIMED_VALUES = 1 << 26 if GPU else 1 << 18  # in the all-reduce whose speed is reported
SGD = ("optim.name=sgd", "optim.lr=0.05")  # whose momentum is a plain sum of the gradients
PLAIN = ("train.precision=fp32", "train.compile=false", "train.fused_kernels=false", "parallel.zero=0")


def _error(got: Tensor, wanted: Tensor) -> float:
    relative = (got - wanted).norm() / wanted.norm().clamp(min=1e-30)
    return relative.nan_to_num(torch.inf).item()


def _require_agreement(run: FinishedRun, reference: FinishedRun, tolerance: float) -> Figures:
    """Compares every step's loss and every weight's momentum, which shows a wrong gradient long before the loss."""

    def compare() -> Figures:
        momenta = run.tensors("moment1")
        wanted = reference.tensors("moment1")
        errors = {f"The gradient of {name}": _error(momenta[name], wanted[name]) for name in wanted}
        loss_errors = np.abs(run.series("loss") / reference.series("loss") - 1)
        errors["The loss"] = np.nan_to_num(loss_errors, nan=np.inf).max()
        run.delete()
        return _largest(errors, tolerance)

    return join().on_leader(compare)


def _largest(errors: Figures, tolerance: float) -> Figures:
    return {"error": max(within(errors, tolerance).values())}


def collectives(work: Path) -> Figures:
    """Checks the collectives that training uses, and times a large all-reduce."""
    with as_a_group(join().device):
        return _collectives()


def _collectives() -> Figures:
    ranks = join()
    numbers = torch.arange(ranks.world, dtype=torch.float32, device=ranks.device)
    own = torch.full_like(numbers, ranks.rank)
    exchanged = torch.empty_like(own)
    gathered = torch.empty_like(own)
    summed = own.clone()
    dist.all_to_all_single(exchanged, own)
    dist.all_gather_into_tensor(gathered, own[:1])
    dist.all_reduce(summed)
    require(exchanged.equal(numbers) and gathered.equal(numbers), "Values from other ranks arrived changed.")
    require((summed == numbers.sum()).all(), "An all-reduce gave a wrong sum.")
    if ranks.world == 1:
        return {"ranks": 1}
    values = torch.zeros(TIMED_VALUES, device=ranks.device)
    seconds = best_seconds(lambda: dist.all_reduce(values), ranks.device)
    return {"ranks": ranks.world, "all-reduce GB/s": values.nbytes / seconds / 1e9}


def gradients(work: Path, model: str, *settings: str) -> Figures:
    """Compares a run with these settings against one in fp32 with nothing compiled, fused or sharded."""
    reference = train(recipe_for(MODELS[model], work, f"{model} plain", *SGD, *PLAIN))
    run = train(recipe_for(MODELS[model], work, " ".join([model, *settings]), *SGD, *settings))
    return _require_agreement(run, reference, RUN_TOLERANCE)


def muon(work: Path, model: str, zero: int) -> Figures:
    """With no momentum, what is stored as such is the last gradient, and the last step must be that orthogonalised."""
    ranks = join()
    lr = 1e-3
    settings = ["optim.name=muon", "optim.momentum=0", "optim.weight_decay=0", f"optim.lr={lr}", "optim.schedule=steps"]
    settings += [f"parallel.zero={zero}", "train.steps=4", "run.checkpoint_every=3"]
    run = train(recipe_for(MODELS[model], work, f"{model} muon {zero}", *settings))

    def compare() -> Figures:
        before = run.tensors("model", newest_but=1)
        after = run.tensors("model")
        last_gradients = run.tensors("moment1")
        errors = {}
        for name in last_gradients.keys() - run.tensors("moment2").keys():  # AdamW's weights have both moments
            gradient = last_gradients[name].flatten(1)[None].to(ranks.device)  # [1, outputs, inputs]
            wanted = newton_schulz(gradient)[0].float().cpu()
            update = (before[name] - after[name]).flatten(1) / lr  # [outputs, inputs]
            errors[f"The update of {name}"] = _error(update, wanted)
        run.delete()
        return _largest(errors, MUON_TOLERANCE)

    return ranks.on_leader(compare)


def resume(work: Path, model: str, exactly: bool) -> Figures:
    """Compares a run that is stopped and continued against an unbroken one. Both validate and change image size."""
    smaller = 112 if GPU else 16
    settings = [f"data.val={work / 'val'}", "run.val_every=2", "train.ema=0.9", "parallel.zero=1"]
    settings.append(f"ramp.stages=[{{until: 0.34, image_size: {smaller}}}]")
    settings += ["optim.name=muon", "train.deterministic=true"] if exactly else SGD
    name = f"{model} resumed {exactly}"
    unbroken = train(recipe_for(MODELS[model], work, f"{name} unbroken", *settings))
    train(recipe_for(MODELS[model], work, name, *settings, "run.stop_at=3"))
    resumed = train(recipe_for(MODELS[model], work, name, *settings))
    return _require_agreement(resumed, unbroken, 0 if exactly else RUN_TOLERANCE)


def sweep(work: Path, model: str) -> Figures:
    """Fine-tunes at two rates in this process and then at the better, probes, and evaluates."""
    ranks = join()
    out = work / f"{model} transfer"
    pretrained = train(recipe_for(MODELS[model], work, f"{model} pretrained", *SGD))
    weights = str(pretrained.folder.path)
    size = 224 if GPU else 32
    settings = ["train.steps=20", f"train.batch_size={SHARE * ranks.world}", f"data.image_size={size}"]
    job = Transfer(weights, [f"colours={work / 'task'}"], out, Options(lr=[0.003, 0.01], set=settings, shots=[5]))
    top1 = {entry["protocol"]: entry["mean"] for entry in job.run(["finetune", "fewshot"])["results"]}
    tuned = ranks.on_leader(lambda: next(path for path in out.glob("finetune/*/final-*") if path.is_dir()))
    top1["evaluate"] = evaluate(Evaluation(str(tuned), str(work / "task" / "test")))["top1"]
    require(min(top1.values()) > LEARNT, f"An easy task was not learnt. Top-1: {top1}.")
    return {f"top-1 of {protocol}": value for protocol, value in top1.items()}


def auto(work: Path) -> Figures:
    """Trains the flagship as it ships, with more images than fit at once. The size that is chosen must hold."""
    ranks = join()
    settings = ["train.micro_batch_size=auto", f"train.batch_size={LARGE_SHARE * ranks.world}", "train.steps=3"]
    run = train(recipe_for(FLAGSHIP, work, "auto", *settings, "data.workers=null"))

    def read_figures() -> Figures:
        require(not run.folder.events(OUT_OF_MEMORY), "A step ran out of memory after its trial had passed.")
        require(np.isfinite(run.series("loss")).all(), "The loss is not finite.")
        return {"micro-batch": run.start()["micro_batch_size"], "peak GB": run.series("memory_gb")[-1]}

    return ranks.on_leader(read_figures)
