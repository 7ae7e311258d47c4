"""`swinvit predict`: the likeliest classes of each image, as a CSV file."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from swinvit.errors import UserError
from swinvit.files import write_csv
from swinvit.labelling.images import Done, Place, Request, run_over_images
from swinvit.models.adapt import names_of_head


def predict(request: Request, out: Path, top: int, class_list: Path | None, sigmoid: bool) -> dict[str, object]:
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name the CSV file to write.")
    place = Place.of(out.parent, "predictions", [out.name], f"{out.stem}-unreadable.csv")
    model = request.open_model()
    classes = names_of_head(model.card, class_list, model.card.classes)

    def likeliest(images: Tensor) -> Tensor:
        logits = model(images)
        best = logits.topk(min(top, len(classes))).indices
        probabilities = logits.sigmoid() if sigmoid else logits.softmax(1)
        return torch.stack([best.float(), probabilities.gather(1, best)], dim=2)  # [B, top, 2]

    def rows_of(done: Done) -> Iterator[tuple[str, str, str]]:
        yield "key", "class", "probability"
        for key, best in zip(
            done.readable_keys(), chain.from_iterable(chunk.tolist() for chunk in done.chunks.values())
        ):
            for label, probability in best:
                yield key, classes[int(label)], f"{probability:.6f}"

    def write(done: Done, folder: Path) -> None:
        write_csv(folder / out.name, rows_of(done))

    return run_over_images(request, model, place, likeliest, ("predict", top, sigmoid), write) | {"out": str(out)}
