"""A figure's mean and standard deviation over seeds."""

import statistics
from typing import Any


def spread(seeds: list[dict[str, Any]], metric: str, count: str = "n") -> dict[str, Any]:
    values = [figures[metric] for figures in seeds]
    return {
        "n": seeds[0][count],
        "mean": statistics.fmean(values),
        "std": statistics.stdev(values) if len(values) > 1 else None,
    }
