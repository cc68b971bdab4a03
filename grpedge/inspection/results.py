"""What goes into an inspection and what comes out of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from grpedge.detections import Detections
    from grpedge.frames import Frame
    from grpedge.inspection.checks import Look

Verdict = Literal["pass", "review", "fail", "error"]
VERDICTS: tuple[Verdict, ...] = ("pass", "review", "fail", "error")


class Code(IntEnum):
    """The reason for a PLC. The hundreds give the verdict. No code is 0, so a cleared register is never a pass."""

    PASS = 1
    DOUBTFUL_DEFECT = 101
    DOUBTFUL_LENGTH = 102
    DOUBTFUL_AREA = 103
    DOUBTFUL_COUNT = 104
    TOO_MANY_DETECTIONS = 105
    DEFECT = 201
    TOO_LONG = 202
    TOO_LARGE = 203
    TOO_MANY = 204
    UNREADABLE = 301
    INCOMPLETE = 302
    MISSING = 303
    LATE = 304
    BLACK = 305
    SATURATED = 306
    FROZEN = 307
    BLURRED = 308
    NO_PART = 309
    DROPPED = 310
    CAMERA_LOST = 311
    SURPLUS = 312
    DETECTOR_FAILED = 313
    NOT_RECORDED = 314

    @property
    def verdict(self) -> Verdict:
        return VERDICTS[self // 100]


@dataclass(frozen=True)
class Reason:
    """`view` is the number of the frame that it is about, and `defect` the class, where there is one."""

    code: Code
    text: str
    view: int = 1
    defect: str | None = None


@dataclass(frozen=True, eq=False)
class Shot:
    """A frame with what the caller knows about it. `image` is what a Detector takes, or None if no frame came.

    `view` counts from 1, by default in order of arrival. `captured` is a `time.monotonic()`, from which the deadline
    runs. `centre` places the recipe's rings. Frames of one `camera` are compared to see whether it is frozen, with some
    tolerance if they come out of a `lossy` video codec. A source that could not deliver the frame says why in `fault`.
    """

    image: Any
    part_id: str | int | None = None
    view: int | None = None
    captured: float | None = None
    centre: tuple[float, float] | None = None
    source: str = ""
    camera: str = ""
    lossy: bool = False
    fault: Reason | None = None


@dataclass(frozen=True, eq=False)
class View:
    """One frame of a part: the defects `found` in its regions, or the `fault` that kept it from being examined."""

    number: int
    source: str
    frame: Frame | None = None
    found: Detections | None = None
    fault: Reason | None = None
    look: Look | None = None
    centre: tuple[float, float] | None = None
    tiles: int = 1

    def to_json(self) -> dict[str, Any]:
        """A `detect` line, with the ring's centre and the number of tiles where they apply."""
        if self.found is None:
            return {"source": self.source, "error": self.fault.text if self.fault else "not examined"}
        line = {"source": self.source, **self.found.to_json()}
        if self.centre is not None:
            line["centre"] = [round(self.centre[0], 1), round(self.centre[1], 1)]
        if self.tiles != 1:
            line["tiles"] = self.tiles
        return line


@dataclass(frozen=True, eq=False)
class Result:
    """The one verdict of a part. `reasons` has the gravest first, and `notes` news of the station, such as drift."""

    part_id: str | int
    reasons: tuple[Reason, ...]
    views: tuple[View, ...]
    time: float  # seconds since 1970
    latency_ms: float  # from the last frame's capture or arrival
    notes: tuple[str, ...] = ()

    @property
    def code(self) -> Code:
        return self.reasons[0].code

    @property
    def verdict(self) -> Verdict:
        return self.reasons[0].code.verdict

    @property
    def passed(self) -> bool:
        return self.reasons[0].code is Code.PASS

    @property
    def reason(self) -> str:
        """The three gravest reasons in words."""
        several, more = len(self.views) > 1 and not self.passed, len(self.reasons) - 3
        texts = [f"view {each.view}: {each.text}" if several else each.text for each in self.reasons[:3]]
        return "; ".join(texts) + (f"; and {more} more" if more > 0 else "")

    def to_json(self) -> dict[str, Any]:
        """The `detect` line of the view that decided, with the verdict. A part of several views lists them all."""
        first, verdict, reason = self.reasons[0], self.verdict, self.reason
        views = [view.to_json() for view in self.views]
        decisive = next((index for index, view in enumerate(self.views) if view.number == first.view), 0)
        line = {"part": self.part_id, "verdict": verdict, "code": int(first.code), "reason": reason, **views[decisive]}
        if verdict == "error":
            line["error"] = reason
        if first.defect is not None:
            line["defect"] = first.defect
        if len(views) > 1:
            line["views"] = views
        line["latency_ms"] = round(self.latency_ms, 2)
        if self.notes:
            line["notes"] = self.notes
        return line
