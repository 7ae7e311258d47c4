"""audit.png: some images with the names of their classes, each beside what training would make of it."""

import glob
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

from swinvit.data.dataset import Dataset, Encoded
from swinvit.data.images.augment import augment
from swinvit.data.images.crops import CROP_DRAWS, Crop, training_crops
from swinvit.data.images.custom import CustomAugmentation
from swinvit.data.images.decode import decode, decodes
from swinvit.data.images.deep import ValueRange, scaling_for
from swinvit.data.images.draws import Draws
from swinvit.data.randomness import hashes, key, uniform
from swinvit.data.shards.reader import Reader
from swinvit.data.synsets import english_names
from swinvit.outputs import Format, Output
from swinvit.recipe.schema import Recipe

COLUMNS = 4  # of pairs. Mixup blends neighbours, which an even number of columns keeps in one row
ROWS = 6
CELLS = COLUMNS * ROWS
DRAWN_ROWS = 8 * CELLS  # more than are shown, since some repeat
READ_ROWS = 2 * CELLS  # and some may not decode
SIDE = 128
TEXT_HEIGHT = 18
FONT_SIZE = 13
MAX_TITLE_LENGTH = 100
GAP = 12
CELL_WIDTH = 2 * SIDE + GAP
CELL_HEIGHT = SIDE + TEXT_HEIGHT + GAP // 2
SHEET_SIZE = COLUMNS * CELL_WIDTH, ROWS * CELL_HEIGHT
UNRECORDED_SIZE = 1024, 768  # of the sheets of the first release


def sheet_output(path: Path) -> Output:
    def recognise(folder: Path) -> list[str]:
        with Image.open(path) as image:
            is_sheet = (image.format, image.mode, image.info) == ("PNG", "RGB", {})
            return [path.name] if is_sheet and image.size in (UNRECORDED_SIZE, SHEET_SIZE) else []

    return Output(path.parent, Format("contact sheet", (glob.escape(path.name),), recognise=recognise))


def _with_english(name: str, english: Mapping[str, str]) -> str:
    if name not in english:
        return name
    first_synonym = english[name].partition(",")[0]
    return f"{first_synonym} ({name})"


def titles_of(dataset: Dataset, rows: np.ndarray) -> list[str]:
    """Returns each image's classes, with an English name for a synset; or else its caption or its key."""
    english = english_names()
    titles = []
    for row, labels in zip(rows.tolist(), dataset.labels(rows)):
        title = ", ".join(_with_english(dataset.class_names[label], english) for label in labels if label >= 0)
        if not title and dataset.captions:
            title = dataset.captions[row]
        titles.append(title or dataset.keys[row])
    return titles


def _augmented(images: list[bytes], recipe: Recipe, value_range: ValueRange | None) -> list[Image.Image]:
    """Augments at the recipe's own size, so that the sheet shows how much a small input loses."""
    size = recipe.data.image_size
    positions = range(len(images))
    all_draws = uniform(key(0, "crop"), positions, CROP_DRAWS).tolist()
    requests = [[Crop(recipe.augment, draws, size)] for draws in all_draws]
    crops = [training_crops(Encoded(data), request, value_range)[0] for data, request in zip(images, requests)]
    pixels = torch.from_numpy(np.ascontiguousarray(crops))
    if custom := CustomAugmentation.of(recipe.augment):
        pixels = custom(pixels, Draws(0, 0, positions, pixels.device))
    normalised = torch.empty(len(images), 3, size, size)
    augment(pixels, normalised, recipe, 0, positions, 1.0)
    channels_last = normalised.permute(0, 2, 3, 1).numpy()  # [B, 3, H, W] -> [B, H, W, 3]
    values = channels_last * recipe.data.std + recipe.data.mean
    shown = (values * 255).round().clip(0, 255).astype(np.uint8)
    resampling = Image.Resampling.NEAREST if size < SIDE else Image.Resampling.BICUBIC
    return [Image.fromarray(each).resize((SIDE, SIDE), resampling) for each in shown]


def _cell(original: Image.Image, view: Image.Image, title: str) -> Image.Image:
    cell = Image.new("RGB", (2 * SIDE, SIDE + TEXT_HEIGHT), "white")
    cell.paste(ImageOps.pad(original, (SIDE, SIDE), color="white"), (0, TEXT_HEIGHT))
    cell.paste(view, (SIDE, TEXT_HEIGHT))
    printable = title[:MAX_TITLE_LENGTH].encode(errors="replace").decode()
    text = " ".join(printable.split())
    ImageDraw.Draw(cell).text((0, 1), text, "black", ImageFont.load_default(FONT_SIZE))
    return cell


def write_contact_sheet(
    dataset: Dataset, recipe: Recipe, value_range: ValueRange | None, output: Output, path: Path
) -> str | None:
    drawn = hashes(key(0, "sheet"), np.arange(DRAWN_ROWS)) % np.uint64(len(dataset))
    distinct = list(dict.fromkeys(drawn.tolist()))
    rows = np.array(distinct[:READ_ROWS])
    images = Reader(dataset).read(rows)
    shown = [place for place, data in enumerate(images) if decodes(data)][:CELLS]
    if not shown:
        return None
    images = [images[place] for place in shown]
    originals = [Image.fromarray(decode(data, SIDE, scaling=scaling_for(value_range))) for data in images]
    cells = map(_cell, originals, _augmented(images, recipe, value_range), titles_of(dataset, rows[shown]))
    sheet = Image.new("RGB", SHEET_SIZE, "white")
    for number, cell in enumerate(cells):
        row, column = divmod(number, COLUMNS)
        sheet.paste(cell, (column * CELL_WIDTH + GAP // 2, row * CELL_HEIGHT))
    with output.replacing() as new:
        sheet.save(new / path.name, "PNG")
    return str(path)
