"""The wheel, outside the checkout, doing what the README says."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution

from helpers import ROOT, events, series, write_images
from packaging.requirements import Requirement
from readers import shell_blocks

SMALL_RECIPE = (
    "model: {name: vit_tiny_patch8_32, dim: 24, depth: 1}\ndata: {image_size: 32}\ntrain: {steps: 6, batch_size: 16}\n"
)


def declared_distributions():
    """What installing the package with no extras would bring."""
    pending = [
        Requirement(line) for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ]
    found = {}
    for wanted in pending:
        for extra in {"", *wanted.extras}:
            if (wanted.name, extra) not in found:
                own = found[wanted.name, extra] = distribution(wanted.name)
                needs = map(Requirement, own.requires or ())
                pending += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return found.values()


def install_wheel(folder):
    """Into a new environment that borrows only the declared dependencies. Returns a PATH with no compiler on it."""
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT],
        check=True,
        capture_output=True,
    )
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    python = folder / "env" / "bin" / "python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--quiet", *folder.glob("*.whl")],
        check=True,
    )
    packages = next(folder.glob("env/lib/*/site-packages"))
    for borrowed in declared_distributions():
        for name in {file.parts[0] for file in borrowed.files} - {"..", *os.listdir(packages)}:
            (packages / name).symlink_to(borrowed.locate_file(name))
    (python.parent / "accelerate").write_text(
        f"#!{python}\nfrom accelerate.commands.accelerate_cli import main\nmain()\n"
    )
    (python.parent / "accelerate").chmod(0o755)
    for tool in ("cp", "uname", "df"):
        (python.parent / tool).symlink_to(shutil.which(tool))
    return str(python.parent)


def test_the_readme_runs_from_the_wheel_with_no_compiler(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": install_wheel(tmp_path)
    }
    (work := tmp_path / "work").mkdir()
    write_images(work / "photos", 3, 20)
    write_images(work / "pets", 2, 10, seed=7)
    (work / "tiny_vit.yaml").write_text(SMALL_RECIPE)  # found before the shipped one
    (block,) = shell_blocks("README.md", "## On one machine")[:1]
    result = subprocess.run(
        [shutil.which("bash"), "-ec", block], cwd=work, env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    (start,) = events(work / "runs" / "tiny_vit", "started")
    assert (start["engine"], start["ranks"], start["software"]["commit"]) == ("ZeRO-2", 2, None)
    assert series(work / "runs" / "tiny_vit", "val_top1") and "fewshot" in (work / "table.csv").read_text()
    assert os.access(work / "slurm" / "job.sh", os.R_OK) and (work / "pipelines" / "demo.yaml").exists()

    checked = subprocess.run(
        ["swinvit", "gpu-check", "network"], cwd=work, env=variables, capture_output=True, text=True
    )
    assert checked.returncode == 0 and "ok  network: collectives" in checked.stdout, checked.stdout + checked.stderr


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                f"{page.name}: {anchor}"
            )
