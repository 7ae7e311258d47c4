"""What a task's name and size say about it. Imports nothing heavy."""

import re
from typing import Literal

VTAB_GROUPS = {
    "natural": ["caltech101", "cifar100", "dtd", "flowers102", "pets", "sun397", "svhn"],
    "specialised": ["camelyon", "eurosat", "resisc45", "retinopathy"],
    "structured": [
        "clevrcount",
        "clevrdist",
        "dmlab",
        "kitti",
        "dspritesloc",
        "dspritesori",
        "smallnorbazi",
        "smallnorbele",
    ],
}
VTAB = [name for group in VTAB_GROUPS.values() for name in group]
# Mirroring or cropping would change the label of these (Kolesnikov et al., 2020).
NO_FLIP = {"dspritesloc", "dspritesori", "smallnorbazi"}
NO_CROP = {"clevrcount", "clevrdist", "dmlab", "kitti", "dspritesloc"}
SCORED_PER_CLASS = {"pets", "flowers102", "caltech101"}  # outside VTAB, which is top-1 throughout

# The training images from which Kolesnikov et al. (2020) call a task medium, and large.
MEDIUM_TASK_IMAGES = 20_000
LARGE_TASK_IMAGES = 500_000
SizeClass = Literal["small", "medium", "large"]

# The fine-tuning rules that their sources define for ImageNet-1K alone, and the rule that other tasks get.
ELSEWHERE = {"swin": "vit", "vit512": "vit", "mae": "layerwise"}
RULES_WITH_A_GRID = ("vit", "vit512", "layerwise")  # of four learning rates

_HELD_OUT_BY_NAME = {"imagenet": 0.01, "cifar10": 0.02, "cifar100": 0.02, "pets": 0.1, "flowers102": 0.1}
_HELD_OUT_BY_SIZE: dict[SizeClass, float] = {"small": 0.1, "medium": 0.02, "large": 0.01}

_SPELLINGS = {
    "pets": r"(oxford)?(iiit)?pets?",
    "flowers102": r"(oxford)?flowers(102)?",
    "cifar100": r"cifar(100)?",
    "camelyon": r"(patch)?camelyon|pcam",
    "retinopathy": r"(diabetic)?retinopathy(detection)?",
    "clevrdist": r"clevr(closestobject)?dist(ance)?",
    "clevrcount": r"clevrcount(all)?",
    "kitti": r"kitti(dist(ance)?)?",
    "dspritesloc": r"dsprites(loc(ation)?|pos(ition)?|x(pos(ition)?)?)",
    "dspritesori": r"dspritesori(ent(ation)?)?",
    "smallnorbazi": r"s(mall)?norbazi(m|muth)?",
    "smallnorbele": r"s(mall)?norbele(v|vation)?",
    "imagenet": r"imagenet(1k|2012)?|ilsvrc2012",
}


def canonical(name: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "", name.lower()).removeprefix("vtab")
    for known, pattern in _SPELLINGS.items():
        if re.fullmatch(pattern, plain):
            return known
    return plain


def rule_on(task_name: str, rule: str) -> str:
    return rule if canonical(task_name) == "imagenet" else ELSEWHERE.get(rule, rule)


def size_class(images: int) -> SizeClass:
    if images < MEDIUM_TASK_IMAGES:
        return "small"
    if images < LARGE_TASK_IMAGES:
        return "medium"
    return "large"


def held_out_share(name: str, images: int) -> float:
    """Returns the ViT paper's share for validation, and for other tasks that of its task nearest in size."""
    return _HELD_OUT_BY_NAME.get(canonical(name), _HELD_OUT_BY_SIZE[size_class(images)])
