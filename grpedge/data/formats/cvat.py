"""CVAT 1.1, for images or for video: one XML file for many pictures."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from grpedge.data.dataset import split_named
from grpedge.data.documents import LabelError
from grpedge.data.formats.annotation import (
    Annotation,
    Box,
    Labels,
    class_name,
    extent,
    number,
    stated_size,
    turned_extent,
)


def recognizes(root: Element) -> bool:
    return root.tag == "annotations" and any(root.find(tag) is not None for tag in ("image", "track", "meta"))


def read(root: Element, file: Path, labels: Labels) -> None:
    declared = [label for label in root.iterfind("meta/*/labels/label") if label.findtext("type") != "tag"]
    names = [class_name(label.findtext("name")) for label in declared]
    annotations = [_read_image(image, file) for image in root.findall("image") or _frames(root)]
    labels.class_names += names
    labels.annotations += annotations


def _frames(root: Element) -> list[Element]:
    """A video's tracks, regrouped as the frames that CVAT exports with them."""
    frames: dict[int, Element] = {}
    for track in root.iterfind("track"):
        for shape in track:
            frame = int(number(shape.get("frame")))
            image = frames.setdefault(frame, Element("image", name=f"frame_{frame:06}"))
            if shape.get("outside") != "1":
                image.append(Element(shape.tag, {**shape.attrib, "label": track.get("label", "")}))
    return list(frames.values())


def _read_image(image: Element, file: Path) -> Annotation:
    size = stated_size(image.get("width"), image.get("height"))
    annotation = Annotation(file, image.get("name", ""), size, split=split_named(image.get("subset", "")))
    for shape in image:
        try:
            if shape.tag in ("box", "ellipse", "polygon", "polyline", "mask"):
                annotation.add(shape.get("label"), _box(shape))
            elif shape.tag in ("points", "skeleton", "cuboid"):
                annotation.warn("no_box", f"a <{shape.tag}> shape gives no box and is left out")
            elif shape.tag != "tag":
                raise LabelError(f"<{shape.tag}> is not a CVAT shape")
        except LabelError as error:
            raise LabelError(f"{annotation.picture}: {error}") from error
    return annotation


def _box(shape: Element) -> Box:
    def numbers(*names: str) -> list[float]:
        if missing := [name for name in names if name not in shape.attrib]:
            raise LabelError(f"<{shape.tag}> has no {missing[0]}")
        return [number(shape.get(name)) for name in names]

    radians = math.radians(number(shape.get("rotation", 0)))
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return turned_extent((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, radians) if radians else (x1, y1, x2, y2)
    if shape.tag == "ellipse":
        cx, cy, rx, ry = numbers("cx", "cy", "rx", "ry")
        return turned_extent(cx, cy, 2 * rx, 2 * ry, radians, ellipse=True)
    if shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        return left, top, left + width, top + height
    return extent(shape.get("points", "").replace(";", ",").split(","))
