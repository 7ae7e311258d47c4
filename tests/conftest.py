import gc
import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, SHARED, unavailable, write_images
from hypothesis import HealthCheck, settings

# Before torch is imported: with two test processes on two cores, spare threads only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # every run collects garbage, and need not look through the libraries


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["SWINVIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real():
    """real("photos") is the folder of that set of real images."""

    def unpack(name):
        if not (SHARED / "data" / f"{name}.tar.gz").exists():
            unavailable(f"needs the {name} images in {SHARED}/data")
        folder = Path(os.environ.get("SWINVIT_TEST_DATA", ROOT / "build" / "data"))
        from filelock import FileLock

        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{name}.lock"):
            subprocess.run(["bash", SHARED / "data" / "unpack", folder, name], check=True)
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def hub():
    """hub("timm/...") is `hf:timm/...`, once it is known to download."""
    from swinvit.errors import UserError
    from swinvit.models.formats.weights import download

    def fetch(repo, files=("model.safetensors", "*.json")):
        try:
            download(repo, list(files))
        except UserError as error:
            unavailable(f"needs the model hub: {error}")
        return f"hf:{repo}"

    return fetch


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Class folders of generated images, and the same packed with a held-out split."""
    from swinvit.prepare.pack import pack
    from swinvit.prepare.pack_plan import PackOptions

    root = tmp_path_factory.mktemp("shapes")
    write_images(root / "folders", classes=5, each=30)
    pack(str(root / "folders"), root / "packed", PackOptions(holdout=5))
    return root
