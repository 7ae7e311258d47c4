"""A used output folder gives what a new one would, or is refused. Unchanged inputs reuse their work."""

import io
import json
import os
import random
import shutil
import tarfile
from unittest import mock

import numpy as np
import pytest
from helpers import SMALL, call, cli, events, labelled, picture, series, small, train, write_images, write_tar
from PIL import Image
from pydantic import create_model
from readers import contents
from shard_server import ShardServer

import swinvit
from swinvit.data.fields import Fields
from swinvit.data.shards import contents as contents_module
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.layouts.finding import find_source
from swinvit.data.sources.opening import open_dataset, open_source
from swinvit.dedup import fingerprint
from swinvit.errors import UserError
from swinvit.jobs import scheduled
from swinvit.models.vit import ViT
from swinvit.recipe import schema
from swinvit.recipe.loading import chosen_settings
from swinvit.train.engine import Engine

pytestmark = pytest.mark.xdist_group("freshness")
LONG_AGO = 10**18  # in nanoseconds, as `rsync -a` would set it


def bitmap(seed, label):
    """All have one size in bytes."""
    return picture(seed, label, (32, 32), "BMP")


def rewrite(path, data):
    path.write_bytes(data)
    os.utime(path, ns=(LONG_AGO, LONG_AGO))


class World:
    """Inputs of every kind, and the changes that people make to them."""

    def __init__(self, root, chance):
        self.root, self.chance, self.settings, self.seed = root, chance, {"lr": 0.01, "shots": 1, "size": 4}, 0
        for split, count in (("train", 10), ("test", 4)):
            for label in range(2):
                (root / "task" / split / f"c{label}").mkdir(parents=True)
                for number in range(count):
                    path = root / "task" / split / f"c{label}" / f"{split}{label}{number}.bmp"
                    path.write_bytes(bitmap(chance.randrange(10**6), label))
        self.samples = [[f"s{n}", bitmap(n, n % 2), n % 2] for n in range(16)]
        self.write_shard()
        (root / "shards" / "classes.txt").write_text("cat\ndog\n")
        (root / "keep.txt").write_text("cat\ndog\n")
        self.weights()

    def write_shard(self):
        members = [m for key, image, label in self.samples for m in ((f"{key}.bmp", image), (f"{key}.cls", label))]
        write_tar(self.root / "shards" / "s-0.tar", members)

    def _pick(self, split):
        return self.chance.choice(sorted(self.root.glob(f"task/{split}/*/*")))

    def shard_pixels(self):
        self.chance.choice(self.samples)[1] = self._pick("test").read_bytes()
        self.write_shard()
        os.utime(self.root / "shards" / "s-0.tar", ns=(LONG_AGO, LONG_AGO - self.chance.randrange(10**12)))

    def shard_label(self):
        self.chance.choice(self.samples)[2] ^= 1
        self.write_shard()

    def test_pixels(self):
        for path in self.chance.sample(sorted(self.root.glob("task/test/c0/*")), 2):
            rewrite(path, self.chance.choice(self.samples[1::2])[1])

    def train_pixels(self):
        for path in self.root.glob("task/train/c0/*"):
            rewrite(path, bitmap(self.chance.randrange(10**6), 2))

    def test_label(self):
        path = self._pick("test")
        path.rename(path.parent.with_name("c1" if path.parent.name == "c0" else "c0") / path.name)

    def split(self):
        path = self._pick("train")
        path.rename(self.root / "task" / "test" / path.parent.name / path.name)

    def class_list(self):
        names = (self.root / "shards" / "classes.txt").read_text().split()
        (self.root / "shards" / "classes.txt").write_text("\n".join(reversed(names)))

    def kept_classes(self):
        (self.root / "keep.txt").write_text("cat\n")

    def weights(self):
        self.seed += 1
        shutil.rmtree(self.root / "weights", ignore_errors=True)
        more = ["train.steps=1", "train.batch_size=4", f"train.seed={self.seed}"]
        train("tiny_vit", small("tiny_vit", self.root / "task" / "train", self.root / "weights", *more))

    def setting(self):
        self.settings = {name: 2 * value for name, value in self.settings.items()}


def packed(world, out):
    call(
        "pack", world.root / "shards", out, "--keep-classes", world.root / "keep.txt", "--seed", world.settings["size"]
    )
    return contents(out), open_dataset(str(out)).classes


def indexed(world, out):
    call("index", world.root / "shards", "--out", out)
    return contents(out), open_dataset(str(out)).classes


def deduplicated(world, out):
    summary = call("dedup", world.root / "shards", "--against", world.root / "task", "--out", out, "--json")
    return summary, (out / "exclude.txt").read_text(), (out / "pairs.csv").read_text()


def pretrained(world, out):
    more = [
        "train.steps=2",
        "train.batch_size=4",
        f"optim.lr={world.settings['lr']}",
        f"model.init={world.root}/weights",
    ]
    train("tiny_vit", small("tiny_vit", world.root / "shards", out, *more))
    return series(out), swinvit.load_model(out).card.classes


def transferred(world, out):
    options = ["--shots", world.settings["shots"], "--lr", world.settings["lr"], "--seeds", 1]
    options += [
        word for each in ("train.steps=2", "data.image_size=32", "train.batch_size=8") for word in ("--set", each)
    ]
    protocols = [word for name in ("fewshot", "knn", "finetune") for word in ("--protocol", name)]
    command = ["transfer", world.root / "weights", "--task", world.root / "task", *protocols, *options]
    asked = ("k=20", "vit (modified)", f"{world.settings['shots']}-shot")
    entries = {each["setting"]: each for each in call(*command, "--out", out, "--json")["results"]}
    # Scores on a few images can agree by luck, and what they were computed from cannot.
    tuned = next(path for path in (out / entries[asked[1]].pop("runs")).glob(f"final-lr-{world.settings['lr']}-*-0"))
    newest = sorted(out.glob("features/*/*.npz"), key=os.path.getmtime)
    features = {row.tobytes() for path in newest for row in np.load(path)["features"].round(3)}
    return [entries[setting] for setting in asked], series(tuned), Superset(features)


class Superset:
    """A used folder keeps earlier features too."""

    def __init__(self, items):
        self.items = items

    def __eq__(self, new):
        return len(self.items & new.items) > 0.9 * len(new.items)


COMMANDS = [packed, indexed, deduplicated, pretrained, transferred]
CHANGES = ["shard_pixels", "shard_label", "test_pixels", "train_pixels", "test_label", "split", "class_list"]
CHANGES += ["kept_classes", "weights", "setting"]
REFUSES = {  # for all other changes, a used folder must give the new answer
    packed: {"shard_pixels", "shard_label", "class_list", "kept_classes", "setting"},
    pretrained: {"shard_pixels", "shard_label", "class_list", "weights", "setting"},
    transferred: {"weights"},
}


@pytest.mark.parametrize("seed", range(len(CHANGES) + 2))
def test_after_any_change_a_used_folder_gives_what_a_new_one_does_or_refuses(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    world, change = World(tmp_path, chance), CHANGES[seed] if seed < len(CHANGES) else chance.choice(CHANGES)
    for command in COMMANDS:
        command(world, tmp_path / f"used-{command.__name__}")
    getattr(world, change)()
    for command in COMMANDS:
        if change in REFUSES.get(command, ()):
            with pytest.raises(UserError):
                command(world, tmp_path / f"used-{command.__name__}")
            continue
        used = command(world, tmp_path / f"used-{command.__name__}")
        with monkeypatch.context() as patch:
            patch.setenv("SWINVIT_CACHE", str(tmp_path / "new cache"))
            assert used == command(world, tmp_path / f"new-{command.__name__}"), (change, command.__name__)


def test_unchanged_inputs_reuse_their_work(tmp_path):
    world = World(tmp_path, random.Random(0))
    first = [command(world, tmp_path / command.__name__) for command in COMMANDS]
    never = mock.Mock(side_effect=AssertionError("the work was done again"))
    with (
        mock.patch.object(fingerprint, "fingerprint", never),
        mock.patch.object(ViT, "features", never),
        mock.patch.object(Engine, "update", never),
        mock.patch.object(contents_module, "hash_images", never),
        mock.patch("swinvit.dedup.scan.Searcher", never),
        mock.patch("swinvit.prepare.pack_shards.write_shard", never),
    ):
        assert [command(world, tmp_path / command.__name__) for command in COMMANDS] == first


@pytest.mark.parametrize("kind", ["task/train", "shards", "packed"])
def test_a_copy_keeps_its_run_and_its_list_and_other_pixels_lose_both(tmp_path, kind):
    world = World(tmp_path / "old", random.Random(0))
    call("pack", world.root / "shards", world.root / "packed")
    call("dedup", world.root / kind, "--against", f"t={world.root}/task/test", "--out", tmp_path / "dedup")

    def continued(data, run, *more):
        return train("tiny_vit", small("tiny_vit", data, tmp_path / run, "train.batch_size=4", "train.steps=3", *more))

    listed = f"data.exclude={tmp_path}/dedup/exclude.txt"
    continued(world.root / kind, "listed", listed, "run.stop_at=1")
    continued(world.root / kind, "plain", "run.stop_at=1")
    copy = shutil.copytree(world.root / kind, tmp_path / "copy", copy_function=shutil.copyfile)
    continued(copy, "listed", listed, "run.stop_at=2")
    continued(copy, "plain", "run.stop_at=2")
    assert call("status", tmp_path / "listed", "--json")["clean_against"] == "t"

    victim = min([*copy.glob("*.tar"), *copy.glob("*/*.bmp")])
    at = tarfile.open(victim).next().offset_data + 100 if victim.suffix == ".tar" else 100
    data = victim.read_bytes()
    rewrite(victim, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.raises(UserError, match="was made for other data"):
        continued(copy, "listed", listed)
    with pytest.raises(UserError, match="images: "):
        continued(copy, "plain")


def test_a_relabelled_test_set_is_scored_again_without_training_and_outdates_other_protocols(tmp_path):
    World(tmp_path, random.Random(0))
    command = ["transfer", tmp_path / "weights", "--task", tmp_path / "task", "--out", tmp_path / "out", "--json"]
    tune = ["--protocol", "finetune", "--lr", 0.03, "--set", "train.steps=12", "--set", "data.image_size=32"]
    before = call(*command, *tune, "--protocol", "knn")["results"][0]
    (tmp_path / "task" / "test" / "c0").rename(tmp_path / "c0")
    (tmp_path / "task" / "test" / "c1").rename(tmp_path / "task" / "test" / "c0")
    (tmp_path / "c0").rename(tmp_path / "task" / "test" / "c1")
    with mock.patch.object(Engine, "update", side_effect=AssertionError):
        after = call(*command, *tune)
    assert [entry["mean"] for entry in after["results"]] == [1 - before["mean"]] and before["mean"] > 0.8
    assert [entry["protocol"] for entry in after["outdated"]] == ["finetune", "knn"]


def test_a_new_recipe_key_at_its_default_changes_no_key():
    recipe = swinvit.load_recipe("vit_l16_21k")
    later_train = create_model("Train", __base__=schema.Train, new_key=(int, 3))
    later = create_model("Recipe", __base__=schema.Recipe, train=(later_train, later_train()))
    assert chosen_settings(later.model_validate(recipe.model_dump())) == chosen_settings(recipe)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ShardServer(tmp_path / "served") as server:
        yield server


def same_size_shard(path, first):
    return write_tar(path, [m for n in range(4) for m in ((f"{n}.bmp", bitmap(first + n, 0)), (f"{n}.cls", 0))])


@pytest.mark.parametrize("how", ["etag", "no etag", "no HEAD", "pipe"])
def test_a_replaced_remote_shard_is_read_anew_or_refused(server, tmp_path, how):
    shard = same_size_shard(server.folder / "s.tar", 0)
    address = f"pipe:cat {shard}" if how == "pipe" else f"{server.url}/s.tar"
    server.etags = how != "no etag"
    if how == "no HEAD":
        server.status, server.spares = 403, lambda method, path: method == "GET"
    call("index", address, "--out", tmp_path / "index")
    assert contents(address) == contents(shard)
    opened = open_dataset(address)
    same_size_shard(shard, 10)
    assert contents(address) == contents(shard)
    with pytest.raises(UserError, match="has changed since it was indexed"):
        open_source(find_source(address, "train", Fields()), tmp_path / "index")
    shutil.rmtree(next(tmp_path.glob("swinvit-shards-*")))
    with pytest.raises(UserError, match="has changed since it was indexed"):  # under a running job
        Reader(opened).read(np.arange(4))


def test_addresses_that_differ_in_their_query_are_other_data_unless_only_the_signature_does(server):
    same_size_shard(server.folder / "a.tar", 0), write_tar(server.folder / "b.tar", labelled(range(6)))
    for name in "ab":
        server.redirects["/get"] = f"/{name}.tar"
        assert contents(f"{server.url}/get?part={name}&X-Amz-Signature=1") == contents(server.folder / f"{name}.tar")
    server.redirects["/get"] = "/a.tar"
    server.requests.clear()
    assert len(open_dataset(f"{server.url}/get?part=a&X-Amz-Signature=2")) == 4 and not server.downloads


def test_an_edited_class_list_outdates_an_index_unless_the_names_were_given(tmp_path):
    write_tar(tmp_path / "a" / "s.tar", labelled(range(4), classes=2))
    (tmp_path / "a" / "classes.txt").write_text("x\ny\n")
    (tmp_path / "given.txt").write_text("p\nq\n")
    call("pack", tmp_path / "a", tmp_path / "packed")
    call("index", tmp_path / "a", "--classes", tmp_path / "given.txt", "--out", tmp_path / "given")
    call("index", tmp_path / "a")
    for folder in (tmp_path / "a", tmp_path / "packed"):
        (folder / "classes.txt").write_text("x\nz\n")
        with pytest.raises(UserError, match="classes.txt has changed since"):
            call("pack", folder, tmp_path / f"new-{folder.name}")
        call("index", folder)
        assert open_dataset(str(folder)).classes == ["x", "z"]
    call("index", tmp_path / "given")
    assert open_dataset(str(tmp_path / "given")).classes == ["p", "q"]


def test_a_cifar_folder_is_converted_anew_when_a_file_in_it_is_replaced(tmp_path):
    from swinvit.data.sources.layouts.cifar import convert_cifar

    (tmp_path / "batches.meta.txt").write_text("a\nb\n")
    for value in (1, 2):
        for name in ("data_batch_1.bin", "test_batch.bin"):
            (tmp_path / name).write_bytes(bytes([0, *[value] * 3072]))
        (image,) = Reader(open_dataset(convert_cifar(tmp_path)[1])).read(np.array([0]))
        assert Image.open(io.BytesIO(image)).getpixel((0, 0))[0] == value


def columns_of(run, page):
    call("report", run, "--out", page)
    rows = [line.split(",") for line in page.with_suffix(".csv").read_text().splitlines()[1:]]
    return [(row[0], row[3], row[4]) for row in rows]


def test_a_report_tells_the_moving_average_and_earlier_weights_apart(shapes, tmp_path):
    run, task = tmp_path / "run", write_images(tmp_path / "t", 2, 10)
    train("tiny_vit", small("tiny_vit", shapes / "packed", run, "train.steps=2", "train.ema=0.5"))
    for name, more in {"ema": ["--ema"], "plain": []}.items():
        call("transfer", run, "--task", task, "--shots", 1, *more, "--out", run / "transfer" / name)
    assert columns_of(run, tmp_path / "page.html") == [("run", "t", "done"), ("run (EMA)", "t", "done")]

    shutil.rmtree(run / "transfer" / "ema")
    shutil.move(run / "transfer", tmp_path / "kept")
    shutil.rmtree(run)
    train("tiny_vit", small("tiny_vit", shapes / "packed", run, "train.steps=2", "train.seed=1"))
    assert "other weights" in columns_of(tmp_path / "kept" / "plain", tmp_path / "page.html")[0][0]
    shutil.move(tmp_path / "kept", run / "transfer")
    own, earlier = columns_of(run, tmp_path / "page.html")
    assert own == ("run", "t", "") and earlier[0].startswith("run (other weights")


def test_scheduled_evaluations_follow_the_runs_tasks_and_their_data(shapes, tmp_path):
    run, tasks = tmp_path / "run", [write_images(tmp_path / name, 2, 10, seed=ord(name)) for name in "ab"]

    def evaluated(*named):
        schedule = [f"transfer.tasks.{task.name}={task}" for task in named]
        train(
            "tiny_vit",
            small("tiny_vit", shapes / "packed", run, "train.steps=2", "transfer.options.shots=[1]", *schedule),
        )
        with mock.patch.object(scheduled, "_launch", lambda *_: call("transfer-job", run, 2, "frozen") and {}):
            started = call("transfer-due", run, "--json")["started"]
        return len(started), [task for _, task, state in columns_of(run, tmp_path / "page.html") if state == "done"]

    assert evaluated() == (0, [])
    assert evaluated(tasks[0]) == (1, ["a"]) and evaluated(tasks[0]) == (0, ["a"])
    assert evaluated(*tasks) == (1, ["a", "b"])
    assert evaluated(tasks[1]) == (1, ["b"])
    for seed in range(3):
        rewrite(tasks[1] / "class0" / "c0_0.jpg", picture(seed))
        assert evaluated(tasks[1]) == (1, ["b"])


def test_a_pipeline_redoes_what_a_lists_images_or_retrained_weights_have_outdated(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(8):
        (tmp_path / "images" / f"{number}.bmp").write_bytes(bitmap(number, number % 2))
    (tmp_path / "list.csv").write_text("".join(f"images/{number}.bmp,{number % 2}\n" for number in range(8)))
    write_images(tmp_path / "other", 2, 4)
    tiny = " ".join([*SMALL["tiny_vit"], "train.steps=1", "train.batch_size=4"])
    stages = {
        "first": f"pretrain tiny_vit {tiny} data.train=list.csv run.dir=out/first",
        "second": f"pretrain tiny_vit {tiny} data.train=other run.dir=out/second model.init=out/first",
    }
    (tmp_path / "p.yaml").write_text(json.dumps({"stages": {name: {"command": text} for name, text in stages.items()}}))

    def ran(*more):
        return cli("run", "p.yaml", "out=out", *more, cwd=tmp_path).stderr.count("] swinvit ")

    assert (ran(), ran("--dry-run")) == (2, 0)
    rewrite(tmp_path / "images" / "0.bmp", bitmap(99, 0))
    assert ran() == 2
    for name in stages:
        assert events(tmp_path / "out" / name, "finished") and events(
            tmp_path / "out" / f"{name}.outdated-1", "finished"
        )


@pytest.mark.parametrize("damage", ["deleted", "changed"])
def test_pack_follows_a_moved_source_and_does_not_call_a_damaged_pack_done(tmp_path, damage):
    call("pack", write_images(tmp_path / "source", 2, 4), tmp_path / "out")
    moved = (tmp_path / "source").rename(tmp_path / "moved")
    assert "already packed" in call("pack", moved, tmp_path / "out").stderr
    with pytest.raises(UserError, match="has changed since it was packed"):
        call("pack", write_images(tmp_path / "other", 2, 4, seed=1), tmp_path / "out")
    shard = tmp_path / "out" / "train-00000.tar"
    data = shard.read_bytes()
    shard.unlink()
    if damage == "changed":
        shard.write_bytes(data[:1200] + bytes([data[1200] ^ 1]) + data[1201:])
    with pytest.raises(UserError, match="no longer as it was packed"):
        call("pack", moved, tmp_path / "out")
