"""Lists of `path,label` lines, as editors and spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from swinvit.data.classes import sort_classes
from swinvit.data.dataset import IMAGE_EXTENSIONS, Dataset
from swinvit.data.folders import from_files
from swinvit.errors import UserError
from swinvit.files import read_lines

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADING_ROWS = 3
_IMAGE = rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})"
_ROW = re.compile(rf"""\s*("?)(.*?{_IMAGE})\s*\1\s*(?:([,;\t|]|\s)\s*(.*))?""", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(-1|\d{1,7})([.,]0+)?")  # a spreadsheet may add decimals
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)


def _label_cell(path: Path, number: int, separator: str | None, rest: str | None) -> str:
    if separator == "|":
        return (rest or "").strip(' |"')
    delimiter = separator if separator and separator != " " else "\t"
    cells = [cell.strip() for cell in next(csv.reader([rest or ""], delimiter=delimiter), []) if cell.strip()]
    if len(cells) > 1:
        raise UserError(
            f"{path}, line {number}: more than a path and a label. Keep those two columns, and write several labels "
            "as cat|red."
        )
    return cells[0] if cells else ""


def _image_path(folder: Path, name: str) -> str:
    file = os.path.join(folder, name)
    if "\\" in name and not os.path.exists(file):
        file = file.replace("\\", "/")
    return os.path.normpath(file)


def read_list(path: Path) -> tuple[list[str], list[str]]:
    """Each line's path and its label cell, with a comma, semicolon, tab or space between the two."""
    paths: list[str] = []
    cells: list[str] = []
    headings = 0
    for number, line in read_lines(path):
        if not line.strip(',;\t| "') or (line.startswith("#") and not _ROW.fullmatch(line)):
            continue
        row = _ROW.fullmatch(line.lstrip(",;\t"))
        if not row:
            headings += 1
            if paths or headings > MAX_HEADING_ROWS:
                raise UserError(f"{path}, line {number}: {line[:80]!r} is not an image's path followed by its label.")
            continue
        quote, name, separator, rest = row.groups()
        paths.append(_image_path(path.parent, name.replace('""', '"') if quote else name))
        cells.append(_label_cell(path, number, separator, rest))
        if not cells[-1] and re.search(r"[,;\t]", name) and not os.path.exists(paths[-1]):
            raise UserError(f"{path}, line {number}: the image's path must be the first column, and its label next.")
    if not paths:
        raise UserError(f"{path} lists no image. Write one `path,label` a line.")
    return paths, cells


def _split(cell: str, separator: str) -> list[str]:
    if cell.startswith("[") and cell.endswith("]"):  # as pandas writes a list
        cell, separator = cell[1:-1], ","
    labels = (label.strip(" '\"") for label in re.split(separator, cell))
    return [label for label in labels if label]


def _are_combinations(split_cells: Collection[list[str]]) -> bool:
    """Several labels recur in new combinations. The words of names such as "golden retriever" mostly do not."""
    uses = Counter(label for labels in split_cells for label in set(labels))
    if all(map(_WHOLE_NUMBER.fullmatch, uses)):
        return True
    return len(uses) < len(split_cells) or min(uses.values()) > 1


def _labels_in(path: Path, cells: Collection[str]) -> dict[str, list[str]]:
    """For each distinct cell, its labels."""
    numbers = [cell for cell in cells if _WHOLE_NUMBER.fullmatch(cell)]
    fractions = sorted(cell for cell in set(cells).difference(numbers) if _FRACTION.fullmatch(cell))
    if fractions and len(fractions) + len(numbers) == len(cells):
        raise UserError(
            f"{path} has {fractions[0]} as a label, which is a measurement and not a class. Give each image a class "
            "name or a whole number, or several of them as 3|5."
        )
    if any("|" in cell or cell.startswith("[") for cell in cells):
        return {cell: _split(cell, r"\|") for cell in cells}
    separator = "[,;]" if any(re.search("[,;]", cell) for cell in cells) else r"\s+"
    split = {cell: _split(cell, separator) for cell in cells}
    if len(numbers) < len(cells) and _are_combinations(list(split.values())):
        return split
    return {cell: [cell] for cell in cells}


def _refuse_two_spellings(path: Path, classes: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name:
            raise UserError(f"{path} has both {other!r} and {name!r} as labels. Spell each class one way.")


def from_list(path: Path) -> Dataset:
    paths, cells = read_list(path)
    labels_of = _labels_in(path, set(cells) - {""})
    given = {label for labels in labels_of.values() for label in labels}
    classes = None
    if all(map(_WHOLE_NUMBER.fullmatch, given)):
        number = {label: int(re.split("[.,]", label)[0]) for label in given}
    else:
        classes = sort_classes(given)
        _refuse_two_spellings(path, classes)
        number = {name: label for label, name in enumerate(classes)}
    if given <= {"0", "1"} and any(len(labels) > 2 for labels in labels_of.values()):
        raise UserError(f"{path} marks every class with 0 or 1. List the classes that apply, as in cat|red or 3|5.")
    numbered = {cell: list(dict.fromkeys(map(number.__getitem__, labels))) for cell, labels in labels_of.items()}
    return from_files(str(path), paths, [numbered.get(cell, []) for cell in cells], classes)
