"""For each corpus image, the few test images that it may be a crop of, or that may be a crop of it.

Descriptors are int8 and sorted into lists around centroids. Many images are searched at once, list by list, so that
all the work is matrix products: about ten times quicker than an index that takes one query at a time.
"""

from dataclasses import dataclass

import numpy as np
import torch

from swinvit.data.dataset import blocks
from swinvit.data.randomness import key, permutation
from swinvit.dedup.compiling import compiled
from swinvit.dedup.views import BOXES, DIMENSIONS, MIRROR, describe

CANDIDATES = 12
MIN_COSINE = 0.6
SCALE = 127  # of a unit vector's int8 code. More would clip, and a picture would no longer be nearest to itself
IMAGES_PER_LIST, MAX_LISTS = 90, 1024
PROBES_OF_WHOLE, PROBES_OF_VIEW = 16, 4
VIEWS = len(BOXES)
_HAS_INT8_PRODUCT = torch.cpu.get_capabilities().get("avx512_vnni", False)


def _codes(vectors: np.ndarray) -> np.ndarray:
    return torch.from_numpy(vectors).mul(SCALE).round_().to(torch.int8).numpy()


def _products(queries: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Exact either way: fp32 holds these sums."""
    first, second = torch.from_numpy(queries), torch.from_numpy(codes).T
    return (torch._int_mm(first, second) if _HAS_INT8_PRODUCT else (first.float() @ second.float()).int()).numpy()


@compiled()
def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Spoils `scores`. With the column in a score's low bits, plain maxima do it, and those vectorise."""
    places = np.empty((len(scores), count), np.int32)
    for row in range(len(scores)):
        for column in range(scores.shape[1]):
            scores[row, column] = scores[row, column] * MAX_LISTS + column
        for slot in range(count):
            best = np.int32(-(1 << 31))
            for column in range(scores.shape[1]):
                best = max(best, scores[row, column])
            places[row, slot] = best & (MAX_LISTS - 1)
            scores[row, places[row, slot]] = -(1 << 31)
    return places


def _nearest_lists(codes: np.ndarray, centroids: np.ndarray, count: int) -> np.ndarray:
    # Filled in place: thousands of small results between the large products would fragment the heap into gigabytes.
    nearest = np.empty((len(codes), min(count, len(centroids))), np.int32)
    for block in blocks(len(codes), 256):
        nearest[block] = _largest(_products(codes[block], centroids), nearest.shape[1])
    return nearest


def _centroids(codes: np.ndarray, count: int) -> np.ndarray:
    """Spherical k-means on a sample."""
    sample = codes[permutation(key(0, "centroids"), len(codes) // 7)[: 64 * count] * 7]
    centroids = sample[:count]
    for _ in range(8):
        nearest = torch.from_numpy(_nearest_lists(sample, centroids, 1)[:, 0])
        sums = torch.zeros(len(centroids), DIMENSIONS).index_add_(0, nearest, torch.from_numpy(sample).float())
        centroids = _codes(torch.nn.functional.normalize(sums).numpy())
    return centroids


@dataclass(frozen=True)
class _Lists:
    codes: np.ndarray
    ids: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, lists: np.ndarray, count: int) -> "_Lists":
        """`lists` [codes, k] names the lists that each code is in."""
        order = np.argsort(lists.astype(np.int16).ravel(), kind="stable")
        ids, sizes = (order // lists.shape[1]).astype(np.int32), np.bincount(lists.ravel(), minlength=count)
        return cls(codes.take(ids, axis=0), ids, np.append(0, np.cumsum(sizes)))

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.starts[number], self.starts[number + 1])
        return self.codes[span], self.ids[span]


@compiled()
def _keep_best(
    scores: np.ndarray, queries: np.ndarray, stored: np.ndarray, views: int, corpus_is_part: bool, found: np.ndarray
) -> None:
    """`found` [images, slots, 5] holds score, test image, mirrored, view and `corpus_is_part`, once for each pair."""
    for row in range(len(queries)):
        image, top, least = queries[row] // (2 if corpus_is_part else views), np.int32(0), np.int32(1 << 30)
        for column in range(scores.shape[1]):
            top = max(top, scores[row, column])
        for slot in range(found.shape[1]):
            least = min(least, found[image, slot, 0])
        if top <= least:
            continue
        slots, line = found[image], scores[row]
        for column in range(len(line)):
            if line[column] <= least:
                continue
            whole, view = (queries[row], stored[column]) if corpus_is_part else (stored[column], queries[row])
            test, slot = view // views if corpus_is_part else whole // 2, slots[:, 0].argmin()
            for other in range(len(slots)):
                if slots[other, 1] == test and slots[other, 2] == whole % 2:
                    slot = other
            if line[column] > slots[slot, 0]:
                slots[slot, 0], slots[slot, 1], slots[slot, 2] = line[column], test, whole % 2
                slots[slot, 3], slots[slot, 4] = view % views, corpus_is_part
                least = slots[:, 0].min()


def _described(fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Codes of all views [n * VIEWS], and of each whole picture and its mirror image [n * 2]."""
    views = np.empty((len(fingerprints), VIEWS, DIMENSIONS), np.int8)
    for block in blocks(len(fingerprints), 64):
        views[block] = _codes(describe(fingerprints[block]))
    wholes = np.stack([views[:, 0], views[:, 0] * MIRROR.astype(np.int8)], axis=1)
    return views.reshape(-1, DIMENSIONS), wholes.reshape(-1, DIMENSIONS)


class Searcher:
    def __init__(self, fingerprints: np.ndarray) -> None:
        self.fingerprints = fingerprints
        views, wholes = _described(fingerprints)
        self.centroids = _centroids(views, min(MAX_LISTS, 1 + len(fingerprints) // IMAGES_PER_LIST))
        self.views, self.wholes = self._sorted(views, 1), self._sorted(wholes, 1)

    def _sorted(self, codes: np.ndarray, lists: int) -> _Lists:
        return _Lists.of(codes, _nearest_lists(codes, self.centroids, lists), len(self.centroids))

    def candidates(self, fingerprints: np.ndarray) -> np.ndarray:
        """Rows of (corpus image, test image, mirrored, view, corpus image is the part), the likeliest first."""
        found = np.full((len(fingerprints), CANDIDATES, 5), -1, np.int32)
        found[..., 0] = MIN_COSINE * SCALE**2
        views, wholes = _described(fingerprints)
        directions = [
            (self._sorted(wholes, PROBES_OF_WHOLE), self.views, True),
            (self._sorted(views, PROBES_OF_VIEW), self.wholes, False),
        ]
        for asking, stored, corpus_is_part in directions:
            for number in range(len(self.centroids)):
                (queries, query_ids), (codes, ids) = asking[number], stored[number]
                for block in blocks(len(queries) * bool(len(codes)), max(16, (1 << 18) // max(1, len(codes)))):
                    _keep_best(_products(queries[block], codes), query_ids[block], ids, VIEWS, corpus_is_part, found)
        found = np.take_along_axis(found, np.argsort(-found[..., :1], axis=1, kind="stable"), axis=1)
        images, places = np.nonzero(found[..., 1] >= 0)
        return np.column_stack([images, found[images, places, 1:]])
