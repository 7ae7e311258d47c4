"""Random numbers that are a pure function of (seed, purpose, step, position), on any layout and any NumPy."""

import numpy as np
import xxhash
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2**64 over the golden ratio


def key(seed: int, purpose: str, step: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}/{purpose}/{step}".encode())


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser (Steele et al., 2014). It is a bijection, so distinct inputs never tie."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def hashes(stream: int, counters: ArrayLike) -> np.ndarray:
    return _mix(np.asarray(counters).astype(np.uint64) * _GOLDEN + np.uint64(stream))


def uniform(stream: int, positions: ArrayLike, count: int) -> np.ndarray:
    """Returns [positions, count] in [0, 1). A position's numbers do not depend on which others are asked for."""
    increments = np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN
    bits = _mix(hashes(stream, positions)[:, None] + increments)
    return (bits >> np.uint64(11)) * 2.0**-53  # a float64 holds the top 53 of the 64 bits exactly


def permutation(stream: int, size: int) -> np.ndarray:
    return np.argsort(hashes(stream, np.arange(size)))
