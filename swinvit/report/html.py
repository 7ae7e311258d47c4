"""Self-contained pages. Every value is escaped, so class names and keys stay text."""

import base64
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

from swinvit.files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure  # which is slow to import

DOTS_PER_INCH = 110
HEAD_BYTES = 1000  # a page's title and the start of its style lie within these
_TEMPLATES = Environment(
    loader=PackageLoader("swinvit.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def data_url(image: bytes, kind: str = "png") -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DOTS_PER_INCH)
    return file.getvalue()


def has_title(path: Path, title: str) -> bool:
    """Returns whether that is a page of ours."""
    with suppress(OSError), path.open("rb") as file:
        return f"<title>{title}</title>\n<style>\nbody {{ font: 15px".encode() in file.read(HEAD_BYTES)
    return False


def pictures_in(page: Path, candidates: Iterable[Path]) -> list[str]:
    """Returns the names of those PNG files that the page shows."""
    text = page.read_text(errors="replace")
    return [path.name for path in candidates if path.is_file() and data_url(path.read_bytes()) in text]


def write_page(path: Path, template: str, **values: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(**values))
