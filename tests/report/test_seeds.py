"""From one pipeline file to a table for a paper."""

import csv
import json
import shutil
import statistics

import pytest
from helpers import call, picture, pipeline_stages, train
from huggingface_hub import ModelCard
from readers import assert_compiles

from swinvit.errors import UserError
from swinvit.report import plots
from swinvit.report.reading import Run, read_runs
from swinvit.report.table import columns_of
from swinvit.runs.provenance import Origin

pytestmark = pytest.mark.xdist_group("seeds")
RECIPES = ("tiny_vit_fast", "tiny_swin_fast")


@pytest.fixture(scope="module")
def compared(shapes, hub, tmp_path_factory):
    """The shipped pipeline's commands, in this process."""
    out = tmp_path_factory.mktemp("compare")
    for number in range(42):  # the classes mean nothing, so every seed scores differently
        folder = out / "task" / ("train" if number < 14 else "test") / f"class{number % 7}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(picture(700 + number))
    hub("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    short = ["train.steps=2", "train.batch_size=8", "ramp.stages=[]", "run.val_every=0"]
    given = [f"data={shapes}/packed", f"task=t={out}/task", f"out={out}", *(f"settings={each}" for each in short)]
    for stage in pipeline_stages("compare", given):
        call(*stage.command.words, statuses=(0,))
    return out


def stored(folder):
    document = json.loads((folder / "results.json").read_text())
    scores = {f"{each['protocol']} {each['setting']}".strip(): each["seeds"] for each in document["results"]}
    return document["origin"], {name: [100 * seed["top1"] for seed in seeds] for name, seeds in scores.items()}


def shown(values):
    spread = rf" $\pm$ {statistics.stdev(values):.2f}" if len(set(values)) > 1 else ""
    return f"{statistics.fmean(values):.2f}{spread}"


def test_every_number_of_the_latex_follows_from_the_stored_results(compared):
    assert_compiles(compared / "table.tex")
    text = (compared / "table.tex").read_text()
    rows = [line.removesuffix(r" \\").split(" & ") for line in text.splitlines() if " & " in line]
    by_recipe = [[stored(compared / f"{name}-{seed}/transfer/final") for seed in range(3)] for name in RECIPES]
    expected = [["Task", "Protocol", "Metric", "$n$", r"tiny\_vit\_fast", r"tiny\_swin\_fast", "baseline"]]
    for method, published in stored(compared / "baseline")[1].items():
        ours = [shown([statistics.fmean(scores[method]) for _, scores in runs]) for runs in by_recipe]
        expected.append(["t", method, "top-1", "28", *ours, shown(published) + r"$^\dagger$"])
    expected.append([r"$\pm$ is over", "", "", "", *["3 pretraining seeds"] * 2, "3 evaluation seeds"])
    expected.append(["Input size", "pixels", "", "", "64", "64", "224"])
    expected.append(
        ["Pretraining compute", "FLOP", "", "", *(f"{runs[0][0]['flop']:.2e}" for runs in by_recipe), "unknown"]
    )
    assert rows == expected and len(rows) == 6 and r"\pm" in rows[1][5] + rows[2][4] and "Leaks not checked" in text


def cells(*folders):
    call("report", *folders, "--out", page := folders[0].parent / "other.html")
    rows = csv.DictReader(page.with_suffix(".csv").open())
    return {(row["run"], f"{row['protocol']} {row['setting']}".strip()): row for row in rows}


def test_seeds_share_a_colour_and_a_baseline_is_a_level(compared):
    columns = columns_of(read_runs([*sorted(compared.glob("tiny_*")), compared / "baseline"]))
    axes = next(plot for plot in plots.figures(columns) if plot.name == "steps").figure.axes[0]
    assert [bars.lines[0].get_color() for bars in axes.containers] == ["C0"] * 3 + ["C1"] * 3
    (level,) = (line for line in axes.lines if line.get_label() == " baseline")
    assert level.get_ydata()[0] == pytest.approx(statistics.fmean(stored(compared / "baseline")[1]["linear"]))


def test_unlike_results_never_share_a_row_and_what_was_not_asked_for_is_blank(compared, tmp_path):
    first, second = (compared / f"tiny_vit_fast-{seed}" for seed in (0, 1))
    task = ["--task", f"t={compared}/task", "--out", tmp_path / "more"]
    call("transfer", first, *task, "--protocol", "linear", "--size", 32)
    for steps in (1, 2):
        short = [f"--set=train.steps={steps}", "--set=data.image_size=32", "--set=optim.warmup=0"]
        call("transfer", first, *task, "--protocol", "finetune", *short)
    found = cells(first, second, tmp_path / "more", compared / "baseline")
    sized = found["tiny_vit_fast", "linear at 32 px"]
    assert (sized["status"], sized["input_size"], sized["std"]) == ("partly done", "32", "")
    assert found["tiny_vit_fast", "linear"]["pretraining_seeds"] == "2"
    assert [row["status"] for (run, method), row in found.items() if run == "baseline" and "finetune" in method] == [
        "",
        "",
    ]

    (shutil.copytree(compared / "task", tmp_path / "task") / "test" / "class0" / "14.jpg").unlink()
    call("transfer", second, "--task", f"t={tmp_path}/task", "--protocol", "linear", "--out", tmp_path / "fewer")
    assert len({method for _, method in cells(first, tmp_path / "fewer") if method.startswith("linear (data")}) == 2


def test_compute_counts_the_initial_weights_or_is_unknown(compared, shapes, hub, tmp_path):
    published = hub("timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
    for name, init in (
        ("ours", compared / "tiny_vit_fast-0"),
        ("published", published),
        ("later", tmp_path / "published"),
    ):
        settings = [f"model.init={init}", f"data.train={shapes}/packed", "data.image_size=32", "data.val=none"]
        train("finetune", [*settings, "train.steps=1", "train.batch_size=2", f"run.dir={tmp_path / name}"])
    ours, *others = columns_of(read_runs([tmp_path / name for name in ("ours", "published", "later")]))
    assert ours.first.origin.total_flop > stored(compared / "tiny_vit_fast-0/transfer/final")[0]["flop"]
    assert [column.compute for column in others] == ["unknown"] * 2
    call("export", tmp_path / "later", tmp_path / "export")
    assert ModelCard.load(tmp_path / "export" / "README.md").data.base_model == [published.removeprefix("hf:")]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["vit-0", "vit-1"], "vit"),
        (["vit_b16_seed10", "vit_b16_seed11"], "vit_b16"),
        (["vit_b16", "vit_b16_s1"], "vit_b16"),
        (["s0/vit", "s1/vit"], "vit"),
        (["one", "two"], "one + two"),
    ],
)
def test_a_column_is_named_without_the_seed(names, expected):
    runs = [Run(name, [], Origin(), settings={"train.seed": seed}) for seed, name in enumerate(names)]
    assert [column.name for column in columns_of(runs)] == [expected]


def test_runs_on_other_data_or_with_the_same_seed_stay_apart():
    facts = [(0, "a"), (1, "b"), (0, "a")]
    runs = [
        Run(str(n), [], Origin(), "", {"train.seed": seed}, {"images": data}) for n, (seed, data) in enumerate(facts)
    ]
    assert len(columns_of(runs)) == 3


@pytest.mark.parametrize(
    "options",
    [["--set=data.image_size=64"], ["--rule=bit"], ["--protocol=knn", "--seeds=2"], ["--protocol=vtab", "--size=64"]],
)
def test_an_option_that_no_protocol_would_follow_is_refused(tmp_path, options):
    with pytest.raises(UserError, match=f"{options[-1].partition('=')[0]} applies only to"):
        call("transfer", "any", "--task", "any", "--out", tmp_path, *options)


def test_the_command_line_replaces_a_sweeps_values():
    stages = pipeline_stages("compare", ["data=d", "task=t", "recipe=tiny_swin", "train.seed=7", "train.seed=8"])
    recipes = [stage.command.recipe for stage in stages if stage.command.name == "pretrain"]
    assert [(recipe.model.dim, recipe.train.seed) for recipe in recipes] == [(24, 7), (24, 8)]
