import os
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest
import webdataset
from helpers import SWINVIT, call, labelled, picture, wait_for, write_images, write_tar
from hypothesis import given
from hypothesis import strategies as st
from readers import contents, recipe_for, shard_bytes

import swinvit
from swinvit.data.images.decode import decode
from swinvit.data.sources.folders import longer_keys, short_key
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError
from swinvit.partials import remove


def test_bytes_keys_and_classes_are_kept_and_the_order_is_not(shapes):
    source, train, val = (contents(shapes / part) for part in ("folders", "packed", "packed/val"))
    assert sorted(train + val) == sorted(source) and train != sorted(train)
    assert Counter(label for _, label, _ in val) == {f"class{label}": 5 for label in range(5)}
    assert not (shapes / "packed" / ".packing").exists()


def test_webdataset_and_timm_read_the_shards(shapes):
    from timm.data import create_dataset

    ours = [(key, int(label[-1]), image) for key, label, image in contents(shapes / "packed")]
    shards = sorted(map(str, (shapes / "packed").glob("*.tar")))
    assert [(s["__key__"], int(s["cls"]), s["jpg"]) for s in webdataset.WebDataset(shards, shardshuffle=False)] == ours
    theirs = create_dataset("wds/", str(shapes / "packed"), split="train", batch_size=1)
    assert sorted(label for _, label in theirs) == sorted(label for _, label, _ in ours)


def test_the_index_that_pack_writes_is_the_one_a_scan_finds(shapes):
    assert open_dataset(f"{shapes}/packed/*.tar").fingerprint == open_dataset(f"{shapes}/packed").fingerprint


def test_a_gzipped_shard_is_for_pack_only(real, tmp_path):
    shard = real("awkward") / "webdataset" / "sample.tgz"
    with pytest.raises(UserError, match="gzipped.*swinvit pack"):
        open_dataset(str(shard))
    call("pack", shard, tmp_path / "out")
    expected = [
        (s["__key__"], str(int(s["cls"])), s["png"]) for s in webdataset.WebDataset(str(shard), shardshuffle=False)
    ]
    assert sorted(contents(tmp_path / "out")) == sorted(expected)
    (tmp_path / "cut.tgz").write_bytes(shard.read_bytes()[:9000])
    with pytest.raises(UserError, match="cut.tgz, offset"):
        call("pack", tmp_path / "cut.tgz", tmp_path / "other")


def test_only_larger_images_are_resized(tmp_path):
    small = picture(1, size=(30, 20))
    write_tar(
        tmp_path / "s-0.tar",
        [("a.jpg", picture(0, size=(400, 200))), ("b.jpg", small), ("c.png", picture(2, size=(50, 90), kind="PNG"))],
    )
    call("pack", tmp_path / "s-0.tar", tmp_path / "out", "--short-side", 40)
    packed = {key: image for key, _, image in contents(tmp_path / "out")}
    assert (decode(packed["a"]).shape, packed["b"], decode(packed["c"]).shape) == ((40, 80, 3), small, (72, 40, 3))


def test_one_photo_under_three_classes(tmp_path):
    source = write_images(tmp_path / "in", 3, 4)
    for label in range(3):
        (source / f"class{label}" / "twin.jpg").write_bytes(picture(777))
    for seed in range(5):
        call("pack", source, out := tmp_path / f"kept{seed}", "--holdout", 9, "--seed", seed)
        assert [image for _, _, image in contents(out)].count(picture(777)) == 3 and len(contents(out / "val")) == 6
    call("pack", source, tmp_path / "merged", "--merge-duplicates")
    for address in (tmp_path / "merged", f"{tmp_path}/merged/*.tar"):
        assert len(open_dataset(str(address))) == 13
        for objective, weight in (("softmax", 1 / 3), ("sigmoid", 1)):
            _, targets = next(
                swinvit.train_batches(recipe_for(address, "train.batch_size=13", f"train.objective={objective}"))
            )
            np.testing.assert_allclose(targets[(targets > 0).sum(1) > 1], [[weight] * 3], rtol=1e-6)


def test_classes_can_be_chosen_by_name_and_size_and_none_is_emptied(tmp_path):
    source = write_images(tmp_path / "in", 4, 3)
    for spare in ("class0/c0_0.jpg", "class0/c0_1.jpg"):
        (source / spare).unlink()
    (tmp_path / "keep.txt").write_text("class3\nclass0\nclass1\n")
    call("pack", source, tmp_path / "out", "--keep-classes", tmp_path / "keep.txt", "--min-class-size", 2)
    assert open_dataset(str(tmp_path / "out")).classes == ["class1", "class3"]
    assert all(key[1] == label[-1] for key, label, _ in contents(tmp_path / "out"))
    call("pack", source, tmp_path / "split", "--holdout", 50)
    assert open_dataset(str(tmp_path / "split")).class_counts.tolist() == [1, 2, 2, 2]


def test_an_array_and_a_killed_run_write_what_one_process_does(tmp_path):
    for number in range(6):
        write_tar(tmp_path / "in" / f"s-{number}.tar", labelled(range(100 * number, 100 * number + 100)))
    options = ["--holdout", "2", "--shard-mb", "0.01", "--short-side", "32"]
    call("pack", tmp_path / "in", tmp_path / "plain", *options)
    for stage in ("scan", "merge", "hash", "write"):
        for part in ["0/1"] if stage == "merge" else ["1/2", "0/2"]:
            call("pack", tmp_path / "in", tmp_path / "array", *options, "--stage", stage, "--part", part)
    process = subprocess.Popen(
        [*SWINVIT, "pack", tmp_path / "in", tmp_path / "killed", *options], start_new_session=True
    )
    wait_for(lambda: len(list((tmp_path / "killed").glob("*.tar"))) > 8)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    with pytest.raises(UserError, match="has not finished"):
        open_dataset(str(tmp_path / "killed"))
    for name in ("array", "killed"):
        first = (tmp_path / name / "train-00000.tar").stat().st_mtime_ns
        call("pack", tmp_path / "in", tmp_path / name, *options)
        assert (tmp_path / name / "train-00000.tar").stat().st_mtime_ns == first
        assert shard_bytes(tmp_path / name) == shard_bytes(tmp_path / "plain")
        assert contents(tmp_path / name) == contents(tmp_path / "plain")


def test_nothing_is_overwritten(tmp_path, shapes):
    (tmp_path / "backup.tar").write_text("mine")
    with pytest.raises(UserError, match="would clash with .*backup.tar"):
        call("pack", shapes / "folders", tmp_path)
    with pytest.raises(UserError, match="was packed with another holdout"):
        call("pack", shapes / "folders", shapes / "packed")


@pytest.mark.parametrize("kind", ["folders", "shards"])
def test_a_finished_pack_is_not_passed_off_as_one_of_a_changed_source(tmp_path, kind):
    def write_source(count):
        remove(source := tmp_path / "in")
        return (
            write_images(source, 2, count) if kind == "folders" else write_tar(source / "s.tar", labelled(range(count)))
        )

    for _ in range(2):  # the same images written anew are no change
        call("pack", write_source(10), tmp_path / "out")
    before = shard_bytes(tmp_path / "out")
    with pytest.raises(UserError, match="has changed since it was packed"):
        call("pack", write_source(20), tmp_path / "out")
    assert shard_bytes(tmp_path / "out") == before


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "b", "a.b", "a_b", "a_2"]), min_size=1, max_size=3).map("/".join),
        min_size=1,
        max_size=12,
    )
)
def test_keys_are_unique_and_change_only_where_they_must(names):
    longer = longer_keys(names, names.__getitem__)
    keys, shorts = [longer.get(row) or short_key(name) for row, name in enumerate(names)], list(map(short_key, names))
    assert len(set(keys)) == len(keys) and not any("." in key for key in keys)
    assert all(key == short for key, short in zip(keys, shorts) if shorts.count(short) == 1)
