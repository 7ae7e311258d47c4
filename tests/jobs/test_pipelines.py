import shlex

import pytest
from helpers import SMALL, cli, events, picture, pipeline_stages, write_images

from swinvit.errors import UserError


def test_values_stay_whole_arguments_and_a_sweep_pairs_its_stages():
    stages = pipeline_stages(
        "study_pooling", ["data=/a b/$(x) {0..1}.tar", "task=a=/1", "task=b=/2", "out=o", "settings=train.seed=1"]
    )
    assert [(stage.name, stage.after) for stage in stages] == [
        ("pretrain-token", []),
        ("pretrain-mean", []),
        ("transfer-token", ["pretrain-token"]),
        ("transfer-mean", ["pretrain-mean"]),
        ("report", ["transfer-token", "transfer-mean"]),
    ]
    assert {"data.train=/a b/$(x) {0..1}.tar", "model.pool=mean", "train.seed=1"} <= set(stages[1].command.words)
    assert stages[2].command.words[2:4] == ["--task=a=/1", "--task=b=/2"] and stages[4].command.words[1:3] == [
        "o/token",
        "o/mean",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages: {a: {command: rm -r x}}", "does not start with a command"),
        ("stages: {a: {command: 'pack {src} b'}}", "not among its variables"),
        ("variables: {src: null}\nstages: {a: {command: 'pack {src} b'}}", "Pass src=<value>"),
        ("stages: {a: {command: pack a b, after: b}, b: {command: pack a b}}", "not a stage above it"),
        ("stages: {a: {comand: pack a b}}", "stages.a.comand"),
    ],
)
def test_a_bad_pipeline_is_refused(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        pipeline_stages(str(tmp_path / "p.yaml"), [])


def test_what_is_done_is_skipped_and_what_is_outdated_is_redone(tmp_path):
    images, out = write_images(tmp_path / "my images", 2, 12), tmp_path / "out"
    (tmp_path / "p.yaml").write_text(
        "variables: {images: null}\nstages:\n"
        "  pack: {command: 'pack {images} {out}/packed'}\n"
        f"  train: {{command: 'pretrain tiny_vit data.train={{out}}/packed run.dir={{out}}/run train.steps=2 train.batch_size=4 {' '.join(SMALL['tiny_vit'])}'}}\n"
    )

    def ran(*more):
        log = cli("run", tmp_path / "p.yaml", f"images={images}", f"out={out}", *more).stderr
        return [shlex.split(line)[2] for line in log.splitlines() if "] swinvit " in line]

    assert ran("--dry-run") == ["pack", "pretrain"] and not out.exists()
    assert ran() == ["pack", "pretrain"] and ran() == []
    (images / "class0" / "new.jpg").write_bytes(picture(999))
    assert ran("--dry-run") == ran() == ["pack", "pretrain"]
    assert [events(out / name, "started")[0]["data"]["samples"] for name in ("run.outdated-1", "run")] == [24, 25]
