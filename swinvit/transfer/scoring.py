"""From predictions to figures, on the full test set and on the part of it that pretraining never saw."""

from pathlib import Path
from typing import Any

import numpy as np

from swinvit.console import warn
from swinvit.data.classes import are_synsets, read_classes
from swinvit.data.contents import contents_of
from swinvit.data.corpus import Split
from swinvit.data.dataset import Dataset
from swinvit.data.exclusions import SUMMARY_VERSION
from swinvit.data.reader import Reader
from swinvit.data.sources import is_packed, open_dataset
from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.models.card import Card
from swinvit.models.weights import load_model
from swinvit.train.building import head_classes
from swinvit.train.inference import Runner, accuracy, hits
from swinvit.train.ranks import join
from swinvit.transfer.tasks import parse, real_labels


def _left_out_the_same(origin: dict[str, Any], summary: dict[str, Any]) -> bool:
    """Whether the weights were trained without just those samples that this scan has found."""
    left_out = origin.get("exclusion_digest")
    return left_out is not None and left_out == summary.get("exclusion_digest") and not origin["other_data"]


def _leaked_rows(dataset: Dataset, origin: dict[str, Any], leaks: Path) -> list[int]:
    path = leaks / "summary.json" if leaks.is_dir() else leaks.with_name("summary.json")
    summary = read_json(path, SUMMARY_VERSION)
    for fact in ("data_fingerprint", "data_contents"):
        if len({origin.get(fact), summary.get(fact)} - {None}) > 1 and not origin["other_data"]:
            raise UserError(
                f"{path} is about other images, in {summary['data']}, than the weights were trained on, in "
                f"{origin['data']}. Run dedup on those."
            )
    if summary["version"] < SUMMARY_VERSION:
        warn(f"{path} is from an earlier version, which missed copies of plain images. Run `swinvit dedup` again.")
    for found in summary["test_sets"]:
        is_same = found["fingerprint"] == dataset.fingerprint and found["whole"]
        if is_same and ("contents" not in found or found["contents"] == contents_of(dataset)):
            return [] if _left_out_the_same(origin, summary) else found["leaked_rows"]
    raise UserError(f"{path} does not cover {dataset.name} as it is now. Run `swinvit dedup` with it under --against.")


def clean_rows(test: Split, origin: dict[str, Any], leaks: Path | None) -> np.ndarray | None:
    """Marks the test images that have no copy in the pretraining data. None where nobody has looked at these images."""
    dataset = test.reader.dataset
    for guarded in origin.get("clean_against", []):
        is_same = guarded["fingerprint"] == dataset.fingerprint and guarded["whole"]
        if is_same and guarded.get("contents") == contents_of(dataset):
            return np.ones(len(test), bool)
    return None if leaks is None else ~np.isin(test.rows, _leaked_rows(dataset, origin, leaks))


def _figures(top: np.ndarray, labels: np.ndarray, real: np.ndarray | None) -> dict[str, Any]:
    if not len(top):
        return {"n": 0}
    right, counts = hits(top, labels)[:, 0], np.bincount(labels[:, 0])
    figures = accuracy(top, labels)
    figures["mean_per_class"] = float((np.bincount(labels[:, 0], right)[counts > 0] / counts[counts > 0]).mean())
    if real is not None and (judged := real[:, 0] >= 0).any():
        figures |= {"real_n": int(judged.sum()), "real_top1": float(hits(top, real)[judged, 0].mean())}
    return figures


def score(
    top: np.ndarray, test: Split, classes: list[str], real_file: Path | None, clean: np.ndarray | None
) -> dict[str, Any]:
    real = None
    if real_file:
        if len(classes) != 1000 or (are_synsets(classes) and classes != sorted(classes)):
            raise UserError(
                f"{real_file} needs ImageNet's 1,000 classes in their usual order. Move it away to go without."
            )
        real = real_labels(real_file, test.reader.dataset, test.rows)
    figures = _figures(top, test.labels, real)
    if clean is not None:
        figures["clean"] = _figures(top[clean], test.labels[clean], None if real is None else real[clean])
    return figures


def _classes_of(card: Card, listed: Path | None, named_by_data: list[str] | None) -> list[str]:
    count = card.config.num_classes
    if not count:
        raise UserError("These weights have no classifier. Use `swinvit transfer`.")
    classes = read_classes(listed) if listed else head_classes(card)
    if classes is None and named_by_data and len(named_by_data) == count and are_synsets(named_by_data):
        classes = named_by_data
    if classes and len(classes) != count:
        raise UserError(f"{listed} lists {len(classes)} classes, and the weights have {count}. Give their own list.")
    return classes or [str(label) for label in range(count)]


def evaluate(
    weights: str,
    data: str,
    classes: Path | None = None,
    real: Path | None = None,
    leaks: Path | None = None,
    ema: bool = False,
) -> dict[str, Any]:
    """Every image once, in fp32, prepared as the weights say."""
    ranks = join()
    layout = ranks.on_leader(lambda: parse(data)[1])
    address = data if is_packed(Path(data)) else layout.test or layout.train or data
    reader = Reader(ranks.leader_first(lambda: open_dataset(address, "val", check=ranks.leads)))
    model = load_model(weights, ema).to(ranks.device)
    names = _classes_of(model.card, classes, reader.dataset.classes)
    test = Split.of(reader, names, weights)
    clean = ranks.on_leader(lambda: clean_rows(test, model.card.origin, leaks))
    runner = Runner(model.card.preprocessing, ranks)
    top = runner.top_classes(model, test)
    return score(top, test, names, real or layout.real, clean) | {
        "data": reader.dataset.name,
        "weights": model.card.origin["weights"],
        "precision": runner.precision,
    }
