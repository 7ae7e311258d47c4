"""A model's features for a task's images, extracted once and kept on disk."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from swinvit.data.sampling.splits import Split
from swinvit.data.shards.contents import version_of
from swinvit.errors import UserError
from swinvit.files import digest
from swinvit.models.encoder import Encoder
from swinvit.parallel.inference import Runner
from swinvit.partials import abandoned_partials, atomic, remove

VERSION = 1


class Features:
    def __init__(self, model: Encoder, runner: Runner, folder: Path) -> None:
        self.model, self.runner, self.folder = model, runner, folder

    def of(self, split: Split) -> Tensor:
        """[rows, features]. Only rows that no earlier call has seen go through the model."""
        reader, ranks = split.reader, self.runner.ranks
        method = VERSION, self.model.card.digest(), self.runner.inputs.to_json(), self.runner.precision
        folder = self.folder / digest(method, ranks.on_leader(lambda: version_of(reader.dataset)))
        if ranks.leads:
            for partial, _ in abandoned_partials(folder.glob(".*.partial")):
                remove(partial)
        values, known = np.empty((len(split), self.model.feature_dim), np.float32), np.zeros(len(split), bool)
        for path in ranks.on_leader(lambda: sorted(folder.glob("*.npz"))):
            with np.load(path, allow_pickle=False) as stored:
                _, here, there = np.intersect1d(split.rows, stored["rows"], return_indices=True)
                if len(here):
                    values[here], known[here] = stored["features"][there], True
        if len(rows := split.rows[~known]):
            values[~known] = self.runner.apply(self.model.features, reader, rows)
            if not np.isfinite(values).all():
                raise UserError("The model's features are not finite. Use an earlier checkpoint.")
            if ranks.leads:
                with atomic(folder / f"{digest(rows.tobytes())}.npz") as partial, partial.open("wb") as file:
                    np.savez(file, rows=rows, features=values[~known])
        return torch.from_numpy(values).to(ranks.device)
