"""The files that describe a set: data.yaml, and lists of class names."""

from __future__ import annotations

import os
import re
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

MAX_PATHS = 1000
_USUAL_NAMES = ("data", "dataset")
_CLASS_LIST_WORDS = {"labelmap", "classes", "class", "names", "classnames", "labels", "label", "categories"}


@dataclass(frozen=True)
class Config:
    """A data.yaml. `splits` holds each split's folders and list files, for the entries that could be found."""

    file: Path
    classes: ClassList | None
    splits: dict[str, list[Path]]
    warnings: tuple[tuple[str, str], ...]  # kind and message


def find_config(survey: Survey, given: Path | None) -> Config | None:
    """The given YAML file, or the one that most likely describes this set."""
    configs = []
    set_beside = bool(survey.pictures and survey.with_suffix(".txt", ".xml", ".json"))
    for file in [given] if given else survey.with_suffix(".yaml", ".yml"):
        try:
            if (config := _read_config(file, set_beside)) is not None:
                configs.append(config)
            elif given or file.stem.lower() == "data":
                raise LabelError("it has neither `names` nor `train` and `val`, so it does not describe a data set")
        except LabelError as error:
            if given or file.stem.lower() in _USUAL_NAMES:
                raise InputError(f"{file}: {error}") from error
            survey.report("unreadable", "warning", file, f"{error}; it is not used")

    def rank(config: Config) -> tuple[bool, int, bool, bool]:
        at_root = config.file.parent == survey.root
        unusual = config.file.stem.lower() not in _USUAL_NAMES
        return not (at_root or config.splits), len(config.file.parts), unusual, not config.splits

    best = [config for config in configs if rank(config) == min(map(rank, configs))]
    meanings = [(config.classes and config.classes.names, config.splits) for config in best]
    if any(meaning != meanings[0] for meaning in meanings):
        listed = survey.examples(config.file for config in best)
        raise InputError(f"{survey.root} holds descriptions that differ ({listed}): give the one that you mean")
    for kind, message in best[0].warnings if best else ():
        survey.report(kind, "warning", best[0].file, message)
    return best[0] if best else None


def _read_config(file: Path, set_beside: bool) -> Config | None:
    """None if the file is some other YAML. Stale paths are looked for further off only if no set lies beside it."""
    if (fields := _fields(file)) is None:
        return None
    classes, count, warnings = _classes(file, fields), fields.get("nc"), []
    if classes and isinstance(count, str) and count and count != str(len(classes.names)):
        warnings.append(("class_count", f"`nc` is {count[:20]}, but `names` has {len(classes.names)} entries"))
    splits: dict[str, list[Path]] = {}
    base = fields["path"] if isinstance(fields.get("path"), str) else ""
    for key, value in fields.items():
        if (split := split_named(key)) is None:
            continue
        entries = value if isinstance(value, list) else [value]
        if len(entries) > MAX_PATHS or not all(isinstance(entry, str) and len(entry) < 4096 for entry in entries):
            raise LabelError(f"`{key}` must be a path, or a list of up to {MAX_PATHS} paths")
        for entry in [entry for entry in entries if entry.lower() not in ("", "~", "null", "none")]:
            if (place := _locate(file.parent, base[-4096:], entry, set_beside)) is not None:
                splits.setdefault(split, []).append(place)
            else:
                warnings.append(("stale_path", f"`{key}: {entry}` is not there; folder names are used"))
    return Config(file, classes, splits, tuple(warnings))


def _fields(file: Path) -> dict[str, Any] | None:
    document = read_yaml(file)
    if not isinstance(document, dict):
        return None
    fields = {key.strip().lower(): value for key, value in document.items()}
    paths = isinstance(train := fields.get("train"), str | list) and train not in ("true", "false")
    return fields if "names" in fields or (paths and ("nc" in fields or "val" in fields)) else None


def _classes(file: Path, fields: dict[str, Any]) -> ClassList | None:
    names = fields.get("names")
    if isinstance(names, dict):
        if not all(key.isdecimal() and len(key) < 9 and int(key) < MAX_CLASSES for key in names):
            raise LabelError(f"the keys of `names` must be class numbers below {MAX_CLASSES}")
        numbered = {int(key): name for key, name in names.items()}
        names = [numbered.get(index, unnamed_class(index)) for index in range(max(numbered, default=-1) + 1)]
    elif isinstance(names, str) and names:
        if Path(names).suffix in (".txt", ".names"):
            return None
        names = names.split(",")
    if not names:
        return None
    if len(names) > MAX_CLASSES:
        raise LabelError(f"it names {len(names):,} classes, and the limit is {MAX_CLASSES:,}")
    return ClassList(file, tuple(map(class_name, names)), keypoints="kpt_shape" in fields)


def _locate(folder: Path, base: str, entry: str, set_beside: bool) -> Path | None:
    """Where a path points, or pointed before the set was moved: its longest tail that exists near the YAML file."""
    entry, base = entry.replace("\\", "/"), base.replace("\\", "/")
    parts = [part for part in path_parts(f"{base}/{entry}") if part != ".."][-16:]
    # A tail without the split's name would take every split to one folder.
    last = max((index for index, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    tails = ["/".join(parts[start:]) for start in range(last + 1)]
    # Roboflow writes ../train/images for a folder beside the file, and one level up may lie another set.
    roboflow = set_beside and not base and re.fullmatch(r"\.\./\w+/images/?", entry)
    candidates = [] if roboflow else [folder / base / entry]
    candidates += [folder / tail for tail in tails]
    if not set_beside:
        candidates += [above / base / entry for above in folder.parents[:2]] + [folder.parent / tail for tail in tails]
    return next((Path(os.path.normpath(path)) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def is_class_list(file: Path) -> bool:
    if file.suffix.lower() != ".txt":
        return file.suffix.lower() in (".names", ".labels")
    named = set(words(file.stem))
    return bool(named & _CLASS_LIST_WORDS) and not split_in(file.stem) and "readme" not in named


def read_class_list(file: Path) -> ClassList:
    """One name a line. A blank line between names is skipped, since no class can be nameless."""
    if file.suffix == ".yaml":
        return _classes(file, _fields(file) or {}) or ClassList(file, ())
    lines = [line.strip() for line in read_text(file, limit=1 << 20).splitlines() if line.strip()]
    numbered = [line.replace(":", " ", 1).split(maxsplit=1) for line in lines]
    if all(len(fields) == 2 and fields[0] == str(index) for index, fields in enumerate(numbered)):
        lines = [fields[1] for fields in numbered]
    return ClassList(file, tuple(map(class_name, lines)))


def agree(first: ClassList, second: ClassList) -> bool:
    """Whether no name that both lists hold stands for different numbers."""
    numbers = {class_key(name): index for index, name in enumerate(second.names)}
    return all(numbers.get(class_key(name), index) == index for index, name in enumerate(first.names))
