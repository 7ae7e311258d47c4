"""The learning rate at each step."""

import math

from swinvit.recipe.timeline import Timeline

DROP_FACTOR = 0.1  # of the schedule `steps`


def learning_rate(timeline: Timeline, step: int) -> float:
    optim = timeline.recipe.optim
    warmup = timeline.steps(optim.warmup)
    if step < warmup:
        return optim.start_lr + (optim.lr - optim.start_lr) * (step + 1) / warmup
    if optim.schedule == "steps":
        drops = [drop for drop in optim.drops if step >= timeline.steps(drop)]
        return optim.lr * DROP_FACTOR ** len(drops)
    decay_start = warmup
    if optim.schedule == "wsd":
        decay_start = max(warmup, timeline.total - timeline.steps(optim.cooldown))
    progress = max(0, step - decay_start) / max(1, timeline.total - decay_start)
    left = (1 + math.cos(math.pi * progress)) / 2 if optim.schedule == "cosine" else 1 - progress
    return optim.final_lr + (optim.lr - optim.final_lr) * left


def weight_decay(timeline: Timeline, step: int) -> float:
    first, final = timeline.recipe.optim.weight_decay, timeline.recipe.optim.final_weight_decay
    if final is None:
        return first
    return final + (first - final) * (1 + math.cos(math.pi * step / timeline.total)) / 2
