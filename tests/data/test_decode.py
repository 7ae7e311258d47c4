"""Decoding and augmentation against Pillow, torchvision and timm."""

import gzip
import io
import time

import numpy as np
import png
import pytest
import torch
import torchvision.transforms.v2.functional as tv
from helpers import EVERYTHING_ON, picture
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import stats
from torchvision.transforms import RandomResizedCrop

from swinvit import load_recipe
from swinvit.data.dataset import Encoded
from swinvit.data.images import randaugment as ops
from swinvit.data.images.augment import augment, draw_erasing, draw_mixing, erase, mix
from swinvit.data.images.crops import CROP_DRAWS, Crop, random_box, training_crops
from swinvit.data.images.decode import BadImage, decode, decode_boxes
from swinvit.data.images.deep import FULL_RANGE, scaling_for
from swinvit.data.randomness import uniform
from swinvit.recipe.schema import Augment


def decode_box(data, choose, size):
    return decode_boxes(Encoded(data), lambda height, width: [choose(height, width)], [size])[0]


def training_crop(data, augment, draws, size):
    return training_crops(Encoded(data), [Crop(augment, draws, size)])[0]


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


def test_awkward_jpegs_and_webps_decode_as_pillow_does(real):
    paths = [
        p for kind in ("jpeg-webp", "misnamed") for p in (real("awkward") / kind).iterdir() if "copyright" not in p.name
    ]
    assert len(paths) == 42
    for path in paths:
        image = Image.open(path).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        assert difference(decode(path.read_bytes()), expected).max() <= 1, path.name
        box = decode_box(path.read_bytes(), lambda h, w: (3, 5, h // 2, w // 2), 224)
        assert difference(box, np.asarray(expected)[3:, 5:][: image.height // 2, : image.width // 2]).max() <= 1, (
            path.name
        )


def test_every_png_decodes_as_pypng_does(real):
    paths = sorted((real("awkward") / "png").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        width, height, rows, info = png.Reader(bytes=path.read_bytes()).read()
        values = np.array([list(row) for row in rows]).reshape(height, width, -1)
        if info["planes"] == 1 and not info["greyscale"]:
            rgba = np.array([(*colour, 255)[:4] for colour in info["palette"]], float)[values[..., 0]]
        else:
            full = 2 ** info["bitdepth"] - 1
            keyed = (values == info.get("transparent", -1)).all(2, keepdims=True)
            colours, alpha = (values[..., :-1], values[..., -1:]) if info["alpha"] else (values, full * ~keyed)
            rgba = np.dstack([np.broadcast_to(colours, (height, width, 3)), alpha]) * 255 / full
        expected = rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]
        assert difference(decode(path.read_bytes(), scaling=scaling_for(FULL_RANGE)), expected).max() <= 2, path.name


def test_exif_rotation_is_applied(real):
    upright = decode((real("awkward") / "exif" / "Landscape_1.jpg").read_bytes())
    for turn in (3, 6, 8):
        data = (real("awkward") / "exif" / f"Landscape_{turn}.jpg").read_bytes()
        assert np.array_equal(decode(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert difference(decode_box(data, lambda h, w: (0, 0, h, w), 9999), upright).mean() < 5


def test_gzip_is_read_and_rubbish_is_not():
    whole = picture(0, size=(200, 200))
    assert np.array_equal(decode(gzip.compress(whole)), decode(whole))
    for data in (b"", b"<html>404</html>", whole[: len(whole) // 2], gzip.compress(whole)[:200]):
        with pytest.raises(BadImage):
            decode(data)
        with pytest.raises(BadImage):  # even where the crop lies in the part that is there
            decode_box(data, lambda h, w: (0, 0, 16, 16), 16)


def test_a_huge_image_is_refused_before_it_is_decoded():
    data = bytearray(picture(0))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = b"\xff\x00\xff\x00"
    began = time.process_time()
    with pytest.raises(BadImage, match="above the limit"):
        decode(bytes(data))
    assert time.process_time() - began < 0.5


@settings(max_examples=300)
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]), st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=4)
)
def test_damaged_files_decode_or_are_refused(kind, edits):
    data = bytearray(picture(1, kind=kind))
    for at, value in edits:
        data[at % len(data)] = value
    try:
        first, second = (training_crop(bytes(data), Augment(), [0.3] * CROP_DRAWS, 16) for _ in range(2))
    except BadImage:
        return
    assert first.shape == (3, 16, 16) and np.array_equal(first, second)


@pytest.mark.parametrize("size", [224, 96])
def test_crops_stay_near_pillows(real, size):
    """The distances that docs/data.md states."""
    exact, scaled = [], []
    for number, path in enumerate(sorted(real("photos").glob("*/*"))):
        draws, image = uniform(1, [number], CROP_DRAWS)[0].tolist(), Image.open(path).convert("RGB")
        top, left, height, width = random_box(Augment(), draws, image.height, image.width)
        expected = image.crop((left, top, left + width, top + height)).resize((size, size), Image.Resampling.BICUBIC)
        expected = ImageOps.mirror(expected) if draws[-1] < 0.5 else expected
        error = difference(training_crop(path.read_bytes(), Augment(), draws, size).transpose(1, 2, 0), expected)
        (scaled if min(height, width) >= 2 * size else exact).append((error.mean(), error.max()))
    assert np.max(exact, axis=0)[0] < 0.3 and np.mean(exact, axis=0)[0] < 0.03
    assert np.mean(scaled, axis=0)[0] < 4.5


def test_crop_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(1, 300, 500), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    )
    ours = np.array([random_box(Augment(), draws, 300, 500) for draws in uniform(0, range(3000), CROP_DRAWS).tolist()])
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(ours.T, theirs.T)) > 0.001


@pytest.fixture(scope="module")
def images():
    batch = torch.stack([torch.from_numpy(decode(picture(i, i, (40, 40)))) for i in range(4)]).permute(0, 3, 1, 2)
    batch = batch.contiguous()
    batch[3, 0] = 77  # a flat channel
    return batch


def solarize_add(image, amount):
    from timm.data.auto_augment import solarize_add

    return tv.pil_to_tensor(solarize_add(tv.to_pil_image(image), amount))


ORACLES = {
    "auto_contrast": (lambda image, _: tv.autocontrast(image), [0] * 4),
    "equalize": (lambda image, _: tv.equalize(image), [0] * 4),
    "invert": (lambda image, _: tv.invert(image), [0] * 4),
    "posterize": (tv.posterize, [0, 1, 4, 8]),
    "solarize": (lambda image, at: tv.solarize(image, at) if at < 256 else image, [0, 100, 255, 256]),
    "solarize_add": (solarize_add, [0, 50, 110, 165]),
    "colour": (tv.adjust_saturation, [0.1, 0.9, 1.5, 2.8]),
    "contrast": (tv.adjust_contrast, [0.1, 0.9, 1.5, 2.8]),
    "brightness": (tv.adjust_brightness, [0.1, 0.9, 1.5, 2.8]),
    "sharpness": (tv.adjust_sharpness, [0.1, 0.9, 1.5, 2.8]),
}


@pytest.mark.parametrize("name", ops.PIXEL_OPS)
def test_each_pixel_operation_matches_torchvisions(images, name):
    oracle, amounts = ORACLES[name]
    ours = ops.PIXEL_OPS[name](images.clone(), torch.tensor(amounts).float().view(-1, 1, 1, 1))
    assert difference(ours, torch.stack([oracle(image, a) for image, a in zip(images, amounts)])).max() <= 1


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("name", ops.WARPS)
def test_each_warp_matches_torchvisions(images, name, mode):
    amounts = np.array([-0.3, -0.1, 0.05, 0.25]) * (100 if name == "rotate" else 1)
    matrices = torch.tensor(ops.matrices(np.array([name] * 4), amounts)).float()
    ours = ops.warp(images, matrices, torch.full((3, 1, 1), 128.0), mode)
    for image, result, amount in zip(images, ours, amounts.tolist()):
        along = [amount * (name[-1] == axis) for axis in "xy"]
        options = {"angle": -amount if name == "rotate" else 0, "translate": [0, 0], "scale": 1, "shear": [0, 0]}
        if name.startswith("shear"):
            options |= {"shear": np.degrees(np.arctan(along)).tolist(), "center": [0, 0]}
        elif name.startswith("translate"):
            options["translate"] = [-40 * share for share in along]
        expected = tv.affine(image, **options, interpolation=tv.InterpolationMode(mode), fill=128)
        # torchvision darkens the pixels along the edge of the fill, and ties of `nearest` may fall either way.
        assert (difference(result, expected) > 1).mean() < 0.06


@pytest.mark.parametrize(
    "name", ["posterize", "solarize", "solarize_add", "colour", "rotate", "shear_x", "translate_y"]
)
def test_the_timm_policy_has_timms_strengths(name):
    from timm.data.auto_augment import LEVEL_TO_ARG

    theirs = {"posterize": "PosterizeIncreasing", "solarize": "SolarizeIncreasing", "solarize_add": "SolarizeAdd"}
    theirs |= {"colour": "ColorIncreasing", "rotate": "Rotate", "shear_x": "ShearX", "translate_y": "TranslateYRel"}
    for magnitude in (1, 5, 9):
        ours = ops._amount("timm", name, np.full(2, magnitude / 10), np.array([-1, 1]))
        assert np.isclose(ours, LEVEL_TO_ARG[theirs[name]](magnitude, {})[0]).any()


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.8, 0), (0, 1.0), (0.8, 1.0)])
def test_a_mixed_image_holds_its_labels_share(mixup, cutmix):
    images = torch.zeros(2001, 3, 16, 16)
    images[::2] = 1
    mixing = draw_mixing(uniform(0, range(1000), 5), mixup, cutmix, 1.0, 2001, 16)
    mix(images, mixing)
    share = mixing.own_share
    own = torch.where(torch.arange(2001) % 2 == 0, images.mean((1, 2, 3)), 1 - images.mean((1, 2, 3)))
    np.testing.assert_allclose(own, share, atol=1e-5)
    assert share[-1] == 1
    if not cutmix:
        assert stats.kstest(share[:-1:2], stats.beta(mixup, mixup).cdf).pvalue > 0.001


def test_erasing_fills_one_box_with_normal_noise():
    images = torch.full((2000, 3, 32, 32), 99.0)
    erase(images, draw_erasing(uniform(0, range(2000), 6), 0.25, 32), seed=0)
    erased = images != 99
    assert erased.any(dim=(1, 2, 3)).float().mean() == pytest.approx(0.25, abs=0.03)
    assert torch.equal(erased, erased.any(2, keepdim=True) & erased.any(3, keepdim=True))
    assert erased.float().mean((1, 2, 3)).max() < 0.36 and images[erased].std() == pytest.approx(1, abs=0.03)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 15), st.sampled_from(["timm", "big_vision"]))
def test_any_even_cut_of_a_batch_is_augmented_alike(step, pairs, policy):
    recipe = load_recipe("tiny_vit", [*EVERYTHING_ON, f"augment.randaugment_policy={policy}"])
    pixels = torch.stack([torch.from_numpy(decode(picture(i, i, (24, 24)))) for i in range(33)])
    pixels, (whole, parts) = pixels.permute(0, 3, 1, 2).contiguous(), torch.empty(2, 33, 3, 24, 24)
    share = augment(pixels, whole, recipe, step, range(33), 1.0)
    shares = [
        augment(pixels[at], parts[at], recipe, step, range(33)[at], 1.0)
        for at in (slice(2 * pairs), slice(2 * pairs, 33))
    ]
    torch.testing.assert_close(parts, whole, atol=1e-6, rtol=0)
    assert np.array_equal(np.concatenate(shares), share)
