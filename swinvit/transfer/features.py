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
        self.model = model
        self.runner = runner
        self.folder = folder

    def _folder_for(self, split: Split) -> Path:
        """Returns a folder that is named by all that the features depend on."""
        method = (VERSION, self.model.card.digest(), self.runner.inputs.to_json(), self.runner.precision)
        data = self.runner.ranks.on_leader(lambda: version_of(split.reader.dataset))
        return self.folder / digest(method, data)

    def of(self, split: Split) -> Tensor:
        """Returns [rows, features]. Only rows that no earlier call has seen go through the model."""
        ranks = self.runner.ranks
        folder = self._folder_for(split)
        if ranks.leads:
            for partial, _ in abandoned_partials(folder.glob(".*.partial")):
                remove(partial)

        values = np.empty((len(split), self.model.feature_dim), np.float32)
        is_missing = np.ones(len(split), bool)
        for path in ranks.on_leader(lambda: sorted(folder.glob("*.npz"))):
            with np.load(path, allow_pickle=False) as stored:
                _, in_split, in_file = np.intersect1d(split.rows, stored["rows"], return_indices=True)
                if len(in_split):
                    values[in_split] = stored["features"][in_file]
                    is_missing[in_split] = False

        rows = split.rows[is_missing]
        if len(rows):
            values[is_missing] = self.runner.apply(self.model.features, split.reader, rows)
            if not np.isfinite(values).all():
                raise UserError("The model's features are not finite. Use an earlier checkpoint.")
            if ranks.leads:
                with atomic(folder / f"{digest(rows.tobytes())}.npz") as partial, partial.open("wb") as file:
                    np.savez(file, rows=rows, features=values[is_missing])
        return torch.from_numpy(values).to(ranks.device)
