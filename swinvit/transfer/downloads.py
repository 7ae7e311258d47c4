"""Tasks that `NAME=download` fetches into the cache."""

from pathlib import Path

import numpy as np

from swinvit.data.sources.layouts.cifar import write_arrays
from swinvit.disks import cache_home, explain
from swinvit.errors import UserError, nearest


def _digits(folder: Path) -> Path:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise UserError("The digits come with scikit-learn. Run: pip install scikit-learn") from None
    digits = load_digits()
    return Path(write_arrays(folder, (digits.images * 255 / 16).round().astype(np.uint8), digits.target, None))


def download_task(name: str) -> Path:
    """Into the cache. Once it is there this needs no network."""
    folder = cache_home() / "downloads" / name
    if name == "digits":
        return _digits(folder)
    fetchers = {  # torchvision's class, and where it leaves the files
        "cifar10": ("CIFAR10", "cifar-10-batches-py"),
        "cifar100": ("CIFAR100", "cifar-100-python"),
        "pets": ("OxfordIIITPet", "oxford-iiit-pet"),
        "flowers102": ("Flowers102", "flowers-102"),
        "eurosat": ("EuroSAT", "eurosat/2750"),
    }
    if name not in fetchers:
        raise UserError(f"{name} cannot be downloaded; give its path. {nearest(name, [*fetchers, 'digits'])}")
    kind, place = fetchers[name]
    if not (folder / "done").exists():
        from torchvision import datasets

        source = getattr(datasets, kind)
        try:
            if name.startswith("cifar"):  # its constructor would unpickle them
                datasets.utils.download_and_extract_archive(
                    source.url, folder, filename=source.filename, md5=source.tgz_md5
                )
            else:
                source(folder, download=True)
        except (OSError, RuntimeError) as error:
            raise explain(error, folder) or UserError(
                f"Cannot download {name}: {error}. Run `swinvit stage` on a machine with internet."
            ) from None
        (folder / "done").touch()
    return folder / place
