"""python benchmarks/time_to_accuracy.py DATA OUT [PART ...]. Finished runs are kept.

implementation  the `_fast` recipes, trained by swinvit and by timm
recipe          the `_fast` recipes against the standard ones at three budgets, all trained by swinvit
transfer        ten-shot accuracy of those weights on CIFAR-10 and EuroSAT
eurosat         the same for tiny_swin_fast without its small images, and without its mild crops
repeats         accuracy at equal steps, with several crops from each decoding

training_runs.py describes a run. Every run decays its rate to the end, so the time to reach an accuracy is interpolated
between whole runs of several lengths, on a logarithmic scale.
"""

import sys
from pathlib import Path

import numpy as np
from training_runs import folder_of, result_of

DATA, OUT = Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute()
FAMILIES = ("vit", "swin")
TARGET_TOP1 = {"vit": 27, "swin": 25}
STANDARD_RATES = {"vit": 0.001, "swin": 0.002}  # the better of those two on the tuning images, at 10 epochs
STANDARD_EPOCHS = (3, 9, 27)
FAST_EPOCHS = (0.25, 0.5, 1, 2, 3, 9)
OTHER_RATES = {"vit": "optim.lr=0.016", "swin": "optim.lr=0.008"}  # than the recipe's


def fast(side, family, epochs, *more, seed=0):
    onednn = ["train.onednn=true"] if side == "swinvit" else []
    seeding = [f"train.seed={seed}"] if seed else []
    return side, f"tiny_{family}_fast", *onednn, f"train.epochs={epochs}", *more, *seeding


def standard(family, epochs):
    return (
        "swinvit",
        f"tiny_{family}",
        "train.onednn=true",
        f"train.epochs={epochs}",
        f"optim.lr={STANDARD_RATES[family]}",
    )


def result(run):
    return result_of(DATA, OUT, *run)


def point(*runs):
    """Returns their mean time and top-1."""
    return np.mean([(result(run).seconds, result(run).top1) for run in runs], axis=0)


def time_to(top1, points):
    """It is NaN if the runs do not lie on both sides of that accuracy."""
    seconds, reached = np.transpose(points)
    return np.exp(np.interp(top1, np.maximum.accumulate(reached), np.log(seconds), np.nan, np.nan))


def show(points):
    return ", ".join(f"{top1:.1f}% in {seconds:.0f} s" for seconds, top1 in points)


def implementation():
    for family in FAMILIES:
        times = {}
        for side in ("swinvit", "timm"):
            rate = max([], [OTHER_RATES[family]], key=lambda rate: result(fast(side, family, 3, *rate)).tuning_top1)
            points = [point(*(fast(side, family, epochs, *rate, seed=seed) for seed in (0, 1))) for epochs in (2, 3)]
            times[side] = time_to(TARGET_TOP1[family], points)
            print(f"{family}, {side} {rate}: {show(points)}; {TARGET_TOP1[family]}% after {times[side]:.0f} s")
        with_mkl = result(("swinvit", f"tiny_{family}_fast", "train.onednn=false", "train.epochs=3"))
        print(
            f"{family}: {times['timm'] / times['swinvit']:.2f}x. Without oneDNN 3 epochs take {with_mkl.seconds:.0f} s"
        )


def recipe():
    from matplotlib.figure import Figure

    from swinvit.report.plots import log_axis

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for axes, family in zip(figure.subplots(1, 2, sharey=True), FAMILIES):
        of_standard = [point(standard(family, epochs)) for epochs in STANDARD_EPOCHS]
        of_fast = [point(fast("swinvit", family, epochs)) for epochs in FAST_EPOCHS]
        print(f"{family}, fast: {show(of_fast)}")
        for epochs, (seconds, top1) in zip(STANDARD_EPOCHS, of_standard):
            needed = time_to(top1, of_fast)
            print(
                f"  standard, {epochs} epochs: {top1:.1f}% in {seconds:.0f} s; fast {needed:.0f} s, {seconds / needed:.1f}x"
            )
        for name, points in {f"tiny_{family}_fast": of_fast, f"tiny_{family}": of_standard}.items():
            axes.plot(*np.transpose(points), "o-", label=name)
        axes.set(xlabel="CPU time of a whole run (s)", ylabel="top-1 (%)")
        log_axis(axes)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(OUT / "time-to-accuracy.png", dpi=100)


def eurosat_task():
    """Shots come from 40 tiles of each class, and the other 1,600 tiles are scored."""
    tiles = [sorted(folder.glob("*")) for folder in sorted((DATA / "eurosat").glob("*/"))]
    for split, part in {"train": slice(40), "test": slice(40, None)}.items():
        path = OUT / f"eurosat-{split}.csv"
        if not path.exists():
            path.write_text("".join(f"{tile},{tile.parent.name}\n" for of_class in tiles for tile in of_class[part]))
    return f"eurosat=train:{OUT}/eurosat-train.csv,test:{OUT}/eurosat-test.csv"


def ten_shot(run):
    from swinvit.transfer.options import Options
    from swinvit.transfer.protocols import Transfer

    result(run)
    side, name, *settings = run
    folder = folder_of(OUT, side, name, settings)
    tasks = [f"cifar10={DATA / 'cifar10'}", eurosat_task()]
    job = Transfer(str(folder / "weights"), tasks, folder / "transfer", Options(shots=[10], seeds=10))
    entries = job.run(["fewshot", "fewshot_big_vision"])["results"]
    scores = ", ".join(f"{entry['task']} {entry['protocol']} {100 * entry['mean']:.1f}" for entry in entries)
    print(f"{folder.name}: {scores}", flush=True)


def transfer():
    for family in FAMILIES:
        runs = [fast(side, family, 3, seed=seed) for side in ("swinvit", "timm") for seed in (0, 1)]
        for run in (*runs, fast("swinvit", family, 9), standard(family, 9), standard(family, 27)):
            ten_shot(run)


def eurosat():
    for change in ("ramp.stages=[]", "augment.crop_area=0.5"):
        ten_shot(fast("swinvit", "swin", 3, change))


def repeats():
    """The large recipes have strong crops, so this one is given them too."""
    for count in (1, 2, 4):
        stages = f"ramp.stages=[{{until: 0.85, image_size: 32, repeats: {count}}}, {{until: 0.96, image_size: 48}}]"
        found = result(fast("swinvit", "vit", 6, "augment.crop_area=0.25", *[stages] * (count > 1)))
        print(f"{count} repeats: top-1 {found.top1:.1f}, and {found.tuning_top1:.1f} on the tuning images")


if __name__ == "__main__":
    for part in sys.argv[3:] or ["implementation", "recipe", "transfer", "eurosat", "repeats"]:
        globals()[part]()
