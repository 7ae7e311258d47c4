"""From predictions to figures, on the full test set and on the part of it that pretraining never saw."""

from pathlib import Path
from typing import Any

import numpy as np

from swinvit.console import warn
from swinvit.data.classes import are_synsets
from swinvit.data.dataset import Dataset
from swinvit.data.sampling.exclusions import SUMMARY_VERSION
from swinvit.data.sampling.splits import Split
from swinvit.data.shards.contents import contents_of
from swinvit.errors import UserError
from swinvit.files import digest, read_json
from swinvit.parallel.inference import Predictions
from swinvit.runs.provenance import Origin
from swinvit.transfer.metrics import figures_of
from swinvit.transfer.tasks import real_labels


def _left_out_the_same(origin: Origin, summary: dict[str, Any]) -> bool:
    """Whether the weights were trained without just those samples that this scan has found."""
    left_out = origin.exclusion_digest
    return left_out is not None and left_out == summary.get("exclusion_digest") and not origin.other_data


def _leaked_rows(dataset: Dataset, origin: Origin, leaks: Path) -> list[int]:
    path = leaks / "summary.json" if leaks.is_dir() else leaks.with_name("summary.json")
    summary = read_json(path, SUMMARY_VERSION)
    if summary["version"] > 1 and summary.pop("seal", None) != digest(summary):
        raise UserError(f"{path} has been edited, so it proves nothing. Run `swinvit dedup` again.")
    for fact in ("data_fingerprint", "data_contents"):
        if len({getattr(origin, fact), summary.get(fact)} - {None}) > 1 and not origin.other_data:
            raise UserError(
                f"{path} is about other images, in {summary['data']}, than the weights were trained on, in "
                f"{origin.data}. Run dedup on those."
            )
    if summary["version"] < SUMMARY_VERSION:
        warn(f"{path} is from an earlier version, which missed copies of plain images. Run `swinvit dedup` again.")
    for found in summary["test_sets"]:
        is_same = found["fingerprint"] == dataset.fingerprint and found["whole"]
        if is_same and ("contents" not in found or found["contents"] == contents_of(dataset)):
            return [] if _left_out_the_same(origin, summary) else found["leaked_rows"]
    raise UserError(f"{path} does not cover {dataset.name} as it is now. Run `swinvit dedup` with it under --against.")


def clean_rows(test: Split, origin: Origin, leaks: Path | None) -> np.ndarray | None:
    """Marks the test images that have no copy in the pretraining data. None where nobody has looked at these images."""
    dataset = test.reader.dataset
    for guarded in origin.clean_against:
        is_same = guarded.fingerprint == dataset.fingerprint and guarded.whole
        if is_same and guarded.contents == contents_of(dataset):
            return np.ones(len(test), bool)
    return None if leaks is None else ~np.isin(test.rows, _leaked_rows(dataset, origin, leaks))


def score(
    predictions: Predictions, test: Split, classes: list[str], real_file: Path | None, clean: np.ndarray | None
) -> dict[str, Any]:
    real = None
    if real_file:
        if len(classes) != 1000 or (are_synsets(classes) and classes != sorted(classes)):
            raise UserError(
                f"{real_file} needs ImageNet's 1,000 classes in their usual order. Move it away to go without."
            )
        real = real_labels(real_file, test.reader.dataset, test.rows)
    figures = figures_of(predictions, test.labels, real)
    if clean is not None:
        clean_real = None if real is None else real[clean]
        figures["clean"] = figures_of(predictions.take(clean), test.labels[clean], clean_real)
    return figures
