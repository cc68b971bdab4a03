"""A labelled set of pictures, whatever format it was saved in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from grpedge.errors import UsageError

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(word: str) -> str | None:
    """The split that a word such as `Valid` stands for."""
    return _SPLIT_NAMES.get(word.lower())


@dataclass(frozen=True)
class Crowd:
    """A COCO `iscrowd` region: nothing to learn from, and a detection inside it is neither right nor wrong."""

    class_id: int
    box_xyxy: tuple[float, float, float, float]


@dataclass(frozen=True, eq=False, slots=True)
class CocoOrigin:
    """The ids that a picture's COCO file uses, for it and for the class names."""

    image_id: int | str
    categories: Mapping[int | str, str]


@dataclass(frozen=True, eq=False, slots=True)
class Sample:
    """One picture and its defects. A good picture has no boxes.

    Sizes and boxes are in the pixels that `read_picture` gives, after EXIF rotation. Boxes lie inside the picture and
    have an area. Pictures of one physical part share `part`; a picture that stands alone has its own.
    """

    path: Path
    width: int
    height: int
    boxes_xyxy: np.ndarray  # float64 [n, 4]
    class_ids: np.ndarray  # int64 [n], into Dataset.class_names
    split: str = "train"
    part: str = ""
    coco: CocoOrigin | None = None
    crowds: tuple[Crowd, ...] = ()

    def __post_init__(self) -> None:
        if not self.part:
            object.__setattr__(self, "part", str(self.path))

    @property
    def good(self) -> bool:
        return not len(self.class_ids) and not self.crowds


@dataclass(frozen=True)
class Problem:
    """Something that a reader mended or left out (a warning), or that makes the set unsafe to use (an error)."""

    kind: str
    severity: Literal["error", "warning"]
    file: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.message}" if self.file else self.message


@dataclass(frozen=True, eq=False)
class Dataset:
    """`seeded_split` says that the set had no held-out split of its own, so `val` was drawn from it."""

    root: Path
    format: str
    class_names: tuple[str, ...]
    samples: tuple[Sample, ...]
    problems: tuple[Problem, ...] = ()
    seeded_split: bool = False

    @property
    def split_sizes(self) -> dict[str, int]:
        counts = Counter(sample.split for sample in self.samples)
        return {name: counts[name] for name in SPLITS if counts[name]}

    @property
    def held_out(self) -> str:
        """The split to validate on: `val`, or `test` where the set has only that."""
        return "test" if self.split_sizes.keys() & {"val", "test"} == {"test"} else "val"

    def split(self, name: str | None = None) -> tuple[Sample, ...]:
        """The samples of `train`, `val`, `test` or `all`; by default, of the held-out split."""
        if name is not None and name.lower() == "all":
            return self.samples
        wanted = self.held_out if name is None else split_named(name)
        samples = tuple(sample for sample in self.samples if sample.split == wanted)
        if not samples:
            choices = ", ".join([*self.split_sizes, "all"])
            raise UsageError(
                f"{self.root} has no pictures in a split called {name or wanted!r}: it has {choices}"
                + (". --resplit draws a training and a validation split from it" if wanted in ("train", "val") else "")
            )
        return samples
