"""Data as users have it, and the mistakes that come with it."""

import gzip
import json
import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from helpers import call, labelled, picture, write_images, write_tar
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import contents, recipe_for

import swinvit
from swinvit.data.corpus import open_corpus
from swinvit.data.dataset import Shard
from swinvit.data.fields import Fields
from swinvit.data.remote.addresses import expand, redact
from swinvit.data.sampling.exclusions import read_exclusions
from swinvit.data.sampling.sample_names import sample_names
from swinvit.data.shards.index import read_index
from swinvit.data.shards.reader import Reader
from swinvit.data.shards.scan import scan_shard
from swinvit.data.shards.tar import END, TarWalker, header
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError

IMAGE = picture(0)


def test_reads_what_webdataset_wrote_as_webdataset_reads_it(tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "s-%02d.tar"), maxcount=4, verbose=0) as writer:
        for i in range(10):
            writer.write(
                {"__key__": f"é/{'long' * 9 * i}{i}", "webp": picture(i, kind="WEBP"), "cls": i % 3, "json": {}}
            )
    pattern = f"{tmp_path}/s-{{00..02}}.tar"
    expected = [
        (s["__key__"], s["cls"].decode(), s["webp"]) for s in webdataset.WebDataset(pattern, shardshuffle=False)
    ]
    os.environ["WDS_ROOT"] = str(tmp_path)
    spellings = [pattern, tmp_path, f"{tmp_path}/s-*.tar", f"{pattern}|10", "${ROOT}/s-{00..02}.tar"]
    spellings += [
        f"{tmp_path}/s-00.tar::{tmp_path}/s-{{01,02}}.tar",
        [f"{tmp_path}/s-00.tar", f"{tmp_path}/s-0[12].tar"],
    ]
    for address in spellings:
        assert contents(address) == expected


def test_timms_layout_with_its_12k_labels(tmp_path):
    for split, numbers in (("train", range(6)), ("validation", range(6, 8))):
        facts = [{"label": i, "label_12k": i % 3 - 1, "class_name": f"n{9 - i:08d}"} for i in numbers]
        members = [
            m
            for f in facts
            for i in [f["label"]]
            for m in ((f"k{i}.cls", i), (f"k{i}.jpg", IMAGE), (f"k{i}.json", json.dumps(f)))
        ]
        write_tar(tmp_path / f"in-{split}-0000.tar", members)
    splits = {name: {"filenames": [f"in-{name}-0000.tar"], "alt_label": ""} for name in ("train", "validation")}
    splits["train_12k"] = {"filenames": ["in-train-0000.tar"], "alt_label": "label_12k"}
    assert (len(open_dataset(str(tmp_path))), len(open_dataset(str(tmp_path), "val"))) == (6, 2)
    (tmp_path / "_info.json").write_text(json.dumps({"splits": splits}))
    assert [label for _, label, _ in contents(tmp_path)] == list("012345")
    assert [key for key, _, _ in contents(tmp_path, role="val")] == ["k6", "k7"]
    assert contents(tmp_path, fields=Fields(label="class_name"))[0][1] == "n00000009"
    for corpus in (
        open_corpus(recipe_for(f"{tmp_path}#train_12k")),
        open_corpus(recipe_for(tmp_path, "data.label_field=label_12k")),
    ):
        assert corpus.selections[0].kept.tolist() == [1, 2, 4, 5] and len(corpus.classes) == 2


def test_raw_class_tars_also_inside_an_outer_tar(tmp_path):
    names = ["n00000030", "n00000004", "n00000100"]
    tars = [
        write_tar(tmp_path / "raw" / f"{name}.tar", [(f"{name}_{i}.JPEG", picture(i)) for i in range(3)])
        for name in names
    ]
    outer = write_tar(
        tmp_path / "winter21_whole.tar", [(f"winter21_whole/{tar.name}", tar.read_bytes()) for tar in tars]
    )
    assert open_dataset(str(outer)).classes == sorted(names)
    assert contents(outer) == contents(tmp_path / "raw") and contents(outer)[4] == (
        "n00000030_1",
        "n00000030",
        picture(1),
    )


def test_img2dataset_output_has_captions_and_no_labels(tmp_path):
    write_tar(
        tmp_path / "00000.tar",
        [
            (f"00000{i}.{kind}", data)
            for i in range(4)
            for kind, data in (("jpg", IMAGE), ("json", "{}"), ("txt", f"café {i}"))
        ],
    )
    (tmp_path / "00000_stats.json").write_text("{}")
    assert list(open_dataset(str(tmp_path)).captions) == [f"café {i}" for i in range(4)]
    with pytest.raises(UserError, match="4 of the 4 samples .* have no label.*data.label_field"):
        open_corpus(recipe_for(tmp_path))


def test_webdatasets_key_rule(tmp_path):
    names = ["a.1.jpg", "a.cls", "v1.0/b.jpg", "v1.0/b.cls", "./c.JPEG", "./c.CLS", "d/._e.jpg", "README"]
    shard = write_tar(tmp_path / "s-0.tar", [(name, 1 if "cls" in name.lower() else IMAGE) for name in names])
    assert [key for key, _, _ in contents(shard)] == ["a", "v1.0/b", "./c"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", IMAGE), ("b.jpg", IMAGE), ("a.cls", 0), ("b.cls", 1)], "a.cls has no image beside it"),
        ([("a.1.jpg", IMAGE), ("a.2.jpg", IMAGE)], "share a key"),
        ([("a.jpg", IMAGE), ("a.cls", "")], "cannot read the sample a"),
        ([("a.jpg", IMAGE), ("a.cls", -7)], "from -1 up"),
    ],
)
def test_a_misbuilt_shard_is_diagnosed_by_name(tmp_path, members, message):
    with pytest.raises(UserError, match=rf"s-0.tar, offset \d+: .*{message}"):
        open_dataset(str(write_tar(tmp_path / "s-0.tar", members)))


def test_one_key_in_two_shards_is_two_samples(tmp_path):
    for number in range(2):
        write_tar(tmp_path / f"s-{number}.tar", labelled([0, number + 1]))
    dataset = open_dataset(str(tmp_path))
    assert sample_names(dataset, [1, 2]) == ["s1", "s-1.tar:s0"]
    for line, rows in (("s0", [0, 2]), ("s-1.tar:s0", [2]), ("s2.JPG", [3])):
        (tmp_path / "list").write_text(f"\ufeff# mine\r\n\r\n {line} \r\n")
        assert read_exclusions(dataset, tmp_path / "list").rows == rows
    (tmp_path / "list").write_text("\n")
    with pytest.raises(UserError, match="is empty"):
        read_exclusions(dataset, tmp_path / "list")
    (tmp_path / "list").write_text("s0\nother\n")
    with pytest.raises(UserError, match="line 2: .* has no sample 'other'"):
        read_exclusions(dataset, tmp_path / "list")


@pytest.mark.parametrize("damage", ["at a boundary", "in a header", "in a member", "garbled", "blanked"])
def test_a_damaged_tar_is_an_error_and_not_a_short_one(tmp_path, damage):
    shard = write_tar(tmp_path / "s-0.tar", labelled(range(10)))
    at, data = tarfile.open(shard).getmember("s4.jpg").offset, shard.read_bytes()
    cuts = {"at a boundary": data[:at], "in a header": data[: at + 99], "in a member": data[: at + 600]}
    edits = {"garbled": data[:at] + b"x" + data[at + 1 :], "blanked": data[:at] + bytes(512) + data[at + 512 :]}
    shard.write_bytes((cuts | edits)[damage])
    with pytest.raises(UserError, match=f"s-0.tar, offset {at}"):
        open_dataset(str(shard))


def test_missing_repeated_and_endless_patterns_are_refused(tmp_path):
    write_tar(tmp_path / "s-0.tar", labelled(range(2)))
    for pattern, message in {
        "{0..1}": "s-1.tar does not exist",
        "{0,0}": "named twice",
        "{0..99999999999}": "limit",
        "{0": "braces",
    }.items():
        with pytest.raises(UserError, match=message):
            expand(f"{tmp_path}/s-{pattern}.tar")


def test_a_changed_shard_is_noticed_and_a_copied_one_is_not(tmp_path):
    shard = write_tar(tmp_path / "a" / "s-0.tar", labelled(range(4)))
    call("index", shard.parent)
    shutil.copytree(shard.parent, tmp_path / "b", copy_function=shutil.copyfile)
    opened = open_dataset(str(shard.parent))
    assert open_dataset(str(tmp_path / "b")).fingerprint == opened.fingerprint
    write_tar(shard, labelled(range(4), classes=2))  # the same size, other labels
    with pytest.raises(UserError, match="s-0.tar has changed since it was indexed"):
        open_dataset(str(shard.parent))
    write_tar(shard, labelled(range(1, 5)))
    with pytest.raises(UserError, match="offset .* changed after indexing"):  # under a running job
        Reader(opened).read(np.arange(4))
    assert call("index", shard.parent, "--json")["samples"] == len(open_dataset(str(shard.parent)))


def test_read_only_shards_are_indexed_elsewhere(tmp_path):
    folder = write_tar(tmp_path / "ro" / "s-0.tar", labelled(range(4))).parent
    folder.chmod(0o555)
    assert call("index", folder, "--json")["index"].startswith(os.environ["SWINVIT_CACHE"])
    call("index", folder, "--out", tmp_path / "deep" / "index")
    assert os.listdir(folder) == ["s-0.tar"] and contents(tmp_path / "deep" / "index") == contents(folder)
    folder.chmod(0o755)


def test_index_runs_as_an_array(tmp_path, monkeypatch):
    for number in range(5):
        write_tar(tmp_path / f"s-{number}.tar", labelled(range(3 * number, 3 * number + 3)))
    for part in ("0/2", "1/2"):
        call("index", tmp_path, "--part", part)
    monkeypatch.setattr("swinvit.data.shards.indexing.scan", None)  # the merge has nothing left to scan
    assert call("index", tmp_path, "--json")["samples"] == 15


def test_class_lists_must_fit(tmp_path, shapes):
    listed = tmp_path / "names.txt"
    listed.write_text("class1\nclass0\nclass2\nclass3\nclass4\n")
    with pytest.raises(UserError, match="its class 0 is 'class1' and the data's 'class0'"):
        open_corpus(recipe_for(shapes / "packed", f"data.classes={listed}"))
    shard = write_tar(tmp_path / "s-0.tar", labelled(range(6), classes=6))
    with pytest.raises(UserError, match="s5 in s-0.tar .* has the label 5, but .* only 5 classes"):
        open_corpus(recipe_for(shard, f"data.classes={listed}"))


def test_one_class_map_holds_across_splits(tmp_path):
    for split, labels in (("train", range(12)), ("val", (2, 10))):
        for label in labels:
            (tmp_path / split / str(label)).mkdir(parents=True)
            (tmp_path / split / str(label) / "0.jpg").write_bytes(IMAGE)
    corpus = open_corpus(recipe_for(tmp_path / "train", f"data.val={tmp_path}/val"))
    assert corpus.classes == [str(label) for label in range(12)] and sorted(corpus.validation[0].labels[:, 0]) == [
        2,
        10,
    ]
    assert len(open_corpus(recipe_for(tmp_path, f"data.val={tmp_path}")).validation[0]) == 2
    with pytest.raises(UserError, match="have no label"):
        open_corpus(recipe_for(tmp_path / "train", f"data.val={tmp_path}/val/2"))


@pytest.mark.parametrize(
    "text",
    [
        "a b/é.jpg,cat\nc.PNG,dog\n",
        "\ufeffMy list\r\nPath;Label\r\n\r\na b/é.jpg;cat \r\n;\r\nc.PNG;dog",
        '"path","label"\n"a b/é.jpg","cat"\n"c.PNG","dog"\n',
        "a b\\é.jpg\tcat\n./c.PNG\tdog\t\n",
        "a b/é.jpg cat\nc.PNG   dog\n",
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "a b").mkdir()
    for name in ("a b/é.jpg", "c.PNG"):
        (tmp_path / name).write_bytes(IMAGE)
    (tmp_path / "list.csv").write_bytes(text.encode())
    assert contents(tmp_path / "list.csv") == [("é", "cat", IMAGE), ("c", "dog", IMAGE)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,cat\na.jpg,Cat\n", "one way"),
        ("cat,a.jpg\n", "must be the first column"),
        ("a.jpg,cat,7\n", "more than a path"),
        ("path,label\n", "lists no image"),
    ],
)
def test_an_ambiguous_list_is_refused(tmp_path, text, message):
    (tmp_path / "a.jpg").write_bytes(IMAGE)
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_dataset(str(tmp_path / "list.csv"))


def test_bad_images_are_replaced_alike_on_any_layout_up_to_a_budget(tmp_path, capsys):
    spoiled = {3: b"", 4: b"<html>", 9: IMAGE[: len(IMAGE) // 2], 12: gzip.compress(IMAGE)}
    shard = write_tar(
        tmp_path / "s-0.tar",
        [m for i in range(16) for m in ((f"s{i}.jpg", spoiled.get(i, picture(i))), (f"s{i}.cls", i % 2))],
    )
    settings = ["train.batch_size=8", "train.epochs=2"]
    first, second = (list(swinvit.train_batches(recipe_for(shard, *settings, f"data.workers={n}"))) for n in (0, 2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert (
        all(len(images) == 8 for images, _ in first) and capsys.readouterr().err.count("Replaced the undecodable") == 6
    )
    with pytest.raises(UserError, match="more than data.max_bad=2"):
        list(swinvit.train_batches(recipe_for(shard, *settings, "data.max_bad=2")))


def test_audit_names_all_damage(tmp_path):
    write_tar(
        tmp_path / "d" / "s-0.tar",
        [*labelled(range(40)), ("bad.jpg", "<html>"), ("bad.cls", 0), ("p.png", picture(1, kind="PNG")), ("p.cls", 0)],
    )
    cut = write_tar(tmp_path / "d" / "s-1.tar", labelled(range(40, 50)))
    os.truncate(cut, 5000)
    facts = call("audit", tmp_path / "d", "--sheet", tmp_path / "sheet.png", "--json")
    assert (facts["samples"], facts["classes"], facts["formats"]) == (42, 5, {"JPEG": 40, "PNG": 1})
    assert [(fault["shard"], fault.get("key")) for fault in facts["damage"]] == [("s-1.tar", None), ("s-0.tar", "bad")]
    assert facts["damage"][1]["offset"] == tarfile.open(tmp_path / "d" / "s-0.tar").getmember("bad.jpg").offset_data
    assert call("audit", tmp_path / "d", "--sheet", tmp_path / "sheet.png").exit_code == 1
    assert call("audit", write_images(tmp_path / "good", 2, 9), "--sheet", tmp_path / "sheet.png").exit_code == 0


def test_audit_knows_the_release(tmp_path, real):
    shard = write_tar(tmp_path / "s-0.tar", labelled(range(8)))
    call("index", shard, "--classes", real("imagenet-val") / "synsets-21841.txt")
    assert call("audit", shard, "--sheet", tmp_path / "sheet.png", "--json")["release"] == "ImageNet-21K fall11"


def test_credentials_are_redacted():
    for address in (
        "https://me:hunter2@host/a.tar",
        "https://host/a.tar?sig=hunter2",
        "pipe:curl -H 'Key: hunter2' host/a.tar",
    ):
        assert "hunter2" not in redact(address) and "a.tar" in redact(address)


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=160).filter(
    lambda name: name[-1] != "/"
)


@given(
    st.lists(st.tuples(NAMES, st.binary(max_size=1200)), max_size=5),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, None]),
)
def test_the_walker_and_the_writer_agree_with_tarfile(tmp_path_factory, members, kind):
    path = tmp_path_factory.getbasetemp() / "walk.tar"
    if kind is None:
        path.write_bytes(
            b"".join(header(name, len(data)) + data + bytes(-len(data) % 512) for name, data in members) + END
        )
    else:
        write_tar(path, members, format=kind)
    with path.open("rb") as file:
        found = list(TarWalker(file.fileno(), "walk.tar", 0, path.stat().st_size).members())
    assert found == [(member.name, member.offset_data, member.size) for member in tarfile.open(path)]
    assert [name for name, _, _ in found] == [name for name, _ in members]


EDITS = st.lists(
    st.tuples(st.integers(0, 12_000), st.sampled_from(b'\0\x80\xff 0179-xLK25{["') | st.integers(0, 255)),
    min_size=1,
    max_size=6,
)


@settings(max_examples=500)
@given(EDITS, st.integers(0, 30_000), st.booleans())
def test_fuzzed_tars_give_only_clear_errors(tmp_path_factory, edits, length, mend_checksums):
    path = tmp_path_factory.getbasetemp() / "fuzz.tar"
    write_tar(
        path,
        [
            (f"é{i}.{kind}", data)
            for i in range(2)
            for kind, data in (("jpg", b"x"), ("json", '{"label": 1}'), ("txt", "t"))
        ],
    )
    data, headers = (
        bytearray(path.read_bytes()),
        [at for m in tarfile.open(path) for at in (m.offset, m.offset_data - 512)],
    )
    for at, value in edits:
        data[at // 512 * 512 + at % 160] = value
    for at in headers * mend_checksums:
        data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148]) + 256 + sum(data[at + 156 : at + 512]))
    path.write_bytes(data[:length])
    try:
        scan = scan_shard(Shard(str(path), path.name), str(path), Fields())
    except UserError as error:
        assert "fuzz.tar, offset" in str(error)
    else:
        assert all(offset + size <= length for offset, _, size, _ in scan.rows)


@settings(max_examples=150)
@given(
    st.sampled_from(["manifest.json", "samples.npy", "keys.npy", "keys_ends.npy", "extra_labels.npy"]),
    EDITS,
    st.integers(0, 9000),
)
def test_fuzzed_indexes_give_only_clear_errors(tmp_path_factory, shapes, name, edits, length):
    folder = tmp_path_factory.getbasetemp() / "fuzzed"
    shutil.copytree(shapes / "packed" / "index", folder, dirs_exist_ok=True)
    data = bytearray((folder / name).read_bytes())
    for at, value in edits:
        data[at % len(data)] = value
    (folder / name).write_bytes(data[:length])
    try:
        dataset = read_index(folder, "fuzzed", sorted(map(str, (shapes / "packed").glob("*.tar"))), check=True)
        images = Reader(dataset).read(np.arange(len(dataset)))
    except UserError:
        return
    assert all(image.startswith(b"\xff\xd8") for image in images) and len(list(dataset.keys)) == len(images)
    assert dataset.samples["label"].max() < len(dataset.class_names)
