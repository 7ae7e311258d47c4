"""What `predict` and `embed` share: the weights, the images and their keys, and the course of the work."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from swinvit.console import warn
from swinvit.data.dataset import Dataset
from swinvit.data.fields import NONE, Fields
from swinvit.data.shards.contents import Contents
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.folders import IMAGE_SUFFIXES, from_files
from swinvit.data.sources.layouts.finding import find_layout
from swinvit.data.sources.lists import LIST_SUFFIXES
from swinvit.data.sources.opening import open_source
from swinvit.data.sources.source import AS_IT_IS
from swinvit.data.sources.understanding import announce
from swinvit.data.split_names import TRAIN
from swinvit.errors import UserError
from swinvit.files import digest, write_csv
from swinvit.labelling.chunks import Chunks
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import load_model, with_value_range
from swinvit.outputs import Format, Output
from swinvit.parallel.inference import Runner
from swinvit.parallel.ranks import join
from swinvit.partials import remove

VERSION = 1  # of the chunks


@dataclass(frozen=True)
class Request:
    weights: str
    data: str
    size: int | None = None
    image_field: str | None = None
    value_range: tuple[float, float] | None = None
    model: str | None = None
    ema: bool = False

    def open_model(self) -> Encoder:
        model = with_value_range(load_model(self.weights, self.ema, self.model), self.value_range)
        if self.size:
            if fault := model.size_fault(self.size):
                raise UserError(f"{fault}. Choose another --size.")
            model.card = replace(model.card, preprocessing=replace(model.card.preprocessing, size=self.size))
        return model.to(join().device)

    def open_images(self) -> Dataset:
        """All of a folder of images, whatever its subfolders are called. Of shards, one split at a time."""
        if self.data.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(self.data):
            return from_files(path := os.path.abspath(self.data), [path], [[]], None)
        is_list = self.data.lower().endswith(LIST_SUFFIXES)  # its labels, which are not needed, might be refused
        fields = Fields(self.image_field, NONE if is_list else None)
        layout = find_layout(self.data, fields)
        is_loose = not any(source.shards or source.index for source in layout.splits.values())
        if is_loose and os.path.isdir(self.data) and not layout.kind.startswith("CIFAR"):
            layout = find_layout(f"{self.data}#{AS_IT_IS}", replace(fields, label=NONE))
        if others := [f"#{name}" for name in layout.splits if name != TRAIN and TRAIN in layout.splits]:
            warn(f"Only the training split of {self.data} is read. For another, add {' or '.join(others)}.")
        return open_source(replace(layout.best_for(TRAIN, self.data), keeps_missing=True), check=join().leads)


def _as_utf8(name: str) -> str:
    """One file name in another encoding would make the whole list unreadable."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


@dataclass(frozen=True)
class Done:
    """The finished work, which is read a chunk at a time."""

    chunks: Chunks
    unreadable: dict[int, str]  # the reason, by row

    def __len__(self) -> int:
        return len(self.chunks.reader.dataset) - len(self.unreadable)

    def _all_keys(self) -> Iterator[str]:
        """A loose file goes by its path from the folder or list that was given."""
        dataset = self.chunks.reader.dataset
        if dataset.files is None:
            return map(_as_utf8, dataset.keys)
        root = dataset.name if os.path.isdir(dataset.name) else os.path.dirname(dataset.name)
        return (_as_utf8(path.removeprefix(f"{root}/")) for path in dataset.files)

    def readable_keys(self) -> Iterator[str]:
        return (key for row, key in enumerate(self._all_keys()) if row not in self.unreadable)

    def list_unreadable(self, path: Path) -> None:
        rows = [
            (key, _as_utf8(self.unreadable[row])) for row, key in enumerate(self._all_keys()) if row in self.unreadable
        ]
        write_csv(path, [("key", "reason"), *rows])


class Place(NamedTuple):
    """Making one refuses any clash."""

    output: Output
    work: Path  # keeps the chunks
    listing: Path  # of the unreadable images

    @classmethod
    def of(cls, folder: Path, kind: str, files: list[str], listing: str) -> "Place":
        work = f".{files[0]}.chunks"
        format = Format(kind, tuple(map(glob.escape, [*files, listing])), (glob.escape(work),))
        return cls(join().leader_first(lambda: Output(folder, format)), folder / work, folder / listing)


def run_over_images(
    request: Request,
    model: Encoder,
    place: Place,
    function: Callable[[Tensor], Tensor],
    method: object,
    write: Callable[[Done, Path], None],
) -> dict[str, object]:
    """`method` names what `function` does, and `write` makes the files in a new folder."""
    ranks = join()
    output, work, listing = place
    dataset = ranks.leader_first(request.open_images)
    announce(dataset, "Images")
    ranks.on_leader(output.reserve)
    reader = Reader(dataset)
    # By the files' stamps, since a checksum would read every image once more.
    data = ranks.on_leader(lambda: digest(dataset.fingerprint, Contents(reader).stamps))
    chunks = Chunks(
        work / digest(VERSION, method, model.card.digest(), data), reader, Runner(model.card.preprocessing, ranks)
    )
    chunks.compute(function)

    def finish() -> dict[str, object]:
        done = Done(chunks, dict(chunks.unreadable()))
        if not len(done):
            raise UserError(f"No image of {dataset.name} can be read. The first is {done.unreadable[0]}.")
        with output.replacing() as new:
            write(done, new)
            if done.unreadable:
                done.list_unreadable(new / listing.name)
                warn(f"{len(done.unreadable):,} images cannot be read, and are left out. {listing} lists them.")
        remove(work)
        return {"images": len(done), "unreadable": len(done.unreadable)}

    return ranks.on_leader(finish)
