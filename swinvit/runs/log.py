"""One value a step, in metrics.jsonl, TensorBoard, the log and any trackers."""

import math
import textwrap
import time
from collections.abc import Mapping

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from swinvit.console import duration, say
from swinvit.files import append_record
from swinvit.recipe.schema import Recipe
from swinvit.runs.folder import RECIPE, RunFolder
from swinvit.runs.news import TransferNews
from swinvit.runs.tags import tag_of
from swinvit.runs.tracking import Follower

Figures = dict[str, float | str | np.ndarray]  # numbers, and texts and pictures [H, W, 3] for TensorBoard
SPIKE = 3  # times the mean gradient norm, from which a line tells of the largest
_SHOWN = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "grad_norm": "grad {:.3g}",
    "images_per_s": "{:,.0f} img/s",
    "data_wait": "data wait {:.0%}",
    "memory_gb": "mem {:.1f} GB",
    "mfu": "MFU {:.0%}",
    "effective_rank": "rank {:.1f}",
    "prototypes_used": "prototypes {:,.0f}",
    "teacher_entropy": "entropy {:.2f}",
    "val_knn_top1": "val k-NN {:.2%}",
    "val_loss": "val loss {:.4f}",
    "val_top1": "val top-1 {:.2%}",
    "val_top5": "top-5 {:.2%}",
    "val_ema_top1": "EMA top-1 {:.2%}",
}


class Log:
    """Only rank 0 has one."""

    def __init__(self, run: RunFolder, recipe: Recipe, start: int, total: int) -> None:
        self.run = run
        self.total = total
        # Readers take event files in the order of their names, which begin with the time in whole seconds.
        earlier = [int(path.name.split(".")[3]) for path in run.path.glob("tensorboard/events.out.tfevents.*")]
        time.sleep(min(1.0, max(0.0, max(earlier, default=0) + 1 - time.time())))
        self.board = SummaryWriter(str(run.path / "tensorboard"), purge_step=start + 1)
        self.write(start + 1, {"recipe": (run.path / RECIPE).read_text()})
        self.trackers = [Follower(run.path, name, start) for name in recipe.run.trackers]
        self.news = TransferNews(run) if recipe.transfer.tasks else None

    def write(self, step: int, values: Mapping[str, float | str | np.ndarray]) -> None:
        numbers = {name: value for name, value in values.items() if not isinstance(value, str | np.ndarray)}
        for name, value in values.items():
            if isinstance(value, str):
                # Indented, it is a code block, so TensorBoard reads no markup in it.
                self.board.add_text(tag_of(name), textwrap.indent(value, "    "), step)
            elif isinstance(value, np.ndarray):
                self.board.add_image(tag_of(name), value, step, dataformats="HWC")
        if not numbers:
            return
        for name, value in numbers.items():
            self.board.add_scalar(tag_of(name), value, step)
        as_json = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        append_record(self.run.metrics, {"step": step, **as_json})
        shown = [form.format(numbers[name]) for name, form in _SHOWN.items() if name in numbers]
        if numbers.get("grad_norm_max", 0) > SPIKE * numbers.get("grad_norm_mean", math.inf):
            shown.append(f"spike to loss {numbers['loss_max']:.4f}, grad {numbers['grad_norm_max']:.3g}")
        if numbers.get("skipped"):
            shown.append(f"skipped {numbers['skipped']}")
        if "eta_s" in numbers:
            shown.append(f"ETA {duration(numbers['eta_s'])}")
        say("  ".join([f"step {step}/{self.total}", *shown]))
        for line in self.news.read() if self.news else []:
            say(line)

    def close(self) -> None:
        self.board.close()
        for tracker in self.trackers:
            tracker.close()
