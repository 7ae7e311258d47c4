"""`swinvit inspect`, and the same figures in TensorBoard during training."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from swinvit.data.corpus import Corpus
from swinvit.data.decode import decodes
from swinvit.data.loader import load_rows
from swinvit.data.reader import Reader
from swinvit.data.sources import open_dataset
from swinvit.errors import UserError
from swinvit.files import read_json, write_json
from swinvit.models.encoder import Encoder
from swinvit.models.swin import Swin
from swinvit.models.vit import ViT
from swinvit.models.weights import load_model
from swinvit.outputs import Format, Output
from swinvit.report import analysis, figures
from swinvit.report.html import data_url, has_title, pictures_in, png, write_page
from swinvit.train.ranks import join

PAGE, NUMBERS, TITLE = "index.html", "inspection.json", "Inside the model"
MAX_ROLLOUTS = 32
IMAGES_IN_TRAINING = 8
CAPTIONS = {
    "filters": "A trained embedding's components look like basis functions for the structure within a patch.",
    "positions": "Each tile compares one patch's embedding with all others. Look for rows and columns.",
    "attention-distance": "How far from a query its attention falls, on average. Class token and padding are left out.",
    "rollout": "Attention multiplied through all layers, from the output back to the patches.",
    "windows": "A window that the edge cuts continues on the opposite side. Its parts are masked from one another.",
    "bias": "The middle of a tile is the query's own place.",
}


def _swin_figures(model: Swin, size: int) -> tuple[dict[str, Figure], dict[str, Any]]:
    blocks, drawn, tables = analysis.swin_windows(model, size), {}, []
    for stage, pixels in enumerate(sorted({pixels for _, _, pixels in blocks}), 1):
        own = torch.stack(
            [layer.relative_position_bias_table.detach().cpu().T for layer, _, p in blocks if p == pixels]
        )
        tables.append(own.unflatten(2, (round(own.shape[2] ** 0.5), -1)))
        drawn[f"bias-stage{stage}"] = figures.position_bias(tables[-1], stage)
    if shifted := [windows for _, windows, _ in blocks if any(windows.shift)]:
        drawn["windows"] = figures.shifted_windows(shifted[0])
    return drawn, {"relative_position_bias": [table.tolist() for table in tables]}


def inspect_model(model: Encoder, reader: Reader, rows: np.ndarray) -> tuple[dict[str, Figure], dict[str, Any]]:
    if not isinstance(model, ViT | Swin):
        raise UserError("`inspect` draws the insides of ViT and Swin, and these weights are another of timm's models.")
    inputs, device = model.card.preprocessing, next(model.parameters()).device
    sums, maps, pictures = list[list[torch.Tensor]](), list[torch.Tensor](), list[np.ndarray]()
    for images in load_rows(reader, rows, inputs, 8, 0, device):
        by_layer, flow = (
            analysis.vit_attention(model, images)
            if isinstance(model, ViT)
            else (analysis.swin_attention(model, images), None)
        )
        sums.append([heads * len(images) for heads in by_layer])
        if flow is not None and sum(map(len, maps)) < MAX_ROLLOUTS:
            maps.append(flow)
            pictures.append(images.permute(0, 2, 3, 1).cpu().numpy() * inputs.std + inputs.mean)
    distances = [torch.stack(layer).sum(0) / len(rows) for layer in zip(*sums)]
    components, shares = analysis.filter_components(model)
    drawn = {"filters": figures.filters(components), "attention-distance": figures.distances(distances)}
    numbers = {
        "images": len(rows),
        "filter_variance": shares.tolist(),
        "attention_distance_px": [d.tolist() for d in distances],
    }
    if isinstance(model, Swin):
        more, values = _swin_figures(model, inputs.size)
        return drawn | more, numbers | values
    if model.config.positions != "none":
        similarity = analysis.position_similarity(model)
        drawn["positions"], numbers["position_similarity"] = figures.positions(similarity), similarity.tolist()
    drawn["rollout"], numbers["rollout"] = (
        figures.rollout(np.concatenate(pictures), torch.cat(maps)),
        torch.cat(maps).tolist(),
    )
    return drawn, numbers


def _recognise(folder: Path) -> list[str]:
    if not has_title(folder / PAGE, TITLE):
        return []
    has_numbers = (folder / NUMBERS).exists() and "filter_variance" in read_json(folder / NUMBERS)
    return [PAGE, *pictures_in(folder / PAGE, folder.glob("*.png")), *([NUMBERS] if has_numbers else [])]


_PICTURES = (*(f"{name}.png" for name in CAPTIONS if name != "bias"), "bias-stage[0-9].png")
INSPECTION = Format("inspection", (PAGE, NUMBERS, *_PICTURES), recognise=_recognise)


def inspect_weights(weights: str, images: str, out: Path, count: int, ema: bool) -> Path:
    output = Output(out, INSPECTION)
    model, reader = load_model(weights, ema).to(join().device), Reader(open_dataset(images, "val"))
    rows = np.unique(np.linspace(0, len(reader.dataset) - 1, count).astype(int))
    drawn, numbers = inspect_model(model, reader, rows)
    with output.replacing() as new:
        shown = []
        for name, figure in drawn.items():
            (new / f"{name}.png").write_bytes(picture := png(figure))
            shown.append((CAPTIONS[name.partition("-stage")[0]], data_url(picture)))
        write_json(new / NUMBERS, {"version": 1, **numbers})
        facts = {"weights": weights, "data": reader.dataset.name, "count": len(rows)}
        write_page(new / PAGE, "inspection.html", title=TITLE, figures=shown, **facts)
    return out / PAGE


def log_figures(model: Encoder, corpus: Corpus, board: Any, step: int) -> None:
    reader, rows = corpus.first_samples()
    if corpus.validation:
        reader, rows = corpus.validation[0].reader, corpus.validation[0].rows
    rows = rows[:: max(1, len(rows) // IMAGES_IN_TRAINING)][:IMAGES_IN_TRAINING]
    for name, figure in inspect_model(model, reader, rows[[decodes(data) for data in reader.read(rows)]])[0].items():
        board.add_figure(f"inspect/{name}", figure, step, close=False)
