"""The files that describe a set: data.yaml, and lists of class names."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpedge.data.classes import class_key
from grpedge.data.dataset import split_named
from grpedge.data.documents import LabelError, read_text, read_yaml
from grpedge.data.formats.annotation import MAX_CLASSES, class_name
from grpedge.data.formats.yolo import ClassList, unnamed_class
from grpedge.data.survey import Survey, path_parts, split_in, words
from grpedge.errors import InputError

_CLASS_LIST_WORDS = {"classes", "class", "names", "classnames", "labels", "label", "categories"}


@dataclass(frozen=True)
class Config:
    """A data.yaml. `splits` holds each split's folders and list files, for the entries that could be found."""

    file: Path
    classes: ClassList | None
    splits: dict[str, list[Path]]


def find_config(survey: Survey, given: Path | None) -> Config | None:
    """The given YAML file, or the one nearest the root that describes a data set."""
    found: list[tuple[tuple[int, bool], Path, dict[str, Any]]] = []
    for file in [given] if given else survey.with_suffix(".yaml", ".yml"):
        usual = file.stem.lower() in ("data", "dataset")
        try:
            fields = _fields(file)
            if given and fields is None:
                raise LabelError("it has neither `names` nor `train`, so it does not describe a data set")
        except LabelError as error:
            if given or usual:
                raise InputError(f"{file}: {error}") from error
            survey.report("unreadable", "warning", file, f"{error}; it is not used")
            continue
        if fields is not None:
            found.append(((len(file.parts), not usual), file, fields))
    best = [(file, fields) for rank, file, fields in found if rank == min(rank for rank, _, _ in found)]
    if not best:
        return None
    file, fields = best[0]
    try:
        configs = [Config(file, _classes(file, fields), _splits(file, fields, survey)) for file, fields in best]
    except LabelError as error:
        raise InputError(f"{survey.examples(file for file, _ in best)} in {survey.root}: {error}") from error
    meanings = [(config.classes and config.classes.names, config.splits) for config in configs]
    if any(meaning != meanings[0] for meaning in meanings):
        listed = survey.examples(config.file for config in configs)
        raise InputError(f"{survey.root} holds descriptions that differ ({listed}): give the one that you mean")
    return configs[0]


def _fields(file: Path) -> dict[str, Any] | None:
    document = read_yaml(file)
    if not isinstance(document, dict):
        return None
    fields = {key.strip().lower(): value for key, value in document.items()}
    paths = isinstance(train := fields.get("train"), str | list) and train not in ("true", "false")
    return fields if "names" in fields or (paths and ("nc" in fields or "val" in fields)) else None


def _classes(file: Path, fields: dict[str, Any]) -> ClassList | None:
    names, count = fields.get("names"), fields.get("nc")
    if isinstance(names, dict):
        if not all(key.isdecimal() and len(key) < 9 and int(key) < MAX_CLASSES for key in names):
            raise LabelError(f"the keys of `names` must be class numbers below {MAX_CLASSES}")
        numbered = {int(key): name for key, name in names.items()}
        names = [numbered.get(index, unnamed_class(index)) for index in range(max(numbered, default=-1) + 1)]
        count = None if count == str(len(numbered)) else count
    elif isinstance(names, str) and names:
        if Path(names).suffix in (".txt", ".names"):
            return None
        names = names.split(",")
    if not names:
        return None
    if isinstance(count, str) and count and count != str(len(names)):
        raise LabelError(f"`nc` is {count}, but `names` has {len(names)} entries")
    return ClassList(file, tuple(map(class_name, names)), keypoints="kpt_shape" in fields)


def _splits(file: Path, fields: dict[str, Any], survey: Survey) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    base = fields["path"] if isinstance(fields.get("path"), str) else ""
    for key, value in fields.items():
        if (split := split_named(key)) is None:
            continue
        for entry in value if isinstance(value, list) else [value]:
            if not isinstance(entry, str):
                raise LabelError(f"`{key}` must be a path or a list of paths")
            if entry.lower() in ("", "~", "null", "none"):
                continue
            if (place := _locate(file.parent, base, entry)) is not None:
                splits.setdefault(split, []).append(place)
            else:
                survey.report("stale_path", "warning", file, f"`{key}: {entry}` is not there; folder names are used")
    return splits


def _locate(folder: Path, base: str, entry: str) -> Path | None:
    """Where a path points, or pointed before the set was moved: its longest tail that exists near the YAML file."""
    entry, base = entry.replace("\\", "/"), base.replace("\\", "/")
    parts = [part for part in path_parts(f"{base}/{entry}") if part != ".."][-16:]
    # A tail without the split's name would take every split to one folder.
    last = max((index for index, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    tails = ["/".join(parts[start:]) for start in range(last + 1)]
    near = [folder / tail for tail in tails]
    literal = [folder / base / entry]
    # Roboflow writes ../train/images for a folder beside the file.
    candidates = near[:1] + literal + near if entry.startswith("../") and not base else literal + near
    candidates += [above / base / entry for above in folder.parents[:2]] + [folder.parent / tail for tail in tails]
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def is_class_list(file: Path) -> bool:
    if file.suffix.lower() != ".txt":
        return file.suffix.lower() in (".names", ".labels")
    named = set(words(file.stem))
    return bool(named & _CLASS_LIST_WORDS) and not split_in(file.stem) and "readme" not in named


def read_class_list(file: Path) -> ClassList:
    """One name a line. A blank line between names is skipped, since no class can be nameless."""
    lines = [line.strip() for line in read_text(file, limit=1 << 20).splitlines() if line.strip()]
    numbered = [line.replace(":", " ", 1).split(maxsplit=1) for line in lines]
    if all(len(fields) == 2 and fields[0] == str(index) for index, fields in enumerate(numbered)):
        lines = [fields[1] for fields in numbered]
    return ClassList(file, tuple(map(class_name, lines)))


def agree(first: ClassList, second: ClassList) -> bool:
    """Whether no name that both lists hold stands for different numbers."""
    numbers = {class_key(name): index for index, name in enumerate(second.names)}
    return all(numbers.get(class_key(name), index) == index for index, name in enumerate(first.names))
