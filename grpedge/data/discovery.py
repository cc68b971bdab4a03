"""Find the label files among a set's files, and read each in its own format."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from grpedge.data.config import Config, agree, is_class_list, read_class_list
from grpedge.data.documents import LabelError, read_json, read_text, read_xml
from grpedge.data.formats import coco, cvat, labelme, voc, yolo
from grpedge.data.formats.annotation import Annotation, Labels
from grpedge.data.outside import class_lists_above
from grpedge.data.pairing import PictureIndex
from grpedge.data.survey import Survey, split_in

UNREADABLE = "unreadable"
_OTHER_COCO_TASKS = ("person_keypoints_", "panoptic_", "stuff_")
_READERS: dict[str, tuple[Callable[[Path], Any], dict[str, Any]]] = {
    ".json": (read_json, {"coco": coco, "labelme": labelme}),
    ".xml": (read_xml, {"cvat": cvat, "voc": voc}),
}


def read_documents(survey: Survey, given: bool) -> tuple[dict[str, Labels], list[Path]]:
    """The labels in XML and JSON files by format, with damaged files under UNREADABLE; and the files of no format."""
    found = {name: Labels(name) for name in ("coco", "cvat", "voc", "labelme", UNREADABLE)}
    foreign = []
    for file in survey.with_suffix(".json", ".xml"):
        if not given and file.name.startswith(_OTHER_COCO_TASKS):
            continue
        parse, readers = _READERS[file.suffix.lower()]
        try:
            document = parse(file)
            name = next((name for name, reader in readers.items() if reader.recognizes(document)), None)
            # The copy that `grpedge val` saves must not stand in for labels that have been edited since.
            if name is None or (name == "coco" and not given and document.get("info") == coco.OUR_COPY):
                foreign.append(file)
                continue
            start = len(found[name].annotations)
            readers[name].read(document, file, found[name])
            if not found[name].one_file_a_picture:
                split = split_in(file.stem) or survey.split_of(file.parent)
                for annotation in found[name].annotations[start:]:
                    annotation.split = annotation.split or split
        except LabelError as error:
            found[UNREADABLE].annotations.append(Annotation(file, fault=str(error)))
    return found, foreign


def read_yolo(index: PictureIndex, config: Config | None) -> tuple[Labels, list[Path]]:
    """The YOLO labels, and the other text files, which may list a split's pictures."""
    survey, labels = index.survey, Labels("yolo")
    label_files: list[Path] = []
    others: list[Path] = []
    for file in survey.with_suffix(".txt"):
        # `test.txt` may label test.jpg, or list the test pictures.
        named = bool(index.named(file.stem))
        doubtful = file.stem.isalpha() and (split_in(file.stem) or is_class_list(file))
        (label_files if (named and not doubtful) or _holds_labels(file, named) else others).append(file)
    if not label_files:
        return labels, others
    lists = [file for file in (*others, *survey.with_suffix(".names", ".labels")) if is_class_list(file)]
    lists = lists or class_lists_above(survey.root)
    read_list = cache(read_class_list)

    @cache
    def classes_for(folder: Path) -> yolo.ClassList | LabelError | None:
        try:
            classes = _choose_list(index, folder, config, lists, read_list)
        except LabelError as error:
            return error
        labels.class_names += classes.names if classes else ()
        return classes

    for file in label_files:
        try:
            if isinstance(classes := classes_for(survey.folder_of[file]), LabelError):
                raise LabelError(str(classes))
            annotation = yolo.read(file, classes)
        except LabelError as error:
            annotation = Annotation(file, fault=str(error))
        labels.annotations.append(annotation)
    return labels, others


def _holds_labels(file: Path, if_empty: bool) -> bool:
    try:
        text = read_text(file, limit=yolo.MAX_BYTES)
    except LabelError:
        return if_empty
    return yolo.looks_like_labels(text) if text.strip() else if_empty


def _choose_list(
    index: PictureIndex,
    folder: Path,
    config: Config | None,
    files: list[Path],
    read_list: Callable[[Path], yolo.ClassList],
) -> yolo.ClassList | None:
    """data.yaml's names, or the nearest list's. Lists that are as near and number a class differently are refused."""

    def rank(file: Path) -> tuple[bool, bool, int]:
        usual = file.stem.lower() in ("classes", "_classes") or file.suffix.lower() != ".txt"
        return not folder.is_relative_to(file.parent), not usual, index.distance(folder, file.parent)

    nearest = [file for file in files if rank(file) == min(map(rank, files))]
    lists = [config.classes] if config and config.classes else []
    for file in nearest:
        if lists and lists[0].file not in nearest and file.parent != folder:
            continue
        try:
            lists.append(read_list(file))
        except LabelError as error:
            raise LabelError(f"its class list {index.survey.show(file)} cannot be used: {error}") from error
    for other in lists[1:]:
        if not agree(lists[0], other):
            both = " and ".join(index.survey.show(each.file) for each in (lists[0], other))
            raise LabelError(f"{both} number the classes differently: correct or remove one")
    return lists[0] if lists and lists[0].names else None
