"""Detections in and out as COCO results, so that any detector can be scored the same way."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from grpedge.data.classes import class_map
from grpedge.data.dataset import Dataset, Sample
from grpedge.data.documents import LabelError, brief, read_json
from grpedge.data.formats.annotation import class_name, expecting, number
from grpedge.data.formats.coco import OUR_COPY, corners, id_key
from grpedge.data.survey import folded, path_parts
from grpedge.detections import Detections
from grpedge.errors import InputError
from grpedge.metrics.matching import to_xywh


class CocoIds:
    """The ids of some samples: a COCO set's own; otherwise file names without extension, and classes from 1.

    `samples` are in the order of their ids, which is how pycocotools breaks ties between scores.
    """

    def __init__(self, dataset: Dataset, samples: Sequence[Sample]) -> None:
        self.dataset = dataset
        self.own_categories = _shared_categories(samples)
        self.categories = _category_ids(dataset.class_names, self.own_categories)
        stems = [sample.path.stem for sample in samples]
        choices: list[list[Any]] = [
            [sample.coco.image_id if sample.coco else None for sample in samples],
            [int(stem) if stem.isdecimal() and len(stem) < 19 else None for stem in stems],
            stems,
            [self.file_name(sample) for sample in samples],
        ]
        ids = next(each for each in choices if len(set(each) - {None}) == len(each) and len(set(map(type, each))) <= 1)
        self.images: dict[Sample, int | str] = dict(sorted(zip(samples, ids, strict=True), key=lambda pair: pair[1]))
        self.samples = tuple(self.images)

    def file_name(self, sample: Sample) -> str:
        return Path(os.path.relpath(sample.path, self.dataset.root)).as_posix()

    def ground_truth(self) -> dict[str, Any]:
        """The labels as a COCO file, against which pycocotools gives the same figures."""
        annotations: list[dict[str, Any]] = []
        for sample, image_id in self.images.items():
            rows = [(*row, 0) for row in zip(sample.class_ids.tolist(), sample.boxes_xyxy.tolist(), strict=True)]
            rows += [(crowd.class_id, crowd.box_xyxy, 1) for crowd in sample.crowds]
            for class_id, (x1, y1, x2, y2), crowd in rows:
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": self.categories[class_id]}
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": crowd}
                annotations.append(ids | box)
        images = [
            {"id": image_id, "file_name": self.file_name(sample), "width": sample.width, "height": sample.height}
            for sample, image_id in self.images.items()
        ]
        categories = [
            {"id": at, "name": name} for at, name in zip(self.categories, self.dataset.class_names, strict=True)
        ]
        return {"info": OUR_COPY, "images": images, "categories": categories, "annotations": annotations}


def _shared_categories(samples: Sequence[Sample]) -> Mapping[int | str, str]:
    """The categories of the samples' COCO files, if those agree."""
    found = [sample.coco.categories for sample in samples if sample.coco]
    return found[0] if found and all(each is found[0] or each == found[0] for each in found) else {}


def _category_ids(class_names: Sequence[str], own: Mapping[int | str, str]) -> tuple[int | str, ...]:
    ids = {name: key for key, name in own.items()}
    fresh = count(max((key for key in own if isinstance(key, int)), default=0) + 1)
    return tuple(ids[name] if name in ids else next(fresh) for name in class_names)


def recorded(
    examined: Iterable[tuple[Detections, Sample]], ids: CocoIds, file: TextIO
) -> Iterator[tuple[Detections, Sample]]:
    """Pass detections on while writing them as COCO results. Classes that the set lacks have no id and are left out."""
    file.write("[")
    separator, mapping = "\n", None
    for found, sample in examined:
        mapping = class_map(found.class_names, ids.dataset.class_names) if mapping is None else mapping
        picture = {"image_id": ids.images[sample], "file_name": ids.file_name(sample)}
        rows = zip(mapping[found.class_ids].tolist(), to_xywh(found.boxes).tolist(), found.scores.tolist(), strict=True)
        entries = [
            picture | {"category_id": ids.categories[class_id], "bbox": box, "score": score}
            for class_id, box, score in rows
            if class_id >= 0
        ]
        if entries:
            file.write(separator + json.dumps(entries)[1:-1])
            separator = ",\n"
        yield found, sample
    file.write("\n]\n")


class Predictions:
    """A COCO results list, or a whole COCO file whose annotations have scores."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[tuple[str, str], list[tuple[Any, ...]]] = defaultdict(list)
        self._class_names: dict[str, str] = {}
        try:
            with expecting("a list of COCO results"):
                self._read(read_json(path))
        except LabelError as error:
            raise InputError(f"{path}: {error}") from error

    def _read(self, document: Any) -> None:
        names = {}
        if isinstance(document, dict):
            names = {id_key(image["id"]): image["file_name"] for image in document.get("images", ())}
            self._class_names = {
                id_key(each["id"]): class_name(each["name"]) for each in document.get("categories", ())
            }
            document = document["annotations"]
        for entry in document:
            image_id = id_key(entry["image_id"])
            box = corners(entry["bbox"])
            if box[2] < box[0] or box[3] < box[1]:
                raise LabelError(f"the bbox {entry['bbox']} has a negative size: it must be [x, y, width, height]")
            picture = image_id, (entry.get("file_name") or names.get(image_id, "")).strip()
            self._rows[picture].append((id_key(entry["category_id"]), number(entry["score"]), *box))

    def pictures(self, ids: CocoIds) -> dict[tuple[str, str], Sample | None]:
        """The sample that each picture of the file stands for. A file name counts before an id."""
        by_id = {str(image_id): sample for sample, image_id in ids.images.items()}
        by_name: dict[str, list[Sample]] = defaultdict(list)
        for sample in ids.samples:
            for name in {folded(sample.path.name), folded(sample.path.stem)}:
                by_name[name].append(sample)

        def find(image_id: str, file_name: str) -> Sample | None:
            if not file_name and image_id in by_id:
                return by_id[image_id]
            if not file_name and image_id.isdecimal() and ids.dataset.format == "coco":
                return None
            parts = path_parts(file_name or image_id) or [""]
            found = by_name.get(folded(parts[-1]), [])
            if len(found) > 1:
                found = [sample for sample in found if list(sample.path.parts[-len(parts) :]) == parts] or [
                    sample for sample in found if sample is by_id.get(image_id)
                ]
            return found[0] if len(found) == 1 else None

        return {picture: find(*picture) for picture in self._rows}

    def examined(self, ids: CocoIds) -> Iterator[tuple[Detections, Sample]]:
        """Each sample with its detections. Raises InputError for a picture or class that the set does not have."""
        rows: dict[Sample, list[tuple[Any, ...]]] = defaultdict(list)
        for picture, sample in self.pictures(ids).items():
            if sample is None:
                raise InputError(
                    f"{self.path}: the picture {brief(picture[1] or picture[0])} is not among the "
                    f"{len(ids.samples)} that are scored, whose ids look like {ids.images[ids.samples[0]]!r}: "
                    "choose its split with --split, or give each result a file_name"
                )
            rows[sample] += self._rows[picture]
        names = self._names(ids)
        index, class_names = {key: at for at, key in enumerate(names)}, tuple(names.values())
        for sample in ids.samples:
            values = np.array([row[1:] for row in rows[sample]], np.float64).reshape(-1, 5)
            class_ids = np.array([index[row[0]] for row in rows[sample]], np.int64)
            yield Detections(values[:, 1:], values[:, 0], class_ids, class_names, sample.width, sample.height), sample

    def _names(self, ids: CocoIds) -> dict[str, str]:
        used, class_names = {row[0] for rows in self._rows.values() for row in rows}, ids.dataset.class_names
        from_zero = "0" in used and not ids.own_categories
        numbers = range(len(class_names)) if from_zero else ids.categories
        own = {id_key(key): name for key, name in ids.own_categories.items()}
        names = self._class_names or own | dict(zip(map(str, numbers), class_names, strict=True))
        names = names | {key: key for key in used - names.keys() if class_map([key], class_names)[0] >= 0}
        if unknown := sorted(used - names.keys()):
            known = ", ".join(f"{key} {name}" for key, name in list(names.items())[:20])
            raise InputError(f"{self.path}: category_id {unknown[0][:40]} is none of the set's classes ({known})")
        return names
