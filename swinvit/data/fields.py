"""Which of a sample's fields are its image, its label and its caption.

A field is a member of a tar, known by all that follows the first dot of its name; a key of the sample's .json; or a
column of a parquet file.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from swinvit.data.dataset import MAX_CLASSES

NONE = "none"  # as a field's name: read no label, or no caption
_LABEL = re.compile(r"(.*[._])?(cls|class(es)?|labels?|category|target|synset)(_?(name|id|index))?", re.IGNORECASE)
_CAPTION = re.compile(r"(.*[._])?(txt|text|captions?|description)", re.IGNORECASE)
Label = int | str


@dataclass(frozen=True)
class Fields:
    """The fields that the user has named. The others are found by their names."""

    image: str | None = None
    label: str | None = None
    caption: str | None = None
    usual_names_only: bool = False  # as an index of version 1 was scanned

    def key(self) -> list[str | None]:
        """Returns what names saved work. With only a label, it is the key that earlier versions used."""
        if self.image or self.caption:
            return [self.label, self.image, self.caption]
        return [self.label]


def option_for(kind: str) -> str:
    in_a_task = "" if kind == "caption" else f", and in a task PATH,{kind}:FIELD"
    return f"--{kind}-field (in a recipe data.{kind}_field{in_a_task})"


def like_labels(names: Sequence[str]) -> list[str]:
    return list(filter(_LABEL.fullmatch, names))


def like_captions(names: Sequence[str]) -> list[str]:
    return list(filter(_CAPTION.fullmatch, names))


def labels_in_text(text: str) -> list[Label]:
    """Reads a member's text: numbers with spaces between them, a JSON list, or one name a line."""
    text = text.strip()
    if text.isdecimal() and int(text) < MAX_CLASSES:  # nearly always, and worth a tenth of indexing's time
        return [int(text)]
    if text.startswith("["):
        return labels_in(json.loads(text))
    if re.fullmatch(r"[-+\d\s.]*", text):
        return labels_in([int(word) for word in text.split() or [text]])
    return labels_in([line.strip() for line in text.splitlines() if line.strip()])


def labels_in(value: Any) -> list[Label]:
    """Reads a JSON value, which is a label, a list of them, or null. Raises ValueError for anything else."""
    if value is None:
        return []
    labels = value if isinstance(value, list) else [value]
    for label in labels:
        if not (isinstance(label, str) or (type(label) is int and -1 <= label < MAX_CLASSES)):
            raise ValueError(f"labels are names, or whole numbers from -1 up, not {label!r}")
    if len(labels) > 2 and set(labels) <= {0, 1}:
        raise ValueError(f"{labels} marks every class with 0 or 1; list the numbers of the classes that apply")
    return list(dict.fromkeys(labels))
