"""The files of a data set's folder, and what their folders' names say."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Literal

from grpedge.data.dataset import Problem, split_named
from grpedge.errors import InputError
from grpedge.pictures import is_picture

MAX_FILES = 5_000_000
MAX_FOLDER_DEPTH = 32

_SKIPPED = {"__macosx", "__pycache__", "node_modules", "site-packages", "@eadir", "$recycle.bin"}
_LABEL_SUFFIXES = {".txt", ".xml", ".json", ".yaml", ".yml", ".names", ".labels", ".data"}
_PICTURE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pictures", "photos", "frames"}
_DERIVED_WORDS = {"mask", "masks", "segmentation", "visualization", "vis", "viz", "preview", "thumbnails"}
_GOOD_WORDS = "good|ok|normal|free|defect free|no defects?|non defective|backgrounds?|negatives?"
_GOOD_FOLDER = re.compile(f"(mt )?({_GOOD_WORDS})( (parts|images|samples))?")


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """`TrainImages_v2` gives train, images, v."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def split_in(name: str) -> str | None:
    """The one split that a file's or folder's name mentions."""
    splits = {split_named(re.sub(r"(set|data|images?|imgs?|labels?)$", "", word)) for word in words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def holds_pictures(folder: Path) -> bool:
    return not _PICTURE_WORDS.isdisjoint(words(folder.name))


def holds_good_parts(name: str) -> bool:
    return _GOOD_FOLDER.fullmatch(" ".join(words(name))) is not None


def holds_masks(name: str) -> bool:
    return not _DERIVED_WORDS.isdisjoint(words(name))


def path_parts(text: str) -> list[str]:
    """The parts of a path that was written on any system."""
    return [part for part in text.replace("\\", "/").split("/") if part not in ("", ".")]


def folded(name: str) -> str:
    """A file name as Windows and macOS compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


@dataclass(eq=False)
class Survey:
    """What lies under `root`, and the problems met while reading it. Hidden files are not part of a set."""

    root: Path
    pictures: list[Path] = field(default_factory=list)
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    problems: list[Problem] = field(default_factory=list)
    folder_of: dict[Path, Path] = field(default_factory=dict)
    _walked: set[Path] = field(default_factory=set)
    _entries: int = 0

    def walk(self, folder: Path, *, labels: bool = True, deep: bool = True, _above: tuple[Path, ...] = ()) -> None:
        """Links are followed, but not round in a circle."""
        real = folder.resolve()
        if folder in self._walked or any(above.is_relative_to(real) for above in _above):
            return
        if len(_above) > MAX_FOLDER_DEPTH:
            raise InputError(f"{folder} is more than {MAX_FOLDER_DEPTH} folders deep, which is the limit")
        self._walked.add(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            self.report("unreadable", "error", folder, f"it cannot be listed: {error.strerror}")
            return
        self._entries += len(entries)
        if self._entries > MAX_FILES:
            raise InputError(f"{self.root} holds more than {MAX_FILES:,} files, which is the limit")
        for entry in entries:
            if entry.name.startswith((".", "~$")) or entry.name.lower() in _SKIPPED:
                continue
            path = folder / entry.name
            # A Path answers for a link that goes round in a circle, where a DirEntry raises.
            target = path if entry.is_symlink() else entry
            if target.is_dir():
                if deep:
                    self.walk(path, labels=labels, _above=(*_above, real))
            elif not target.is_file() and path.exists():
                continue  # Reading a pipe would never end. A broken link goes on, to be reported.
            elif labels or is_picture(path):
                self.add(path, folder)

    def add(self, path: Path, folder: Path) -> None:
        if is_picture(path):
            self.pictures.append(path)
        elif (suffix := path.suffix.lower()) in _LABEL_SUFFIXES:
            self.files[suffix].append(path)
        else:
            return
        self.folder_of[path] = folder

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for suffix in suffixes for path in self.files[suffix]]

    def folder_names(self, folder: Path) -> tuple[str, ...]:
        """The names on the way from the root to a folder. The root's own ancestors say nothing about the set."""
        return tuple(part for part in Path(os.path.relpath(folder, self.root)).parts if part != "..")

    def split_of(self, folder: Path) -> str | None:
        """The split that the innermost name gives."""
        return next(filter(None, map(split_in, reversed(self.folder_names(folder)))), None)

    def show(self, path: Path) -> str:
        return os.path.relpath(path, self.root)

    def examples(self, paths: Iterable[Path]) -> str:
        paths = list(paths)
        return ", ".join(map(self.show, paths[:3])) + (", ..." if len(paths) > 3 else "")

    def report(self, kind: str, severity: Literal["error", "warning"], path: Path | None, message: str) -> None:
        self.problems.append(Problem(kind, severity, "" if path is None else self.show(path), message))
