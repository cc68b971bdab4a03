"""Raw pixels to the canvas. It must agree with grpedge.preprocess."""

import triton
import triton.language as tl

from grpedge.kernels import shapes
from grpedge.kernels.common import await_inputs, clamp, power
from grpedge.kernels.fields import FRAME_BYTES, field
from grpedge.preprocess import PAD_LEVEL

_PAD = tl.constexpr(PAD_LEVEL / 255)
_MOST_LEVEL = tl.constexpr(1 + 2**-20)  # division on a GPU is not exact
_TICKETS = tl.constexpr(shapes.TICKETS)


@triton.jit
def resize(frames, canvas, level_sums, counts, tickets, batch, PICTURE: tl.constexpr, ARCH: tl.constexpr):
    """Resize and pad each frame, on [0, 1], as 2x2 space-to-depth: [height / 2, width / 2, 2, 2, R G B 0 or grey].

    One program computes `block` pixels of one canvas, and the sum of their levels: infinite if one exceeds full scale.
    A fixed gamma is applied here. Otherwise the padding is negated, so that `gamma` can tell it. As a Program's first
    launch, this also clears the counters that later ones add to.
    """
    picture, tile = tl.program_id(0) // PICTURE.tiles, tl.program_id(0) % PICTURE.tiles
    await_inputs(ARCH)
    if tile == 0:
        tl.store(counts + 2 * picture + tl.arange(0, 2), 0)
        if picture == 0:
            tl.store(tickets + tl.arange(0, _TICKETS), 0)

    frame = frames + picture * FRAME_BYTES
    index = tile * PICTURE.block + tl.arange(0, PICTURE.block)
    y = index // (2 * PICTURE.width) * 2 + index // 2 % 2 - field(frame, "top")
    x = index // 4 % (PICTURE.width // 2) * 2 + index % 2 - field(frame, "left")
    height, width = field(frame, "height"), field(frame, "width")
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    y, x = clamp(y, 0, height - 1), clamp(x, 0, width - 1)
    sample_type = field(frame, "sample_type")
    if sample_type == 0:
        red, green, blue = _average(frame, y, x, inside, tl.uint8, PICTURE)
    elif sample_type == 1:
        red, green, blue = _average(frame, y, x, inside, tl.uint16, PICTURE)
    elif sample_type == 2:
        red, green, blue = _average(frame, y, x, inside, tl.float16, PICTURE)
    else:
        red, green, blue = _average(frame, y, x, inside, tl.float32, PICTURE)

    full_scale = field(frame, "full_scale")
    red, green, blue = _level(red, full_scale), _level(green, full_scale), _level(blue, full_scale)
    means = red if PICTURE.grey else (red + green + blue) * (1 / 3)
    fits = tl.maximum(red, tl.maximum(green, blue)) <= _MOST_LEVEL
    tl.store(level_sums + tl.program_id(0), tl.sum(tl.where(fits, means, float("inf"))))
    pixels = picture * (PICTURE.height * PICTURE.width) + index
    on_canvas = index < PICTURE.height * PICTURE.width
    red = _padded(red, inside, PICTURE)
    if PICTURE.grey:
        tl.store(canvas + pixels, red, mask=on_canvas)
    else:
        green, blue = _padded(green, inside, PICTURE), _padded(blue, inside, PICTURE)
        colour = tl.reshape(tl.join(tl.join(red, blue), tl.join(green, tl.zeros_like(red))), (PICTURE.block, 4))
        tl.store(canvas + pixels[:, None] * 4 + tl.arange(0, 4)[None, :], colour, mask=on_canvas[:, None])


@triton.jit
def level_sum(level_sums, picture, TILES: tl.constexpr):
    """The total of the sums that `resize` stored for one picture."""
    sums = tl.zeros((1024,), tl.float32)
    for first in range(0, TILES, 1024):
        tiles = first + tl.arange(0, 1024)
        sums += tl.load(level_sums + picture * TILES + tiles, mask=tiles < TILES, other=0.0)
    return tl.sum(sums)


@triton.jit
def _average(frame, y, x, inside, SAMPLE: tl.constexpr, PICTURE: tl.constexpr):
    """Each channel's mean over the window of source pixels that (y, x) stands for, and 0 where not `inside`."""
    source_height, height = field(frame, "source_height"), field(frame, "height")
    source_width, width = field(frame, "source_width"), field(frame, "width")
    area = (height <= source_height) & (width <= source_width) & PICTURE.area
    first_y, start_y, length_y, taps_y = _window(y, source_height, height, area)
    first_x, start_x, length_x, taps_x = _window(x, source_width, width, area)
    pitch, step = field(frame, "pitch"), field(frame, "step")
    address = field(frame, "address")
    reds = address + field(frame, "red")
    greens = address + field(frame, "green")
    blues = address + field(frame, "blue")
    red = tl.zeros(y.shape, tl.float32)
    green, blue = red, red
    for i in range(taps_y):
        line = clamp(first_y + i, 0, source_height - 1).to(tl.int64) * pitch
        weight_y = _overlap(i, start_y, length_y)
        for j in range(taps_x):
            offsets = line + clamp(first_x + j, 0, source_width - 1).to(tl.int64) * step
            weight = weight_y * _overlap(j, start_x, length_x)
            red += weight * _samples(reds + offsets, inside, SAMPLE)
            if not PICTURE.grey:
                green += weight * _samples(greens + offsets, inside, SAMPLE)
                blue += weight * _samples(blues + offsets, inside, SAMPLE)
    scale = 1.0 / (length_y * length_x)
    return red * scale, green * scale, blue * scale


@triton.jit
def _window(place, source_size, size, area):
    """The window that starts `start` into source pixel `first`, is `length` long, and meets at most `taps` pixels.

    Bilinear sampling is a window one pixel long about the centre. The position is exact, whatever the frame's size.
    """
    whole, rest = source_size // size, source_size % size
    halves = 2 * place * rest + tl.where(area, 2 * size, source_size + size)
    first = place * whole + halves // (2 * size) - 1
    start = (halves % (2 * size)).to(tl.float32) / (2 * size).to(tl.float32)
    length = tl.where(area, source_size.to(tl.float32) / size.to(tl.float32), 1.0)
    taps = tl.where(area, whole + tl.where(rest == 0, 0, 2), tl.where(source_size == size, 1, 2))
    return first, start, length, taps


@triton.jit
def _overlap(tap, start, length):
    return tl.maximum(tl.minimum(tap + 1.0, start + length) - tl.maximum(tap + 0.0, start), 0.0)


@triton.jit
def _samples(addresses, mask, SAMPLE: tl.constexpr):
    return tl.load(addresses.to(tl.pointer_type(SAMPLE)), mask=mask, other=0).to(tl.float32)


@triton.jit
def _level(mean, full_scale):
    """The host resizes in the frame's own integers, and in a dark frame gamma magnifies that rounding."""
    return tl.where(full_scale >= 255, tl.floor(mean + 0.5), mean) / full_scale


@triton.jit
def _padded(level, inside, PICTURE: tl.constexpr):
    if PICTURE.gamma != 0 and PICTURE.gamma != 1:
        level = power(level, PICTURE.gamma)
    return tl.where(inside, level, -_PAD if PICTURE.gamma == 0 else _PAD).to(tl.float16)
