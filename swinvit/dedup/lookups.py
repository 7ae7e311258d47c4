"""The kinds of edit that are searched for, each as views of the two pictures that would then look alike."""

from itertools import product
from typing import NamedTuple

import numpy as np

from swinvit.dedup.views import UPRIGHT, Framing, Pose, Span

ALL = Span(0.0, 1.0)
WHOLE = Framing(ALL, ALL)
MIRRORED = Framing(ALL, ALL, Pose(mirrored=True))
MAX_ASPECT = 1.3  # by which a crop may differ from its picture

MAX_TENTHS_OFF_AN_END = 3
MAX_TENTHS_OFF_A_SIDE = 4
MIN_LARGE_AREA = 0.45
CENTRAL_SQUARE_CUTS = (1 / 8, 1 / 6, 7 / 32)  # off each end of a 4:3, 3:2 or 16:9 picture

SMALL_SPANS = {0.48: 6, 0.57: 5, 0.67: 4}  # a side's length, and in how many places it is tried
NUDGE = 0.04  # a quarter of the step between those places, and within the margin that no view describes

TILT_DEGREES = 9
CENTRE = 0.78  # of each side is still inside a picture that is tilted by 12 degrees
TILT_ZOOMS = (0.85, 1.0, 1.18)  # a tilted picture may have been cropped to hide its corners, or shrunk to keep them
STRIP = 1 / 3  # whatever covers a third of each side leaves a strip this wide untouched


class Lookup(NamedTuple):
    """Each of these views of a corpus image is looked up among all of those views of the test images."""

    of_corpus: tuple[Framing, ...]
    of_tests: tuple[Framing, ...]
    probes: int  # how many of the index's lists are read for each. Numerous views get fewer


class Edit(NamedTuple):
    """Each has candidates of its own, so that looking for a rare edit cannot crowd out a common one."""

    lookups: tuple[Lookup, ...]
    candidates: int  # for each corpus image
    patience: int  # rejected candidates after which an image's less likely ones are left
    min_cosine: float  # descriptors that agree less are not worth aligning
    covers: bool = False  # part of the picture


def _boxes(spans: list[Span]) -> list[Framing]:
    return [
        Framing(rows, columns)
        for rows, columns in product(spans, spans)
        if max(rows.length / columns.length, columns.length / rows.length) <= MAX_ASPECT
    ]


def _large_crops() -> tuple[Framing, ...]:
    tenths = product(range(MAX_TENTHS_OFF_AN_END + 1), repeat=2)
    spans = [Span(start / 10, 1 - end / 10) for start, end in tenths if start + end <= MAX_TENTHS_OFF_A_SIDE]
    views = [view for view in _boxes(spans) if view.area >= MIN_LARGE_AREA]
    for cut in CENTRAL_SQUARE_CUTS:
        middle = Span(cut, 1 - cut)
        views += [Framing(ALL, middle), Framing(middle, ALL)]
    return tuple(views)


def _small_crops() -> tuple[Framing, ...]:
    spans = []
    for length, places in SMALL_SPANS.items():
        starts = (np.arange(places) + 0.5) * (1 - length) / places
        spans += [Span(start, start + length) for start in starts.tolist()]
    return tuple(view for view in _boxes(spans) if view.area < MIN_LARGE_AREA)


def _nudged_wholes() -> tuple[Framing, ...]:
    """A small crop seldom lies just where a view does, but one of these nearly always lies close to one."""
    spans = Span(-NUDGE, 1 - NUDGE), Span(NUDGE, 1 + NUDGE)
    return tuple(Framing(rows, columns) for rows, columns in product(spans, spans))


def _centre(pose: Pose, zoom: float = 1.0) -> Framing:
    span = Span((1 - CENTRE * zoom) / 2, (1 + CENTRE * zoom) / 2)
    return Framing(span, span, pose)


def _cropping(
    wholes: tuple[Framing, ...], crops: tuple[Framing, ...], probes_of_whole: int, probes_of_crop: int
) -> tuple[Lookup, ...]:
    """Either picture may be the crop."""
    return Lookup(wholes, crops, probes_of_whole), Lookup(crops, wholes, probes_of_crop)


def _turning() -> tuple[Lookup, ...]:
    turns = [Pose(degrees, mirrored) for degrees in (90, 180, 270) for mirrored in (False, True)]
    tilts = [Pose(degrees, mirrored) for degrees in (-TILT_DEGREES, TILT_DEGREES) for mirrored in (False, True)]
    views = [*map(_centre, turns), *(_centre(pose, zoom) for pose in tilts for zoom in TILT_ZOOMS)]
    return (Lookup(tuple(views), (_centre(UPRIGHT),), probes=8),)


def _covering() -> tuple[Lookup, ...]:
    ends = Span(0.0, STRIP), Span(1 - STRIP, 1.0)
    strips = [Framing(end, ALL) for end in ends] + [Framing(ALL, end) for end in ends]
    return tuple(Lookup((strip,), (strip,), probes=4) for strip in strips)


LARGE_CROPS = _large_crops()
EDITS = [
    Edit(_cropping((WHOLE, MIRRORED), LARGE_CROPS, 10, 3), candidates=12, patience=4, min_cosine=0.6),
    Edit(_cropping(_nudged_wholes(), _small_crops(), 4, 3), candidates=10, patience=10, min_cosine=0.6),
    Edit(_turning(), candidates=8, patience=2, min_cosine=0.7),
    Edit(_covering(), candidates=8, patience=2, min_cosine=0.8, covers=True),
]
