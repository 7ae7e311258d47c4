"""ImageNet's lists of classes, which come with timm. Without timm, each function here returns None or nothing."""

import re
from importlib.util import find_spec
from pathlib import Path

from swinvit.files import read_lines

_BY_COUNT = {1000: "imagenet", 21841: "imagenet22k", 21843: "imagenet21k_goog", 11821: "imagenet12k"}
_VARIANTS = {
    "ImageNet-A": r"imagenet(a|adversarial)",
    "ImageNet-R": r"imagenet(r|rendition)",
    "ImageNet-V2": r"imagenetv2.*",
    "ImageNet-Sketch": r"(imagenet)?sketch",
}
# Their papers score a model among the 200 classes that they have, and ignore its other logits.
SUBSETS = {"ImageNet-A": "imagenet_a", "ImageNet-R": "imagenet_r"}
_FIRST_NAMES = {(1000, "tench"): "imagenet", (200, "stingray"): "imagenet_a", (200, "goldfish"): "imagenet_r"}


def _lines_of(name: str) -> list[str] | None:
    spec = find_spec("timm")
    if spec is None or spec.origin is None:
        return None
    return [line for _, line in read_lines(Path(spec.origin).parent / "data" / "_info" / f"{name}.txt")]


def imagenet_synsets(count: int) -> list[str] | None:
    """Returns the classes of a published ImageNet head of that size, which its config leaves out."""
    return _lines_of(f"{_BY_COUNT[count]}_synsets") if count in _BY_COUNT else None


def subset_synsets(variant: str) -> list[str] | None:
    return _lines_of(f"{SUBSETS[variant]}_synsets")


def variant_named(name: str) -> str | None:
    """Says which of ImageNet's other test sets a folder or task is, by any usual spelling."""
    plain = re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("wds")
    return next((variant for variant, pattern in _VARIANTS.items() if re.fullmatch(pattern, plain)), None)


def english_names() -> dict[str, str]:
    """Returns each synset's names, with commas between them."""
    return dict(line.split("\t", 1) for line in _lines_of("imagenet_synset_to_lemma") or [])


def synsets_for(names: list[str]) -> list[str] | None:
    """Returns the synsets for English names of the classes of ImageNet, or of its A or R, in their usual order.

    Every publisher words them a little differently, so half of them have to agree.
    """
    first_name = names[0].partition(",")[0].lower()
    known = _FIRST_NAMES.get((len(names), first_name))
    synsets = _lines_of(f"{known}_synsets") if known else None
    if synsets is None:
        return None
    english = english_names()
    firsts = [name.partition(",")[0].lower().replace("_", " ") for name in names]
    agreeing = sum(first in english[synset].lower() for first, synset in zip(firsts, synsets))
    return synsets if 2 * agreeing > len(names) else None
