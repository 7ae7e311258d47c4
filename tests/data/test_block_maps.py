"""Decoding only a crop's blocks must give exactly the pixels that decoding the whole picture gives."""

import io
import subprocess
import sys
import tarfile
from unittest import mock

import numpy as np
import pytest
import simplejpeg
import torch
import webdataset
from helpers import call
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from test_order import CPU, recipe_for

from swinvit.data.corpus import open_corpus
from swinvit.data.dataset import Encoded
from swinvit.data.images import block_map, decode
from swinvit.data.images.jpeg import ordinary_header
from swinvit.data.loading.loader import load_steps
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.prepare.pack import pack
from swinvit.prepare.pack_plan import PackOptions
from swinvit.prepare.pack_receipt import RECEIPT

pytestmark = pytest.mark.xdist_group("block maps")
SUBSAMPLINGS = ["4:4:4", "4:2:2", "4:2:0", "grey"]


def noisy_jpeg(height, width, subsampling="4:2:0", seed=0, **options):
    """Noise over strong patches, which gives long codes, escaped bytes and large differences of DC."""
    chance = np.random.default_rng(seed)
    patches = Image.fromarray(chance.choice(np.uint8([0, 90, 255]), (5, 7, 3))).resize((width, height), 0)
    image = Image.fromarray((np.array(patches) + chance.normal(0, 30, (height, width, 3))).clip(0, 255).astype("u1"))
    file = io.BytesIO()
    if subsampling == "grey":
        image.convert("L").save(file, "JPEG", **{"quality": 97} | options)
    else:
        image.save(file, "JPEG", subsampling=subsampling, **{"quality": 97} | options)
    return file.getvalue()


def cut_and_decoded(data, its_map, box, shrink=1):
    """With no way back to decoding all of it."""
    (pixels,) = decode._from_piece(Encoded(data, its_map), ordinary_header(data), [box], shrink)
    return pixels


@st.composite
def boxes_in(draw, height, width, least):
    top, left = draw(st.integers(0, height - least)), draw(st.integers(0, width - least))
    return top, left, draw(st.integers(least, height - top)), draw(st.integers(least, width - left))


@settings(max_examples=300)
@given(
    st.integers(150, 200),
    st.integers(150, 260),
    st.sampled_from(SUBSAMPLINGS),
    st.fixed_dictionaries({"optimize": st.booleans(), "restart_marker_rows": st.integers(0, 3)}),
    st.sampled_from([1, 2, 4, 8]),
    st.data(),
)
def test_any_box_of_any_usual_jpeg(height, width, subsampling, options, shrink, more):
    data = noisy_jpeg(height, width, subsampling, seed=height, **options)
    box = more.draw(boxes_in(height, width, least=1 if shrink == 1 else 8 * shrink))
    whole = decode._turbo(data, ordinary_header(data), shrink, height, "RGB")
    assert np.array_equal(cut_and_decoded(data, block_map.make_map(data), box, shrink), decode._cut(whole, box, shrink))


def test_real_photos_against_pillow(real):
    chance, mapped = np.random.default_rng(0), 0
    for path in sorted(real("photos").glob("*/*")):
        data = path.read_bytes()
        if its_map := block_map.make_map(data):
            whole = np.array(Image.open(path).convert("RGB"))
            (top, bottom), (left, right) = (sorted(chance.choice(side + 1, 2, False)) for side in whole.shape[:2])
            box = tuple(map(int, (top, left, bottom - top, right - left)))
            assert np.array_equal(cut_and_decoded(data, its_map, box), whole[top:bottom, left:right]), path
            mapped += 1
    assert mapped >= 220


def test_a_small_crop_is_a_small_part_of_the_bytes():
    data = noisy_jpeg(320, 320)
    piece = block_map.cut(data, ordinary_header(data), block_map.make_map(data), (100, 100, 56, 56), 1)
    assert piece[1:] == (96, 96, 64, 64) and len(piece.data) < 0.06 * len(data)


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_blocks": 5}, {"quality": 3}])
def test_what_cannot_be_cut_or_is_too_small_has_no_map(options):
    assert block_map.make_map(noisy_jpeg(200, 200, **options)) == b""


@settings(max_examples=300)
@given(st.integers(0, 700) | st.integers(0, 25_000), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_file_gets_a_map_only_if_that_changes_nothing(at, new, removed):
    sound = noisy_jpeg(160, 160, optimize=True)
    data = sound[:at] + new + sound[at + removed :]

    def outcome(its_map):
        try:
            return decode.decode_boxes(Encoded(data, its_map), lambda h, w: [(h // 2, w // 2, h // 3, w // 3)], [99])[0]
        except decode.BadImage:
            return None

    expected = outcome(b"")
    assert np.array_equal(outcome(block_map.make_map(data)), expected)
    assert np.array_equal(outcome(block_map.make_map(sound)), expected)


@given(st.integers(2, 400), st.binary(min_size=1, max_size=60))
def test_marks_that_were_forged_with_their_checksum_stay_within_the_file(at, new):
    data = noisy_jpeg(160, 160)
    body = bytearray(block_map.make_map(data)[block_map.CHECKSUM_BYTES :])
    body[at : at + len(new)] = new
    piece = block_map.cut(data, ordinary_header(data), block_map._checksum(data, body) + body, (0, 40, 160, 90), 1)
    assert piece is None or len(piece.data) < len(data) + 1000


@pytest.fixture(scope="module")
def packs(tmp_path_factory):
    root = tmp_path_factory.mktemp("maps")
    for number in range(40):
        path = root / "images" / str(number % 2) / f"{'ü' * 60 * (number % 3 == 0)}{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(noisy_jpeg(180, 240, SUBSAMPLINGS[number % 4], number))
    call("pack", root / "images", root / "mapped")
    call("pack", root / "images", root / "plain", "--no-block-maps")
    return root


def test_training_gets_the_same_batches_from_fewer_bytes(packs):
    def load(name):
        corpus = open_corpus(recipe_for(packs / name, "train.batch_size=8", "augment.crop_area=0.08"))
        with mock.patch.object(simplejpeg, "decode_jpeg", side_effect=simplejpeg.decode_jpeg) as spy:
            batches = torch.cat([batch.views[0] for batch in load_steps(corpus, range(8), range(10), 0, CPU)])
        return corpus.identity(), batches, sum(len(call.args[0]) for call in spy.call_args_list)

    (identity, batches, decoded), (plain_identity, plain_batches, plain_decoded) = load("mapped"), load("plain")
    assert identity["images"] == plain_identity["images"] and torch.equal(batches, plain_batches)
    assert decoded < 0.7 * plain_decoded


def test_the_loops_that_are_loaded_before_forking_are_the_ones_that_images_need(packs):
    script = """
import sys
from swinvit.data.images import block_map, jpeg
from swinvit.kernels import huffman
block_map.load_loops()
loaded = [huffman.mark.signatures, huffman.cut.signatures]
data = open(sys.argv[1], "rb").read()
assert block_map.cut(data, jpeg.ordinary_header(data), block_map.make_map(data), (40, 40, 50, 50), 1)
assert loaded == [huffman.mark.signatures, huffman.cut.signatures]
"""
    subprocess.run([sys.executable, "-c", script, packs / "images/0/2.jpg"], check=True)


def test_packing_again_with_the_other_choice_is_refused(packs):
    with pytest.raises(UserError, match="packed with another block_maps"):
        pack(str(packs / "images"), packs / "plain", PackOptions())


@pytest.mark.parametrize("block_maps", [False, True])
def test_a_pack_from_before_block_maps_accepts_either_choice(packs, tmp_path, block_maps):
    pack(str(packs / "images"), tmp_path, PackOptions(block_maps=False))
    receipt = read_json(tmp_path / RECEIPT)
    del receipt["request"]["block_maps"]
    write_json(tmp_path / RECEIPT, receipt)
    before = {shard: shard.stat().st_mtime_ns for shard in tmp_path.glob("*.tar")}
    pack(str(packs / "images"), tmp_path, PackOptions(block_maps=block_maps))
    assert before and before == {shard: shard.stat().st_mtime_ns for shard in tmp_path.glob("*.tar")}


def test_other_readers_see_the_same_shards_with_maps_as_without(packs):
    def samples(name):
        shards = sorted(map(str, (packs / name).glob("*.tar")))
        return [(s["__key__"], s["jpg"], s["cls"], len(s)) for s in webdataset.WebDataset(shards, shardshuffle=False)]

    assert samples("mapped") == samples("plain")
    assert {jpg for _, jpg, *_ in samples("mapped")} == {path.read_bytes() for path in packs.glob("images/*/*")}
    shard = packs / "mapped" / "train-00000.tar"
    listing = subprocess.run(["tar", "tf", shard], capture_output=True, check=True)
    assert not listing.stderr and len(listing.stdout.splitlines()) == len(tarfile.open(shard).getnames())


def test_an_index_made_again_finds_the_same_samples_and_their_maps(packs, tmp_path):
    call("index", f"{packs}/mapped/*.tar", "--out", tmp_path / "index")
    corpus = open_corpus(recipe_for(f"{packs}/mapped/*.tar", f"data.index={tmp_path}/index", "train.batch_size=8"))
    images = corpus.mixture.read(np.arange(40))
    assert all(its_map and its_map == block_map.make_map(data) for data, its_map in images)
