"""Prints docs/recipe-keys.md from the schema. Run `make docs`."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from swinvit.recipe.loading import FIELDS, may_change_on_resume
from swinvit.recipe.schema import Recipe

INTRODUCTION = """\
# Recipe keys

`make docs` generates this page from `swinvit/recipe/schema.py`. [Training](training.md#recipes) explains recipes, and
the [glossary](glossary.md) explains the terms.

A run refuses to continue after a change to a key whose column "May change on resume" says no. To change such a key,
[branch](training.md#branching-and-cool-downs). The training data, the initial weights and your own code are compared by
their contents, so they may move but must not change.

A *duration* is a number of steps, or a text such as `5 epochs` or `10%` of the run."""


def choices(kind: object) -> list[object]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices(part)]


def meaning(field: FieldInfo) -> str:
    description = " ".join(field.description.split())
    words = [f"`{choice}`" for choice in choices(field.annotation)]
    if all(word in description for word in words):
        return description
    return f"{description} The choices are {', '.join(words[:-1])} and {words[-1]}."


print(INTRODUCTION)
for section in Recipe.model_fields:
    print(f"\n## {section}\n\n| Key | Default | May change on resume | Meaning |\n|---|---|---|---|")
    for key, field in FIELDS.items():
        if key.startswith(f"{section}."):
            may_change = "yes" if may_change_on_resume(key) else "no"
            print(f"| `{key}` | `{json.dumps(field.default)}` | {may_change} | {meaning(field)} |")
