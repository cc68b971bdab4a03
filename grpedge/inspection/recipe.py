"""A recipe: everything that decides the verdicts of one product. docs/inspection-recipe.md describes each key."""

from __future__ import annotations

import difflib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from grpedge.detections import Thresholds
from grpedge.errors import UsageError
from grpedge.graph.model import bundled_names
from grpedge.tiling import DEFAULT_OVERLAP

MAX_VIEWS = 1000
MAX_CORNERS = 2000
Point = tuple[float, float]


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a mistyped name."""
    known = list(known)
    close = difflib.get_close_matches(name.lower(), known, 1)
    return UsageError(f"unknown {kind} {name!r}: " + (f"did you mean {close[0]!r}?" if close else f"use {known}"))


def _ranged(default: Any, low: float, high: float = math.inf) -> Any:
    return field(default=default, metadata={"range": (low, high)})


class _Table:
    def __post_init__(self) -> None:
        for key in fields(self):  # type: ignore[arg-type]
            if "range" in key.metadata and (value := getattr(self, key.name)) is not None:
                low, high = key.metadata["range"]
                if not all(low <= each <= high for each in (value if isinstance(value, tuple) else [value])):
                    span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
                    raise UsageError(f"{key.name} is {value}: it must be {span}")


@dataclass(frozen=True)
class ModelChoice(_Table):
    """`path` is a bundled name or a file. With `sha256`, no other file is accepted."""

    path: str
    sha256: str | None = None
    backend: str = "auto"
    precision: str = "auto"
    size: int | str | None = None
    iou: float = _ranged(Thresholds.iou, 0, 1)


@dataclass(frozen=True)
class ClassRule(_Table):
    """A defect counts from the score `review`, and is certain from `fail`. Without limits, none is tolerated."""

    review: float = _ranged(None, 0.0001, 1)
    fail: float = _ranged(None, 0.0001, 1)
    max_length_mm: float | None = _ranged(None, 0)
    max_area_mm2: float | None = _ranged(None, 0)
    max_count: int | None = _ranged(None, 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.review is None:
            object.__setattr__(self, "review", min(0.25, self.fail or 1))
        if self.fail is None:
            object.__setattr__(self, "fail", max(0.5, self.review))
        if self.fail < self.review:
            raise UsageError(f"fail is {self.fail}: it must be at least review, which is {self.review}")


@dataclass(frozen=True)
class Region(_Table):
    """One shape, in the frame's pixels. A ring without a `centre` follows the part's circle of radius about `edge`."""

    rectangle: tuple[float, float, float, float] | None = None
    polygon: tuple[Point, ...] | None = None
    ring: tuple[float, float] | None = None
    centre: Point | None = None
    edge: float | None = _ranged(None, 8)
    view: int | None = _ranged(None, 1, MAX_VIEWS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if [self.rectangle, self.polygon, self.ring].count(None) != 2:
            raise UsageError("a region has exactly one of rectangle, polygon and ring")
        if self.rectangle and not (self.rectangle[0] < self.rectangle[2] and self.rectangle[1] < self.rectangle[3]):
            raise UsageError(f"rectangle {list(self.rectangle)} is empty: write [left, top, right, bottom]")
        if self.polygon is not None and not (3 <= len(self.polygon) <= MAX_CORNERS and _spans_area(self.polygon)):
            raise UsageError(f"a polygon has 3 to {MAX_CORNERS} corners, which do not all lie on one line")
        corners = self.rectangle or [value for corner in self.polygon or () for value in corner]
        if corners and max(corners) <= 1:
            raise UsageError("no coordinate of a region is above 1: write pixels, not shares of the frame")
        if self.ring and not (0 <= self.ring[0] < self.ring[1] and self.ring[1] >= 8):
            raise UsageError(f"ring {list(self.ring)}: write [inner radius, outer radius], the outer at least 8 pixels")
        if self.ring is None and (self.centre or self.edge):
            raise UsageError("centre and edge belong to a ring")


def _spans_area(corners: Sequence[Point]) -> bool:
    arms = [(x - corners[0][0], y - corners[0][1]) for x, y in corners]
    far_x, far_y = max(arms, key=lambda arm: math.hypot(*arm))
    return any(x * far_y != y * far_x for x, y in arms)


@dataclass(frozen=True)
class PartSettings(_Table):
    """How frames make a part. `pattern`, `gap`, `csv` and `column` group files, as they do in a data set."""

    views: int = _ranged(1, 1, MAX_VIEWS)
    timeout_s: float = _ranged(10.0, 0.001)
    deadline_ms: float | None = _ranged(None, 0.001)
    pattern: str | None = None
    gap: int | None = _ranged(None, 0)
    csv: str | None = None
    column: str | None = None


@dataclass(frozen=True)
class FrameLimits(_Table):
    """What a sound frame is. The measures are those of `checks.Look`, and levels are out of 255."""

    bit_depth: int | None = _ranged(None, 8, 16)
    min_width: int = _ranged(1, 1)
    min_height: int = _ranged(1, 1)
    min_lit: float = _ranged(0.03, 0, 1)
    min_brightness: float = _ranged(0.0, 0, 255)
    max_brightness: float = _ranged(255.0, 0, 255)
    max_saturated: float = _ranged(0.75, 0, 1)
    max_blank: float = _ranged(0.015, 0, 1)
    min_sharpness: float = _ranged(0.16, 0)
    min_detail: float = _ranged(0.38, 0)
    ring_level: tuple[float, float] = _ranged((10.0, 255.0), 0, 255)
    check_frozen: bool = True


@dataclass(frozen=True)
class TileSettings(_Table):
    """`scale` is the network's pixels for one of the frame's: by default, what the model was trained at."""

    enabled: bool = True
    scale: float | None = _ranged(None, 0.01, 4)
    overlap: float = _ranged(DEFAULT_OVERLAP, 0.05, 0.75)


@dataclass(frozen=True)
class Normal(_Table):
    """The mean and standard deviation over the calibration's parts, against which drift is measured."""

    parts: int = _ranged(2, 2)
    brightness: tuple[float, float] = _ranged((128.0, 128.0), 0)
    sharpness: tuple[float, float] = _ranged((1.0, 1.0), 0)


@dataclass(frozen=True)
class Certificate(_Table):
    """What a calibration showed, and the digest of the `rule` that it showed it for."""

    max_escape: float
    confidence: float
    escape_bound: float
    bad_parts: int
    escaped: int
    good_parts: int
    false_rejects: int
    rule: str


@dataclass(frozen=True)
class Recipe(_Table):
    """Build one in Python, or `Recipe.load` a file. Relative paths start from `folder`."""

    model: ModelChoice
    name: str = ""
    mm_per_pixel: float | tuple[float, ...] | None = _ranged(None, 1e-9)
    classes: Mapping[str, ClassRule] = field(default_factory=dict)
    inspect: tuple[Region, ...] = ()
    ignore: tuple[Region, ...] = ()
    part: PartSettings = field(default_factory=PartSettings)
    frames: FrameLimits = field(default_factory=FrameLimits)
    tiles: TileSettings = field(default_factory=TileSettings)
    normal: Normal | None = None
    calibration: Certificate | None = None
    folder: Path = field(default=Path(), compare=False, metadata={"stored": False})
    file_sha256: str | None = field(default=None, init=False, compare=False, metadata={"stored": False})

    def __post_init__(self) -> None:
        super().__post_init__()
        views = self.part.views
        for name, rule in self.classes.items():
            if self.mm_per_pixel is None and (rule.max_length_mm, rule.max_area_mm2) != (None, None):
                raise UsageError(f"class {name!r} has a limit in millimetres: set mm_per_pixel, above the first table")
        if isinstance(self.mm_per_pixel, tuple) and len(self.mm_per_pixel) != views:
            raise UsageError(f"mm_per_pixel has {len(self.mm_per_pixel)} values, and part.views is {views}")
        if (last := max((region.view or 1 for region in (*self.inspect, *self.ignore)), default=1)) > views:
            raise UsageError(f"a region is for view {last}, and part.views is {views}")
        if self.calibration and not (self.model.sha256 and self.model.precision != "auto"):
            raise UsageError("a calibrated recipe needs model.sha256 and model.precision: calibrate it again")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recipe:
        from grpedge.inspection.recipe_file import read_recipe

        return read_recipe(Path(path))

    def to_toml(self, folder: Path | None = None) -> str:
        """The text of a file that is to lie in `folder`."""
        from grpedge.inspection.recipe_file import recipe_text

        return recipe_text(self, folder or self.folder)

    @property
    def sha256(self) -> str:
        """The hash of the file that it was loaded from, or else of `to_toml()`."""
        return self.file_sha256 or hashlib.sha256(self.to_toml().encode()).hexdigest()

    @property
    def model_source(self) -> str:
        """What to open: the file that the path names from `folder`, or a bundled model's bare name."""
        path = self.folder / self.model.path
        return self.model.path if self.model.path in bundled_names() and not path.is_file() else str(path)

    def rules_for(self, class_names: Sequence[str]) -> tuple[ClassRule, ...]:
        """A rule for each of a model's classes. One that the recipe leaves out gets the default rule."""
        rules: dict[str, ClassRule] = {}
        for name, rule in self.classes.items():
            matches = [name] if name in class_names else [each for each in class_names if each.lower() == name.lower()]
            if len(matches) != 1:
                raise unknown("class", name, class_names)
            if rules.setdefault(matches[0], rule) is not rule:
                raise UsageError(f"class {matches[0]!r} is given twice")
        return tuple(rules.get(name, ClassRule()) for name in class_names)

    def rule_digest(self) -> str:
        """Changes with anything that the escape bound depends on."""
        model = self.model
        classes = sorted(
            (name.lower(), rule.review, rule.max_length_mm, rule.max_area_mm2, rule.max_count)
            for name, rule in self.classes.items()
        )
        regions = [[astuple(region) for region in group] for group in (self.inspect, self.ignore)]
        rule = [(model.sha256 or "").lower(), model.precision, str(model.size), model.iou, classes, regions]
        rule += [self.mm_per_pixel, self.part.views, self.frames.bit_depth, astuple(self.tiles)]
        as_floats = json.loads(json.dumps(rule), parse_int=float)
        return hashlib.sha256(json.dumps(as_floats).encode()).hexdigest()[:16]

    @property
    def certified(self) -> bool:
        """Whether it has an escape bound, and has not been edited since in a way that voids it."""
        return self.calibration is not None and self.calibration.rule == self.rule_digest()
