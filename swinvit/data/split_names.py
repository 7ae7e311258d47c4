"""The one list of what people call their splits."""

import re

TRAIN = "train"
VAL = "val"
TEST = "test"
TRAINVAL = "trainval"  # the training and validation images together, where the published protocol trains on both
ROLES = (TRAIN, VAL, TEST)
_NAMES = {TRAIN: ("train", "training"), VAL: ("val", "valid", "validation"), TEST: ("test", "testing")}
_ANY_NAME = "|".join(sorted((name for names in _NAMES.values() for name in names), key=len, reverse=True))
_WITHIN_A_NAME = re.compile(rf"(?<![a-z])({_ANY_NAME})(?![a-z])", re.IGNORECASE)
FOR_TRAINING = re.compile(r"train|unlabel", re.IGNORECASE)
PERHAPS_FOR_TESTING = re.compile(r"(?<![a-z])(test|val|eval|dev(?!kit)|hold)", re.IGNORECASE)


def role_of(name: str) -> str | None:
    """Returns `val` for "Validation", and None for a name that is no split's."""
    return next((role for role, names in _NAMES.items() if name.lower() in names), None)


def role_within(name: str) -> str | None:
    """Returns `train` for "seg_train" or "imagenet-train-0007.tar". Of several such words, the last counts."""
    words = _WITHIN_A_NAME.findall(name)
    return role_of(words[-1]) if words else None
