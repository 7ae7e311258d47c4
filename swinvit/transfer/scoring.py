"""From predictions to figures, on the full test set and on the part of it that pretraining never saw."""

from pathlib import Path
from typing import Any

import numpy as np

from swinvit.data.classes import are_synsets, read_classes
from swinvit.data.corpus import Split
from swinvit.data.reader import Reader
from swinvit.data.sources import open_dataset
from swinvit.errors import UserError
from swinvit.files import read_json
from swinvit.models.card import Card
from swinvit.models.weights import load_model
from swinvit.train.building import head_classes
from swinvit.train.inference import Runner, accuracy, hits
from swinvit.train.ranks import join
from swinvit.transfer.tasks import parse, real_labels


def clean_rows(test: Split, origin: dict[str, Any], leaks: Path | None) -> np.ndarray | None:
    """Marks the test images that have no copy in the pretraining data. None where nobody has looked."""
    fingerprint = test.reader.dataset.fingerprint
    if any(guarded["fingerprint"] == fingerprint and guarded["whole"] for guarded in origin.get("clean_against", [])):
        return np.ones(len(test), bool)
    if leaks is None:
        return None
    path = leaks / "summary.json" if leaks.is_dir() else leaks.with_name("summary.json")
    summary = read_json(path, 1)
    if origin.get("data_fingerprint") not in (None, summary["data_fingerprint"]) and not origin["other_data"]:
        raise UserError(
            f"{path} is about {summary['data']}, but the weights were trained on {origin['data']}. Run dedup on that."
        )
    for found in summary["test_sets"]:
        if found["fingerprint"] == fingerprint and found["whole"]:
            return ~np.isin(test.rows, found["leaked_rows"])
    raise UserError(f"{path} does not cover {test.reader.dataset.name}. Run `swinvit dedup` with it under --against.")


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
    address = data if (Path(data) / "index").is_dir() else layout.test or layout.train or data
    reader = Reader(ranks.leader_first(lambda: open_dataset(address, "val", check=ranks.leads)))
    model = load_model(weights, ema).to(ranks.device)
    names = _classes_of(model.card, classes, reader.dataset.classes)
    test = Split.of(reader, names, weights)
    clean = clean_rows(test, model.card.origin, leaks)
    runner = Runner(model.card.preprocessing, ranks)
    top = runner.top_classes(model, test)
    return score(top, test, names, real or layout.real, clean) | {
        "data": reader.dataset.name,
        "weights": model.card.origin["weights"],
        "precision": runner.precision,
    }
