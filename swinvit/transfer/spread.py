"""A figure's mean and standard deviation over seeds."""

import statistics
from typing import Any


def deviation(values: list[float]) -> float | None:
    """None where the seeds have changed nothing, since a spread of 0 would pass for a measurement."""
    return statistics.stdev(values) if len(set(values)) > 1 else None


def spread(seeds: list[dict[str, Any]], metric: str, count: str = "n") -> dict[str, Any]:
    values = [figures[metric] for figures in seeds]
    return {
        "n": seeds[0][count],
        "mean": statistics.fmean(values),
        "std": deviation(values),
    }
