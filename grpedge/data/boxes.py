"""From what label files state to boxes that lie in their pictures. Whatever is mended is reported."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from grpedge.data.formats.annotation import Annotation, Box, Shape
from grpedge.data.survey import Survey

Size = tuple[int, int]

# An overhang up to this many pixels is rounding, and is clipped without a word.
_ROUNDING = 0.1


@dataclass(eq=False, slots=True)
class Labelled:
    """A picture with its annotation, if it has one. `shapes` are in the picture's pixels once they are fitted."""

    path: Path
    annotation: Annotation | None
    split: str | None = None
    size_wh: Size = (0, 0)
    shapes: tuple[Shape, ...] = ()


def fit_boxes(survey: Survey, entries: list[Labelled]) -> list[Labelled]:
    """Fill in `shapes`. A picture whose every label is unusable is left out, since it is not known to be good."""
    mismatched: dict[tuple[Size, Size], list[Labelled]] = defaultdict(list)
    for entry in entries:
        if (annotation := entry.annotation) is None:
            continue
        entry.shapes = tuple(annotation.shapes)
        if annotation.relative:
            _scale(entry, *entry.size_wh)
        elif entry.shapes and annotation.size_wh not in (None, entry.size_wh):
            mismatched[annotation.size_wh or entry.size_wh, entry.size_wh].append(entry)
    for (stated, real), group in mismatched.items():
        _reconcile(survey, group, stated, real)
    _check_convention(survey, entries)
    return [entry for entry in entries if entry.annotation is None or _clean(survey, entry, entry.annotation)]


def _scale(entry: Labelled, across: float, down: float) -> None:
    entry.shapes = tuple(
        Shape(name, (x1 * across, y1 * down, x2 * across, y2 * down), crowd)
        for name, (x1, y1, x2, y2), crowd in entry.shapes
    )


def _fit(group: list[Labelled], size: Size) -> bool:
    boxes = (shape.box_xyxy for entry in group for shape in entry.shapes)
    return all(box[2] <= size[0] * 1.02 + 1 and box[3] <= size[1] * 1.02 + 1 for box in boxes)


def _reconcile(survey: Survey, group: list[Labelled], stated: Size, real: Size) -> None:
    """Labels state another size than their pictures have. Where the boxes lie tells which of the two they mean."""
    sizes = f"its labels state {stated[0]} x {stated[1]} pixels, but it has {real[0]} x {real[1]}"
    swapped = stated == real[::-1]
    fits_stated, fits_real = _fit(group, stated), _fit(group, real)
    for entry in group:
        if swapped and fits_stated and (orientation := _orientation(entry.path)) >= 5:
            entry.shapes = tuple(s._replace(box_xyxy=_upright(s.box_xyxy, orientation, real)) for s in entry.shapes)
            outcome = "it was labelled without its EXIF rotation, so the boxes are turned with it"
        elif fits_real and (swapped or not fits_stated or max(abs(stated[0] - real[0]), abs(stated[1] - real[1])) <= 2):
            outcome = "the boxes fit the picture and are kept"
        elif fits_stated and not fits_real and not swapped:
            _scale(entry, real[0] / stated[0], real[1] / stated[1])
            outcome = "it was resized after labelling, so the boxes are scaled with it"
        else:
            cause = "if it was resized or turned, do the same to its boxes; then correct the size in the labels"
            survey.report("size_mismatch", "error", entry.path, f"{sizes}: {cause}")
            continue
        survey.report("size_mismatch", "warning", entry.path, f"{sizes}: {outcome}")


def _orientation(path: Path) -> int:
    try:
        with Image.open(path) as image:
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, ValueError, Image.DecompressionBombError):
        return 1


def _upright(box: Box, orientation: int, upright_wh: Size) -> Box:
    """EXIF orientations 5 to 8 transpose the stored picture; then 6 and 7 mirror x, and 7 and 8 mirror y."""
    y1, x1, y2, x2 = box
    if orientation in (6, 7):
        x1, x2 = upright_wh[0] - x2, upright_wh[0] - x1
    if orientation in (7, 8):
        y1, y2 = upright_wh[1] - y2, upright_wh[1] - y1
    return x1, y1, x2, y2


def _check_convention(survey: Survey, entries: list[Labelled]) -> None:
    """One odd box is a slip. When many are odd, the numbers mean something else than the format says."""
    total = tiny = overhanging = 0
    for entry in entries:
        width, height = entry.size_wh
        for _, (x1, y1, x2, y2), _ in entry.shapes:
            total += 1
            tiny += max(x1, y1) <= 1 and 0 < max(x2 - x1, y2 - y1) <= 1
            overhanging += max(-x1, x2 - width) > 0.1 * (x2 - x1) + 1 or max(-y1, y2 - height) > 0.1 * (y2 - y1) + 1
    if tiny > total / 2:
        message = "most boxes lie in the first pixel: their numbers are shares of the size, but must be pixels"
        survey.report("coordinates", "error", None, message)
    elif overhanging >= 5 and overhanging > 0.3 * total:
        message = (
            f"{overhanging} of {total} boxes reach far outside their pictures, so they follow another convention: "
            "YOLO gives centre and size, COCO the top left corner and size, VOC two corners"
        )
        survey.report("coordinates", "error", None, message)


def _clean(survey: Survey, entry: Labelled, annotation: Annotation) -> bool:
    def warn(kind: str, message: str) -> None:
        survey.report(kind, "warning", annotation.file, f"{entry.path.name}: {message}")

    for kind, message in annotation.warnings:
        warn(kind, message)
    width, height = entry.size_wh
    kept: list[Shape] = []
    seen: set[Shape] = set()
    for index, (name, (x1, y1, x2, y2), crowd) in enumerate(entry.shapes, 1):
        if x2 < x1 or y2 < y1:
            warn("reversed_box", f"box {index} ({name}) has its corners in reverse order; they are swapped")
            (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
        if x1 == x2 and y1 == y2:
            warn("empty_box", f"box {index} ({name}) is a single point and is left out")
            continue
        # A line along an axis marks a real scratch, a pixel wide.
        x1, x2 = (x1 - 0.5, x2 + 0.5) if x1 == x2 else (x1, x2)
        y1, y2 = (y1 - 0.5, y2 + 0.5) if y1 == y2 else (y1, y2)
        box = (max(x1, 0.0), max(y1, 0.0), min(x2, width), min(y2, height))
        if box[2] <= box[0] or box[3] <= box[1]:
            warn("outside_box", f"box {index} ({name}) lies outside the picture and is left out")
            continue
        if (overhang := max(-x1, -y1, x2 - width, y2 - height)) > _ROUNDING:
            warn(
                "clipped_box", f"box {index} ({name}) reaches {overhang:.1f} pixels outside the picture and is clipped"
            )
        if (shape := Shape(name, box, crowd)) in seen:
            warn("repeated_box", f"box {index} ({name}) repeats an earlier one; both count")
        seen.add(shape)
        kept.append(shape)
    marked = bool(entry.shapes) or any(kind == "no_box" for kind, _ in annotation.warnings)
    entry.shapes = tuple(kept)
    if marked and not kept:
        warn("left_out", "none of its labels gives a box, so it is left out and not taken for a good part")
    return bool(kept) or not marked
