"""Placing a model card in a folder that may have a README of the user's own, or one that they have edited."""

from pathlib import Path

from swinvit.console import say, warn
from swinvit.files import digest, write_text

NAMES = ("README.md", "MODEL_CARD.md")
SEAL = "<!-- swinvit replaces this file until you edit it: "


def _sealed(text: str) -> str:
    return f"{text}{SEAL}{digest(text)} -->\n"


def _is_ours(path: Path) -> bool:
    text = path.read_text(errors="replace") if path.is_file() else ""
    return text == _sealed(text.rpartition(SEAL)[0])


def write(folder: Path, text: str) -> None:
    free = [name for name in NAMES if not (folder / name).exists() or _is_ours(folder / name)]
    if not free:
        warn(f"{' and '.join(NAMES)} in {folder} are yours, so no model card is written.")
        return
    write_text(folder / free[0], _sealed(text))
    if free[0] != NAMES[0]:
        say(f"{folder / NAMES[0]} is yours, so the model card is in {free[0]}.")
