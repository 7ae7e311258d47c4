"""The results page, and `inspect`."""

import csv
import json

import numpy as np
import pytest
import torch
from helpers import call, small
from readers import assert_compiles, rendered
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinvit
from swinvit.files import write_json
from swinvit.jobs.pretraining import pretrain
from swinvit.report import analysis, plots
from swinvit.report.reading import Run
from swinvit.report.table import columns_of
from swinvit.runs.provenance import Origin
from swinvit.runs.results import Line, Result, Score
from swinvit.transfer.names import VTAB


def results(folder, tasks, protocol="vtab", step=10, values=(0.5, 0.7)):
    seeds = [{"n": 50, "top1": value} for value in values]
    figures = {"n": 50, "mean": float(np.mean(values)), "std": float(np.std(values, ddof=1))}
    entry = {"protocol": protocol, "setting": "", "metric": "top1", **figures, "seeds": seeds, "splits": {}}
    entry["clean"] = {"n": 40, "mean": 0.55, "std": 0.01}
    origin = {"weights": "w", "checksum": str(step), "step": step, "flop": 1e9 * step}
    write_json(
        folder / "results.json", {"version": 1, "origin": origin, "results": [entry | {"task": task} for task in tasks]}
    )
    return folder


def table(page):
    return {(row["run"], row["task"]): row for row in csv.DictReader(page.with_suffix(".csv").open())}


def test_a_vtab_mean_needs_all_19_tasks(tmp_path):
    call(
        "report",
        results(tmp_path / "all", VTAB),
        results(tmp_path / "most", VTAB[1:]),
        "--out",
        page := tmp_path / "r.html",
    )
    rows = table(page)
    assert float(rows["all", "VTAB mean"]["mean"]) == pytest.approx(0.6) and float(
        rows["all", "VTAB mean"]["std"]
    ) == pytest.approx(0.02**0.5)
    assert rows["most", "VTAB mean"]["status"] == rows["most", VTAB[0]]["status"] == ""


def test_an_older_result_never_stands_in_for_a_missing_one(tmp_path):
    results(tmp_path / "run" / "transfer" / "early", ["a", "b"], "linear", step=5)
    results(tmp_path / "run" / "transfer" / "late", ["a"], "linear", step=10)
    call("report", tmp_path / "run", "--out", page := tmp_path / "r.html")
    assert [row["status"] for row in table(page).values()] == ["done", "missing"]


def studied(name, accuracy, flop=1e9, validation=(), **settings):
    origin = Origin(step=10, flop=flop, samples=1000 * settings.get("fraction", 1))
    result = Result(Line("linear", "", "t", "top1"), Score(50, accuracy, 0.01), origin=origin)
    keys = {"model.init": None, "model.name": settings.get("model", "vit_a"), "data.fraction": settings.get("fraction")}
    return Run(name, [result], origin, settings=keys, validation=list(validation))


def curves(runs):
    """Each plot's points, by curve."""
    return {
        name: {bars.get_label().strip(): bars.lines[0].get_xydata().tolist() for bars in figure.axes[0].containers}
        for name, _, figure in plots.figures(columns_of(runs))
    }


def test_a_scaling_study_has_a_curve_for_each_kind_of_model():
    runs = [studied("b", 0.5, 4e9, model="vit_b"), studied("a", 0.25), studied("r", 0.75, model="timm:resnetv2_50")]
    assert curves(runs)["compute"] == {"vit": [[1e9, 25], [4e9, 50]], "resnetv2": [[1e9, 75]]}


def test_the_one_setting_that_differs_and_validation_are_plotted():
    drawn = curves(
        [studied("_all", 0.5, validation=[(5, 0.25), (10, 0.5)], fraction=1), studied("x", 0.25, fraction=0.1)]
    )
    assert list(drawn["setting"].values()) == [[[100, 25], [1000, 50]]]
    assert drawn["validation"] == {"_all": [[5, 25], [10, 50]]}


def test_names_stay_text(tmp_path):
    call(
        "report",
        results(tmp_path / "$a_b%$^", ["<b>", "=1+1", "$(x)\\frac$"], "linear"),
        "--out",
        page := tmp_path / "r.html",
    )
    dom = rendered(page)
    assert "<td>&lt;b&gt;</td>" in dom and "60.00 ± 14.14" in dom and "clean 55.00 ± 1.00 on 40" in dom
    assert (
        'href="#source-1-1"' in dom
        and 'id="source-1-1"' in dom
        and "http" not in dom.replace("base64", "\0").split("\0")[0]
    )
    assert ("$a_b%$^", "'=1+1") in table(page)
    latex = page.with_suffix(".tex").read_text()
    assert (
        r"\$a\_b\%\$\textasciicircum{}" in latex
        and r"\textless{}b\textgreater{} & linear & top-1 & 50 & 60.00 $\pm$ 14.14 (55.00)" in latex
    )
    assert_compiles(page.with_suffix(".tex"))


def test_attention_distance_by_hand():
    places, real = torch.tensor([[[9.0, 9], [0, 0], [0, 30], [40, 0], [40, 30]]]), torch.tensor([[False, *[True] * 4]])
    itself, even = torch.eye(5), torch.full((5, 5), 0.2)
    opposite = 0.9 * itself[[0] * 5] + 0.1 * itself[[0, 4, 3, 2, 1]]  # mostly the class token, which is at no place
    distances = analysis.mean_distance(torch.stack([itself, even, opposite])[None, None], places, real)
    torch.testing.assert_close(distances, torch.tensor([0.0, (0 + 30 + 40 + 50) / 4, 50]))


def test_even_attention_in_real_models():
    vit = swinvit.create_model("vit_tiny_patch8_16", dim=24, depth=2).eval()
    swin = swinvit.create_model("swin_tiny_patch4_window2_16", dim=24, depth=[2], heads=[3]).eval()
    for name, weight in [*vit.named_parameters(), *swin.named_parameters()]:
        weight.data *= "attn" not in name
    of_vit, of_swin = (analysis.attention_of(each, each.insides(16), torch.randn(1, 3, 16, 16)) for each in (vit, swin))
    square = (2 + 2**0.5) / 4  # from a corner of a unit square to all four
    torch.testing.assert_close(torch.stack(of_vit.distances), torch.full((2, 3), 8 * square))
    torch.testing.assert_close(of_vit.rollout, torch.full((1, 2, 2), 0.75 / 5))
    # Shifted: one whole window, four pairs along the edges and four lone corners.
    expected = torch.tensor([4 * square, 4 * (4 * square + 8 * 0.5) / 16])[:, None].expand(2, 3)
    torch.testing.assert_close(torch.stack(of_swin.distances), expected)


def test_vit_b_shows_what_the_paper_shows(real, hub, tmp_path):
    call("inspect", hub("google/vit-base-patch16-224"), "--images", real("photos"), "--out", tmp_path, "--count", 4)
    numbers = json.loads((tmp_path / "inspection.json").read_text())
    distances, similarity = np.array(numbers["attention_distance_px"]), np.array(numbers["position_similarity"])
    assert distances[0].min() < 15 and distances[0].max() > 100 and distances[-3:].min() > 70
    assert np.mean([similarity[3, 3, 3, 10], similarity[3, 3, 10, 3]]) > similarity[3, 3, 10, 10] + 0.2
    assert (
        len(numbers["filter_variance"]) == 28
        and len(list(tmp_path.glob("*.png"))) == (tmp_path / "index.html").read_text().count("<img") == 4
    )


def test_a_run_logs_the_figures(shapes, tmp_path):
    pretrain(
        swinvit.load_recipe(
            "tiny_swin", small("tiny_swin", shapes / "packed", tmp_path, "train.steps=2", "run.inspect_every=2")
        )
    )
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["images"]
    assert {"inspect/bias-stage2", "inspect/windows", "inspect/attention-distance"} <= set(tags)
