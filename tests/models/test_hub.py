"""A hub cache that another library filled with only the files that it reads."""

import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from swinvit.errors import UserError
from swinvit.models.formats.weights import download, skim_card

SWIN = "microsoft/swin-tiny-patch4-window7-224"
TIMM = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@pytest.fixture
def cache_with(hub, tmp_path, monkeypatch):
    """Switches to a new cache that holds only some files of a repository, and returns their folder."""

    def make(repo, names):
        hub(repo)
        whole = download(repo, ["model.safetensors"])
        root = tmp_path / whole.parents[1].name
        shutil.copytree(whole.parents[1] / "refs", root / "refs")
        folder = root / "snapshots" / whole.name
        folder.mkdir(parents=True)
        for name in names:
            (folder / name).symlink_to((whole / name).resolve())
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        return folder

    return make


@pytest.mark.parametrize(("repo", "kept"), [(SWIN, ["config.json"]), (SWIN, []), (TIMM, [])])
def test_what_is_missing_is_fetched_and_the_weights_are_not(hub, cache_with, repo, kept):
    expected = skim_card(hub(repo))
    folder = cache_with(repo, ["model.safetensors", *kept])
    assert skim_card(f"hf:{repo}") == expected
    assert not Path(os.path.realpath(folder / "model.safetensors")).is_relative_to(folder.parents[1])


def test_offline_it_says_what_is_missing(cache_with, monkeypatch):
    folder = cache_with(SWIN, ["model.safetensors", "config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="lacks preprocessor_config.json.*swinvit stage"):
        skim_card(f"hf:{SWIN}")
    with pytest.raises(UserError, match="has no preprocessor_config.json"):
        skim_card(str(folder))


def test_a_timm_model_needs_no_preprocessor_config(cache_with, monkeypatch):
    cache_with(TIMM, ["model.safetensors", "config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert skim_card(f"hf:{TIMM}").preprocessing.mean == (0.5, 0.5, 0.5)
