"""What an objective asks of the data."""

from dataclasses import dataclass
from enum import Enum

from swinvit.data.randomness import key
from swinvit.recipe.schema import Augment, Recipe


class Targets(Enum):
    LABELS = "labels"  # an image's several labels share a weight of 1
    EVERY_LABEL = "every label"  # each of an image's labels has a weight of 1
    TEXT = "text"
    NOTHING = "nothing"

    @property
    def are_labels(self) -> bool:
        return self in (Targets.LABELS, Targets.EVERY_LABEL)


@dataclass(frozen=True)
class View:
    """One crop of every image, with its own random draws. All of an image's views come from one decoding."""

    size: int | None = None  # in pixels; the run's own at that step, if unset
    augment: Augment | None = None  # the recipe's, if unset


@dataclass(frozen=True)
class Needs:
    targets: Targets = Targets.LABELS
    views: tuple[View, ...] = (View(),)

    def view_sizes(self, image_size: int) -> list[int]:
        return [view.size or image_size for view in self.views]

    def view_recipes(self, recipe: Recipe) -> list[Recipe]:
        """Returns for each view the recipe with that view's augmentation and seed. The first keeps the run's seed."""
        recipes = []
        for number, view in enumerate(self.views):
            seed = key(recipe.train.seed, "view", number) if number else recipe.train.seed
            train = recipe.train.model_copy(update={"seed": seed})
            recipes.append(recipe.model_copy(update={"train": train, "augment": view.augment or recipe.augment}))
        return recipes
