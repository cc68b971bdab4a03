"""Pascal VOC: one XML file a picture. Coordinates are taken as they stand, and `difficult` boxes count."""

from pathlib import Path
from xml.etree.ElementTree import Element

from grpedge.data.documents import LabelError
from grpedge.data.formats.annotation import Annotation, Box, Labels, extent, number, stated_size, turned_extent


def recognizes(root: Element) -> bool:
    return root.tag == "annotation" or root.find("object/bndbox") is not None


def read(root: Element, file: Path, labels: Labels) -> None:
    size = stated_size(root.findtext("size/width"), root.findtext("size/height"))
    annotation = Annotation(file, (root.findtext("filename") or "").strip(), size)
    for index, element in enumerate(root.iter("object"), 1):
        try:
            if (element.findtext("deleted") or "").strip() != "1":
                annotation.add(element.findtext("name") or "", _box(element))
        except LabelError as error:
            raise LabelError(f"object {index}: {error}") from error
    if not annotation.shapes and root.find("object") is None and root.find(".//bndbox") is not None:
        raise LabelError("it has a <bndbox> outside any <object>, so it is not Pascal VOC")
    labels.annotations.append(annotation)


def _box(element: Element) -> Box:
    if (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = _numbers(box, "xmin", "ymin", "xmax", "ymax")
        return x1, y1, x2, y2
    if (box := element.find("robndbox")) is not None:
        cx, cy, width, height, angle = _numbers(box, "cx", "cy", "w", "h", "angle")
        return turned_extent(cx, cy, width, height, angle)
    if (polygon := element.find("polygon")) is not None:
        return extent([point.text for point in polygon.iter() if point.tag[0] in "xy"])
    raise LabelError("it has no <bndbox>")


def _numbers(box: Element, *tags: str) -> list[float]:
    texts = [box.findtext(tag) for tag in tags]
    if None in texts:
        raise LabelError(f"<{box.tag}> has no <{tags[texts.index(None)]}>")
    return [number(text) for text in texts]
