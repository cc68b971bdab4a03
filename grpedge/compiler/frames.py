"""The host's side of a whole-network Program: describing frames to it, and reading what it found."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from grpedge.detections import Candidates
from grpedge.errors import GrpEdgeError, InputError
from grpedge.frames import Frame
from grpedge.geometry import Canvas, Letterbox
from grpedge.graph.card import Card
from grpedge.graph.decode import NOT_FINITE
from grpedge.kernels import records

_LEGACY_STREAM = 1
_MOST_SIDE = 2**30  # the resize kernel places its windows with int32


def frame_record(frame: Frame, canvas: Canvas, address: int, strides: Sequence[int]) -> np.ndarray:
    """The records.FRAME of a frame whose first sample is at `address`, with these byte strides over y, x and BGR."""
    sample_type = _sample_type(frame.pixels.dtype)
    if sample_type and any(
        value % np.dtype(records.SAMPLE_TYPES[sample_type]).itemsize for value in (address, *strides)
    ):
        raise InputError("the frame's address and strides are not multiples of its samples' size: copy it first")
    if max(frame.height, frame.width) > _MOST_SIDE:
        raise InputError(
            f"the frame is {frame.height} x {frame.width}, and the kernels take sides up to {_MOST_SIDE:,}"
        )
    box = Letterbox.fit(frame.height, frame.width, canvas)
    channel = 0 if frame.grey else strides[2]
    where = address, strides[0], strides[1], 2 * channel, channel, 0
    letterbox = frame.height, frame.width, box.height, box.width, box.top, box.left
    levels = sample_type, frame.full_scale, -1 if frame.mean is None else frame.mean
    return np.array((*where, *letterbox, *levels, 0), records.FRAME)


@cache
def _sample_type(dtype: Any) -> int:
    """For a numpy or a torch type."""
    return records.SAMPLE_TYPES.index(str(dtype).rpartition(".")[2])


def device_pixels(pixels: Any) -> tuple[int, tuple[int, ...], int]:
    """The address and byte strides of an array on a GPU, and the stream that may still be writing it."""
    interface = pixels.__cuda_array_interface__
    shape, size = interface["shape"], np.dtype(interface["typestr"]).itemsize
    strides = interface.get("strides") or [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    torch = sys.modules.get("torch")
    if torch and isinstance(pixels, torch.Tensor):
        stream = torch.cuda.current_stream(pixels.device).cuda_stream  # Its interface names none.
    else:
        stream = interface.get("stream") or _LEGACY_STREAM  # pycuda names none, but may still be writing there.
    return interface["data"][0], tuple(strides), stream


def read_candidates(count: np.void, rows: np.ndarray) -> Candidates:
    """Copy one picture's candidates out of its records.COUNT and records.CANDIDATE rows."""
    if count["status"] & records.STATUS_ABOVE_FULL_SCALE:
        raise InputError("the frame holds values that do not fit its stated bit depth, so it was not examined")
    if count["status"]:
        raise GrpEdgeError(NOT_FINITE.replace("precision fp32", "the cpu or torch back end with precision fp32"))
    rows = rows[: count["candidates"]]
    return Candidates(*(rows[name].copy() for name in ("box_xyxy", "score", "class_id", "anchor_id")))


def split_heads(logits: np.ndarray, card: Card, canvas: Canvas) -> list[np.ndarray]:
    """[batch, anchors, 5 + classes], as a Program dumps it, to each head's [batch, H, W, anchors * (5 + classes)]."""
    shapes = [(canvas.height // head.stride, canvas.width // head.stride, len(head.anchors_wh)) for head in card.heads]
    parts = np.split(logits, np.cumsum([np.prod(shape) for shape in shapes])[:-1], axis=1)
    return [part.reshape(len(logits), *shape[:2], -1) for part, shape in zip(parts, shapes, strict=True)]
