"""The sample pictures and camera sizes that `export` and `bench` take."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from grpedge.errors import UsageError

if TYPE_CHECKING:
    from grpedge.frames import Frame

_MOST_FRAME_PIXELS = 1 << 28


def camera_sides(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", text.strip().lower())
    if match is None or not 0 < int(match[1]) * int(match[2]) <= _MOST_FRAME_PIXELS:
        raise UsageError(f"frame {text!r}: give height x width such as 2048x2448, up to {_MOST_FRAME_PIXELS:,} pixels")
    return int(match[1]), int(match[2])


def sample_pictures(sources: Sequence[str], count: int, bit_depth: int | None) -> list[Frame]:
    """Evenly spread over the sources, whose names often group them by class."""
    from grpedge.pictures import find_pictures, read_picture

    paths = find_pictures(sources)
    return [read_picture(path, bit_depth) for path in paths[:: max(1, len(paths) // count)][:count]]
