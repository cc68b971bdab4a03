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
    """Each channel's mean on [0, 1] over the source pixels that (y, x) stands for, and 0 where not `inside`.

    It rounds where OpenCV does. A level here and there would move a score further than float16 does.
    """
    source_height, height = field(frame, "source_height"), field(frame, "height")
    source_width, width = field(frame, "source_width"), field(frame, "width")
    full_scale, pitch, step = field(frame, "full_scale"), field(frame, "pitch"), field(frame, "step")
    area = (height <= source_height) & (width <= source_width) & PICTURE.area
    fixed_point = ~area & (full_scale == 255)
    first_y, start_y, length_y, taps_y = _window(y, source_height, height, area, fixed_point)
    first_x, start_x, length_x, taps_x = _window(x, source_width, width, area, fixed_point)
    address = field(frame, "address")
    reds, greens, blues = address + field(frame, "red"), address + field(frame, "green"), address + field(frame, "blue")
    nothing = tl.zeros(y.shape, tl.float32)
    red, green, blue = nothing, nothing, nothing
    for i in range(taps_y):
        line = clamp(first_y + i, 0, source_height - 1).to(tl.int64) * pitch
        line_red, line_green, line_blue = nothing, nothing, nothing
        for j in range(taps_x):
            offsets = line + clamp(first_x + j, 0, source_width - 1).to(tl.int64) * step
            weight_x = _overlap(j, start_x, length_x)
            line_red += weight_x * _samples(reds + offsets, inside, SAMPLE)
            if not PICTURE.grey:
                line_green += weight_x * _samples(greens + offsets, inside, SAMPLE)
                line_blue += weight_x * _samples(blues + offsets, inside, SAMPLE)
        weight_y = _overlap(i, start_y, length_y)
        red += _weighted(line_red, weight_y, fixed_point)
        if not PICTURE.grey:
            green += _weighted(line_green, weight_y, fixed_point)
            blue += _weighted(line_blue, weight_y, fixed_point)
    scale, halves_up = 1.0 / (length_y * length_x), fixed_point | ((length_y == 2) & (length_x == 2))
    red = _level(red * scale, full_scale, halves_up)
    return red, _level(green * scale, full_scale, halves_up), _level(blue * scale, full_scale, halves_up)


@triton.jit
def _window(place, source_size, size, area, fixed_point):
    """The window that starts `start` into source pixel `first`, is `length` long, and meets at most `taps` pixels.

    Bilinear sampling is a window one pixel long about the centre. OpenCV holds its position in float32.
    """
    whole, rest = source_size // size, source_size % size
    halves = 2 * place * rest + tl.where(area, 2 * size, source_size + size)
    first = place * whole + halves // (2 * size) - 1
    start = tl.div_rn((halves % (2 * size)).to(tl.float32), (2 * size).to(tl.float32))
    start = tl.where(area, start, first.to(tl.float32) + start - first.to(tl.float32))
    start = tl.where(fixed_point, _nearest(start * 2048) * (1 / 2048), start)
    length = tl.where(area, whole.to(tl.float32) + rest.to(tl.float32) / size.to(tl.float32), 1.0)
    taps = tl.where(area, whole + tl.where(rest == 0, 0, 2), tl.where(source_size == size, 1, 2))
    return first, start, length, taps


@triton.jit
def _weighted(line, weight, fixed_point):
    """OpenCV's 8-bit bilinear filter has 11-bit weights, and cuts a line to 1/128 and its product to 1/4 of a level."""
    if fixed_point:
        product = ((line * 128).to(tl.int32) * (weight * 2048).to(tl.int32) >> 16).to(tl.float32) * 0.25
    else:
        product = line * weight
    return product


@triton.jit
def _nearest(x):
    """Halves go to the even neighbour. At 2**23, float32 has no bits left for a fraction."""
    return x + 8388608.0 - 8388608.0


@triton.jit
def _overlap(tap, start, length):
    return tl.maximum(tl.minimum(tap + 1.0, start + length) - tl.maximum(tap + 0.0, start), 0.0)


@triton.jit
def _samples(addresses, mask, SAMPLE: tl.constexpr):
    return tl.load(addresses.to(tl.pointer_type(SAMPLE)), mask=mask, other=0).to(tl.float32)


@triton.jit
def _level(mean, full_scale, halves_up):
    """Samples on a smaller scale than 8 bits' are not integers, and are left as they are."""
    return tl.where(full_scale < 255, mean, tl.where(halves_up, tl.floor(mean + 0.5), _nearest(mean))) / full_scale


@triton.jit
def _padded(level, inside, PICTURE: tl.constexpr):
    if PICTURE.gamma != 0 and PICTURE.gamma != 1:
        level = power(level, PICTURE.gamma)
    return tl.where(inside, level, -_PAD if PICTURE.gamma == 0 else _PAD).to(tl.float16)
