"""The edits that planted copies get. Each takes a PIL image and a random.Random."""

import io
from random import Random

from PIL import Image, ImageDraw, ImageEnhance, ImageFont, ImageOps

BICUBIC = Image.Resampling.BICUBIC


def encoded(image, quality=90):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality)
    return file.getvalue()


def crop(image, random):
    """Anywhere, with 50 to 95% of the area and a changed aspect ratio."""
    area = random.uniform(0.5, 0.95)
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


HARDER = {
    "two edits": two_edits,
    "rotation": lambda image, random: image.rotate(random.uniform(-5, 5), BICUBIC),
}
EDITS = SINGLE | HARDER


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
