"""COCO: one JSON file for many pictures. Ids mean something only within their own file."""

import reprlib
from pathlib import Path
from typing import Any

from grpedge.data.documents import LabelError
from grpedge.data.formats.annotation import (
    Annotation,
    Box,
    Labels,
    class_name,
    expecting,
    extent,
    number,
    stated_size,
)

OUR_COPY = {"description": "labels as grpedge read them", "version": "1"}


def recognizes(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(entries := document.get("annotations"), list):
        return False
    captions = bool(entries) and isinstance(entries[0], dict) and "caption" in entries[0]
    return not captions and ("images" in document or "categories" in document)


def id_key(value: Any) -> str:
    """One key for 7, 7.0 and "7", which converters mix within a file."""
    if not isinstance(value, str | int | float):
        raise LabelError(f"{reprlib.repr(value)} is not an id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read(document: dict[str, Any], file: Path, labels: Labels) -> None:
    with expecting("a COCO file"):
        categories = _by_id(document["categories"], "categories")
        names = {key: class_name(category["name"]) for key, category in categories.items()}
        pictures = {key: _picture(image, file) for key, image in _by_id(document["images"], "images").items()}
        for index, entry in enumerate(document["annotations"], 1):
            picture, category = id_key(entry["image_id"]), id_key(entry["category_id"])
            if category not in names:
                raise LabelError(f"annotation {index} has category_id {category}, which is not among its categories")
            if picture not in pictures:
                raise LabelError(f"annotation {index} has image_id {picture}, which is not among its images")
            try:
                pictures[picture].add(names[category], _box(entry), crowd=entry.get("iscrowd") in (1, "1"))
            except LabelError as error:
                raise LabelError(f"annotation {index}: {error}") from error
        # Roboflow puts the project's name first, as the parent of the real classes.
        parents = {
            str(parent) for key, entry in categories.items() if (parent := entry.get("supercategory")) != names[key]
        }
    labels.placeholders |= parents | {"background", "_background_", "__background__"}
    numbered = all(key.isdecimal() and len(key) < 19 for key in names)
    for key in sorted(names, key=int) if numbered else names:
        labels.class_names.append(names[key])
    if numbered:
        labels.category_ids |= {names[key]: int(key) for key in sorted(names, key=int)}
    labels.annotations += pictures.values()


def _by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(key := id_key(entry["id"]), entry) != entry:
            raise LabelError(f"two of its {what} have the id {key}, so their boxes cannot be told apart")
    return found


def _picture(image: dict[str, Any], file: Path) -> Annotation:
    size = stated_size(image.get("width"), image.get("height"))
    coco_id = image["id"] if isinstance(image["id"], int) else id_key(image["id"])
    return Annotation(file, image["file_name"].strip(), size, coco_id=coco_id)


def _box(entry: dict[str, Any]) -> Box:
    if not entry.get("bbox") and isinstance(polygons := entry.get("segmentation"), list):
        return extent([value for polygon in polygons for value in polygon])
    return corners(entry["bbox"])


def corners(bbox: Any) -> Box:
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise LabelError(f"its bbox is {reprlib.repr(bbox)}, not [x, y, width, height]")
    x, y, width, height = map(number, bbox)
    return x, y, x + width, y + height
