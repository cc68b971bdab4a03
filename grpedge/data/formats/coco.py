"""COCO: one JSON file for many pictures. Ids mean something only within their own file."""

from pathlib import Path
from typing import Any

from grpedge.data.dataset import CocoOrigin
from grpedge.data.documents import LabelError, brief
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
_BACKGROUNDS = {"background", "_background_", "__background__"}


def recognizes(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(entries := document.get("annotations"), list):
        return False
    captions = bool(entries) and isinstance(entries[0], dict) and "caption" in entries[0]
    return not captions and ("images" in document or "categories" in document)


def id_key(value: Any) -> str:
    """One key for 7, 7.0 and "7", which converters mix within a file."""
    if not isinstance(value, str | int | float):
        raise LabelError(f"{brief(value)} is not an id")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read(document: dict[str, Any], file: Path, labels: Labels) -> None:
    with expecting("a COCO file"):
        categories = _by_id(document["categories"], "categories")
        names = {key: class_name(category["name"]) for key, category in categories.items()}
        in_order = sorted(names, key=lambda key: (len(key), key))
        own_ids = {_as_written(categories[key]["id"]): names[key] for key in in_order}
        pictures = {key: _picture(image, file, own_ids) for key, image in _by_id(document["images"], "images").items()}
        unlisted: list[str] = []
        for index, entry in enumerate(document["annotations"], 1):
            picture, category = id_key(entry["image_id"]), id_key(entry["category_id"])
            if category not in names:
                raise LabelError(f"annotation {index} has category_id {category}, which is not among its categories")
            if picture not in pictures:
                unlisted.append(picture)
                continue
            try:
                pictures[picture].add(names[category], _box(entry), crowd=entry.get("iscrowd") in (1, "1"))
            except LabelError as error:
                raise LabelError(f"annotation {index}: {error}") from error
    if unlisted:
        message = f"{len(unlisted)} annotations have an image_id that is not among its images, such as {unlisted[0]}"
        if _shifted(set(unlisted), pictures):
            raise LabelError(f"{message}, so its ids may be shifted: correct them, or remove those annotations")
        labels.warnings.append((file, f"{message}; they are left out"))
    # Roboflow puts the project's name first, as the parent of the real classes.
    parents = [
        entry.get("supercategory") for key, entry in categories.items() if entry.get("supercategory") != names[key]
    ]
    labels.placeholders |= {parent for parent in parents if isinstance(parent, str)} | _BACKGROUNDS
    labels.class_names += own_ids.values()
    labels.annotations += pictures.values()


def _shifted(unlisted: set[str], pictures: dict[str, Annotation]) -> bool:
    """Whether stray ids come from counting from 0 on one side and 1 on the other, and not from deleted images."""
    if not any(picture.shapes for picture in pictures.values()):
        return True
    if not all(key.isdecimal() and len(key) < 19 for key in pictures):
        return False
    first, last = min(pictures, key=int), max(pictures, key=int)
    ends = ((int(last) + 1, first), (int(first) - 1, last))
    return any(unlisted == {str(beyond)} and not pictures[other_end].shapes for beyond, other_end in ends)


def _as_written(value: Any) -> int | str:
    return value if isinstance(value, str) else int(value)


def _by_id(entries: list[dict[str, Any]], what: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if found.setdefault(key := id_key(entry["id"]), entry) != entry:
            raise LabelError(f"two of its {what} have the id {key}, so their boxes cannot be told apart")
    return found


def _picture(image: dict[str, Any], file: Path, categories: dict[int | str, str]) -> Annotation:
    size = stated_size(image.get("width"), image.get("height"))
    return Annotation(file, image["file_name"].strip(), size, coco=CocoOrigin(_as_written(image["id"]), categories))


def _box(entry: dict[str, Any]) -> Box:
    if not entry.get("bbox") and isinstance(polygons := entry.get("segmentation"), list):
        return extent([value for polygon in polygons for value in polygon])
    return corners(entry["bbox"])


def corners(bbox: Any) -> Box:
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise LabelError(f"its bbox is {brief(bbox)}, not [x, y, width, height]")
    x, y, width, height = map(number, bbox)
    return x, y, x + width, y + height
