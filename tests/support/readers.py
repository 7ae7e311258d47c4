"""Reading back what the product wrote, for tests in several rooms."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import torch
from helpers import ROOT, last_checkpoint, picture, unavailable

import swinvit
from swinvit.data.shards.reader import Reader
from swinvit.data.sources.opening import open_dataset

LOADER = """
import sys, torch
sys.modules["swinvit"] = None
from PIL import Image
from safetensors.torch import save_file
image = Image.open(sys.argv[1])
for folder in sys.argv[2:]:
    if "timm" in folder.split("/")[-1]:
        import timm
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)[None]
        out = model(pixels)
    else:
        import transformers
        model, info = transformers.AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        pixels = transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt").pixel_values
        out = model.eval()(pixels).logits
    save_file({"pixels": pixels.contiguous(), "out": out.contiguous()}, f"{folder}.out")
"""


def contents(address, **options):
    dataset = open_dataset(address if isinstance(address, list) else str(address), **options)
    images, names = Reader(dataset).read(np.arange(len(dataset))), dataset.class_names
    labels = [names[label] if label >= 0 else None for label in dataset.samples["label"]]
    return list(zip(dataset.keys, labels, images))


def recipe_for(data, *more):
    return swinvit.load_recipe("tiny_vit", [f"data.train={data}", "data.image_size=16", "train.batch_size=2", *more])


def shard_bytes(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.tar")}


def tensor_files(run):
    return {path.name: path.read_bytes() for path in last_checkpoint(run).glob("*.safetensors")}


def distance(first, second):
    """Between two sets of named tensors, relative to the second."""
    assert first.keys() == second.keys()
    flat = [torch.cat([side[name].flatten() for name in first]) for side in (first, second)]
    return ((flat[0] - flat[1]).norm() / flat[1].norm()).item()


def rendered(page):
    """The page's DOM after its scripts have run in a real browser."""
    if not (browser := shutil.which("chromium")):
        unavailable("needs chromium")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={page.parent / 'profile'}"]
    command = [browser, *flags, *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def shell_blocks(page, below=""):
    return re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text().partition(below or "#")[2], re.DOTALL)


def assert_exports_agree(exports, scratch):
    """`exports` maps each folder to the weights it came from. They are loaded where swinvit cannot be imported."""
    from safetensors.torch import load_file

    from swinvit.data.images.normalization import normalize
    from swinvit.data.images.preprocessing import evaluation_crop

    (scratch / "image.jpg").write_bytes(data := picture(3, size=(300, 256)))
    subprocess.run([sys.executable, "-c", LOADER, scratch / "image.jpg", *exports], check=True)
    for folder, source in exports.items():
        theirs, ours = load_file(f"{folder}.out"), swinvit.load_model(source)
        inputs = ours.card.preprocessing
        prepared = normalize(torch.tensor(evaluation_crop(data, inputs))[None], inputs.mean, inputs.std)
        assert (prepared - theirs["pixels"]).abs().mean() < 0.03
        with torch.no_grad():
            expected = ours.tokens(theirs["pixels"])[:, 0] if "backbone" in folder.name else ours(theirs["pixels"])
        torch.testing.assert_close(theirs["out"], expected, atol=1e-4, rtol=0)


VIT_TI, SWIN_T = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", "timm/swin_tiny_patch4_window7_224.ms_in1k"


def assert_compiles(table):
    if not shutil.which("pdflatex"):
        unavailable("needs pdflatex and booktabs")
    paper = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}\input{{{table.name}}}\end{{document}}"
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-jobname=paper", paper]
    result = subprocess.run(command, cwd=table.parent, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0 and (table.parent / "paper.pdf").exists(), result.stdout[-2000:]
