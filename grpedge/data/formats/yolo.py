"""YOLO: one text file a picture, with a box or a polygon on each line, as shares of the picture's size."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from grpedge.data.documents import LabelError, read_text
from grpedge.data.formats.annotation import MAX_CLASSES, Annotation, Box, extent, number

MAX_BYTES = 16 << 20
# A box may overhang the picture a little. Beyond this, the numbers are not shares.
_LARGEST_SHARE = 1.5


@dataclass(frozen=True)
class ClassList:
    """The names that label files count into. `keypoints` says that lines go on after their box."""

    file: Path
    names: tuple[str, ...]
    keypoints: bool = False


def unnamed_class(index: int) -> str:
    return f"class_{index}"


def looks_like_labels(text: str) -> bool:
    return re.match(r"\s*\d+(\.0*)?([ \t,;]+[-+]?[.\d][-+.\deE]*){4}", text) is not None


def read(file: Path, classes: ClassList | None) -> Annotation:
    annotation = Annotation(file, relative=True)
    for line_number, line in enumerate(read_text(file, limit=MAX_BYTES).splitlines(), 1):
        if fields := _fields(line):
            try:
                box = _box(fields[1:], classes is not None and classes.keypoints, annotation)
                annotation.add(_name(fields[0], classes), box)
            except LabelError as error:
                raise LabelError(f"line {line_number}: {error}") from error
    return annotation


def _fields(line: str) -> list[str]:
    fields = (line := line.partition("#")[0]).split()
    if "," not in line and ";" not in line:
        return fields
    # Between fields that spaces or semicolons already part, a comma is a decimal comma.
    parted = line.replace(";", " ").split()
    if len(parted) >= 5 and "." not in line and not parted[0].endswith(","):
        return [field.replace(",", ".") for field in parted]
    return line.replace(",", " ").replace(";", " ").split()


def _name(field: str, classes: ClassList | None) -> str:
    try:
        value = float(field)
    except ValueError:
        if classes is not None and field in classes.names:
            return field
        value = -1
    if not (0 <= value < MAX_CLASSES and value == int(value)):
        raise LabelError(f"{field[:40]!r} is not a class number from 0 to {MAX_CLASSES - 1}")
    if classes is None:
        return unnamed_class(int(value))
    if value >= len(classes.names):
        raise LabelError(
            f"class {int(value)}, but {classes.file.name} names {len(classes.names)} classes, counted from 0"
        )
    return classes.names[int(value)]


def _box(fields: list[str], keypoints: bool, annotation: Annotation) -> Box:
    if len(fields) == 5 and not keypoints:
        annotation.warn("extra_column", "its sixth column (a score or a track) is ignored: are these predictions?")
    if keypoints or len(fields) == 5:
        fields = fields[:4]
    if len(fields) < 4 or len(fields) % 2:
        raise LabelError(
            f"it has {len(fields) + 1} values: expected `class x y width height`, or a class and x y pairs"
        )
    values = [number(field) for field in fields]
    if (largest := max(values)) > _LARGEST_SHARE:
        raise LabelError(
            f"{largest:g} looks like a pixel value: YOLO coordinates are shares of the picture's size, from 0 to 1"
        )
    if len(values) > 4:
        return extent(values)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
