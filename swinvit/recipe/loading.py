"""From a recipe's name and `key=value` overrides to a validated Recipe."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from swinvit.errors import UserError, nearest
from swinvit.recipe.documents import MAX_DEPTH, find_document, parse_yaml, read_mapping
from swinvit.recipe.schema import MAY_CHANGE, Address, Recipe, Stage

FIELDS = {
    f"{section}.{key}": field
    for section, outer in Recipe.model_fields.items()
    for key, field in type(outer.default).model_fields.items()
}
# A run's length is given in one of two ways, so setting either key unsets the other.
_ALTERNATIVE = {"train.steps": "train.epochs", "train.epochs": "train.steps"}
# The keys that may name the user's own code, and what each kind of code is called.
CODE_KEYS = {"model.name": "model", "train.objective": "objective", "augment.custom": "augment"}
_STAGES_EXAMPLE = "'ramp.stages=[{until: 0.4, image_size: 96, repeats: 2}]'"
# Below these, the user chooses the keys.
_MAPPINGS = ("model.arguments.", "train.arguments.", "augment.arguments.", "transfer.tasks.", "transfer.options.")


def may_change_on_resume(key: str) -> bool:
    section = Recipe.model_fields[key.partition(".")[0]]
    return MAY_CHANGE in section.metadata or (key in FIELDS and MAY_CHANGE in FIELDS[key].metadata)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested mappings with its dotted key."""
    for name, value in tree.items():
        is_empty_section = value is None and not prefix and name in Recipe.model_fields
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        elif not is_empty_section:
            yield f"{prefix}{name}", value


def _apply_layer(settings: dict[str, Any], layer: Mapping[str, Any], source: str) -> None:
    for key, value in layer.items():
        if key not in FIELDS and not key.startswith(_MAPPINGS):
            if key.startswith("ramp.") and key.removeprefix("ramp.") in Stage.model_fields:
                raise UserError(f"{source}: there is no key {key}. Set it for a stage, as in {_STAGES_EXAMPLE}.")
            same_name = [known for known in FIELDS if known.endswith("." + key.rpartition(".")[2])]
            raise UserError(f"{source}: there is no key {key}. {nearest(key, same_name or FIELDS)}")
        if key in _ALTERNATIVE and value is not None and _ALTERNATIVE[key] not in layer:
            settings.pop(_ALTERNATIVE[key], None)
        settings[key] = value


def _inherited(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Returns a file's settings on top of those that it inherits. `children` are the files that led to it."""
    chain = (*children, path.resolve())
    if chain[-1] in children or len(chain) > MAX_DEPTH:
        names = " -> ".join(file.name for file in chain)
        raise UserError(f"Recipes inherit in a loop or over more than {MAX_DEPTH} files: {names}. Remove an `inherit`.")
    document = read_mapping(path)
    if "inherit" in document and not document["inherit"]:
        raise UserError(f"{path}: `inherit` names no recipe. Give it one, or remove it.")
    parent = document.pop("inherit", None)
    settings = {}
    if parent is not None:
        settings = _inherited(find_document(str(parent), "configs", path.parent), chain)
    own = list(flatten(document))
    for key, count in Counter(key for key, _ in own).items():
        if count > 1:
            raise UserError(f"{path} sets {key} twice; keep one.")
    _apply_layer(settings, dict(own), str(path))
    return settings


def _is_text(key: str) -> bool:
    if key.startswith("transfer.tasks.") or key in CODE_KEYS:
        return True
    return key in FIELDS and FIELDS[key].annotation in (str, str | None, Address | None)


def _split_patterns(text: str) -> list[str]:
    """`[*.bias,blocks.[0-3].*]` is not YAML, where a star begins an alias and a bracket another list."""
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    items = [item.strip(" '\"") for item in text.split(",")]
    return [item for item in items if item not in ("", "null")]


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UserError(f"{override!r} is not an override. Write key=value, such as optim.lr=1e-3.")
    if key == "model.freeze":
        return {key: _split_patterns(text)}
    # A path or address stays as typed, whatever YAML would make of its braces, colons and hashes.
    if _is_text(key) and text not in ("", "null") and not text.startswith("["):
        return {key: text}
    return dict(flatten({key: parse_yaml(text, f"The value of {key}")}))


def validate(settings: Mapping[str, Any], source: str) -> Recipe:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".", 2)  # a key that the user chooses may itself have dots
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = value
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        message = f"{source}: {explain(error)}"
        if any(fault["loc"][:2] == ("ramp", "stages") for fault in error.errors()):
            message += f"\nOn a command line, quote the stages and put a space after each colon: {_STAGES_EXAMPLE}."
        raise UserError(message) from None


def _opening_words(fault: ErrorDetails, depth: int) -> str:
    """Returns the words that say which key a complaint is about. A key has `depth` parts."""
    location = [str(part) for part in fault["loc"]]
    if fault["type"] in ("extra_forbidden", "missing"):
        return f"{'.'.join(location)}: "
    is_about_a_section = len(location) < depth and fault["type"] == "value_error"
    if not location or is_about_a_section:
        return ""  # such a message names its keys itself
    is_in_a_list = len(location) > depth and isinstance(fault["loc"][depth], int)
    if is_in_a_list:
        depth = len(location)  # an item may have keys of its own
    return f"{'.'.join(location[:depth])} cannot be {fault['input']!r}: "


def explain(error: ValidationError, depth: int = 2) -> str:
    """Returns pydantic's complaints as one line a key."""
    complaints: dict[str, list[str]] = {}
    for fault in error.errors():
        message = fault["msg"].removeprefix("Value error, ")
        complaints.setdefault(_opening_words(fault, depth), []).append(message)
    return "\n".join(f"{opening}{', or '.join(messages)}." for opening, messages in complaints.items())


def _require_a_list(overrides: Sequence[str]) -> None:
    if isinstance(overrides, str):
        raise UserError(f"Overrides are a list of key=value strings, such as {overrides.split()}.")


def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`recipe` is a path or the name of a shipped recipe; each override is a `key=value` string."""
    _require_a_list(overrides)
    path = find_document(recipe, "configs")
    settings = _inherited(path)
    for override in overrides:
        _apply_layer(settings, _parse_override(override), "Override")
    if settings.get("run.dir") is None:
        settings["run.dir"] = f"runs/{path.stem}"
    return validate(settings, f"Recipe {recipe}")


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe as dotted keys with JSON values."""
    return dict(flatten(recipe.model_dump(mode="json")))


def chosen_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns the settings that are not at their defaults, to name saved work by: a new setting must not rename it."""
    return dict(flatten(recipe.model_dump(mode="json", exclude_defaults=True)))


def with_overrides(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    _require_a_list(overrides)
    changes: dict[str, Any] = {}
    for override in overrides:
        changes |= _parse_override(override)
    return with_settings(recipe, changes)


def with_settings(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    settings = settings_of(recipe)
    _apply_layer(settings, changes, "Override")
    return validate(settings, "Recipe")
