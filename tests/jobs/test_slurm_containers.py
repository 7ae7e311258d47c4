"""Jobs whose ranks run in containers. pyxis_stand_in.sh takes the place of Pyxis, and the host has no swinvit."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import ROOT, small, write_images
from slurm_cluster import cluster_fixture, work_fixture  # noqa: F401
from slurm_site import one_rank_a_gpu, placement, site_fixture, write_probe  # noqa: F401

pytestmark = pytest.mark.slurm
WRITES_A_RUN = "os.makedirs('runs/a', exist_ok=True)"


@pytest.fixture
def image(site, tmp_path):
    shutil.rmtree(site.folder / ".venv")
    (tmp_path / "pyxis").mkdir()
    shutil.copy(ROOT / "tests" / "support" / "pyxis_stand_in.sh", tmp_path / "pyxis" / "srun")
    site.variables["PATH"] = f"{tmp_path / 'pyxis'}:{site.variables['PATH']}"
    image = tmp_path / "image"
    write_probe(image / "bin" / "swinvit", WRITES_A_RUN)
    folders = ["/usr", "/bin", "/lib", "/lib64", "/etc", "/dev", "/proc", "/sys", sys.base_prefix, sys.prefix, ROOT]
    (image / "borrows").write_text("".join(f"{folder}\n" for folder in folders if Path(folder).exists()))
    return image


def use_pyxis(site, image, *mounts):
    options = [f"--container-image={image}", "--container-mounts=" + ",".join(f"{path}:{path}" for path in mounts)]
    site.configure(f"SWINVIT_SRUN_OPTIONS=({shlex.join(options)})")


@pytest.mark.parametrize("site_file", ["slurm/site.sh", "tests/stored/slurm-0.1.0/site.sh"])
def test_with_pyxis_a_run_lands_in_the_folder_that_it_was_submitted_from(site, image, tmp_path, site_file):
    shutil.copy(ROOT / site_file, site.folder / "slurm")
    data, plain, link = tmp_path / "data", tmp_path / "plain", tmp_path / "link"
    data.mkdir()
    plain.mkdir()
    link.symlink_to(plain)
    write_probe(image / "bin" / "swinvit", f"{WRITES_A_RUN}; os.listdir({str(data)!r})")
    site.configure(f'SWINVIT_SRUN_OPTIONS="--container-image={image} --container-mounts={data}:{data}"')

    ranks = site.ranks(site.sbatch(cwd=link, PWD=str(link)))
    assert placement(ranks) == one_rank_a_gpu()
    assert all(seen["cwd"] == str(plain) and "LOCAL_WORLD_SIZE" not in seen for seen in ranks)
    assert (plain / "runs" / "a").is_dir()


def test_a_folder_that_pyxis_cannot_name_must_lie_under_a_mount(site, image, tmp_path):
    use_pyxis(site, image, "/var")
    refused = site.sbatch()
    assert site.cluster.outcome(refused) == 2
    assert "Add a folder above it to --container-mounts" in site.log(refused)

    shutil.copy(ROOT / "slurm" / "site.sh", site.folder / "slurm")
    use_pyxis(site, image, tmp_path)
    assert [seen["cwd"] for seen in site.ranks(site.sbatch())] == [str(site.folder)] * 4
    assert (site.folder / "runs" / "a").is_dir()


def test_real_commands_write_to_a_mounted_disk_and_never_into_the_container(site, image, tmp_path):
    shutil.copy(Path(sys.executable).with_name("swinvit"), image / "bin")
    use_pyxis(site, image, tmp_path)
    write_images(site.folder / "images", 2, 10)
    (site.folder / "p.yaml").write_text("stages: {pack: {command: pack images packed}}")
    site.swinvit("run", "p.yaml", "--slurm")
    site.cluster.wait_until_idle()
    assert list((site.folder / "packed").rglob("*.tar"))

    lost = site.sbatch("--nodes=1", "--gpus=1", arguments=["tiny_vit", *small("tiny_vit", "packed", "/scratch/run")])
    assert site.cluster.outcome(lost) == 2
    assert "/scratch/run is inside this job's container" in site.log(lost)


def test_a_container_command_wraps_each_rank_and_must_keep_its_variables(site, tmp_path):
    shutil.rmtree(site.folder / ".venv")
    write_probe(tmp_path / "apptainer")
    site.configure(f"SWINVIT_CONTAINER=({tmp_path}/apptainer exec $CLEAN --nv '/my images/$(x).sif')")
    ranks = site.ranks(site.sbatch())
    assert placement(ranks) == one_rank_a_gpu()
    assert ranks[0]["arguments"] == ["exec", "--nv", "/my images/$(x).sif", "swinvit", "pretrain", "vit_l16_21k"]

    refused = site.sbatch(CLEAN="--cleanenv")
    assert site.cluster.outcome(refused) == 2
    assert "Remove --cleanenv" in site.log(refused)
