"""Read a labelled set in place, whatever its format and layout."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from grpedge.data.boxes import Labelled, fit_boxes
from grpedge.data.classes import class_key
from grpedge.data.config import Config, find_config
from grpedge.data.dataset import Crowd, Dataset, Sample
from grpedge.data.declared_splits import assign_splits, configured_splits, listed_splits
from grpedge.data.discovery import UNREADABLE, read_documents, read_yolo
from grpedge.data.duplicates import find_copies
from grpedge.data.formats.annotation import MAX_CLASSES, Annotation, Labels
from grpedge.data.formats.yolo import unnamed_class
from grpedge.data.membership import labelled_pictures, merge_claims, report_strays, unlabelled_pictures
from grpedge.data.outside import add_configured, add_labels_of, add_pictures_in, own_split
from grpedge.data.pairing import Pairing, PictureIndex
from grpedge.data.parts import PartRule
from grpedge.data.seeded_split import draw_split
from grpedge.data.survey import Survey, holds_good_parts
from grpedge.errors import InputError, UsageError
from grpedge.pictures import picture_size

_FORMATS = "YOLO .txt, Pascal VOC or CVAT .xml, and COCO or LabelMe .json"


def load_dataset(
    source: str | Path,
    *,
    parts: PartRule | None = None,
    val_share: float = 0.2,
    split_seed: int = 0,
    resplit: bool = False,
    strict: bool = True,
) -> Dataset:
    """Read a folder, or its data.yaml, COCO or CVAT file. Labels are read afresh every time.

    A set with nothing held out gets a seeded `val` split, and `resplit` draws one in place of the set's own splits.
    With `strict`, any error among the set's problems is raised.
    """
    if not 0 < val_share < 1:
        raise UsageError(f"val_share {val_share}: it must lie between 0 and 1")
    source = Path(os.path.abspath(source))  # noqa: PTH100 (links keep their names, which tell the split)
    survey, labels, entries = _read(source)
    names, class_ids = _class_ids(survey, labels, entries)
    part_names = parts.assign([entry.path for entry in entries]) if parts else [""] * len(entries)
    samples = [_sample(entry, class_ids, part) for entry, part in zip(entries, part_names, strict=True)]
    errors = [problem for problem in survey.problems if problem.severity == "error"]
    if strict and errors:
        more = f"\n  ... and {len(errors) - 5} more, which `grpedge data check` lists" if len(errors) > 5 else ""
        raise InputError(f"{source} cannot be used:" + "".join(f"\n  {error}" for error in errors[:5]) + more)
    seeded = all(sample.split == "train" for sample in samples)
    if seeded and (own := own_split(survey.root)) in ("val", "test"):
        samples, seeded = [replace(sample, split=own) for sample in samples], False
    if seeded := seeded or resplit:
        samples = draw_split(samples, find_copies(samples).groups, val_share, split_seed)
    return Dataset(survey.root, labels.format, names, tuple(samples), tuple(dict.fromkeys(survey.problems)), seeded)


def _survey(source: Path) -> tuple[Survey, Config | None]:
    suffix = "" if source.is_dir() else source.suffix.lower()
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_dir() and suffix not in (".yaml", ".yml", ".json", ".xml", ".data"):
        raise InputError(f"{source} is not a data set: give its folder, or its data.yaml, COCO .json or CVAT .xml file")
    survey = Survey(source.parent if suffix else source)
    if suffix in (".json", ".xml"):
        survey.walk(survey.root, labels=False)
        survey.add(source, survey.root)
        return survey, None
    survey.walk(survey.root)
    if config := find_config(survey, source if suffix in (".yaml", ".yml") else None):
        add_configured(survey, config)
    elif not survey.with_suffix(".txt", ".xml", ".json"):
        add_labels_of(survey, survey.root)
    return survey, config


def _read(source: Path) -> tuple[Survey, Labels, list[Labelled]]:
    survey, config = _survey(source)
    one_file = source in survey.folder_of and source.suffix.lower() in (".json", ".xml")
    found, foreign = read_documents(survey, one_file)
    damaged, borrowing = found.pop(UNREADABLE), one_file or not survey.pictures
    for above in (None, *(survey.root.parents[:3] if borrowing else ())):
        if above is not None:
            add_pictures_in(survey, above)
        index = PictureIndex(survey)
        found["yolo"], texts = read_yolo(index, config)
        pairings = [index.pair(labels) for labels in found.values() if labels.annotations]
        if not pairings or any(pairing.claims or pairing.ambiguous for pairing in pairings):
            break
    main = max(pairings, key=lambda each: _merit(index, each, config), default=None)
    damaged.annotations += [
        Annotation(file, fault=f"it is in none of the formats: {_FORMATS}")
        for file in foreign
        if (one_file or index.named(file.stem)) and (main is None or _same_kind(file, main))
    ]
    if main is None or not (main.claims or main.ambiguous):
        raise InputError(_nothing_found(survey, source, main, damaged))

    claims = merge_claims(survey, main, [*(each for each in pairings if each is not main), index.pair(damaged)])
    _report_damaged(survey, main, damaged, claims)
    configured = configured_splits(index, config)
    listed = {} if configured else listed_splits(index, texts)
    good = []
    if not one_file:
        # The labels of one split say nothing about the rest of a folder that holds the pictures of all.
        shared = borrowing and own_split(survey.root) and not own_split(next(iter(claims), source).parent)
        good = unlabelled_pictures(survey, main, claims, _beside_labels(listed, claims), neighbours=not shared)
    if not one_file and not own_split(survey.root):
        _require_labels(index, configured, claims)
    report_strays(survey, main, len(good))
    entries = sorted(labelled_pictures(survey, claims) + good, key=lambda entry: str(entry.path))
    entries = assign_splits(index, entries, claims, configured, listed)
    return survey, main.labels, fit_boxes(survey, [entry for entry in entries if _measure(survey, entry)])


def _same_kind(file: Path, main: Pairing) -> bool:
    return file.suffix.lower() == main.labels.annotations[0].file.suffix.lower()


def _merit(index: PictureIndex, pairing: Pairing, config: Config | None) -> tuple[bool, int, int, bool]:
    """YOLO if a data.yaml describes it, else the format that labels most pictures, else one that has splits."""
    readable = sum(not found[0].fault for found in pairing.claims.values())
    described = config is not None and pairing.labels.format == "yolo" and readable > 0
    split = any(found[0].split or index.split_of(index.survey.folder_of[at]) for at, found in pairing.claims.items())
    return described, readable, len(pairing.claims) + len(pairing.ambiguous), split


def _beside_labels(listed: dict[Path, set[str]], claims: dict[Path, list[Annotation]]) -> set[Path]:
    """The listed pictures of splits that have labels. A list with none is a test set whose labels were kept back."""
    labelled = set().union(*(splits for picture, splits in listed.items() if picture in claims))
    return {picture for picture, splits in listed.items() if splits & labelled}


def _nothing_found(survey: Survey, source: Path, main: Pairing | None, damaged: Labels) -> str:
    if damaged.annotations:
        return "\n".join(f"{each.file}: {each.fault}" for each in damaged.annotations[:5])
    if main:
        first = main.orphans[0]
        name = first.file.stem if main.labels.one_file_a_picture else first.picture
        return (
            f"{source} has {main.labels.format} labels, but none of their pictures: {survey.show(first.file)} "
            f"needs a picture called {name}. Looked in {survey.root} and every folder below it"
        )
    return (
        f"no labels were found for the {len(survey.pictures)} pictures in {source}. Looked in that folder and every "
        f"folder below it for {_FORMATS} files: give the folder that holds both the pictures and their labels"
    )


def _report_damaged(survey: Survey, main: Pairing, damaged: Labels, claims: dict[Path, list[Annotation]]) -> None:
    """A damaged file of the kind that the set is read from may have held any of its labels."""
    used = {annotation.file for found in claims.values() for annotation in found}
    for annotation in damaged.annotations:
        if annotation.file not in used:
            vital = _same_kind(annotation.file, main)
            survey.report("unreadable", "error" if vital else "warning", annotation.file, annotation.fault)


def _require_labels(
    index: PictureIndex, configured: dict[Path, set[str]], claims: dict[Path, list[Annotation]]
) -> None:
    """Refuse a training or validation split without any label, which would pass for nothing but good parts."""
    survey = index.survey
    named = {picture: index.split_of(survey.folder_of[picture]) for picture in survey.pictures}
    split_by_folder = any(named[picture] for picture in claims)
    for split in ("train", "val"):
        pictures = [picture for picture, splits in configured.items() if split in splits]
        if not pictures and split_by_folder and not configured:
            pictures = [picture for picture, name in named.items() if name == split]
        if any(picture in claims for picture in pictures):
            continue
        if pictures := [each for each in pictures if not holds_good_parts(survey.folder_of[each].name)]:
            message = (
                f"no labels were found for the {len(pictures)} pictures of the {split} split "
                f"({survey.examples(pictures)}). Looked for label files of the same names everywhere in {survey.root}"
            )
            survey.report("no_labels", "error", None, message)


def _measure(survey: Survey, entry: Labelled) -> bool:
    try:
        height, width = picture_size(entry.path)
    except InputError as error:
        survey.report("unreadable", "error", entry.path, str(error).removeprefix(str(entry.path)).lstrip(": "))
        return False
    entry.size_wh = (width, height)
    return True


def _class_ids(survey: Survey, labels: Labels, entries: list[Labelled]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The declared classes in their order, then the others by name. Spellings of one name become one class."""
    used = Counter(shape.name for entry in entries for shape in entry.shapes)
    names = [name for name in dict.fromkeys(labels.class_names) if name in used or name not in labels.placeholders]
    numbers = {unnamed_class(index): index for index in range(MAX_CLASSES)} if used.keys() - names else {}
    nameless = [numbers[name] for name in used if name in numbers and name not in names]
    if nameless and any(entry.annotation and entry.annotation.relative for entry in entries):
        mixed = bool(names) or len(nameless) < len(used)
        message = "no data.yaml, classes.txt or .names file names the classes of the YOLO labels"
        survey.report("no_class_names", "error" if mixed else "warning", None, message)
        names += map(unnamed_class, range(max(nameless) + 1))
    spelling = {class_key(name): name for name in names}
    declared = set(names)
    names += sorted(
        name
        for name, _ in used.most_common()
        if name not in declared and spelling.setdefault(class_key(name), name) == name
    )
    if len(names) > MAX_CLASSES:
        raise InputError(f"{survey.root} has {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
    class_ids = {name: index for index, name in enumerate(names)}
    for name in sorted(used.keys() - class_ids.keys()):
        usual = spelling[class_key(name)]
        class_ids[name] = class_ids[usual]
        survey.report("class_spelling", "warning", None, f"{used[name]} boxes labelled {name!r} count as {usual!r}")
    if entries and not used:
        survey.report("no_boxes", "warning", None, "no picture has a box")
    return tuple(names), class_ids


def _sample(entry: Labelled, class_ids: dict[str, int], part: str) -> Sample:
    boxes = [shape for shape in entry.shapes if not shape.crowd]
    return Sample(
        entry.path,
        *entry.size_wh,
        np.array([shape.box_xyxy for shape in boxes], np.float64).reshape(-1, 4),
        np.array([class_ids[shape.name] for shape in boxes], np.int64),
        entry.split or "train",
        part,
        entry.annotation.coco if entry.annotation else None,
        tuple(Crowd(class_ids[shape.name], shape.box_xyxy) for shape in entry.shapes if shape.crowd),
    )
