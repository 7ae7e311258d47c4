"""Images of more than 8 bits, written by tifffile and pypng."""

import io

import numpy as np
import png
import pytest
import tifffile
from helpers import call, picture, small, train
from PIL import Image
from published import put

import swinvit
from swinvit.data.images.decode import BadImage, decode, values_if_deep
from swinvit.data.images.deep import scaling_for
from swinvit.errors import UserError

VALUES = np.random.default_rng(0).integers(1024, size=(20, 30, 3)).astype(np.uint16)


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def deep_png(values, **options):
    file, (height, width) = io.BytesIO(), values.shape[:2]
    png.Writer(width, height, bitdepth=16, **options).write(file, values.reshape(height, -1).tolist())
    return file.getvalue()


GREY, OPAQUE = VALUES[..., 0], np.full((20, 30, 1), 65535, np.uint16)
FILES = {
    "grey": (tiff(GREY), GREY),
    "big-endian": (tiff(GREY, byteorder=">"), GREY),
    "signed": (tiff(GREY.astype(np.int16)), GREY),
    "float": (tiff(GREY.astype(np.float32)), GREY),
    "colour": (tiff(VALUES), VALUES),
    "big-endian colour": (tiff(VALUES, byteorder=">"), VALUES),
    "compressed colour": (tiff(VALUES, compression="lzw", predictor=True, byteorder=">"), VALUES),
    "tiled colour": (tiff(VALUES, tile=(16, 16), compression="zlib"), VALUES),
    "grey PNG": (deep_png(GREY, greyscale=True), GREY),
    "colour PNG": (deep_png(VALUES, greyscale=False, interlace=True), VALUES),
    "grey PNG with alpha": (deep_png(np.dstack([GREY, OPAQUE]), greyscale=True, alpha=True), GREY),
    "colour PNG with alpha": (deep_png(np.dstack([VALUES, OPAQUE]), greyscale=False, alpha=True), VALUES),
}


@pytest.mark.parametrize("kind", FILES)
def test_ten_bits_keep_their_detail_or_are_refused_with_the_setting(kind):
    data, values = FILES[kind]
    wanted = np.broadcast_to(np.atleast_3d(values), VALUES.shape)
    assert np.array_equal(np.broadcast_to(values_if_deep(data), VALUES.shape), wanted)
    assert np.abs(decode(data, scaling=scaling_for((0, 1023))) - wanted / 4).max() < 1
    with pytest.raises(BadImage, match=r"data.value_range=\[0,1023\]"):
        decode(data, scaling=scaling_for(None))


def test_colour_in_separate_planes_is_never_misread():
    data = tiff(VALUES.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    with pytest.raises(BadImage, match="planes"):
        values_if_deep(data)


def test_images_that_use_their_16_bits_need_no_setting():
    assert np.array_equal(decode(tiff(VALUES * 64), scaling=scaling_for(None)), VALUES >> 2)


def test_no_data_values_do_not_flatten_an_image_and_other_units_are_refused():
    values = GREY.astype(np.float32) / 1023
    with_a_gap = np.where(GREY[3, 3] == GREY, -9999, values)
    assert np.abs(decode(tiff(with_a_gap)).astype(int) - decode(tiff(values))).mean() < 1
    for data, value_range in [(tiff(values), (0, 4095)), (tiff(GREY + 5), (0, 1))]:
        with pytest.raises(BadImage, match="would lose its detail"):
            decode(data, scaling=scaling_for(value_range))


def test_the_range_travels_with_the_weights(tmp_path):
    for number in range(48):
        pixels = np.asarray(Image.open(io.BytesIO(picture(number, number % 2))), np.uint16)
        put(tmp_path / "deep" / f"c{number % 2}" / f"{number}.tif", tiff(pixels * 4))
    call("pack", tmp_path / "deep", tmp_path / "packed", "--short-side", 32)
    facts = call("audit", tmp_path / "packed", "--sheet", tmp_path / "sheet.png", "--json")["deep_images"]
    assert (facts["count"], facts["set"]) == (48, "data.value_range=[0,1023]")
    with pytest.raises(UserError, match=r"data.value_range=\[0,1023\]"):
        train("tiny_vit", small("tiny_vit", tmp_path / "packed", tmp_path / "refused"))

    train("tiny_vit", small("tiny_vit", tmp_path / "packed", tmp_path / "run", facts["set"]))
    call("export", tmp_path / "run", tmp_path / "export")
    assert swinvit.load_model(tmp_path / "export").card.preprocessing.value_range == (0, 1023)
    assert call("evaluate", tmp_path / "export", tmp_path / "deep", "--json")["top1"] == 1
    assert call("evaluate", tmp_path / "export", tmp_path / "deep", "--value-range", 0, 1e6, "--json")["top1"] == 0.5
    tuning = ["--protocol=finetune", "--lr=0.1", "--set=train.steps=10", "--set=data.image_size=32", "--json"]
    (entry,) = call("transfer", tmp_path / "export", "--task", tmp_path / "deep", "--out", tmp_path / "t", *tuning)[
        "results"
    ]
    assert entry["mean"] == 1


def test_dedup_tells_dark_images_apart_by_all_their_bits(tmp_path):
    for name, value in {"corpus/a": 3, "corpus/b": 200, "test/c": 200}.items():
        put(tmp_path / f"{name}.tif", tiff(np.full((30, 30), value, np.uint16)))
    call("dedup", tmp_path / "corpus", "--against", tmp_path / "test", "--out", tmp_path / "out")
    assert (tmp_path / "out" / "exclude.txt").read_text().splitlines()[2:] == ["b"]
