"""Hugging Face's parquet files, each rewritten as a tar. A row cannot be read without its whole group of rows."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swinvit.console import say
from swinvit.data.classes import sort_classes
from swinvit.data.fields import NONE, Fields, Label, labels_in, like_captions, like_labels, option_for
from swinvit.data.shards.writer import Sample, write_shard
from swinvit.errors import UserError
from swinvit.files import write_text

if TYPE_CHECKING:
    from pyarrow import DataType, Schema
    from pyarrow.parquet import ParquetFile

ROWS_AT_ONCE = 256


def is_parquet(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return file.read(4) == b"PAR1"


def _declared_classes(schema: "Schema") -> dict[str, list[str]]:
    """Returns names by column. The `datasets` library keeps those of a ClassLabel, or a list of them, as metadata."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    found = {}
    for column, feature in stored.get("info", {}).get("features", {}).items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, dict) and isinstance(inner.get("names"), list):
            found[column] = list(map(str, inner["names"]))
    return found


def _image_columns(schema: "Schema") -> list[str]:
    from pyarrow import types

    def is_image(kind: "DataType") -> bool:
        if types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return bool(types.is_binary(kind) or types.is_large_binary(kind))

    return [column.name for column in schema if is_image(column.type)]


def _choose(kind: str, wanted: str | None, fitting: list[str], schema: "Schema", shown: str) -> str | None:
    if wanted == NONE:
        return None
    if wanted and wanted not in schema.names:
        raise UserError(f"{shown} has no column {wanted}, only {', '.join(schema.names)}.")
    if wanted:
        return wanted
    if kind in fitting:
        return kind
    if len(fitting) > 1:
        raise UserError(
            f"Each of the columns {', '.join(fitting)} of {shown} could be the {kind}. Name one with "
            f"{option_for(kind)}."
        )
    return fitting[0] if fitting else None


class _Table:
    def __init__(self, file: "ParquetFile", wanted: Fields, shown: str) -> None:
        schema = file.schema_arrow
        declared = _declared_classes(schema)
        self.file = file
        self.image = _choose("image", wanted.image, _image_columns(schema), schema, shown)
        if self.image is None:
            raise UserError(f"None of the columns of {shown} holds images: {', '.join(schema.names)}.")
        self.label = _choose("label", wanted.label, list(declared) or like_labels(schema.names), schema, shown)
        self.caption = _choose("caption", wanted.caption, like_captions(schema.names), schema, shown)
        self.columns = [name for name in (self.image, self.label, self.caption) if name]
        self.classes = declared.get(self.label or "") or self._names_in_use()
        self.numbers = {name: number for number, name in enumerate(self.classes)}

    def label_column(self) -> list[object]:
        return list(self.file.read([self.label]).column(0).to_pylist()) if self.label else []

    def _names_in_use(self) -> list[str]:
        labels = (label for value in self.label_column() for label in labels_in(value))
        return sort_classes(label for label in labels if isinstance(label, str))

    def _number(self, label: Label) -> int:
        return self.numbers[label] if isinstance(label, str) else label

    def _sample(self, number: int, row: dict[str, Any]) -> Sample:
        image = row[self.image or ""]
        name = ""
        if isinstance(image, dict):
            name = os.path.basename(image.get("path") or "")
            image = image["bytes"]
        if not isinstance(image, bytes):
            raise ValueError(f"row {number} holds no image, or only its path")
        labels = list(map(self._number, labels_in(row.get(self.label or ""))))
        caption = row.get(self.caption or "") or ""
        if isinstance(caption, list):
            caption = caption[0]
        stem = os.path.splitext(name)[0].replace(".", "_")
        key = f"{number}/{stem}" if stem else str(number)  # two rows may have the same file name
        return Sample(key, image, labels, str(caption).strip())

    def samples(self) -> Iterator[Sample]:
        batches = self.file.iter_batches(ROWS_AT_ONCE, columns=self.columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        return (self._sample(number, row) for number, row in enumerate(rows))

    def left_out(self) -> list[str]:
        from pyarrow import types

        schema = self.file.schema_arrow
        names = [name for name in schema.names if name not in self.columns]
        if self.caption and types.is_nested(schema.field(self.caption).type):
            names.append(f"{self.caption} after the first")
        return names


def parquet_to_tar(source: Path, tar: Path, wanted: Fields, shown: str, says_what_is_left_out: bool) -> None:
    """The names of the classes go into a classes.txt beside `tar`."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        table = _Table(ParquetFile(source, pre_buffer=False), wanted, shown)
        if says_what_is_left_out and table.left_out():
            say(f"Of {shown}, these columns are not read: {', '.join(table.left_out())}.")
        if table.classes:
            write_text(tar.with_name("classes.txt"), "".join(f"{name}\n" for name in table.classes))
        write_shard(tar, table.samples())
    except ArrowException as error:
        raise UserError(f"Cannot read {shown}: {error}. Download it again.") from None
    except ValueError as error:
        remedy = f"Mend the column, or name another with {option_for('label')}."
        raise UserError(f"Cannot read {shown}: {error}. {remedy}") from None


def has_secret_labels(path: str, wanted: Fields) -> bool:
    """A test split whose labels are not published has -1 in their place."""
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    with suppress(ArrowException, UserError, ValueError):  # reading it in earnest will say what is wrong
        table = _Table(ParquetFile(path), wanted, path)
        return table.label is None or all(label in (-1, None) for label in table.label_column())
    return False
