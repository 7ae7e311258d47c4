"""The names of logged values in TensorBoard and in trackers, which group them by what comes before the slash."""

_GROUPS = {
    "speed": ("images_per_s", "data_wait", "memory_gb", "mfu", "eta_s"),
    "health": ("skipped", "bad_samples", "loss_scale"),
    "run": ("recipe", "samples", "epoch"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}


def tag_of(name: str) -> str:
    if name.startswith("val_"):
        return name.replace("_", "/", 1)
    return f"{_GROUP_OF.get(name, 'train')}/{name}"
