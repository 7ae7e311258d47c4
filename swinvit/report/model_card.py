"""The README of an export, in the Hugging Face Hub's format. It names data and weights without their paths."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from swinvit.files import read_records
from swinvit.models.card import Card
from swinvit.report.gathering import results_by_weights
from swinvit.report.summaries import with_summaries
from swinvit.runs.folder import RunFolder
from swinvit.runs.provenance import Origin
from swinvit.runs.results import Result


def _as_text(value: object) -> str:
    """So that Markdown reads no markup in it."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(value).split()))


def _without_folders(addresses: str) -> str:
    return re.sub(r"[^\s,=\[]*/(?=[^\s,/])", "", addresses)


_TEMPLATES = Environment(loader=PackageLoader("swinvit.report"), undefined=StrictUndefined, trim_blocks=True)
_TEMPLATES.filters |= {"text": _as_text, "without_folders": _without_folders}


def _results_of(run: Path, origin: Origin) -> list[Result]:
    """Those in the run's folder that are of exactly these weights."""
    entries = [entry for entries in results_by_weights(run).values() for entry in entries]
    own = [entry for entry in entries if entry["origin"].checksum == origin.checksum]
    results = sorted(map(Result.of, with_summaries(own)), key=lambda result: result.written)
    return list({result.line: result for result in results}.values())


def _validation_top1(run: Path, origin: Origin) -> float | None:
    name = "val_ema_top1" if origin.ema else "val_top1"
    records = read_records(RunFolder(run).metrics)
    return next((record[name] for record in records if record["step"] == origin.step and name in record), None)


def _short_name(weights: str) -> str:
    return weights if weights.startswith("hf:") else Path(weights.partition("/checkpoints/")[0]).name


def model_card(card: Card, library: str, name: str) -> str:
    origin = card.origin
    checkpoint = Path(origin.weights or "")
    run = checkpoint.parent.parent if checkpoint.parent.name == "checkpoints" else None
    published = [each for each in (origin.weights or "", *origin.learned_from) if each.startswith("hf:")]
    text = _TEMPLATES.get_template("model_card.md").render(
        name=name,
        library=library,
        card=card,
        origin=origin,
        inputs=card.preprocessing,
        base_models=[each.removeprefix("hf:") for each in published],
        sources=list(map(_short_name, origin.learned_from)),
        top1=_validation_top1(run, origin) if run else None,
        results=_results_of(run, origin) if run else [],
    )
    return text + "\n"
