"""Lists of `path,label` lines, as editors and spreadsheets save them."""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from swinvit.console import warn
from swinvit.data.classes import sort_classes
from swinvit.data.dataset import IMAGE_EXTENSIONS, Dataset
from swinvit.data.fields import NONE, Fields, like_labels, option_for
from swinvit.data.sources.folders import IMAGE_SUFFIXES, from_files
from swinvit.data.split_names import role_of, role_within
from swinvit.errors import UserError
from swinvit.files import read_lines

LIST_SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADING_ROWS = 3
MIN_RECURRING = 0.5  # of the words, for them to be labels
_MISSING = ("", "nan", "n/a", "#n/a", "null", "<na>")
_LINKING_WORDS = ("of", "and", "the", "with", "in", "or")
_IMAGE = rf"\.(?:{'|'.join(IMAGE_EXTENSIONS)})"
_ROW = re.compile(  # the groups are a quote, the image's path, a separator, and the rest
    rf"""\s*("?)(.*?{_IMAGE})\s*\1\s*(?:([,;\t|]|\s)\s*(.*))?""", re.IGNORECASE
)
_WHOLE_NUMBER = re.compile(r"(-1|\d{1,7})([.,]0+)?")  # a spreadsheet may add decimals
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)


def _label_cell(path: Path, number: int, separator: str | None, rest: str | None) -> str:
    if separator == "|":
        return (rest or "").strip(' |"')
    delimiter = separator if separator and separator != " " else "\t"
    row = next(csv.reader([rest or ""], delimiter=delimiter), [])
    cells = [cell.strip() for cell in row if cell.strip()]
    if len(cells) > 1:
        raise UserError(
            f"{path}, line {number}: more than a path and a label. Keep those two columns, and write several labels "
            "as cat|red. Or name the columns in a heading."
        )
    return cells[0] if cells else ""


def _image_path(folder: Path, name: str) -> str:
    file = os.path.join(folder, name)
    if "\\" in name and not os.path.exists(file):
        file = file.replace("\\", "/")
    return os.path.normpath(file)


@dataclass(frozen=True)
class Rows:
    paths: list[str]
    cells: list[str]  # each image's label or labels, as they are written
    unused_columns: list[str] = field(default_factory=list)


def _is_image(cell: str) -> bool:
    return cell.strip().lower().endswith(IMAGE_SUFFIXES)


def _column(path: Path, names: list[str], kind: str, wanted: str | None, fitting: list[str]) -> int:
    lowered = [name.lower() for name in names]
    if wanted and wanted.lower() in lowered:
        return lowered.index(wanted.lower())
    if len(fitting) != 1 or wanted:
        raise UserError(f"{path} has the columns {', '.join(names)}. Name the {kind}'s with {option_for(kind)}.")
    return names.index(fitting[0])


def _first_line_with_an_image(lines: list[str]) -> int:
    """Returns 0 if there is none."""
    for number, line in enumerate(lines):
        if re.search(_IMAGE, line, re.IGNORECASE):
            return number
    return 0


def _refuse_mixed_splits(path: Path, names: list[str], rows: list[list[str]], label: int) -> None:
    for number, name in enumerate(names):
        roles = {role_of(row[number].strip()) for row in rows if number < len(row)}
        if number != label and len(roles) > 1 and None not in roles:
            raise UserError(f"The column {name} of {path} mixes splits. Write a list for each, such as train.csv.")


def _read_table(path: Path, lines: list[str], fields: Fields) -> Rows | None:
    """Reads a list that has a heading, and more than a path and a label in that order. Returns None for any other."""
    first = _first_line_with_an_image(lines)
    if not 0 < first <= MAX_HEADING_ROWS:
        return None
    delimiter = max(",;\t", key=lines[first - 1].count)
    heading, sample = csv.reader(lines[first - 1 : first + 1], delimiter=delimiter, skipinitialspace=True)
    names = [name.strip() for name in heading]
    image_columns = [name for name, cell in zip(names, sample) if _is_image(cell)]
    if len(names) != len(sample) or not image_columns:
        return None
    filled = [cell for cell in sample if cell.strip()]
    if len(filled) <= 2 and _is_image(filled[0]):  # only a path and a label
        return None

    image = _column(path, names, "image", fields.image, image_columns)
    others = [name for name in names if name and name != names[image]]
    candidates = others if len(others) == 1 else like_labels(others)
    label = image if fields.label == NONE else _column(path, names, "label", fields.label, candidates)

    rows = [row for row in csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True) if any(row)]
    for row in rows:
        if len(row) <= max(image, label) or not _is_image(row[image]):
            raise UserError(f"{path} has a row that does not fit its heading: {delimiter.join(row)[:80]!r}.")
    _refuse_mixed_splits(path, names, rows, label)
    paths = [_image_path(path.parent, row[image].strip()) for row in rows]
    cells = ["" if label == image else row[label].strip() for row in rows]
    return Rows(paths, cells, unused_columns=[name for name in others if name != names[label]])


def read_list(path: Path, fields: Fields = Fields()) -> Rows:
    """A line is a path and a label, with a comma, semicolon, tab or space between the two."""
    lines = [(number, line) for number, line in read_lines(path) if line.strip(',;\t| "')]
    lines = [(number, line) for number, line in lines if not line.startswith("#") or _ROW.fullmatch(line)]
    if table := _read_table(path, [line for _, line in lines], fields):
        return table
    paths: list[str] = []
    cells: list[str] = []
    for count, (number, line) in enumerate(lines):
        row = _ROW.fullmatch(line.lstrip(",;\t"))
        if not row:
            if paths or count >= MAX_HEADING_ROWS:
                raise UserError(
                    f"{path}, line {number}: {line[:80]!r} is not an image's path followed by its label. A path has "
                    "its extension, such as .jpg, and starts at the list's folder."
                )
            continue
        quote, name, separator, rest = row.groups()
        unquoted = name.replace('""', '"') if quote else name
        paths.append(_image_path(path.parent, unquoted))
        cells.append(_label_cell(path, number, separator, rest))
        if not cells[-1] and re.search(r"[,;\t]", name) and not os.path.exists(paths[-1]):
            raise UserError(f"{path}, line {number}: the image's path must be the first column, and its label next.")
    if not paths:
        raise UserError(f"{path} lists no image. Write one `path,label` a line.")
    return Rows(paths, cells)


def _split(cell: str, separator: str) -> list[str]:
    if cell.startswith("[") and cell.endswith("]"):  # as pandas writes a list
        cell = cell[1:-1]
        separator = ","
    labels = (label.strip(" '\"") for label in re.split(separator, cell))
    return [label for label in labels if label]


def _are_combinations(split_cells: list[set[str]]) -> bool:
    """Several labels recur in new combinations. The words of names such as "golden retriever" mostly do not."""
    uses = Counter(label for labels in split_cells for label in labels)
    if all(map(_WHOLE_NUMBER.fullmatch, uses)):
        return True
    known = set(map(frozenset, split_cells))
    one_extends_another = any(frozenset(labels - {label}) in known for labels in split_cells for label in labels)
    recurring = sum(count > 1 for count in uses.values()) / len(uses)
    if one_extends_another:
        return len(uses) < len(split_cells) or recurring >= MIN_RECURRING
    is_a_phrase = max(uses.values()) == len(split_cells) or any(word.lower() in _LINKING_WORDS for word in uses)
    return not is_a_phrase and (2 * len(uses) < len(split_cells) or recurring == 1)


def _cells_of_other_splits(path: Path) -> set[str]:
    """The lists of one task have to be read alike."""
    if not role_within(path.stem):
        return set()
    cells = set()
    for other in path.parent.glob(f"*{path.suffix}"):
        if other != path and role_within(other.stem):
            with suppress(UserError):
                cells.update(read_list(other).cells)
    return cells - {""}


def _labels_in(path: Path, cells: Collection[str]) -> dict[str, list[str]]:
    """Returns the labels of each distinct cell."""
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
    with_several = [cell for cell in cells if len(split[cell]) > 1 and cell not in numbers]
    if with_several:
        cells_of_task = {*cells, *_cells_of_other_splits(path)}
        if _are_combinations([set(_split(cell, separator)) for cell in cells_of_task]):
            example = min(with_several)
            count = len(split[example])
            warn(f"{path}: {example!r} is read as {count} labels. If it is one name, write '{path}#all'.")
            return split
    return {cell: [cell] for cell in cells}


def _one_row_an_image(paths: list[str], labels: list[list[int]]) -> tuple[list[str], list[list[int]]]:
    """Some lists give an image's several labels a row each. One that only repeats a row is left as it is."""
    if len(set(paths)) == len(paths):
        return paths, labels
    merged: dict[str, dict[int, None]] = defaultdict(dict)
    for path, own in zip(paths, labels):
        merged[path] |= dict.fromkeys(own)
    if all(list(merged[path]) == own for path, own in zip(paths, labels)):
        return paths, labels
    return list(merged), [list(own) for own in merged.values()]


def _refuse_two_spellings(path: Path, classes: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name:
            raise UserError(f"{path} has both {other!a} and {name!a} as labels. Spell each class one way.")


def from_list(path: Path, fields: Fields = Fields(), as_it_is: bool = False, keeps_missing: bool = False) -> Dataset:
    """With `as_it_is`, a cell is one label whatever it holds."""
    rows = read_list(path, fields)
    cells: set[str] = set()
    if fields.label != NONE:
        cells = {cell for cell in rows.cells if cell.lower() not in _MISSING}
    labels_of = {cell: [cell] for cell in cells} if as_it_is else _labels_in(path, cells)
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
    numbered = {}
    for cell, names in labels_of.items():
        numbered[cell] = list(dict.fromkeys(number[name] for name in names))  # in order, without repeats
    paths, labels = _one_row_an_image(rows.paths, [numbered.get(cell, []) for cell in rows.cells])
    return replace(from_files(str(path), paths, labels, classes, keeps_missing), unused_fields=rows.unused_columns)
