"""overruled.csv: the pairs that the user has judged not to be copies."""

import csv
from collections.abc import Callable, Iterable
from pathlib import Path

from swinvit.console import warn
from swinvit.dedup.pair import Pair
from swinvit.errors import UserError
from swinvit.files import digest, read_json, read_lines, write_json

OVERRULED = "overruled.csv"
JUDGED = "overruled.json"
DELIMITERS = ",;\t"  # a spreadsheet's choice depends on the locale
NAME_COLUMNS = 3

Names = tuple[str, ...]


def _plain(cell: str) -> str:
    cell = cell.strip().removeprefix("'")
    return cell.lstrip("0") if cell.isdecimal() else cell  # spreadsheets drop leading zeros


def _plain_names(cells: Iterable[str]) -> Names:
    return tuple(map(_plain, cells))


def _pairs_named_by(line: str, known: dict[Names, list[Pair]]) -> list[Pair]:
    for delimiter in DELIMITERS:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = _plain_names(cells[:NAME_COLUMNS])
        if names in known:
            return known[names]
    return []


def _is_meant_as_a_pair(line: str) -> bool:
    is_blank = not line.strip(DELIMITERS + '"')
    is_comment = line.lstrip('"').startswith("#")
    is_heading = "train_key" in line.lower()
    return not (is_blank or is_comment or is_heading)


def read_overruled(pairs: list[Pair], path: Path) -> set[Pair]:
    """The user's list holds rows of pairs.csv, as a text editor or a spreadsheet saves them."""
    known: dict[Names, list[Pair]] = {}
    for pair in pairs:
        known.setdefault(_plain_names(pair.names), []).append(pair)
    overruled = set()
    for number, line in read_lines(path):
        named = _pairs_named_by(line, known)
        if len(named) > 1:
            raise UserError(
                f"{path}, line {number} fits {len(named)} pairs. Copy the row from pairs.csv in a text editor."
            )
        if named and named[0].identical:
            warn(f"{path}, line {number} names two images with the same pixels, which cannot be overruled.")
        elif named:
            overruled.add(named[0])
        elif _is_meant_as_a_pair(line):
            warn(f"{path}, line {number} is not one of the pairs found, and changes nothing: {line[:80]}")
    return overruled


def still_of_the_same_images(overruled: set[Pair], hashes_of: Callable[[Pair], str], path: Path) -> set[Pair]:
    """A verdict holds for the two images that it was first seen with. `path` remembers those."""
    before = read_json(path) if path.exists() else {}
    now = {pair: hashes_of(pair) for pair in overruled}
    judged = {pair: before.get(digest(pair.names), now[pair]) for pair in overruled}
    if before or judged:
        write_json(path, {digest(pair.names): hashes for pair, hashes in judged.items()})
    for pair in overruled:
        if judged[pair] != now[pair]:
            warn(
                f"{pair.train_key} or {pair.test_key} has changed since you overruled the pair, so it counts again. "
                f"To overrule it anew, run dedup once without its row in {OVERRULED}."
            )
    return {pair for pair in overruled if judged[pair] == now[pair]}
