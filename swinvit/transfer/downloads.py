"""Tasks that `NAME=download` fetches into the cache."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinvit.data.sources.layouts.cifar import write_arrays
from swinvit.disks import cache_home, explain
from swinvit.errors import UserError, nearest


class _Download(NamedTuple):
    torchvision_class: str
    subfolder: str  # where it leaves the files


_DOWNLOADS = {
    "cifar10": _Download("CIFAR10", "cifar-10-batches-py"),
    "cifar100": _Download("CIFAR100", "cifar-100-python"),
    "pets": _Download("OxfordIIITPet", "oxford-iiit-pet"),
    "flowers102": _Download("Flowers102", "flowers-102"),
    "eurosat": _Download("EuroSAT", "eurosat/2750"),
}
DIGITS_WHITE = 16  # scikit-learn's digits have values from 0 to this


def _digits(folder: Path) -> Path:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("The digits come with scikit-learn. Run: pip install scikit-learn") from None
    digits = load_digits()
    images = (digits.images * 255 / DIGITS_WHITE).round().astype(np.uint8)
    return Path(write_arrays(folder, images, digits.target, None))


def _fetch(name: str, folder: Path) -> None:
    from torchvision import datasets

    source = getattr(datasets, _DOWNLOADS[name].torchvision_class)
    try:
        if name.startswith("cifar"):  # its constructor would unpickle them
            datasets.utils.download_and_extract_archive(
                source.url, folder, filename=source.filename, md5=source.tgz_md5
            )
        else:
            source(folder, download=True)
    except (OSError, RuntimeError) as error:
        if of_the_disk := explain(error, folder):
            raise of_the_disk from None
        raise UserError(f"Cannot download {name}: {error}. Run `swinvit stage` on a machine with internet.") from None


def download_task(name: str) -> Path:
    """Returns the task's place in the cache. Once it is there this needs no network."""
    folder = cache_home() / "downloads" / name
    if name == "digits":
        return _digits(folder)
    if name not in _DOWNLOADS:
        raise UserError(f"{name} cannot be downloaded; give its path. {nearest(name, [*_DOWNLOADS, 'digits'])}")
    if not (folder / "done").exists():
        _fetch(name, folder)
        (folder / "done").touch()
    return folder / _DOWNLOADS[name].subfolder
