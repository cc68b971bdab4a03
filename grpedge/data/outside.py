"""The few places outside a given folder that still belong to its set."""

from __future__ import annotations

import os
from pathlib import Path

from grpedge.data.config import Config
from grpedge.data.dataset import split_named
from grpedge.data.documents import LabelError, read_lines
from grpedge.data.survey import Survey, holds_pictures


def own_split(folder: Path) -> str | None:
    """The split that a given folder is, by a name such as `val2017`, `test/images` or `valid/labels`."""
    inner = holds_pictures(folder) or folder.name.lower() in ("labels", "annotations", "json")
    names = (folder.name, folder.parent.name) if inner else (folder.name,)
    return next(filter(None, (split_named(name.rstrip("0123456789")) for name in names)), None)


def add_configured(survey: Survey, config: Config) -> None:
    """Add the folders that data.yaml or its lists point at, with their labels."""
    places = [place for places in config.splits.values() for place in places]
    for file in [place for place in places if place.suffix.lower() == ".txt" and place.is_file()]:
        try:
            listed = [os.path.normpath(file.parent / line) for line in read_lines(file)]
        except LabelError:
            continue  # It is reported when it is read for its pictures.
        places += sorted({Path(path).parent for path in listed if os.path.isfile(path)})  # noqa: PTH113 (never raises)
    for place in places:
        if place.is_dir() and not place.is_relative_to(survey.root):
            survey.walk(place)
            add_labels_of(survey, place)


def add_labels_of(survey: Survey, folder: Path) -> None:
    """Add the labels that go with a folder of pictures: its path, with `labels` for the last `images`."""
    parts = folder.parts
    for at in [at for at, part in enumerate(parts) if part.lower() in ("images", "jpegimages")][-1:]:
        for name in ("labels", "annotations", "Annotations", "json"):
            if (twin := Path(*parts[:at], name, *parts[at + 1 :])).is_dir():
                survey.walk(twin)


def add_pictures_in(survey: Survey, above: Path) -> None:
    """For labels that were given without pictures: add a folder above them, and its `images` or `train` folders."""
    if not os.access(above, os.R_OK):
        return
    survey.walk(above, labels=False, deep=False)
    for folder in sorted(above.iterdir()):
        likely = holds_pictures(folder) or split_named(folder.name.rstrip("0123456789"))
        if likely and folder.is_dir() and not survey.root.is_relative_to(folder):
            survey.walk(folder, labels=False)


def class_lists_above(root: Path) -> list[Path]:
    """Where a set keeps its class names, when only one of its splits or its `labels` folder was given."""
    if own_split(root) is None and not holds_pictures(root) and root.name.lower() != "labels":
        return []
    files = (above / name for above in root.parents[:2] for name in ("data.yaml", "dataset.yaml", "classes.txt"))
    return [file for file in files if file.is_file()][:1]
