"""Cases that time a training step, the loop around it and the loader, and that compare memory with `plan`'s."""

import os
import statistics
import time
from collections import Counter
from contextlib import closing
from itertools import islice

import psutil
import torch
from step import our_step, timm_step

from gpu.setting import CLASSES, DEVICE, GPU, blank_objective, metrics_of, recipe_for
from gpu.turns import compile_our_blocks, free_memory, random_batch, wait_for_turn, wait_once_compiled
from swinvit.data.corpus import open_corpus
from swinvit.data.loading.loader import load_steps
from swinvit.models.cost import TRAINING_FLOP_PER_MAC
from swinvit.parallel.cards import peak_tflops
from swinvit.parallel.hardware import device_name
from swinvit.parallel.layout import Layout
from swinvit.train.launch import run_recipe
from swinvit.train.memory import MemoryEstimate

LOOP_CORES = 12
FED = 0.95  # of the bare step's rate
LOOP_SECONDS = 2  # of each of the loop's three stretches
ROUNDS, ROUND_SECONDS = (5, 0.4) if GPU else (2, 0)
KERNELS_LISTED = 30


def _finish():
    if GPU:
        torch.cuda.synchronize()


def _seconds_a_step(step, count):
    _finish()
    began = time.perf_counter()
    for _ in range(count):
        step()
    _finish()
    return (time.perf_counter() - began) / count


def _profile(step):
    """Milliseconds that a step spends in each of its longest kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _seconds_a_step(step, 1)
    spent = Counter()
    for event in profile.key_averages():
        spent[event.key[:120]] += event.device_time_total / 1e3
    return dict(spent.most_common(KERNELS_LISTED)) | {"all": spent.total()}


def _measure(step, recipe):
    _seconds_a_step(step, 2)
    count = max(2, round(ROUND_SECONDS / _seconds_a_step(step, 2)))
    _seconds_a_step(step, 2 * count)  # until the GPU has met its power limit
    rates = [recipe.train.batch_size / _seconds_a_step(step, count) for _ in range(ROUNDS)]
    figures = {"images/s": statistics.median(rates), "spread": 1 - min(rates) / max(rates)}
    if peak := peak_tflops(device_name(DEVICE)):
        flop = TRAINING_FLOP_PER_MAC * blank_objective(recipe).macs(recipe.data.image_size)
        figures["MFU"] = figures["images/s"] * flop / peak / 1e12
    if GPU:
        figures["peak GB"] = torch.cuda.max_memory_allocated() / 1e9
        figures["kernels"] = _profile(step)
    return figures


def _step_recipe(work, name, batch, *more):
    return recipe_for(name, work, "unused", batch, "train.objective=softmax", "parallel.zero=0", *more)


def _as_one_graph(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def timm(work, name, batch, attention):
    """Compiled whole, with fused AdamW, and replayed as one CUDA graph, so that it never waits for the host."""
    recipe = _step_recipe(work, name, batch)
    config = blank_objective(recipe).model.config
    step = timm_step(recipe, config, *random_batch(recipe, CLASSES), attention == "fused", compiled=GPU, half=True)
    if GPU:
        wait_once_compiled()
        step()
        torch.cuda.reset_peak_memory_stats()  # tuning its kernels took memory too
        step = _as_one_graph(step)
    wait_for_turn()
    return _measure(step, recipe)


def _train(recipe):
    """Its log, and the peak memory beside `plan`'s."""
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    run_recipe(recipe)
    records, parallel = metrics_of(recipe), recipe.parallel
    layout = Layout(parallel.zero or 0, False, "bf16", GPU)
    estimate = MemoryEstimate(blank_objective(recipe), layout, 1, parallel.activation_checkpointing)
    planned = estimate.peak(recipe.train.batch_size)
    return records, {"peak GB": records[-1]["memory_gb"], "planned GB": planned / 1e9}


def _loop(work, name, batch, shards, bare_rate):
    """The recipe as it ships. Its first stretch is left out, in which the loader has a head start."""
    every = max(2, round(LOOP_SECONDS * bare_rate / int(batch))) if GPU else 2
    settings = [f"data.train={work}/{shards}", f"train.steps={3 * every}", f"run.log_every={every}"]
    (_, *later), memory = _train(recipe_for(name, work, f"loop-{name}-{shards}", batch, *settings))
    rate = statistics.harmonic_mean(record["images_per_s"] for record in later)
    waiting = statistics.mean(record["data_wait"] for record in later)
    return {"images/s": rate, "of the bare step": rate / bare_rate, "data wait": waiting, **memory}


def swinvit(work, name, batch, loop, *more):
    """The bare step, and if `loop` is given the real loop: on resized images too, if decoding holds it up."""
    recipe = _step_recipe(work, name, batch, *more)
    compile_our_blocks(recipe)
    step, _ = our_step(recipe, *random_batch(recipe, CLASSES), CLASSES, "bf16")
    wait_for_turn()
    figures = _measure(step, recipe)
    del step
    cores = sorted(os.sched_getaffinity(0))[:LOOP_CORES]
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)
    for shards in ("original", "resized") if loop else ():
        free_memory()
        figures[f"loop on {shards} images"] = looped = _loop(work, name, batch, shards, figures["images/s"])
        if looped["of the bare step"] > FED:
            break
    return figures


def memory(work, name, batch, checkpointing):
    settings = ["train.steps=3", f"parallel.activation_checkpointing={checkpointing}"]
    return _train(recipe_for(name, work, f"memory-{name}-{checkpointing}", batch, *settings))[1]


def loader(work, name, batch):
    wait_for_turn()
    figures = {}
    for shards in ("original", "resized"):
        corpus = open_corpus(recipe_for(name, work, "unused", batch, f"data.train={work}/{shards}"))
        with closing(load_steps(corpus, range(int(batch)), range(12), 1, DEVICE)) as batches:
            next(islice(batches, 3, None))
            began = time.perf_counter()
            images = sum(len(decoded.rows) for decoded in islice(batches, 6))
            figures[f"{shards} images/s a core"] = images / (time.perf_counter() - began)
    return figures
