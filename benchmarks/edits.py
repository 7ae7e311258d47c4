"""The edits that planted copies get. Each takes a PIL image and a random.Random."""

import io
import math
from random import Random

from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

BICUBIC = Image.Resampling.BICUBIC


def encoded(image, quality=90):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def crop(image, random, areas=(0.5, 0.95)):
    """Anywhere, with a changed aspect ratio."""
    area = random.uniform(*areas)
    stretch = random.uniform(max(area, 3 / 4), min(1 / area, 4 / 3))
    width, height = round(image.width * (area * stretch) ** 0.5), round(image.height * (area / stretch) ** 0.5)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height))


def text(image, random):
    image, size = image.copy(), round(image.height * random.uniform(0.07, 0.12))
    place = (image.width * random.uniform(0.03, 0.2), image.height * random.uniform(0.03, 0.85))
    options = {"font": ImageFont.load_default(size), "stroke_width": 1 + size // 20, "stroke_fill": "black"}
    ImageDraw.Draw(image).text(place, "Stock photo 2048", "white", **options)
    return image


def brightness(image, random):
    image = ImageEnhance.Brightness(image).enhance(random.uniform(0.6, 1.4))
    return ImageEnhance.Contrast(image).enhance(random.uniform(0.6, 1.4))


def border(image, random):
    colour = random.choice(["white", "black", tuple(random.randrange(256) for _ in range(3))])
    return ImageOps.expand(image, round(max(image.size) * random.uniform(0.03, 0.15)), colour)


SINGLE = {
    "JPEG quality 30": lambda image, _: Image.open(io.BytesIO(encoded(image, 30))),
    "half size": lambda image, _: image.resize((image.width // 2, image.height // 2), BICUBIC),
    "squashed": lambda image, _: image.resize((224, 224), BICUBIC),
    "32 px, squashed": lambda image, _: image.resize((32, 32), BICUBIC),
    "32 px, centre crop": lambda image, _: ImageOps.fit(image, (32, 32), BICUBIC),
    "mirrored": lambda image, _: ImageOps.mirror(image),
    "off-centre crop": crop,
    "grey": lambda image, _: image.convert("L").convert("RGB"),
    "brightness, contrast": brightness,
    "border": border,
    "text overlay": text,
}


def two_edits(image, random):
    """Any two. A thumbnail is made last, as it is in life."""
    names = random.sample(list(SINGLE), 2)
    for name in sorted(names, key=lambda name: name.startswith("32 px")):
        image = SINGLE[name](image, random)
    return image


def cover(image, random):
    """A ninth of the picture, anywhere, by a plain colour or by a sticker of noise."""
    image = image.copy()
    size = image.width // 3, image.height // 3
    sticker = Image.frombytes("RGB", (4, 4), random.randbytes(48)).resize(size, BICUBIC)
    patch = random.choice([sticker, *(Image.new("RGB", size, colour) for colour in ("black", "white", "red"))])
    image.paste(patch, (random.randint(0, image.width - size[0]), random.randint(0, image.height - size[1])))
    return image


def tilt(image, random):
    """With black corners, in the same frame or a larger one, or cropped so that there are none."""
    degrees = random.choice([-1, 1]) * random.uniform(5, 12)
    kind = random.choice(["same frame", "larger frame", "cropped"])
    tilted = image.rotate(degrees, BICUBIC, expand=kind == "larger frame")
    if kind != "cropped":
        return tilted
    angle = math.radians(abs(degrees))
    off = (1 - 1 / (math.cos(angle) + math.sin(angle) * max(image.size) / min(image.size))) / 2
    return tilted.crop((off * image.width, off * image.height, (1 - off) * image.width, (1 - off) * image.height))


HARDER = {
    "two edits": two_edits,
    "rotation": lambda image, random: image.rotate(random.uniform(-5, 5), BICUBIC),
}
HARDEST = {
    "crop of 25 to 45%": lambda image, random: crop(image, random, (0.25, 0.45)),
    "a ninth covered": cover,
    "tilt of 5 to 12 degrees": tilt,
    "quarter turn": lambda image, random: image.rotate(random.choice([90, 270]), expand=True),
}
EDITS = SINGLE | HARDER | HARDEST

# All of AugLy's edits that need no second picture and change this one at their defaults (Papakipos and Bitton, 2022).
# Only meme_format is left out, which fails with today's Pillow.
AUGLY = """apply_pil_filter blur change_aspect_ratio crop encoding_quality grayscale hflip overlay_emoji
    overlay_onto_screenshot overlay_stripes overlay_text pad pad_square perspective_transform random_noise rotate scale
    shuffle_pixels skew vflip"""


def of_augly():
    import augly.image
    import numpy

    numpy.float = float  # its perspective_transform uses this name, which NumPy has dropped

    def with_defaults(name):
        return lambda image, _: getattr(augly.image, name)(image).convert("RGB")

    return {f"AugLy {name}": with_defaults(name) for name in AUGLY.split()}


def drawn(seed):
    """A picture that is a copy of nothing: blank, split in two, or a shape on white."""
    chance, kind = Random(seed), seed % 4
    image = Image.new("RGB", (120, 120), "white" if kind > 1 else tuple(chance.choices(range(256), k=3)))
    corners = [chance.randint(5, 40), chance.randint(5, 40), chance.randint(70, 115), chance.randint(70, 115)]
    draw, colour = ImageDraw.Draw(image), tuple(chance.choices(range(200), k=3))
    if kind == 1:
        draw.rectangle([0, 0, 120, corners[3]], colour)
    elif kind == 2:
        draw.ellipse(corners, colour)
    elif kind == 3:
        draw.regular_polygon((60, 60, 50), 3 + seed % 3, fill=colour)
    return encoded(image)
