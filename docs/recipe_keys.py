"""Prints docs/recipe-keys.md from the schema. Run `make docs`."""

import json
from typing import Literal, get_args, get_origin

from swinvit.recipe.schema import Recipe


def choices(kind: object) -> list[object]:
    return (
        list(get_args(kind)) if get_origin(kind) is Literal else [c for part in get_args(kind) for c in choices(part)]
    )


print("# Recipe keys\n\nGenerated from `swinvit/recipe/schema.py` by `make docs`. See also [Training](training.md).")
for section, outer in Recipe.model_fields.items():
    print(f"\n## {section}\n\n| Key | Default | Meaning |\n|---|---|---|")
    for key, field in type(outer.default).model_fields.items():
        words = ", ".join(f"`{choice}`" for choice in choices(field.annotation))
        meaning = f"{words}. {field.description}" if "," in words else field.description
        print(f"| `{section}.{key}` | `{json.dumps(field.default)}` | {meaning} |")
