"""Loading the objective, model or augmentation that a user has named as `file.py:Name` or `module:Name`.

Only a recipe or a command line may name code. Nothing here is ever called with a name from weights or data.
"""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from swinvit.errors import UserError, nearest
from swinvit.files import digest

_REFERENCE = re.compile(r"(?!timm:|hf:)(.+\.py|[A-Za-z_][\w.]*):[A-Za-z_]\w*")
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class UserCode:
    reference: str
    value: Any  # the class or function
    files: dict[Path, bytes]  # its own first, and then those beside it that it imports
    checksum: str

    @property
    def name(self) -> str:
        return self.reference.rpartition(":")[2]

    def call(self, key: str, *arguments: Any, **settings: Any) -> Any:
        """`key` is the recipe's key for its settings, which a refusal names."""
        try:
            inspect.signature(self.value).bind(*arguments, **settings)
        except TypeError as error:
            raise UserError(
                f"{self.reference} does not fit the settings of {key}: {error}. Set any key that it lacks to null."
            ) from None
        with _pointing_at_the_line(self.reference):
            return self.value(*arguments, **settings)


class _Loaded(NamedTuple):
    module: ModuleType
    files: dict[Path, bytes]  # as they were when it ran


_loaded: dict[Path, _Loaded] = {}
_user_files: set[str] = set()  # for finding the user's own lines in a traceback


def is_user_code(name: str) -> bool:
    return _REFERENCE.fullmatch(name) is not None


def line_in_user_code(error: BaseException) -> str | None:
    """Returns the innermost line of the user's own that an error passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _user_files]
    if not frames:
        return None
    frame = frames[-1]
    return f"{frame.filename}, line {frame.lineno}, in {frame.name}: {frame.line}"


@contextmanager
def _pointing_at_the_line(reference: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        place = line_in_user_code(error) or reference
        raise UserError(f"{place}\n{type(error).__name__}: {error}") from error


def _imported_from(folder: Path, names: set[str]) -> dict[str, Path]:
    """Returns the files of those modules that were found in that folder, and not in a library below it."""
    found = {}
    for name in sorted(names):
        file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
        top = folder / name.partition(".")[0]
        is_own = file == top.with_suffix(".py") or file.is_relative_to(top)
        if is_own and file.suffix == ".py" and not file.is_relative_to(_PACKAGE):
            found[name] = file
    return found


@contextmanager
def _importing_afresh(folder: Path) -> Iterator[dict[str, Path]]:
    """Modules in that folder come first and are read anew. Afterwards the result has the files of those imported."""
    earlier = {name: sys.modules.pop(name) for name in _imported_from(folder, set(sys.modules))}
    before, wrote_no_bytecode = set(sys.modules), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # bytecode would hide an edit made within the same second
    sys.path.insert(0, str(folder))
    invalidate_caches()
    beside: dict[str, Path] = {}
    try:
        yield beside
    finally:
        sys.dont_write_bytecode = wrote_no_bytecode
        sys.path.remove(str(folder))
        beside |= _imported_from(folder, set(sys.modules) - before)
        _user_files.update(map(str, beside.values()))
        for name in beside:
            del sys.modules[name]
        sys.modules.update(earlier)


def _run_file(path: Path) -> _Loaded:
    source = path.read_bytes()
    module = ModuleType(f"swinvit_user_{digest(str(path), source)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up there
    _user_files.add(str(path))
    with _importing_afresh(path.parent) as beside:
        exec(compile(source, path, "exec"), vars(module))
    imported = {file: file.read_bytes() for file in beside.values()}
    return _Loaded(module, {path: source, **imported})


def _was_edited(loaded: _Loaded) -> bool:
    return any(not file.exists() or file.read_bytes() != source for file, source in loaded.files.items())


def _load_file(path: Path) -> _Loaded:
    """A file runs once, and again only after an edit."""
    if path not in _loaded or _was_edited(_loaded[path]):
        _loaded[path] = _run_file(path)
    return _loaded[path]


def _load_module(name: str) -> _Loaded:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as under `python -m`, however swinvit was started
    module = import_module(name)
    file = Path(vars(module).get("__file__") or "")
    if name == "__main__" or not file.is_file():
        return _Loaded(module, {})
    _user_files.add(str(file))
    return _Loaded(module, {file: file.read_bytes()})


def _source_in_a_script(value: object) -> list[str]:
    """The rest of a script or notebook may change freely. Python keeps a notebook's source only for functions."""
    sources = []
    for part in [value, *vars(value).values()]:
        if inspect.isfunction(part):
            with suppress(OSError):
                sources.append(inspect.getsource(part))
                _user_files.add(part.__code__.co_filename)
    return sources


def load_code(reference: str) -> UserCode:
    place, _, name = reference.rpartition(":")
    path = Path(place).expanduser().absolute()
    if place.endswith(".py") and not path.is_file():
        raise UserError(f"{reference} names {path}, which does not exist. Paths start at the current folder.")
    with _pointing_at_the_line(reference):
        module, files = _load_file(path) if place.endswith(".py") else _load_module(place)
    value = vars(module).get(name)
    if not callable(value):
        defined = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
        raise UserError(f"{place} has no class or function {name}. {nearest(name, defined)}")
    checksum = digest(*files.values()) if files else digest(_source_in_a_script(value))
    return UserCode(reference, value, files, checksum)
