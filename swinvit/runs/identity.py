"""What must not change under a run, and how a change to it is shown."""

import json
from typing import Any

from swinvit.data.remote.addresses import redact
from swinvit.recipe.loading import CODE_KEYS, may_change_on_resume, settings_of, validate
from swinvit.recipe.schema import ARCHITECTURE_KEYS, Recipe
from swinvit.runs.checkpoints import Manifest
from swinvit.user_code import is_user_code

# Digests of the data, and of the files that settings name, each under a name that a user would understand.
Identity = dict[str, Any]
Settings = dict[str, Any]
INITIAL_WEIGHTS = "initial weights"
NOT_ALWAYS_KNOWN = ("images", INITIAL_WEIGHTS, "tokenizer")


def without_credentials(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_credentials(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def training_settings(settings: Settings) -> Settings:
    """Those that decide the weights. Of the user's code they keep the name, since its checksum stands for the file."""
    deciding = {key: value for key, value in settings.items() if not may_change_on_resume(key)}
    for key in CODE_KEYS:
        if is_user_code(deciding.get(key) or ""):
            deciding[key] = deciding[key].rpartition(":")[2]
    return deciding


def changed_facts(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One line for each that differs. Some facts are not always known, and only known ones can differ."""
    lines = []
    for name in dict.fromkeys([*now, *before]):
        old, new = before.get(name), now.get(name)
        is_unknown = name in NOT_ALWAYS_KNOWN and None in (old, new)
        if old != new and not is_unknown:
            lines.append(f"  {name}: {json.dumps(old)} -> {json.dumps(new)}")
    return lines


def differences(manifest: Manifest, recipe: Recipe, identity: Identity) -> list[str]:
    """Between the run that wrote a checkpoint and the one that would continue it."""
    saved = validate(manifest.recipe, "The checkpoint's recipe")  # so that a key added since has its default
    before = training_settings(settings_of(saved))
    now = without_credentials(training_settings(settings_of(recipe)))
    if recipe.model.init and not is_user_code(recipe.model.name or ""):
        for key in ("name", *ARCHITECTURE_KEYS):  # the weights decide these, whatever the recipe has recorded
            del before[f"model.{key}"], now[f"model.{key}"]
    if manifest.identity.get(INITIAL_WEIGHTS) and identity.get(INITIAL_WEIGHTS):
        del before["model.init"], now["model.init"]  # the same weights may have moved
    return changed_facts(before | manifest.identity, now | identity)
