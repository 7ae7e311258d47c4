"""Warping and aligning fingerprints, against torch's sampler and known warps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swinvit.dedup.align import IDENTITY, INSIDE, MARGIN, VALUE, align, resample

COARSE = torch.rand(1, 1, 6, 6, generator=torch.Generator().manual_seed(0))
PICTURE = 255 * F.interpolate(COARSE, 48, mode="bicubic")


def by_torch(warp, side, share=1.0):
    """Returns the warped picture, and the points at which it was sampled."""
    matrix = torch.tensor(warp).view(1, 2, 3) * torch.tensor([share, share, 1])
    points = F.affine_grid(matrix.float(), [1, 1, side, side], align_corners=False)
    return F.grid_sample(PICTURE, points, padding_mode="border", align_corners=False)[0, 0].numpy(), points[0].numpy()


@given(st.lists(st.floats(-1.5, 1.5), min_size=6, max_size=6), st.sampled_from([12, 20, 28, 48]))
def test_any_warp(warp, grid):
    seen = resample(PICTURE[0, 0].numpy(), np.array(warp), grid)
    wanted, points = by_torch(warp, grid, MARGIN)
    assert np.abs(seen[VALUE] - wanted).max() < 0.05
    beyond = np.abs(points).max(-1) - 1
    is_clear = np.abs(beyond) > 1e-5
    assert np.array_equal(seen[INSIDE][is_clear], beyond[is_clear] < 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_a_wild_warp_reads_only_the_picture(value):
    seen = resample(PICTURE[0, 0].numpy(), np.full(6, value), 12)
    assert PICTURE.min() <= seen[VALUE].min() and seen[VALUE].max() <= PICTURE.max()


def test_a_known_warp_is_recovered_under_another_contrast():
    truth = [0.85, 0.05, 0.04, -0.04, 0.9, -0.06]
    part, _ = by_torch(truth, 48)
    warp = 0.9 * IDENTITY
    align(0.6 * part + 30, PICTURE[0, 0].numpy(), warp, 28, 8)
    assert warp == pytest.approx(truth, abs=0.003)
