"""What a task's name says about it. Imports nothing heavy."""

import re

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
    return next((known for known, pattern in _SPELLINGS.items() if re.fullmatch(pattern, plain)), plain)


def held_out_share(name: str, images: int) -> float:
    """The ViT paper's, and for other tasks that of its task nearest in size."""
    known = {"imagenet": 0.01, "cifar10": 0.02, "cifar100": 0.02, "pets": 0.1, "flowers102": 0.1}
    return known.get(canonical(name), 0.1 if images < 20_000 else 0.02 if images < 500_000 else 0.01)
