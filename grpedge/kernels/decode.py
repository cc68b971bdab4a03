"""Every head's 1x1 and the decoding of its boxes, in one launch. It must agree with grpedge.graph.decode."""

import triton
import triton.language as tl

from grpedge.kernels import records, shapes
from grpedge.kernels.common import await_inputs, bias_rows, block_offsets, sigmoid
from grpedge.kernels.fields import field
from grpedge.kernels.resize import level_sum

_BOX = tl.constexpr(shapes.BOX_COLUMNS)
_NOT_FINITE = tl.constexpr(records.STATUS_NOT_FINITE)
_ABOVE_FULL_SCALE = tl.constexpr(records.STATUS_ABOVE_FULL_SCALE)
_WORDS = tl.constexpr(records.CANDIDATE.itemsize // 4)


@triton.jit
def decode(
    features, weights, bias, anchor_sizes, level_sums, settings, counts, candidates, batch,
    HEADS: tl.constexpr, LEVEL_SUMS: tl.constexpr, ARCH: tl.constexpr,
):  # fmt: skip
    """Append each anchor whose score is above `conf` to its picture's candidates, and set its status.

    One program takes `block_m` cells of one head. A first GEMM gives every anchor's box, objectness and three classes.
    The other classes are computed only where some objectness passes, since a score cannot exceed it. A head's weights
    are one [K, anchors, columns] matrix for each GEMM, its biases likewise, and its `anchor_sizes` [anchors, 2].
    """
    CELLS: tl.constexpr = HEADS.block_m
    ANCHORS: tl.constexpr = HEADS.block_anchors
    CHUNK: tl.constexpr = HEADS.block_classes
    picture, tile = tl.program_id(0) // HEADS.tiles, tl.program_id(0) % HEADS.tiles
    level, source = tile * 0, features[0]
    cells, width, stride, channels, pitch, first_tile, first_weight, first_anchor = _numbers(HEADS, 0)
    for index in tl.static_range(1, len(HEADS.levels)):
        if tile >= HEADS.levels[index].first_tile:
            level, source = level + 1, features[index]
            cells, width, stride, channels, pitch, first_tile, first_weight, first_anchor = _numbers(HEADS, index)
    # Rounding down changes nothing, and shows the compiler how wide the loads may be.
    channels, pitch = channels // HEADS.vector * HEADS.vector, pitch // HEADS.vector * HEADS.vector
    weights += first_weight // 16 * 16
    bias += level * (ANCHORS * (_BOX + HEADS.chunks * CHUNK))
    cell = (tile - first_tile) * CELLS + tl.arange(0, CELLS)[:, None]
    rows = source + (picture * cells + tl.minimum(cell, cells - 1)) * pitch
    anchor = tl.arange(0, ANCHORS)[None, :]
    real = (cell < cells) & (anchor < HEADS.cell_anchors)
    anchor_ids = first_anchor + cell * HEADS.cell_anchors + anchor

    await_inputs(ARCH)
    conf, dump = field(settings, "conf"), field(settings, "logits")
    dump_rows = dump + (picture * HEADS.anchors + anchor_ids).to(tl.int64) * (4 * (5 + HEADS.classes))
    logits = _logits(rows, channels, weights, bias, _BOX, HEADS)
    if dump != 0:
        _dump(logits, dump_rows, real, 0, HEADS)
    # Every feature feeds every column, and float16 products cannot overflow, so these columns speak for all.
    if tl.max(tl.where(tl.abs(logits) < float("inf"), 0, 1)) != 0:
        tl.atomic_or(counts + 2 * picture + 1, _NOT_FINITE, sem="relaxed")
    if tile == 0:  # noqa: SIM102 (Triton's `and` evaluates both sides)
        if level_sum(level_sums, picture, LEVEL_SUMS) == float("inf"):
            tl.atomic_or(counts + 2 * picture + 1, _ABOVE_FULL_SCALE, sem="relaxed")
    even, odd = tl.split(tl.reshape(logits, (CELLS, ANCHORS, 2, 2, 2)))
    x_objectness, w_second = tl.split(even)
    y_first, h_third = tl.split(odd)
    x, objectness = tl.split(x_objectness)
    objectness = sigmoid(objectness)

    if (tl.max(tl.where(real & (objectness > conf), 1, 0)) != 0) | (dump != 0):
        y, first = tl.split(y_first)
        w, second = tl.split(w_second)
        h, third = tl.split(h_third)
        best, class_ids = _better(first, tl.zeros((CELLS, ANCHORS), tl.int32), second, 1)
        best, class_ids = _better(best, class_ids, third, 2)
        if HEADS.chunks > 0:
            depth = (channels + HEADS.block_k - 1) // HEADS.block_k * HEADS.block_k
            for chunk in range(HEADS.chunks):
                column = _BOX + chunk * CHUNK
                more = _logits(
                    rows, channels, weights + column * ANCHORS * depth, bias + column * ANCHORS, CHUNK, HEADS
                )
                if dump != 0:
                    _dump(more, dump_rows, real, column, HEADS)
                rival, place = tl.max(tl.where(more == more, more, -float("inf")), 2, return_indices=True)
                best, class_ids = _better(best, class_ids, rival, column - 5 + place)

        scores = objectness * sigmoid(best)
        keep = real & (scores > conf)
        flags = tl.reshape(keep.to(tl.int32), (CELLS * ANCHORS,))
        first_slot = tl.atomic_add(counts + 2 * picture, tl.sum(flags), sem="relaxed")
        slots = first_slot + tl.reshape(tl.cumsum(flags, 0), (CELLS, ANCHORS)) - 1
        keep &= slots < HEADS.anchors  # only a launch that is repeated for timing could pass the end
        record = candidates + (picture * HEADS.anchors + slots).to(tl.int64) * _WORDS
        sizes = anchor_sizes + (level * ANCHORS + anchor) * 2
        _store_span(record, x, w, cell % width, stride, tl.load(sizes), keep)
        _store_span(record + 1, y, h, cell // width, stride, tl.load(sizes + 1), keep)
        tl.store(record + 4, scores, mask=keep)
        tl.store(record + 5, class_ids.to(tl.float32, bitcast=True), mask=keep)
        tl.store(record + 6, anchor_ids.to(tl.float32, bitcast=True), mask=keep)


@triton.jit
def _numbers(HEADS: tl.constexpr, INDEX: tl.constexpr):
    LEVEL: tl.constexpr = HEADS.levels[INDEX]
    zero = tl.zeros((), tl.int32)
    return (
        zero + LEVEL.cells, zero + LEVEL.width, zero + LEVEL.stride, zero + LEVEL.channels, zero + LEVEL.pitch,
        zero + LEVEL.first_tile, zero + LEVEL.first_weight, zero + LEVEL.first_anchor,
    )  # fmt: skip


@triton.jit
def _logits(rows, channels, weights, bias, COLUMNS: tl.constexpr, HEADS: tl.constexpr):
    """[cells, anchors, COLUMNS]."""
    WIDTH: tl.constexpr = HEADS.block_anchors * COLUMNS
    sums = bias_rows(bias, HEADS.block_m, WIDTH)
    for step in range((channels + HEADS.block_k - 1) // HEADS.block_k):
        lanes = step * HEADS.block_k + tl.arange(0, HEADS.block_k)[None, :]
        values = tl.load(rows + lanes, mask=lanes < channels, other=0.0)
        sums = tl.dot(
            values, tl.load(weights + step * (HEADS.block_k * WIDTH) + block_offsets(HEADS.block_k, WIDTH)), sums
        )
    return tl.reshape(sums, (HEADS.block_m, HEADS.block_anchors, COLUMNS))


@triton.jit
def _dump(logits, addresses, real, first_column, HEADS: tl.constexpr):
    columns = first_column + tl.arange(0, logits.shape[2])[None, None, :]
    pointers = (addresses[:, :, None] + 4 * columns).to(tl.pointer_type(tl.float32))
    tl.store(pointers, logits, mask=real[:, :, None] & (columns < 5 + HEADS.classes))


@triton.jit
def _better(best, class_ids, rival, rival_ids):
    """The earlier class wins a tie."""
    return tl.where(rival > best, rival, best), tl.where(rival > best, rival_ids, class_ids)


@triton.jit
def _store_span(record, centre_logit, size_logit, cell, stride, anchor_size, keep):
    centre = (2.0 * sigmoid(centre_logit) - 0.5 + cell.to(tl.float32)) * stride.to(tl.float32)
    unit = sigmoid(size_logit)
    half = 2.0 * unit * unit * anchor_size
    tl.store(record, centre - half, mask=keep)
    tl.store(record + 2, centre + half, mask=keep)
