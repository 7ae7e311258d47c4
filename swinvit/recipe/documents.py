"""YAML as people write it, read strictly: no repeated keys, and bounded size and depth."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from swinvit.errors import UserError, nearest
from swinvit.files import read_text, shipped

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if str(key.value) in seen:
            raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}; keep one")
        seen.add(str(key.value))


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"line {self.line + 1} nests deeper than the limit of {MAX_DEPTH} levels")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeated_keys(node)
        return super().construct_mapping(node, deep)


def _integer(loader: _Loader, node: yaml.Node) -> int | str:
    """YAML 1.1 would read the folder 010 as eight, and the time limit 4:00:00 as 14,400."""
    return int(node.value) if re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
# YAML 1.1 would read 1e-3 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def _refuse_too_many_values(root: yaml.Node | None) -> None:
    """This counts before construction, since a few aliases can stand for any number of values."""
    pending = [root]
    count = 0
    while pending:
        node = pending.pop()
        count += 1
        if count + len(pending) > MAX_VALUES:
            raise yaml.YAMLError(f"it holds more than the limit of {MAX_VALUES:,} values")
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]


def parse_yaml(text: str, source: str) -> Any:
    try:
        _refuse_too_many_values(yaml.compose(text, _Loader))
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        message = f"{source} is not valid YAML: {error}"
        raise UserError(message.replace('in "<unicode string>", ', "")) from None


def read_mapping(path: Path) -> dict[str, Any]:
    document = parse_yaml(read_text(path, MAX_BYTES), str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return document


def find_document(name: str | Path, folder: str, beside: Path = Path()) -> Path:
    """Finds a YAML file by path or by name. A copy in ./`folder`, as `swinvit init` makes, comes before the shipped."""
    given = beside / Path(name).expanduser()
    for place in (given, Path(folder, name), shipped(folder) / name):
        for path in (place, Path(f"{place}.yaml")):
            if path.is_file():
                return path
    names = sorted(path.stem for path in shipped(folder).glob("*.yaml"))
    raise UserError(f"{name} is neither a file nor one of the shipped {folder}. {nearest(str(name), names)}")
