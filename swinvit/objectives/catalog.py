"""From `train.objective` to an objective."""

from pkgutil import resolve_name

from swinvit.errors import UserError
from swinvit.models.encoder import Encoder
from swinvit.objectives.contract import Objective
from swinvit.recipe.schema import OBJECTIVES, Recipe
from swinvit.user_code import load_code


def objective_type(recipe: Recipe) -> type[Objective]:
    name = recipe.train.objective
    found = resolve_name(OBJECTIVES[name]) if name in OBJECTIVES else load_code(name).value
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise UserError(f"train.objective={name} must be a subclass of swinvit.Objective.")
    return found


def make_objective(model: Encoder, recipe: Recipe) -> Objective:
    name, arguments, kind = recipe.train.objective, recipe.train.arguments, objective_type(recipe)
    if recipe.distill.teacher and not kind.takes_teacher:
        raise UserError(f"{name} has no use for distill.teacher. Unset it, or set train.objective=distill.")
    if name not in OBJECTIVES:
        objective: Objective = load_code(name).call("train.arguments", model, recipe, **arguments)
        return objective
    if arguments:
        raise UserError(f"train.arguments is for an objective of your own, and {name} takes none. Remove it.")
    return kind(model, recipe)
