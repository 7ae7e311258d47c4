"""One transfer result, as tables, logs and model cards show it. Imports no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from swinvit.runs.due import setting_of
from swinvit.runs.provenance import Origin

METRIC_NAMES = {"top1": "top-1", "mean_per_class": "mean per class", "map": "mAP", "real_top1": "ReaL top-1", "": ""}


class Line(NamedTuple):
    """What results must have in common to stand in one row."""

    protocol: str
    setting: str
    task: str
    metric: str = ""

    @property
    def method(self) -> str:
        return f"{self.protocol} {self.setting}".strip()

    @property
    def metric_name(self) -> str:
        return METRIC_NAMES.get(self.metric, self.metric)


class Score(NamedTuple):
    n: int  # test images
    mean: float
    std: float | None

    @classmethod
    def of(cls, figures: dict[str, Any]) -> "Score":
        return cls(figures["n"], figures["mean"], figures["std"] or None)

    def percent(self, plus_minus: str = " ± ") -> str:
        mean = f"{100 * self.mean:.2f}"
        return mean if self.std is None else f"{mean}{plus_minus}{100 * self.std:.2f}"


class SplitUsed(NamedTuple):
    data: str
    fingerprint: str
    n: int


@dataclass(frozen=True)
class Result:
    line: Line
    score: Score
    clean: Score | None = None  # on the test images that have no copy in the pretraining data, if that was checked
    size: int | None = None  # of the model's input
    seeds: int = 1
    lr: float | list[float] | None = None
    splits: dict[str, SplitUsed] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    file: str = ""
    written: int = 0

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Result":
        """From an entry of results.json, to which a reader may have added its `origin`, `file` and `written`."""
        return cls(
            Line(entry["protocol"], setting_of(entry), entry["task"], entry["metric"]),
            Score.of(entry),
            clean=Score.of(entry["clean"]) if entry["clean"] else None,
            size=entry.get("preprocessing", {}).get("size") or entry.get("recipe", {}).get("data.image_size"),
            seeds=len(entry["seeds"]),
            lr=entry.get("lr"),
            splits={name: SplitUsed(**split) for name, split in entry["splits"].items()},
            **{name: entry[name] for name in ("origin", "file", "written") if name in entry},
        )
