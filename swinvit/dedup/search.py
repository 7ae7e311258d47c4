"""For each corpus image, the few test images that it may be an edited copy of, or that may be one of it.

Descriptors are int8 and sorted into lists around centroids. Many images are searched at once, list by list, so that
all the work is matrix products: about ten times quicker than an index that takes one query at a time.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numba import uint64

from swinvit.data.dataset import blocks
from swinvit.data.randomness import key, permutation
from swinvit.dedup.lookups import EDITS, LARGE_CROPS, Edit, Lookup
from swinvit.dedup.views import DIMENSIONS, UPRIGHT, Describer, Framing, Pose
from swinvit.kernels.compiling import compiled

SCALE = 127  # of a unit vector's int8 code. More would clip, and a picture would no longer be nearest to itself

IMAGES_PER_LIST = 90
# Against a small test set the lists are shorter, or each query's few probes would read most of it.
ENOUGH_LISTS = 32
MIN_IMAGES_PER_LIST = 16
MAX_LISTS = 1024  # a power of two, since `_largest` keeps a list's number in a score's low bits
KMEANS_ROUNDS = 8
KMEANS_SAMPLES_PER_LIST = 64
KMEANS_PICTURES_PER_LIST = 16

# These keep each product's result in the cache.
DESCRIBED_AT_ONCE = 64
ASSIGNED_AT_ONCE = 256
SCORES_AT_ONCE = 1 << 18
MIN_QUERIES_AT_ONCE = 32
RUN = 128  # scores whose maximum is taken before any is looked at singly

LOWEST_SCORE = -(1 << 31)
SLOT_FIELDS = 3
SCORE, TEST, PAIRING = range(SLOT_FIELDS)  # what a slot holds of a candidate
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


@compiled(inline="always")
def _top(scores: np.ndarray, row: int, start: int, stop: int) -> np.int32:
    top = np.int32(LOWEST_SCORE)
    for column in range(uint64(start), uint64(stop)):  # an index that cannot be negative lets this vectorise
        top = max(top, scores[row, column])
    return top


@compiled()
def _largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Returns the columns of each row's `count` largest scores, and spoils `scores`.

    With the column in a score's low bits, plain maxima find it, and those vectorise. Each run of columns keeps its own.
    """
    rows, columns = scores.shape
    places = np.empty((rows, count), np.int32)
    of_runs = np.empty((columns + RUN - 1) // RUN, np.int32)
    for row in range(rows):
        for column in range(columns):
            scores[row, column] = scores[row, column] * MAX_LISTS + column
        for run in range(len(of_runs)):
            of_runs[run] = _top(scores, row, run * RUN, min(columns, (run + 1) * RUN))
        for slot in range(count):
            best = np.int32(LOWEST_SCORE)
            for run in range(len(of_runs)):
                best = max(best, of_runs[run])
            place = best & (MAX_LISTS - 1)
            places[row, slot] = place
            scores[row, place] = LOWEST_SCORE
            run = int(place) // RUN
            of_runs[run] = _top(scores, row, run * RUN, min(columns, (run + 1) * RUN))
    return places


def _nearest_lists(codes: np.ndarray, centroids: np.ndarray, count: int) -> np.ndarray:
    # Filled in place: thousands of small results between the large products would fragment the heap into gigabytes.
    nearest = np.empty((len(codes), min(count, len(centroids))), np.int32)
    for block in blocks(len(codes), ASSIGNED_AT_ONCE):
        nearest[block] = _largest(_products(codes[block], centroids), nearest.shape[1])
    return nearest


@cache
def _describer(views: tuple[Framing, ...]) -> Describer:
    return Describer(views)


def _described(pictures: np.ndarray, views: tuple[Framing, ...]) -> np.ndarray:
    """Returns the codes [pictures * views, DIMENSIONS]."""
    describe = _describer(views)
    codes = np.empty((len(pictures), len(views), DIMENSIONS), np.int8)
    for block in blocks(len(pictures), DESCRIBED_AT_ONCE):
        codes[block] = _codes(describe(pictures[block]))
    return codes.reshape(-1, DIMENSIONS)


def _list_count(images: int) -> int:
    if_few = min(ENOUGH_LISTS, 1 + images // MIN_IMAGES_PER_LIST)
    return min(MAX_LISTS, max(if_few, 1 + images // IMAGES_PER_LIST))


def _centroids(pictures: np.ndarray, count: int) -> np.ndarray:
    """Runs spherical k-means on a sample of crops."""
    chosen = permutation(key(0, "pictures"), len(pictures))[: KMEANS_PICTURES_PER_LIST * count]
    codes = _described(pictures[chosen], LARGE_CROPS)
    sample = codes[permutation(key(0, "centroids"), len(codes))[: KMEANS_SAMPLES_PER_LIST * count]]
    centroids = sample[:count]
    for _ in range(KMEANS_ROUNDS):
        nearest = torch.from_numpy(_nearest_lists(sample, centroids, 1)[:, 0])
        sums = torch.zeros(len(centroids), DIMENSIONS).index_add_(0, nearest, torch.from_numpy(sample).float())
        centroids = _codes(torch.nn.functional.normalize(sums).numpy())
    return centroids


@dataclass(frozen=True)
class _Lists:
    """An inverted file: the numbers of codes, sorted by the centroid that they are near."""

    ids: np.ndarray
    starts: np.ndarray  # of each list, and then the end of the last

    def __getitem__(self, number: int) -> slice:
        return slice(self.starts[number], self.starts[number + 1])


@compiled()
def _sort_into_lists(lists: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`lists` [codes, k] names the lists that each code is in."""
    starts = np.zeros(count + 1, np.int64)
    starts[1:] = np.bincount(lists.ravel(), minlength=count).cumsum()
    free = starts.copy()
    ids = np.empty(lists.size, np.int32)
    for code in range(len(lists)):
        for number in lists[code]:
            ids[free[number]] = code
            free[number] += 1
    return ids, starts


@compiled(inline="always")
def _weakest(found: np.ndarray, image: int) -> int:
    weakest = 0
    for slot in range(1, found.shape[1]):
        if found[image, slot, SCORE] < found[image, weakest, SCORE]:
            weakest = slot
    return weakest


@compiled(_nrt=False)  # it allocates nothing, so its arrays' references need no counting
def _keep_best(
    scores: np.ndarray,
    query_ids: np.ndarray,
    test_ids: np.ndarray,
    pairings: np.ndarray,
    poses: np.ndarray,
    found: np.ndarray,
    least: np.ndarray,
) -> None:
    """Puts scores [queries, test codes] into the slots `found` [corpus images, candidates, SLOT_FIELDS].

    `pairings` numbers each corpus view with each test view. A test image takes one slot at most for each of their
    `poses`. A newcomer replaces the weakest candidate, whose score is kept in `least` [corpus images].
    """
    corpus_views, test_views = pairings.shape
    columns = scores.shape[1]
    for row in range(len(query_ids)):
        image = query_ids[row] // corpus_views
        for start in range(0, columns, RUN):
            stop = min(columns, start + RUN)
            if _top(scores, row, start, stop) <= least[image]:
                continue
            for column in range(start, stop):
                score = scores[row, column]
                if score <= least[image]:
                    continue
                test = test_ids[column] // test_views
                pairing = pairings[query_ids[row] % corpus_views, test_ids[column] % test_views]
                chosen = _weakest(found, image)
                for slot in range(found.shape[1]):
                    if found[image, slot, TEST] == test and poses[found[image, slot, PAIRING]] == poses[pairing]:
                        chosen = slot
                if score > found[image, chosen, SCORE]:
                    found[image, chosen, SCORE] = score
                    found[image, chosen, TEST] = test
                    found[image, chosen, PAIRING] = pairing
                    least[image] = found[image, _weakest(found, image), SCORE]


class _Pairings(NamedTuple):
    """Every view of a corpus image with every view of a test image that it is compared with."""

    numbers: list[np.ndarray]  # for each lookup, [corpus views, test views]
    poses: np.ndarray  # a number that those share which hold the pictures alike
    corpus_is_part: np.ndarray  # the part is the picture of which more is in its view
    warps: np.ndarray  # [pairings, 6], from the part to the whole


@cache
def _pairings(edit: Edit) -> _Pairings:
    numbers = []
    poses: dict[Pose, int] = {}
    pose_numbers = []
    corpus_is_part = []
    warps: list[np.ndarray] = []
    for lookup in edit.lookups:
        shape = len(lookup.of_corpus), len(lookup.of_tests)
        numbers.append(len(warps) + np.arange(math.prod(shape)).reshape(shape))
        for of_corpus, of_test in product(lookup.of_corpus, lookup.of_tests):
            pose = of_test.pose if of_corpus.pose == UPRIGHT else of_corpus.pose
            pose_numbers.append(poses.setdefault(pose, len(poses)))
            corpus_is_part.append(of_corpus.area >= of_test.area)
            part, whole = (of_corpus, of_test) if corpus_is_part[-1] else (of_test, of_corpus)
            warp = whole.warp @ np.linalg.inv(part.warp)
            warps.append(warp[:2].ravel())
    return _Pairings(numbers, np.array(pose_numbers), np.array(corpus_is_part), np.array(warps))


class Candidates(NamedTuple):
    """Pairs to verify. Each corpus image's likeliest comes first."""

    images: np.ndarray
    tests: np.ndarray
    corpus_is_part: np.ndarray
    warps: np.ndarray  # a first guess at where the part lies in the whole


class Searcher:
    """An index of the test images' fingerprint pictures."""

    def __init__(self, pictures: np.ndarray) -> None:
        self.pictures = pictures
        self.centroids = _centroids(pictures, _list_count(len(pictures)))
        all_views = dict.fromkeys(lookup.of_tests for edit in EDITS for lookup in edit.lookups)
        self.indexes = {views: self._index(views) for views in all_views}

    def _into_lists(self, codes: np.ndarray, lists_each: int) -> _Lists:
        return _Lists(*_sort_into_lists(_nearest_lists(codes, self.centroids, lists_each), len(self.centroids)))

    def _index(self, views: tuple[Framing, ...]) -> tuple[_Lists, np.ndarray]:
        """Returns the lists, and the codes in their order."""
        codes = _described(self.pictures, views)
        lists = self._into_lists(codes, 1)
        return lists, codes.take(lists.ids, axis=0)

    def _compare(
        self, pictures: np.ndarray, lookup: Lookup, pairings: np.ndarray, poses: np.ndarray, found: np.ndarray
    ) -> None:
        queries = _described(pictures, lookup.of_corpus)
        of_corpus = self._into_lists(queries, lookup.probes)
        of_tests, test_codes = self.indexes[lookup.of_tests]
        least = found[..., SCORE].min(1)
        for number in range(len(self.centroids)):
            query_ids = of_corpus.ids[of_corpus[number]]
            test_ids = of_tests.ids[of_tests[number]]
            if not len(test_ids):
                continue
            for block in blocks(len(query_ids), max(MIN_QUERIES_AT_ONCE, SCORES_AT_ONCE // len(test_ids))):
                scores = _products(queries.take(query_ids[block], axis=0), test_codes[of_tests[number]])
                _keep_best(scores, query_ids[block], test_ids, pairings, poses, found, least)

    def candidates(self, pictures: np.ndarray, edit: Edit) -> Candidates:
        pairings = _pairings(edit)
        found = np.full((len(pictures), edit.candidates, SLOT_FIELDS), -1, np.int32)
        found[..., SCORE] = edit.min_cosine * SCALE**2
        for lookup, numbers in zip(edit.lookups, pairings.numbers):
            self._compare(pictures, lookup, numbers, pairings.poses, found)
        best_first = np.argsort(-found[..., SCORE], axis=1, kind="stable")
        found = np.take_along_axis(found, best_first[..., None], axis=1)
        images, slots = np.nonzero(found[..., TEST] >= 0)
        _, tests, chosen = np.ascontiguousarray(found[images, slots].T)
        return Candidates(images.copy(), tests, pairings.corpus_is_part[chosen], pairings.warps[chosen])
