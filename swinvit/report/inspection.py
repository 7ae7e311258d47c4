"""`swinvit inspect`, and the same figures in TensorBoard during training."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

from swinvit.data.corpus import Corpus
from swinvit.data.images.decode import decodes
from swinvit.data.loading.loader import load_rows
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model
from swinvit.models.insides import Insides
from swinvit.outputs import Format, Output
from swinvit.parallel.ranks import join
from swinvit.report import analysis, figures
from swinvit.report.html import data_url, has_title, pictures_in, png, write_page

PAGE, NUMBERS, TITLE = "index.html", "inspection.json", "Inside the model"
MAX_ROLLOUTS = 32
IMAGES_AT_ONCE = 8
IMAGES_IN_TRAINING = 8
CAPTIONS = {
    "filters": "A trained embedding's components look like basis functions for the structure within a patch.",
    "positions": "Each tile compares one patch's embedding with all others. Look for rows and columns.",
    "attention-distance": "How far from a query its attention falls, on average. Class token and padding are left out.",
    "rollout": "Attention multiplied through all layers, from the output back to the patches.",
    "windows": "A window that the edge cuts continues on the opposite side. Its parts are masked from one another.",
    "bias": "The middle of a tile is the query's own place.",
}


@dataclass
class Inspection:
    figures: dict[str, Figure] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)


def _add_weights(inspection: Inspection, insides: Insides) -> None:
    """What the weights show by themselves."""
    components, shares = analysis.filter_components(insides.filters)
    inspection.figures["filters"] = figures.filters(components)
    inspection.numbers["filter_variance"] = shares.tolist()
    if insides.positions is not None:
        similarity = analysis.position_similarity(insides.positions)
        inspection.figures["positions"] = figures.positions(similarity)
        inspection.numbers["position_similarity"] = similarity.tolist()
    for stage, table in enumerate(insides.bias_tables, 1):
        inspection.figures[f"bias-stage{stage}"] = figures.position_bias(table.detach().cpu(), stage)
        inspection.numbers.setdefault("relative_position_bias", []).append(table.tolist())
    if insides.shifted:
        inspection.figures["windows"] = figures.shifted_windows(insides.shifted)


def _add_attention(inspection: Inspection, model: Encoder, insides: Insides, reader: Reader, rows: np.ndarray) -> None:
    inputs, device = model.card.preprocessing, next(model.parameters()).device
    sums, pictures = [], []
    rollouts: list[torch.Tensor] = []
    for images in load_rows(reader, rows, inputs, IMAGES_AT_ONCE, 0, device):
        attended = analysis.attention_of(model, insides, images)
        sums.append([heads * len(images) for heads in attended.distances])
        if attended.rollout is not None and sum(map(len, rollouts)) < MAX_ROLLOUTS:
            rollouts.append(attended.rollout)
            pictures.append(images.permute(0, 2, 3, 1).cpu().numpy() * inputs.std + inputs.mean)
    distances = [torch.stack(of_layer).sum(0) / len(rows) for of_layer in zip(*sums)]
    inspection.figures["attention-distance"] = figures.distances(distances)
    inspection.numbers["attention_distance_px"] = [heads.tolist() for heads in distances]
    if rollouts:
        inspection.figures["rollout"] = figures.rollout(np.concatenate(pictures), torch.cat(rollouts))
        inspection.numbers["rollout"] = torch.cat(rollouts).tolist()


def inspect_model(model: Encoder, reader: Reader, rows: np.ndarray) -> Inspection:
    insides = model.insides(model.card.preprocessing.size)
    if insides is None:
        raise UserError("`inspect` draws the insides of ViT and Swin, and these weights are of another model.")
    inspection = Inspection(numbers={"images": len(rows)})
    _add_weights(inspection, insides)
    _add_attention(inspection, model, insides, reader, rows)
    return inspection


def _recognise(folder: Path) -> list[str]:
    if not has_title(folder / PAGE, TITLE):
        return []
    has_numbers = (folder / NUMBERS).exists() and "filter_variance" in read_json(folder / NUMBERS)
    return [PAGE, *pictures_in(folder / PAGE, folder.glob("*.png")), *([NUMBERS] if has_numbers else [])]


_PICTURES = (*(f"{name}.png" for name in CAPTIONS if name != "bias"), "bias-stage[0-9].png")
INSPECTION = Format("inspection", (PAGE, NUMBERS, *_PICTURES), recognise=_recognise)


def inspect_weights(weights: str, images: str, out: Path, count: int, ema: bool, code: str | None = None) -> Path:
    output = Output(out, INSPECTION)
    model = load_model(weights, ema, code).to(join().device)
    reader = Reader(open_dataset(images, "val"))
    rows = np.unique(np.linspace(0, len(reader.dataset) - 1, count).astype(int))
    inspection = inspect_model(model, reader, rows)
    with output.replacing() as new:
        shown = []
        for name, figure in inspection.figures.items():
            (new / f"{name}.png").write_bytes(picture := png(figure))
            shown.append((CAPTIONS[name.partition("-stage")[0]], data_url(picture)))
        write_json(new / NUMBERS, {"version": 1, **inspection.numbers})
        facts = {"weights": weights, "data": reader.dataset.name, "count": len(rows)}
        write_page(new / PAGE, "inspection.html", title=TITLE, figures=shown, **facts)
    return out / PAGE


def log_figures(model: Encoder, corpus: Corpus, board: SummaryWriter | None, step: int) -> None:
    reader, rows = corpus.samples_to_show()
    if corpus.validation:
        reader, rows = corpus.validation[0].reader, corpus.validation[0].rows
    rows = rows[:: max(1, len(rows) // IMAGES_IN_TRAINING)][:IMAGES_IN_TRAINING]
    decodable = rows[[decodes(data) for data in reader.read(rows)]]
    inspection = inspect_model(model, reader, decodable)
    if board:
        for name, figure in inspection.figures.items():
            board.add_figure(f"inspect/{name}", figure, step, close=False)
