"""Images, labels and captions under any names, in shards, parquet files and lists."""

import bz2
import json
import lzma
import tarfile

import numpy as np
import published
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from helpers import call, labelled, picture, write_images, write_tar
from hypothesis import given
from hypothesis import strategies as st

from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError
from swinvit.prepare.contact_sheet import titles_of

NAMES = ["cat", "golden retriever", "owl"]


def held(address):
    """Each image's labels and caption, by its bytes."""
    dataset = open_dataset(str(address))
    rows = np.arange(len(dataset))
    labels = [[dataset.class_names[label] for label in own if label >= 0] for own in dataset.labels(rows)]
    captions = list(dataset.captions) if dataset.captions else [""] * len(rows)
    return dict(zip(Reader(dataset).read(rows), zip(labels, captions)))


def shard(folder, members_of):
    members = [(f"{n:03d}.{kind}", data) for n in range(6) for kind, data in members_of(n).items()]
    return write_tar(folder / "s-0.tar", members)


@pytest.mark.parametrize(
    ("members_of", "options", "wanted"),
    [
        (lambda n: {"input.jpg": picture(n), "output.cls": n % 3}, [], lambda n: ([str(n % 3)], "")),
        (lambda n: {"jpg": picture(n), "json": json.dumps({"caption": f"c{n}"})}, [], lambda n: ([], f"c{n}")),
        (lambda n: {"png": picture(n), "cls": NAMES[n % 3]}, [], lambda n: ([NAMES[n % 3]], "")),
        (lambda n: {"jpg": picture(n), "cls": f"[{n % 2}, 2]"}, [], lambda n: ([str(n % 2), "2"], "")),
        (
            lambda n: {"jpg": picture(n), "cls": n % 2, "json": json.dumps({"text": f"c{n}"} if n else {})},
            [],
            lambda n: ([str(n % 2)], f"c{n}" if n else ""),
        ),
        (
            lambda n: {"jpg": picture(n), "json": json.dumps({"meta": {"tags": ["x", NAMES[n % 3]]}})},
            ["--label-field", "meta.tags"],
            lambda n: (["x", NAMES[n % 3]], ""),
        ),
        (
            lambda n: {"img": picture(n), "cap": f"c{n}"},
            ["--image-field", "img", "--caption-field", ".cap"],
            lambda n: ([], f"c{n}"),
        ),
        (
            lambda n: {"left.jpg": picture(9), "right.jpg": picture(n), "cls": n % 2},
            ["--image-field", "right.jpg"],
            lambda n: ([str(n % 2)], ""),
        ),
    ],
)
def test_pack_keeps_labels_and_captions_under_any_name(tmp_path, members_of, options, wanted):
    call("pack", shard(tmp_path, members_of), tmp_path / "out", *options)
    assert held(tmp_path / "out") == {picture(n): wanted(n) for n in range(6)}


@pytest.mark.parametrize(
    ("members_of", "fault", "options"),
    [
        (lambda n: {"img": picture(n), "cap": "c"}, "fields cap, img.*--image-field", ["--image-field=img"]),
        (lambda n: {"img": picture(n), "cls": n % 2}, "among img, cls.*--image-field", ["--image-field=img"]),
        (
            lambda n: {"jpg": picture(n), "fine.cls": n % 3, "coarse.cls": n % 2},
            "coarse.cls, fine.cls.*--label-field",
            ["--label-field=fine.cls"],
        ),
        (
            lambda n: {"jpg": picture(n), "en.txt": "a", "de.txt": "b"},
            "de.txt, en.txt.*--caption-field",
            ["--caption-field=none"],
        ),
        (lambda n: {"jpg": picture(n), "cls": "[0, 1, 0]"}, "marks every class", ["--label-field=none"]),
        (lambda n: {"image.jpg": picture(n), "png": b"", "cls": n % 2}, "--image-field", ["--image-field=image.jpg"]),
        (lambda n: {"jpg": picture(n), "cls": "34.5"}, "cannot read the sample", ["--label-field=none"]),
    ],
)
def test_fields_that_are_not_clear_are_named_and_the_option_then_works(tmp_path, members_of, fault, options):
    with pytest.raises(UserError, match=fault):
        call("pack", shard(tmp_path, members_of), tmp_path / "out")
    call("pack", tmp_path / "s-0.tar", tmp_path / "out", *options)
    assert len(held(tmp_path / "out")) == 6


def test_fields_that_pack_leaves_out_are_said(tmp_path):
    source = shard(tmp_path, lambda n: {"jpg": picture(n), "cls": n % 2, "mask.png": b"", "json": '{"url": "u"}'})
    assert "Not read: the fields mask.png, url." in call("pack", source, tmp_path / "out").stderr


def test_a_tar_whose_writer_was_never_closed_is_told_so(tmp_path):
    writer = webdataset.TarWriter(str(tmp_path / "s-0.tar"))
    for number in range(30):
        writer.write({"__key__": str(number), "jpg": picture(number), "cls": number % 2})
    with pytest.raises(UserError, match="cut short.*writer was never closed"):
        open_dataset(str(tmp_path / "s-0.tar"))
    writer.close()


@pytest.mark.parametrize(("suffix", "module"), [("bz2", bz2), ("xz", lzma)])
def test_pack_streams_other_compressions_and_notices_a_cut(tmp_path, suffix, module):
    plain = write_tar(tmp_path / "s-0.tar", labelled(range(10)))
    with tarfile.open(plain) as tar:
        between_samples = tar.getmembers()[10].offset
    data, path = plain.read_bytes(), tmp_path / "in" / f"s-0.tar.{suffix}"
    for cut in (module.compress(data[:between_samples]), module.compress(data)[:-200]):
        published.put(path, cut)
        with pytest.raises(UserError, match="cut short"):
            call("pack", path, tmp_path / "out")
    published.put(path, module.compress(data))
    call("pack", path.parent, tmp_path / "out")
    assert held(tmp_path / "out") == held(plain)


def test_parquet_with_plain_columns_in_files_that_each_have_some_classes(tmp_path):
    for part in range(2):
        numbers = range(3 * part, 3 * part + 3)
        columns = {"jpg": [picture(n) for n in numbers], "labels": [[NAMES[n // 2], "x"] for n in numbers]}
        columns |= {"caption": [f"c{n}" for n in numbers], "id": list(numbers)}
        pq.write_table(pa.table(columns), tmp_path / f"part{'ab'[part]}.parquet")
    call("pack", tmp_path / "*.parquet", tmp_path / "out")
    assert held(tmp_path / "out") == {picture(n): ([NAMES[n // 2], "x"], f"c{n}") for n in range(6)}


def test_parquet_with_two_label_columns_asks_which(tmp_path):
    columns = {"img": [{"bytes": picture(n), "path": None} for n in range(4)]}
    columns |= {"fine_label": [0, 1, 2, 3], "coarse_label": [0, 0, 1, 1]}
    pq.write_table(pa.table(columns), tmp_path / "d.parquet")
    with pytest.raises(UserError, match="fine_label, coarse_label.*--label-field"):
        call("pack", tmp_path / "d.parquet", tmp_path / "out")
    call("pack", tmp_path / "d.parquet", tmp_path / "out", "--label-field", "coarse_label")
    assert held(tmp_path / "out") == {picture(n): ([str(n // 2)], "") for n in range(4)}


def listed(folder, rows):
    for number in range(len(rows)):
        (folder / f"{number}.jpg").write_bytes(picture(number))
    (folder / "list.csv").write_text("".join(f"{number}.jpg{row}\n" for number, row in enumerate(rows)))
    return [labels for labels, _ in held(folder / "list.csv").values()]


SPELLINGS = [
    lambda labels: "," + " ".join(labels),
    lambda labels: "," + "|".join(labels),
    lambda labels: "," + ";".join(labels),
    lambda labels: f',"{", ".join(labels)}"',
    lambda labels: ";" + ",".join(labels),
    lambda labels: f',"{labels}"',
    lambda labels: " " + " ".join(labels),
    lambda labels: "\t" + " | ".join(labels),
]


@given(st.sampled_from(SPELLINGS), st.sampled_from(["cat dog red blue", "3 7 12 0"]), st.booleans())
def test_several_labels_however_they_are_typed(tmp_path_factory, spell, words, with_singles):
    cat, dog, red, blue = words.split()
    wanted = [[cat, red], [dog, red], [cat, blue], [dog, blue, red], *([[cat], [dog]] if with_singles else [])]
    assert listed(tmp_path_factory.mktemp("list"), list(map(spell, wanted))) == wanted


def test_names_with_spaces_stay_names(tmp_path):
    cards = [f"{rank} of {suit}" for rank in ("ace", "two", "six") for suit in ("clubs", "hearts")]
    for names in (
        cards,
        ["golden retriever", "labrador retriever", "cat", "tabby cat"],
        ["tench, Tinca tinca", "goldfish"],
    ):
        assert listed(tmp_path, [f',"{name}"' for name in names]) == [[name] for name in names]


@pytest.mark.parametrize(
    ("rows", "fault"),
    [([",34.5", ",12"], "34.5 as a label"), ([";34,5", ";1,25"], "measurement"), ([",0 1 0", ",1 1 0"], "marks every")],
)
def test_measurements_and_masks_are_no_labels(tmp_path, rows, fault):
    with pytest.raises(UserError, match=fault):
        listed(tmp_path, rows)


def test_names_whose_words_recombine_stay_whole_if_the_user_says_so(tmp_path, capsys):
    names = [f"{state} {fruit}" for state in ("fresh", "rotten") for fruit in ("apple", "pear")]
    assert listed(tmp_path, [f",{name}" for name in names])[0] == ["fresh", "apple"]
    assert "list.csv#all" in capsys.readouterr().err
    assert open_dataset(f"{tmp_path}/list.csv#all").classes == names


@pytest.mark.parametrize(
    "text",
    [
        ",Width,ClassName,Path\n0,48,cat,0.jpg\n1,48,cat|owl,1.jpg\n2,48,N/A,2.jpg\n",
        "My pets\nspecies;file\ncat;0.jpg\ncat;1.jpg\nowl;1.jpg\n;2.jpg\n",
        "0.jpg,cat\n1.jpg,cat\n2.jpg,nan\n1.jpg,owl\n",
    ],
)
def test_columns_in_any_order_and_a_row_for_each_label(tmp_path, text):
    listed(tmp_path, [",x"] * 3)
    (tmp_path / "list.csv").write_text(text)
    assert [labels for labels, _ in held(tmp_path / "list.csv").values()] == [["cat"], ["cat", "owl"], []]


def test_a_list_that_mixes_splits_is_refused(tmp_path):
    (tmp_path / "list.csv").write_text("path,label,set\n0.jpg,cat,train\n1.jpg,owl,test\n")
    with pytest.raises(UserError, match="column set .* mixes splits"):
        open_dataset(str(tmp_path / "list.csv"))


def test_a_task_names_its_fields_after_its_path(tmp_path):
    from swinvit.transfer.tasks import open_tasks

    members = [m for n in range(12) for m in [(f"{n}.img", picture(n)), (f"{n}.kind", NAMES[n % 3])]]
    write_tar(tmp_path / "s-0.tar", members)
    assert open_tasks([f"t={tmp_path},image:img,label:kind"])[0].classes == NAMES


def test_pack_holds_out_images_that_have_several_labels(tmp_path):
    listed(tmp_path, [f",first{number}|{NAMES[number % 3]}" for number in range(12)])
    call("pack", tmp_path / "list.csv", tmp_path / "out", "--holdout", 1)
    assert sorted(labels[1] for labels, _ in held(tmp_path / "out" / "val").values()) == NAMES


def test_pack_leaves_out_what_dedup_has_found_for_any_reader(tmp_path):
    source, test = write_images(tmp_path / "in", 2, 5), write_images(tmp_path / "test", 2, 1)
    call("dedup", source, "--against", test, "--out", tmp_path / "dedup")
    call("pack", source, tmp_path / "out", "--exclude", tmp_path / "dedup" / "exclude.txt")
    shards = webdataset.WebDataset(list(map(str, (tmp_path / "out").glob("*.tar"))), shardshuffle=False)
    assert {sample["jpg"] for sample in shards} == held(source).keys() - held(test).keys()
    with pytest.raises(UserError, match="other data"):
        call("pack", test, tmp_path / "other", "--exclude", tmp_path / "dedup" / "exclude.txt")


def test_the_sheet_shows_each_original_with_its_class_beside_the_recipes_view(tmp_path):
    from PIL import Image

    from swinvit.prepare.contact_sheet import GAP, SIDE, TEXT_HEIGHT

    image = np.zeros((SIDE, SIDE, 3), np.uint8)
    image[:, ::2] = 255
    (tmp_path / "in" / "n01440764").mkdir(parents=True)
    Image.fromarray(image).save(tmp_path / "in" / "n01440764" / "stripes.png")
    assert titles_of(open_dataset(str(tmp_path / "in")), np.arange(1)) == ["tench (n01440764)"]
    call("audit", tmp_path / "in", "--sheet", tmp_path / "s.png", "--recipe", "tiny_vit", "data.image_size=8")
    cell = np.asarray(Image.open(tmp_path / "s.png"))[: TEXT_HEIGHT + SIDE, GAP // 2 :][:, : 2 * SIDE]
    assert cell[:TEXT_HEIGHT].min() < 100 and np.array_equal(cell[TEXT_HEIGHT:, :SIDE], image)
    assert abs(cell[TEXT_HEIGHT:, SIDE:].astype(int) - 128).max() < 30  # at 8 px the stripes blur
