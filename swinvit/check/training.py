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
    Run,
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
SGD = ("optim.name=sgd", "optim.lr=0.05")  # whose momentum is a plain sum of the gradients
PLAIN = ("train.precision=fp32", "train.compile=false", "train.fused_kernels=false", "parallel.zero=0")


def _error(got: Tensor, wanted: Tensor) -> float:
    return ((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(torch.inf).item()


def _require_agreement(run: Run, reference: Run, tolerance: float) -> Figures:
    """Of every step's loss and every weight's momentum, which shows a wrong gradient long before the loss does."""

    def compare() -> Figures:
        momenta, wanted = run.tensors("moment1"), reference.tensors("moment1")
        errors = {f"The gradient of {name}": _error(momenta[name], wanted[name]) for name in wanted}
        errors["The loss"] = np.nan_to_num(np.abs(run.series("loss") / reference.series("loss") - 1), nan=np.inf).max()
        run.delete()
        return _largest(errors, tolerance)

    return join().on_leader(compare)


def _largest(errors: Figures, tolerance: float) -> Figures:
    return {"error": max(within(errors, tolerance).values())}


def collectives(work: Path) -> Figures:
    """Those that training uses give the right values, and this is how fast the largest goes."""
    with as_a_group(join().device):
        return _collectives()


def _collectives() -> Figures:
    ranks = join()
    numbers = torch.arange(ranks.world, dtype=torch.float32, device=ranks.device)
    own = torch.full_like(numbers, ranks.rank)
    exchanged, gathered, summed = torch.empty_like(own), torch.empty_like(own), own.clone()
    dist.all_to_all_single(exchanged, own)
    dist.all_gather_into_tensor(gathered, own[:1])
    dist.all_reduce(summed)
    require(exchanged.equal(numbers) and gathered.equal(numbers), "Values from other ranks arrived changed.")
    require((summed == numbers.sum()).all(), "An all-reduce gave a wrong sum.")
    if ranks.world == 1:
        return {"ranks": 1}
    values = torch.zeros(1 << (26 if GPU else 18), device=ranks.device)
    seconds = best_seconds(lambda: dist.all_reduce(values), ranks.device)
    return {"ranks": ranks.world, "all-reduce GB/s": values.nbytes / seconds / 1e9}


def gradients(work: Path, model: str, *settings: str) -> Figures:
    """A run with these settings and otherwise the defaults, against fp32 with nothing compiled, fused or sharded."""
    reference = train(recipe_for(MODELS[model], work, f"{model} plain", *SGD, *PLAIN))
    run = train(recipe_for(MODELS[model], work, " ".join([model, *settings]), *SGD, *settings))
    return _require_agreement(run, reference, RUN_TOLERANCE)


def muon(work: Path, model: str, zero: int) -> Figures:
    """With no momentum, what is stored as such is the last gradient, and the last step must be that orthogonalised."""
    ranks, lr = join(), 1e-3
    settings = ["optim.name=muon", "optim.momentum=0", "optim.weight_decay=0", f"optim.lr={lr}", "optim.schedule=steps"]
    settings += [f"parallel.zero={zero}", "train.steps=4", "run.checkpoint_every=3"]
    run = train(recipe_for(MODELS[model], work, f"{model} muon {zero}", *settings))

    def compare() -> Figures:
        before, after, last_gradients = run.tensors("model", newest_but=1), run.tensors("model"), run.tensors("moment1")
        errors = {}
        for name in last_gradients.keys() - run.tensors("moment2").keys():  # AdamW's weights have both moments
            wanted = newton_schulz(last_gradients[name].flatten(1)[None].to(ranks.device))[0].float().cpu()
            errors[f"The update of {name}"] = _error((before[name] - after[name]).flatten(1) / lr, wanted)
        run.delete()
        return _largest(errors, MUON_TOLERANCE)

    return ranks.on_leader(compare)


def resume(work: Path, model: str, exactly: bool) -> Figures:
    """A run that validates and changes its image size, stopped halfway and continued, against one that goes through."""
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
    ranks, out = join(), work / f"{model} transfer"
    weights = str(train(recipe_for(MODELS[model], work, f"{model} pretrained", *SGD)).folder.path)
    size = 224 if GPU else 32
    settings = ["train.steps=20", f"train.batch_size={SHARE * ranks.world}", f"data.image_size={size}"]
    job = Transfer(weights, [f"colours={work / 'task'}"], out, Options(lr=[0.003, 0.01], set=settings, shots=[5]))
    top1 = {entry["protocol"]: entry["mean"] for entry in job.run(["finetune", "fewshot"])["results"]}
    tuned = ranks.on_leader(lambda: next(path for path in out.glob("finetune/*/final-*") if path.is_dir()))
    top1["evaluate"] = evaluate(Evaluation(str(tuned), str(work / "task" / "test")))["top1"]
    require(min(top1.values()) > LEARNT, f"An easy task was not learnt. Top-1: {top1}.")
    return {f"top-1 of {protocol}": value for protocol, value in top1.items()}


def auto(work: Path) -> Figures:
    """The flagship as it ships, with more images than fit at once. The size that is chosen must hold."""
    ranks = join()
    settings = ["train.micro_batch_size=auto", f"train.batch_size={LARGE_SHARE * ranks.world}", "train.steps=3"]
    run = train(recipe_for(FLAGSHIP, work, "auto", *settings, "data.workers=null"))

    def read_figures() -> Figures:
        require(not run.folder.events(OUT_OF_MEMORY), "A step ran out of memory after its trial had passed.")
        require(np.isfinite(run.series("loss")).all(), "The loss is not finite.")
        return {"micro-batch": run.start()["micro_batch_size"], "peak GB": run.series("memory_gb")[-1]}

    return ranks.on_leader(read_figures)
