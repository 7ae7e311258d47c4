"""Augmentation of square uint8 images [B, 3, SIZE, SIZE], in one pass for each RandAugment operation and one more.

`randaugment.py` and `augment.py` in `data/images/` are the references, and say what each step does. Here every image
has a row of settings, and a program does to one channel of one image whatever that row asks.
"""

import triton
import triton.language as tl

# An operation's code is its place in this list. Any other code leaves the image as it is.
OPERATIONS = (
    "auto_contrast", "equalize", "invert", "posterize", "solarize", "solarize_add", "contrast", "brightness",
    "colour", "sharpness", "warp", "cutout", "blur_x", "blur_y", "hue",
)  # fmt: skip
(
    AUTO_CONTRAST, EQUALIZE, INVERT, POSTERIZE, SOLARIZE, SOLARIZE_ADD, CONTRAST, BRIGHTNESS,
    COLOUR, SHARPNESS, WARP, CUTOUT, BLUR_X, BLUR_Y, HUE,
) = (tl.constexpr(code) for code in range(len(OPERATIONS)))  # fmt: skip
OPERATION_ROW = tl.constexpr(12)  # the code, the amount, a warp's six numbers, and cutout's box
BLUR_REACH = tl.constexpr(6)
FINISH_ROW = tl.constexpr(10)  # erasing's box and its noise's offset, mixup's share, and CutMix's box


@triton.jit
def _load(channel, at, within):
    return tl.load(channel + at, mask=within, other=0).to(tl.float32)


@triton.jit
def _store(channel, at, values, SIZE: tl.constexpr):
    tl.store(channel + at, tl.clamp(values, 0.0, 255.0).to(tl.uint8), mask=at < SIZE * SIZE)


@triton.jit
def _blend(values, base, amount):
    """Written so that a value that equals its base comes back exactly, and is not rounded down a level."""
    return base + (values - base) * amount


@triton.jit
def _grey(image, at, SIZE: tl.constexpr):
    within = at < SIZE * SIZE
    red = _load(image, at, within)
    green = _load(image + SIZE * SIZE, at, within)
    blue = _load(image + 2 * SIZE * SIZE, at, within)
    return tl.floor(red * 0.2989 + green * 0.587 + blue * 0.114)


@triton.jit
def _inside(box, at, SIZE: tl.constexpr):
    y, x = at // SIZE, at % SIZE
    return (y >= tl.load(box)) & (x >= tl.load(box + 1)) & (y < tl.load(box + 2)) & (x < tl.load(box + 3))


@triton.jit
def _stretched_levels(channel, code, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """What auto_contrast or equalize makes of each of the 256 levels."""
    levels = tl.arange(0, 256)
    counts = tl.zeros((256,), tl.int32)
    for first in range(0, SIZE * SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        counts += tl.histogram(_load(channel, at, at < SIZE * SIZE).to(tl.int32), 256)
    counts -= tl.where(levels == 0, tl.cdiv(SIZE * SIZE, BLOCK) * BLOCK - SIZE * SIZE, 0)  # zeros past the end
    low = tl.min(tl.where(counts > 0, levels, 255))
    high = tl.max(tl.where(counts > 0, levels, 0))
    step = (SIZE * SIZE - tl.sum(tl.where(levels == high, counts, 0))) // 255
    table = levels.to(tl.float32)
    if code == AUTO_CONTRAST and high > low:
        table = (levels - low) * (tl.div_rn(1.0, (high - low).to(tl.float32)) * 255)
    elif code == EQUALIZE and step > 0:
        table = ((tl.cumsum(counts, 0) - counts + step // 2) // step).to(tl.float32)
    return table


@triton.jit
def _mean_grey(image, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, SIZE * SIZE, BLOCK):
        total += _grey(image, first + tl.arange(0, BLOCK), SIZE).to(tl.int32)
    return tl.sum(total.to(tl.int64)).to(tl.float32) / (SIZE * SIZE)


@triton.jit
def _new_levels(image, channel, code, amount, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """For an operation that treats all pixels of a level alike, what it makes of each."""
    levels = tl.arange(0, 256)
    table = levels.to(tl.float32)
    if (code == AUTO_CONTRAST) | (code == EQUALIZE):
        table = _stretched_levels(channel, code, SIZE, BLOCK)
    elif code == INVERT:
        table = 255 - table
    elif code == POSTERIZE:
        table = (levels & (256 - (1 << (8 - amount.to(tl.int32))))).to(tl.float32)
    elif code == SOLARIZE:
        table = tl.where(table >= amount, 255 - table, table)
    elif code == SOLARIZE_ADD:
        table = tl.where(table < 128, table + amount, table)
    elif code == CONTRAST:
        table = _blend(table, _mean_grey(image, SIZE, BLOCK), amount)
    elif code == BRIGHTNESS:
        table = table * amount
    return table


@triton.jit
def _sharpened(channel, at, amount, SIZE: tl.constexpr):
    y, x = at // SIZE, at % SIZE
    inner = (y > 0) & (x > 0) & (y < SIZE - 1) & (x < SIZE - 1)
    own = _load(channel, at, at < SIZE * SIZE)
    total = 4 * own
    for neighbour in tl.static_range(9):
        total += _load(channel, at + (neighbour // 3 - 1) * SIZE + (neighbour % 3 - 1), inner)
    return tl.where(inner, _blend(own, tl.floor(total / 13 + 0.5), amount), own)


@triton.jit
def _turned(image, at, colour, turn, SIZE: tl.constexpr):
    within = at < SIZE * SIZE
    red = _load(image, at, within)
    green = _load(image + SIZE * SIZE, at, within)
    blue = _load(image + 2 * SIZE * SIZE, at, within)
    value = tl.maximum(tl.maximum(red, green), blue)
    chroma = value - tl.minimum(tl.minimum(red, green), blue)
    unless_red = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = tl.where(value == red, green - blue, unless_red) / tl.maximum(chroma, 1.0)
    phase = sixths + 6 * turn + (5 - 2 * colour)
    phase -= 6 * tl.floor(phase / 6)
    return value + 0.5 - chroma * tl.clamp(tl.minimum(phase, 4 - phase), 0.0, 1.0)


@triton.jit
def _blurred(channel, at, sigma, stride, SIZE: tl.constexpr):
    place = at // stride % SIZE
    total = tl.zeros(at.shape, tl.float32)
    weights = 0.0
    for offset in range(-BLUR_REACH, BLUR_REACH + 1):
        weight = tl.exp(-0.5 * offset * offset / (sigma * sigma))
        neighbour = tl.minimum(tl.maximum(place + offset, 0), SIZE - 1)
        total += weight * _load(channel, at + (neighbour - place) * stride, at < SIZE * SIZE)
        weights += weight
    return total / weights + 0.5


@triton.jit
def _pixel(channel, y, x, fill, SIZE: tl.constexpr):
    within = (y >= 0) & (x >= 0) & (y < SIZE) & (x < SIZE)
    return tl.where(within, _load(channel, (y * SIZE + x).to(tl.int32), within), fill)


@triton.jit
def _warped(channel, at, matrix, fill, SIZE: tl.constexpr, BILINEAR: tl.constexpr):
    down = (at // SIZE * 2 + 1) / SIZE - 1
    across = (at % SIZE * 2 + 1) / SIZE - 1
    x = tl.load(matrix) * across + (tl.load(matrix + 1) * down + tl.load(matrix + 2))
    y = tl.load(matrix + 3) * across + (tl.load(matrix + 4) * down + tl.load(matrix + 5))
    x = ((x + 1) * SIZE - 1) / 2
    y = ((y + 1) * SIZE - 1) / 2
    if BILINEAR:
        top, left = tl.floor(y), tl.floor(x)
        upper = _pixel(channel, top, left, fill, SIZE)
        upper += (_pixel(channel, top, left + 1, fill, SIZE) - upper) * (x - left)
        lower = _pixel(channel, top + 1, left, fill, SIZE)
        lower += (_pixel(channel, top + 1, left + 1, fill, SIZE) - lower) * (x - left)
        values = upper + (lower - upper) * (y - top)
    else:
        values = _pixel(channel, tl.floor(y + 0.5), tl.floor(x + 0.5), fill, SIZE)
    return values + 0.5


@triton.jit
def operate(pixels, out, rows, fills, SIZE: tl.constexpr, BILINEAR: tl.constexpr, BLOCK: tl.constexpr):
    number, colour = tl.program_id(0) // 3, tl.program_id(0) % 3
    image = pixels + number.to(tl.int64) * (3 * SIZE * SIZE)
    channel = image + colour * (SIZE * SIZE)
    result = out + tl.program_id(0).to(tl.int64) * (SIZE * SIZE)
    row = rows + number * OPERATION_ROW
    code, amount = tl.load(row).to(tl.int32), tl.load(row + 1)
    table = _new_levels(image, channel, code, amount, SIZE, BLOCK)
    for first in range(0, SIZE * SIZE, BLOCK):
        at = first + tl.arange(0, BLOCK)
        own = _load(channel, at, at < SIZE * SIZE)
        if code == COLOUR:
            values = _blend(own, _grey(image, at, SIZE), amount)
        elif code == SHARPNESS:
            values = _sharpened(channel, at, amount, SIZE)
        elif code == WARP:
            values = _warped(channel, at, row + 2, tl.load(fills + colour), SIZE, BILINEAR)
        elif (code == BLUR_X) | (code == BLUR_Y):
            values = _blurred(channel, at, amount, tl.where(code == BLUR_X, 1, SIZE), SIZE)
        elif code == HUE:
            values = _turned(image, at, colour, amount, SIZE)
        elif code == CUTOUT:
            values = tl.where(_inside(row + 8, at, SIZE), 128.0, own)
        else:
            values = tl.gather(table, own.to(tl.int32), 0)
        _store(result, at, values, SIZE)


@triton.jit
def _normalised_and_erased(pixels, rows, affine, noise, number, colour, at, SIZE: tl.constexpr):
    channel = pixels + (number.to(tl.int64) * 3 + colour) * (SIZE * SIZE)
    values = _load(channel, at, at < SIZE * SIZE) * tl.load(affine + colour) + tl.load(affine + 3 + colour)
    row = rows + number * FINISH_ROW
    erased = _inside(row, at, SIZE)
    own_noise = noise + tl.load(row + 4).to(tl.int32) + colour * (SIZE * SIZE)
    return tl.where(erased, tl.load(own_noise + at, mask=erased, other=0.0), values)


@triton.jit(do_not_specialize=["images"])
def finish(pixels, out, rows, affine, noise, images, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Normalises, erases and mixes."""
    number, colour = tl.program_id(0) // 3, tl.program_id(0) % 3
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = _normalised_and_erased(pixels, rows, affine, noise, number, colour, at, SIZE)
    partner = _normalised_and_erased(pixels, rows, affine, noise, tl.minimum(number ^ 1, images - 1), colour, at, SIZE)
    row = rows + number * FINISH_ROW
    taken = tl.load(row + 5) + _inside(row + 6, at, SIZE).to(tl.float32)
    result = out + tl.program_id(0).to(tl.int64) * (SIZE * SIZE)
    tl.store(result + at, own + (partner - own) * taken, mask=at < SIZE * SIZE)
