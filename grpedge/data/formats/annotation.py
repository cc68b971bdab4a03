"""What a label file says about one picture, before anyone has looked at the picture."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from grpedge.data.dataset import CocoOrigin
from grpedge.data.documents import LabelError, brief

MAX_BOXES_PER_PICTURE = 100_000
MAX_CLASSES = 10_000
MAX_COORDINATE = 1e9
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")

Box = tuple[float, float, float, float]


class Shape(NamedTuple):
    name: str
    box_xyxy: Box
    crowd: bool = False


@dataclass(eq=False, slots=True)
class Annotation:
    """`picture` is the name or path that the file gives. `fault` says why the file could not be read."""

    file: Path
    picture: str = ""
    size_wh: tuple[int, int] | None = None
    shapes: list[Shape] = field(default_factory=list)
    relative: bool = False  # coordinates are shares of the width and height
    split: str | None = None
    coco: CocoOrigin | None = None
    warnings: tuple[tuple[str, str], ...] = ()  # kind and message
    fault: str = ""

    def add(self, name: Any, box_xyxy: Box, crowd: bool = False) -> None:
        if len(self.shapes) == MAX_BOXES_PER_PICTURE:
            raise LabelError(f"it is past the limit of {MAX_BOXES_PER_PICTURE:,} boxes in one picture")
        self.shapes.append(Shape(class_name(name), box_xyxy, crowd))

    def warn(self, kind: str, message: str) -> None:
        if all(kind != known for known, _ in self.warnings):
            self.warnings += ((kind, message),)


@dataclass(eq=False)
class Labels:
    """All that was found in one format. `class_names` are the declared ones, in order, used or not."""

    format: str
    annotations: list[Annotation] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    placeholders: set[str] = field(default_factory=set)  # declared, but no class unless a box uses them
    warnings: list[tuple[Path, str]] = field(default_factory=list)  # about a file as a whole

    @property
    def one_file_a_picture(self) -> bool:
        return self.format not in ("coco", "cvat")


def class_name(value: Any) -> str:
    name = " ".join(str(value).split()).strip("\u200b\ufeff") if isinstance(value, str | int) else ""
    if not name or len(name) > 200 or _UNPRINTABLE.search(name):
        raise LabelError(f"{brief(value)} is not a class name")
    if "\ufffd" in name:
        raise LabelError(f"the class name {name!r} is not in UTF-8: save the file as UTF-8")
    return name


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) <= MAX_COORDINATE:
        raise LabelError(f"{brief(value)} is not a usable number")
    return result


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Tools write 0 or nothing when they do not know."""
    try:
        size = round(number(width)), round(number(height))
    except LabelError:
        return None
    return size if min(size) > 0 else None


def extent(coordinates: Sequence[Any]) -> Box:
    """The box around x y x y ..."""
    if not coordinates or len(coordinates) % 2:
        raise LabelError(f"a shape has {len(coordinates)} coordinates, which are not pairs of x and y")
    values = [number(value) for value in coordinates]
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def turned_extent(cx: float, cy: float, width: float, height: float, radians: float, ellipse: bool = False) -> Box:
    """The box around a rectangle or ellipse that is turned about its centre."""
    cos, sin = abs(math.cos(radians)), abs(math.sin(radians))
    if ellipse:
        across, down = math.hypot(width * cos, height * sin), math.hypot(width * sin, height * cos)
    else:
        across, down = width * cos + height * sin, width * sin + height * cos
    return cx - across / 2, cy - down / 2, cx + across / 2, cy + down / 2


@contextmanager
def expecting(what: str) -> Iterator[None]:
    """Report a JSON document of the wrong structure as a fault of the file."""
    try:
        yield
    except KeyError as error:
        raise LabelError(f"it is not {what}: the field {error} is missing") from error
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise LabelError(f"it is not {what}: {error}") from error
