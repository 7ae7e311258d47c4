"""From predictions to figures, on the full test set and on the part of it that pretraining never saw."""

import re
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

IMAGENET_CLASSES = 1000
LAST_UNSEALED_VERSION = 1  # of dedup's summary


def _left_out_the_same(origin: Origin, summary: dict[str, Any]) -> bool:
    """Returns whether the weights were trained without just those samples that this scan has found."""
    left_out = origin.exclusion_digest
    return left_out is not None and left_out == summary.get("exclusion_digest") and not origin.other_data


def _is_about_other_images(summary: dict[str, Any], origin: Origin) -> bool:
    """A fact that either side lacks proves no difference."""
    facts = {"data_fingerprint": origin.data_fingerprint, "data_contents": origin.data_contents}
    for fact, trained_on in facts.items():
        scanned = summary.get(fact)
        if trained_on is not None and scanned is not None and trained_on != scanned:
            return True
    return False


def _leaked_rows(dataset: Dataset, origin: Origin, leaks: Path) -> list[int]:
    path = leaks / "summary.json" if leaks.is_dir() else leaks.with_name("summary.json")
    summary = read_json(path, SUMMARY_VERSION)
    if summary["version"] > LAST_UNSEALED_VERSION:
        seal = summary.pop("seal", None)  # a digest of all the rest
        if seal != digest(summary):
            raise UserError(f"{path} has been edited, so it proves nothing. Run `swinvit dedup` again.")
    if _is_about_other_images(summary, origin) and not origin.other_data:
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
    if leaks is None:
        return None
    return ~np.isin(test.rows, _leaked_rows(dataset, origin, leaks))


def _real_labels(path: Path, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Returns ReaL's labels (Beyer et al., 2020) for each row, padded with -1. They are listed in file-name order."""
    listed = read_json(path)
    labels = []
    for row in rows.tolist():
        match = re.search(r"val_(\d{8})", dataset.keys[row])
        if not match or not 1 <= int(match[1]) <= len(listed):
            raise UserError(
                f"{path} goes by ImageNet's file names, and {dataset.keys[row]} is not one. Keep those names."
            )
        labels.append(listed[int(match[1]) - 1])
    width = max(1, *map(len, labels))
    return np.array([own + [-1] * (width - len(own)) for own in labels])


def score(
    predictions: Predictions, test: Split, classes: list[str], real_file: Path | None, clean: np.ndarray | None
) -> dict[str, Any]:
    real = None
    if real_file:
        if len(classes) != IMAGENET_CLASSES or (are_synsets(classes) and classes != sorted(classes)):
            raise UserError(
                f"{real_file} needs ImageNet's 1,000 classes in their usual order. Move it away to go without."
            )
        real = _real_labels(real_file, test.reader.dataset, test.rows)
    figures = figures_of(predictions, test.labels, real)
    if clean is not None:
        clean_real = None if real is None else real[clean]
        figures["clean"] = figures_of(predictions.take(clean), test.labels[clean], clean_real)
    return figures
