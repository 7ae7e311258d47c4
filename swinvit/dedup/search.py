"""For each corpus image, the few test images that it may be a crop of, or that may be a crop of it.

Descriptors are int8 and sorted into lists around centroids. Many images are searched at once, list by list, so that
all the work is matrix products: about ten times quicker than an index that takes one query at a time.
"""

from dataclasses import dataclass

import numpy as np
import torch

from swinvit.data.dataset import blocks
from swinvit.data.randomness import key, permutation
from swinvit.dedup.views import BOXES, DIMENSIONS, MIRROR, describe
from swinvit.kernels.compiling import compiled

CANDIDATES = 12  # for each corpus image
MIN_COSINE = 0.6  # descriptors that agree less are not worth aligning
SCALE = 127  # of a unit vector's int8 code. More would clip, and a picture would no longer be nearest to itself
VIEWS = len(BOXES)
ORIENTATIONS = 2  # a whole picture is described as it is, and mirrored

IMAGES_PER_LIST = 90
MAX_LISTS = 1024  # a power of two, since `_largest` keeps a list's number in a score's low bits
# How many of its nearest lists a query is compared with. Views are far more numerous than wholes, so they get fewer.
PROBES_OF_WHOLE = 16
PROBES_OF_VIEW = 4
KMEANS_ROUNDS = 8
KMEANS_SAMPLES_PER_LIST = 64
KMEANS_STRIDE = 7  # the sample is drawn from every seventh code, which keeps its permutation small

# These keep each product's result in the cache.
DESCRIBED_AT_ONCE = 64
ASSIGNED_AT_ONCE = 256
SCORES_AT_ONCE = 1 << 18
MIN_QUERIES_AT_ONCE = 16

LOWEST_SCORE = -(1 << 31)
ABOVE_ANY_SCORE = 1 << 30
SLOT_FIELDS = 5
SCORE, TEST, MIRRORED, VIEW, CORPUS_IS_PART = range(SLOT_FIELDS)  # what a slot holds of a candidate
_HAS_INT8_PRODUCT = torch.cpu.get_capabilities().get("avx512_vnni", False)


def _codes(vectors: np.ndarray) -> np.ndarray:
    return torch.from_numpy(vectors).mul(SCALE).round_().to(torch.int8).numpy()


def _products(queries: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Returns int32 [queries, codes]. It is exact either way, since fp32 holds these sums."""
    first = torch.from_numpy(queries)
    second = torch.from_numpy(codes).T
    if _HAS_INT8_PRODUCT:
        return torch._int_mm(first, second).numpy()
    return (first.float() @ second.float()).int().numpy()


@compiled()
def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the columns of each row's `count` largest scores, and spoils `scores`.

    With the column in a score's low bits, plain maxima find it, and those vectorise.
    """
    places = np.empty((len(scores), count), np.int32)
    for row in range(len(scores)):
        for column in range(scores.shape[1]):
            scores[row, column] = scores[row, column] * MAX_LISTS + column
        for slot in range(count):
            best = np.int32(LOWEST_SCORE)
            for column in range(scores.shape[1]):
                best = max(best, scores[row, column])
            places[row, slot] = best & (MAX_LISTS - 1)
            scores[row, places[row, slot]] = LOWEST_SCORE
    return places


def _nearest_lists(codes: np.ndarray, centroids: np.ndarray, count: int) -> np.ndarray:
    # Filled in place: thousands of small results between the large products would fragment the heap into gigabytes.
    nearest = np.empty((len(codes), min(count, len(centroids))), np.int32)
    for block in blocks(len(codes), ASSIGNED_AT_ONCE):
        nearest[block] = _largest(_products(codes[block], centroids), nearest.shape[1])
    return nearest


def _centroids(codes: np.ndarray, count: int) -> np.ndarray:
    """Runs spherical k-means on a sample."""
    shuffled = permutation(key(0, "centroids"), len(codes) // KMEANS_STRIDE)
    sample = codes[shuffled[: KMEANS_SAMPLES_PER_LIST * count] * KMEANS_STRIDE]
    centroids = sample[:count]
    for _ in range(KMEANS_ROUNDS):
        nearest = torch.from_numpy(_nearest_lists(sample, centroids, 1)[:, 0])
        sums = torch.zeros(len(centroids), DIMENSIONS).index_add_(0, nearest, torch.from_numpy(sample).float())
        centroids = _codes(torch.nn.functional.normalize(sums).numpy())
    return centroids


@dataclass(frozen=True)
class _Lists:
    """An inverted file: codes sorted by the centroid that they are near."""

    codes: np.ndarray
    ids: np.ndarray  # the number that each code had before
    starts: np.ndarray  # of each list, and then the end of the last

    @classmethod
    def of(cls, codes: np.ndarray, lists: np.ndarray, count: int) -> "_Lists":
        """`lists` [codes, k] names the lists that each code is in."""
        order = np.argsort(lists.astype(np.int16).ravel(), kind="stable")
        ids = (order // lists.shape[1]).astype(np.int32)
        sizes = np.bincount(lists.ravel(), minlength=count)
        return cls(codes.take(ids, axis=0), ids, np.append(0, np.cumsum(sizes)))

    def __getitem__(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(self.starts[number], self.starts[number + 1])
        return self.codes[span], self.ids[span]


@compiled()
def _keep_best(
    scores: np.ndarray, query_ids: np.ndarray, test_ids: np.ndarray, views: int, corpus_is_part: bool, found: np.ndarray
) -> None:
    """Puts scores [queries, test codes] into the slots `found` [corpus images, CANDIDATES, SLOT_FIELDS].

    A test image takes one slot at most for each orientation. A newcomer replaces the weakest candidate.
    """
    codes_of_a_corpus_image = ORIENTATIONS if corpus_is_part else views
    for row in range(len(query_ids)):
        image = query_ids[row] // codes_of_a_corpus_image
        top = np.int32(0)
        for column in range(scores.shape[1]):
            top = max(top, scores[row, column])
        least = np.int32(ABOVE_ANY_SCORE)
        for slot in range(found.shape[1]):
            least = min(least, found[image, slot, SCORE])
        if top <= least:
            continue

        slots = found[image]
        line = scores[row]
        for column in range(len(line)):
            if line[column] <= least:
                continue
            # The part is described whole, and matches a view of the other picture.
            if corpus_is_part:
                whole_id = query_ids[row]
                view_id = test_ids[column]
                test = view_id // views
            else:
                whole_id = test_ids[column]
                view_id = query_ids[row]
                test = whole_id // ORIENTATIONS
            mirrored = whole_id % ORIENTATIONS
            chosen = slots[:, SCORE].argmin()
            for other in range(len(slots)):
                if slots[other, TEST] == test and slots[other, MIRRORED] == mirrored:
                    chosen = other
            if line[column] > slots[chosen, SCORE]:
                slots[chosen, SCORE] = line[column]
                slots[chosen, TEST] = test
                slots[chosen, MIRRORED] = mirrored
                slots[chosen, VIEW] = view_id % views
                slots[chosen, CORPUS_IS_PART] = corpus_is_part
                least = slots[:, SCORE].min()


def _described(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes of all views, and those of each whole picture and its mirror image."""
    views = np.empty((len(pictures), VIEWS, DIMENSIONS), np.int8)
    for block in blocks(len(pictures), DESCRIBED_AT_ONCE):
        views[block] = _codes(describe(pictures[block]))
    wholes = np.stack([views[:, 0], views[:, 0] * MIRROR.astype(np.int8)], axis=1)  # [n, ORIENTATIONS, DIMENSIONS]
    return views.reshape(-1, DIMENSIONS), wholes.reshape(-1, DIMENSIONS)  # [n * VIEWS, ...], [n * ORIENTATIONS, ...]


class Searcher:
    """An index of the test images' fingerprint pictures."""

    def __init__(self, pictures: np.ndarray) -> None:
        self.pictures = pictures
        views, wholes = _described(pictures)
        self.centroids = _centroids(views, min(MAX_LISTS, 1 + len(pictures) // IMAGES_PER_LIST))
        self.views = self._into_lists(views, 1)
        self.wholes = self._into_lists(wholes, 1)

    def _into_lists(self, codes: np.ndarray, lists_each: int) -> _Lists:
        return _Lists.of(codes, _nearest_lists(codes, self.centroids, lists_each), len(self.centroids))

    def _compare(self, of_corpus: _Lists, of_tests: _Lists, found: np.ndarray, corpus_is_part: bool) -> None:
        for number in range(len(self.centroids)):
            queries, query_ids = of_corpus[number]
            codes, test_ids = of_tests[number]
            if not len(codes):
                continue
            at_once = max(MIN_QUERIES_AT_ONCE, SCORES_AT_ONCE // len(codes))
            for block in blocks(len(queries), at_once):
                scores = _products(queries[block], codes)
                _keep_best(scores, query_ids[block], test_ids, VIEWS, corpus_is_part, found)

    def candidates(self, pictures: np.ndarray) -> np.ndarray:
        """Returns rows of (corpus image, test image, mirrored, view, corpus image is the part), the likeliest first."""
        found = np.full((len(pictures), CANDIDATES, SLOT_FIELDS), -1, np.int32)
        found[..., SCORE] = MIN_COSINE * SCALE**2
        views, wholes = _described(pictures)
        self._compare(self._into_lists(wholes, PROBES_OF_WHOLE), self.views, found, corpus_is_part=True)
        self._compare(self._into_lists(views, PROBES_OF_VIEW), self.wholes, found, corpus_is_part=False)
        best_first = np.argsort(-found[..., SCORE], axis=1, kind="stable")
        found = np.take_along_axis(found, best_first[..., None], axis=1)
        images, slots = np.nonzero(found[..., TEST] >= 0)
        return np.column_stack([images, found[images, slots, TEST:]])
