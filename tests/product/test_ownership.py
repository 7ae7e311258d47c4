"""No command changes a file that it did not write."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import typer
from helpers import call, labelled, last_checkpoint, small, train, write_images, write_tar

from swinvit.cli import app
from swinvit.errors import UserError
from swinvit.outputs import RECORD, Format, Output

pytestmark = pytest.mark.xdist_group("ownership")
# What people keep beside their work.
BYSTANDERS = ["README.md", "notes.txt", ".git/config", ".gitattributes", "photo.png", "train.py", "config.yaml"]
BYSTANDERS += ["logs/mine.out", "features/mine.npy", "matches/mine.txt", "transfer/notes.txt", ".mine.partial"]
BYSTANDERS += ["table-final.png", "configs/tiny_vit.yaml", "slurm/site.sh", "results.txt", "overruled.csv"]
# Names that some command writes too.
LIKELY = ["manifest.json", "samples.npy", "summary.json", "exclude.txt", "pairs.csv", "report.html", "report.csv"]
LIKELY += ["unreadable.txt", "recipe.yaml", "metrics.jsonl", "events.jsonl", "checkpoints/step-000000002/mine.pt"]
LIKELY += ["tensorboard/mine", "config.json", "model.safetensors", "swinvit.json", "results.json", "classes.txt"]
LIKELY += ["_info.json", "pack.json", "train-00000.tar", "val/mine.jpg", "index/mine.txt", "index.html", "filters.png"]
LIKELY += ["table.html", "table.csv", "table.tex", "table-steps.png", "audit.png", "test_sets.json", "inspection.json"]
LIKELY += ["labels.csv", "embeddings.npy", "keys.txt"]

# Each command that writes, given a folder with its inputs and one to write to.
FEW_SHOTS = ["--shots", 1, "--seeds", 1]
WRITERS = {
    "pack": lambda given, out: [given / "task" / "train", out, "--holdout", 1],
    "index": lambda given, out: [given / "shards", "--out", out],
    "audit": lambda given, out: [given / "shards", "--sheet", out / "audit.png"],
    "dedup": lambda given, out: [given / "shards", "--against", given / "task", "--out", out],
    "pretrain": lambda given, out: ["tiny_vit", *small("tiny_vit", given / "task" / "train", out, "train.steps=2")],
    "transfer": lambda given, out: [given / "run", "--task", given / "task", *FEW_SHOTS, "--out", out],
    "export": lambda given, out: [given / "run", out, "--format", "transformers"],
    "predict": lambda given, out: [given / "run", given / "shards", "--out", out / "labels.csv"],
    "embed": lambda given, out: [given / "run", given / "shards", "--out", out],
    "inspect": lambda given, out: [given / "run", "--images", given / "shards", "--count", 1, "--out", out],
    "report": lambda given, out: [given / "run", "--out", out / "table.html"],
    "init": lambda given, out: [out],
    "run": lambda given, out: [given / "pipeline.yaml", f"out={out}", f"shards={given / 'shards'}"],
    "run-stage": lambda given, out: [out, "stage", 4, "--", "index", given / "shards", "--out", out],
    "transfer-job": lambda given, out: [scheduled_run(given, out), 2, "frozen"],
}
# The others, and why they have no place to clash in.
NO_CLASH = {
    "plan": "only reads",
    "status": "only reads",
    "evaluate": "only reads",
    "track": "adds to the run's events",
    "stage": "writes to swinvit's caches",
    "submit": "its logs are named by Slurm's job numbers",
    "transfer-due": "writes inside the run's transfer/step-N, and starts transfer-job",
    "gpu-check": "makes a new folder each time",
}


def scheduled_run(given, out):
    """A run with an evaluation due, in a folder that has what does not clash with the run itself."""
    if not (out / RECORD).exists():
        schedule = [f"transfer.tasks.t={given / 'task'}", "transfer.options={shots: [1], seeds: 1}", "train.steps=2"]
        train("tiny_vit", small("tiny_vit", given / "task" / "train", out, *schedule))
    return out


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    given = tmp_path_factory.mktemp("given")
    write_images(given / "task" / "train", 2, 10)
    write_images(given / "task" / "test", 2, 3, seed=500)
    write_tar(given / "shards" / "s-0.tar", labelled(range(8), classes=2))
    train("tiny_vit", small("tiny_vit", given / "task" / "train", given / "run", "train.steps=2"))
    call("transfer", given / "run", "--task", given / "task", *FEW_SHOTS, "--out", given / "run" / "transfer" / "t")
    (given / "pipeline.yaml").write_text(
        "variables: {shards: null}\nstages: {i: {command: 'index {shards} --out {out}'}}"
    )
    return given


def seed(folder, names):
    """Each looks like a file of its kind, which must not be enough to make it ours."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_json = name.endswith((".json", ".jsonl"))
        (folder / name).write_text(json.dumps({"version": 1, "mine": name}, indent=1) if is_json else f"# my {name}\n")
    return {name: (folder / name).read_bytes() for name in names}


def run(command, given, out):
    """Returns whether it did its work, as opposed to refusing."""
    with suppress(UserError):
        return call(command, *WRITERS[command](given, out), statuses=(0, 2)).exit_code == 0
    return False


def assert_untouched(folder, mine):
    assert {name: (folder / name).read_bytes() for name in mine} == mine


def test_every_command_is_listed():
    assert sorted(typer.main.get_command(app).commands) == sorted([*WRITERS, *NO_CLASH])


@pytest.mark.parametrize("command", WRITERS)
def test_a_command_works_beside_a_users_files_and_changes_no_byte_of_them(given, tmp_path, command):
    mine = seed(out := tmp_path / "beside", BYSTANDERS)
    assert run(command, given, out)
    written = [name for name in LIKELY if (out / name.partition("/")[0]).exists()]
    mine |= seed(out, [name for name in LIKELY if name not in written and name != "train-00000.tar"][::2])
    run(command, given, out)
    assert_untouched(out, mine)

    assert written or command == "init"
    for number, names in enumerate([LIKELY, *([name] for name in written if command != "run")]):
        mine = seed(out := tmp_path / str(number), names)
        for _ in range(2):
            assert run(command, given, out) == (command == "init")
        assert_untouched(out, mine)
        if command not in ("init", "transfer-job"):  # it was refused before any work
            assert sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()) == sorted(mine)


@pytest.mark.parametrize(
    "command", sorted(WRITERS.keys() - {"init", "run", "run-stage", "transfer-job", "predict", "embed"})
)
def test_what_has_no_record_is_recognised_by_its_contents(given, tmp_path, command):
    """As after `cp out/* new/`, and as the first release left its folders."""
    assert run(command, given, tmp_path)
    for record in tmp_path.rglob(RECORD):
        record.unlink()
    assert run(command, given, tmp_path) and not list(tmp_path.rglob("*.edited-*"))


def test_a_second_export_keeps_the_repository_and_any_edit_and_drops_only_its_own_files(given, tmp_path, capsys):
    call("export", given / "run", tmp_path, "--format", "transformers")
    mine = seed(tmp_path, ["README.md", ".git/HEAD", "config.json"])
    log = call("export", given / "run", tmp_path, "--format", "timm").stderr
    assert "kept as" in log and (tmp_path / "config.edited-1.json").read_bytes() == mine.pop("config.json")
    assert_untouched(tmp_path, mine)
    assert "architecture" in (tmp_path / "config.json").read_text()
    assert not (tmp_path / "preprocessor_config.json").exists()


def test_an_index_may_lie_among_its_shards_and_notices_a_new_one(given, tmp_path):
    shutil.copytree(given / "shards", tmp_path, dirs_exist_ok=True)
    call("index", tmp_path, "--out", tmp_path)
    write_tar(tmp_path / "s-1.tar", labelled(range(8, 12), classes=2))
    with pytest.raises(UserError, match="indexes 1 shards, but .* names 2"):
        call("plan", "tiny_vit", f"data.train={tmp_path}")
    assert call("index", tmp_path, "--json")["samples"] == 12


@pytest.mark.parametrize("out", ["x/../src/out", "link/out"])
def test_a_pack_never_lies_inside_its_source(tmp_path, out):
    write_images(tmp_path / "src", 2, 2)
    (tmp_path / "x").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "src")
    with pytest.raises(UserError, match="lies inside the source"):
        call("pack", tmp_path / "src", tmp_path / out)


KILLED = """
import os, signal, sys
from swinvit.cli import main
replace, left = os.replace, int(sys.argv.pop(1))
def fatal(*arguments):
    global left
    if (left := left - 1) < 0:
        os.killpg(0, signal.SIGKILL)
    replace(*arguments)
os.replace = fatal
main()
"""


@pytest.mark.parametrize(("command", "renames"), [("pack", 3), ("index", 2), ("dedup", 2), ("export", 4), ("audit", 0)])
def test_the_next_run_clears_what_a_kill_left(given, tmp_path, monkeypatch, command, renames):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    arguments = [command, *map(str, WRITERS[command](given, tmp_path / "out"))]
    variables = os.environ | {"TMPDIR": str(temporary)}
    killed = subprocess.run([sys.executable, "-c", KILLED, str(renames), *arguments], env=variables, process_group=0)
    assert killed.returncode == -signal.SIGKILL and list(tmp_path.rglob("*.partial"))
    call(*arguments)
    assert not list(tmp_path.rglob("*.partial"))


def test_a_live_writers_files_are_no_litter(tmp_path):
    output = Output(tmp_path, Format("note", ("note.txt",)))
    with output.replacing() as new:
        (new / "note.txt").write_text("first")
        with output.replacing() as newer:
            (newer / "note.txt").write_text("second")
    assert sorted(os.listdir(tmp_path)) == [RECORD, "note.txt"] and (tmp_path / "note.txt").read_text() == "first"


def test_a_checkpoint_that_holds_a_file_of_the_users_is_not_pruned(shapes, tmp_path):
    settings = small("tiny_vit", shapes / "packed", tmp_path, "train.steps=3", "run.keep=1", "run.checkpoint_every=1")
    train("tiny_vit", [*settings, "run.stop_at=1"])
    (last_checkpoint(tmp_path) / "notes.txt").write_text("mine")
    train("tiny_vit", settings)
    assert [path.name[-1] for path in sorted(tmp_path.glob("checkpoints/step-*"))] == ["1", "3"]
    assert len(list(tmp_path.glob("checkpoints/*/notes.txt"))) == 1
