"""What a run records of itself: the identity that must not change under it, and the origin of its weights."""

from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

from swinvit.data.corpus import Corpus
from swinvit.files import checksum
from swinvit.models.encoder import Encoder
from swinvit.models.formats.weights import read_card
from swinvit.objectives.catalog import objective_type
from swinvit.recipe.loading import CODE_KEYS
from swinvit.recipe.schema import Recipe
from swinvit.runs.checkpoints import Manifest
from swinvit.runs.identity import INITIAL_WEIGHTS, Identity, changed_facts
from swinvit.runs.provenance import CleanAgainst, Origin
from swinvit.user_code import UserCode, is_user_code, load_code


def code_in(recipe: Recipe) -> dict[str, UserCode]:
    """The user's own code that a recipe names, by the key that names it."""
    names = {key: attrgetter(key)(recipe) or "" for key in CODE_KEYS}
    return {key: load_code(name) for key, name in names.items() if is_user_code(name)}


def identity_of(corpus: Corpus) -> Identity:
    """Besides its settings, that is a run's data and the files that the settings name."""
    recipe, identity = corpus.recipe, corpus.identity()
    if recipe.model.init:
        identity[INITIAL_WEIGHTS] = read_card(recipe.model.init).digest()
    if recipe.distill.teacher:
        identity["teacher"] = read_card(recipe.distill.teacher).digest()
    for name, path in objective_type(recipe).files(recipe).items():
        identity[name] = checksum(path)
    for key, code in code_in(recipe).items():
        identity[f"the code of {key}"] = code.checksum
    return identity


def _has_the_same_data(corpus: Corpus, earlier: Manifest) -> bool:
    now = corpus.identity()
    return not changed_facts({name: earlier.identity.get(name) for name in now}, now)


def _names_of(forebears: list[Origin]) -> list[str]:
    """A run's own earlier checkpoint has no address, and only passes on what it had."""
    names = [name for each in forebears for name in (each.weights, *each.learned_from) if name]
    return list(dict.fromkeys(names))


def origin_of(corpus: Corpus, model: Encoder, run: Path, earlier: Manifest | None) -> Origin:
    """What the weights have been trained on. `earlier` is of the checkpoint that they continue."""
    recipe = corpus.recipe
    past, other_data = None, False
    if earlier:
        past = earlier.origin
        other_data = past.other_data or not _has_the_same_data(corpus, earlier)
    elif recipe.model.init:
        past = model.card.origin
        other_data = True
    clean_against = [CleanAgainst(**asdict(test)) for test in corpus.clean_against]
    if past and other_data:
        # Weights that have seen other data are clean only against what that data was clean against too.
        before = {test.contents for test in past.clean_against}
        clean_against = [test for test in clean_against if test.contents in before]
    forebears = [past] if past else []
    if recipe.distill.teacher:
        teacher = read_card(recipe.distill.teacher)
        if not earlier or earlier.identity.get("teacher") != teacher.digest():
            forebears.append(teacher.origin)
        # A student inherits whatever its teacher has seen.
        taught = {test.contents for test in teacher.origin.clean_against}
        clean_against = [test for test in clean_against if test.contents in taught]
        other_data = True
    return Origin(
        run=str(run.absolute()),
        seed=recipe.train.seed,
        data=corpus.mixture.name,
        data_fingerprint=corpus.mixture.fingerprint,
        data_contents=corpus.contents,
        samples=corpus.order.size,
        exclusion_list=recipe.data.exclude if corpus.exclusion_digest else None,
        exclusion_digest=corpus.exclusion_digest,
        excluded=len(corpus.excluded),
        clean_against=clean_against,
        other_data=other_data,
        learned_from=_names_of(forebears),
        flop=sum(each.flop for each in forebears),
        is_flop_whole=all(each.total_flop for each in forebears),
    )
