"""A record, boiled down in one pass to what the report shows."""

from __future__ import annotations

import os
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from grpedge.errors import InputError
from grpedge.inspection.record import read_record
from grpedge.inspection.results import VERDICTS, Code

GRID = 41  # cells on a side of the map of defects
LATEST = 40  # rejected parts of each verdict that are remembered for the gallery
MAX_NOTES = 50


def moment(line: dict[str, Any]) -> float:
    """A line's time in seconds since 1970."""
    return datetime.fromisoformat(line["time"].replace("Z", "+00:00")).timestamp()


@dataclass
class Summary:
    """`times`, `verdicts` (as places in VERDICTS) and `latencies_ms` have one entry a part.

    `places` counts, for each view, the defects in each (column, row) of a grid over the frame. Where a ring follows the
    part, the frame is first shifted so that the part lies in its middle.
    """

    times: array[float] = field(default_factory=lambda: array("d"))
    verdicts: array[int] = field(default_factory=lambda: array("b"))
    latencies_ms: array[float] = field(default_factory=lambda: array("f"))
    defects: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    places: dict[int, Counter[tuple[int, int]]] = field(default_factory=dict)
    shapes: dict[int, tuple[int, int]] = field(default_factory=dict)
    setups: Counter[tuple[str, str]] = field(default_factory=Counter)
    notes: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=MAX_NOTES))
    rejected: dict[str, deque[dict[str, Any]]] = field(
        default_factory=lambda: {verdict: deque(maxlen=LATEST) for verdict in ("fail", "review", "error")}
    )

    def add(self, line: dict[str, Any]) -> None:
        verdict = line["verdict"]
        self.times.append(moment(line))
        self.verdicts.append(VERDICTS.index(verdict))
        self.latencies_ms.append(line["latency_ms"])
        self.setups[line["model_sha256"], line["recipe_sha256"]] += 1
        self.notes.extend((self.times[-1], note) for note in line.get("notes", ()))
        if verdict == "pass":
            return
        self.rejected[verdict].append(line)
        cause = Code(line["code"]).name.lower().replace("_", " ")
        if verdict == "error":
            self.errors[f"{cause} ({line['code']})"] += 1
            return
        self.defects[line.get("defect", cause)] += 1
        for number, view in enumerate(line.get("views", [line]), 1):
            width, height = self.shapes[number] = view["width"], view["height"]
            centre_x, centre_y = view.get("centre", (width / 2, height / 2))
            cells = self.places.setdefault(number, Counter())
            for found in view["detections"]:
                x1, y1, x2, y2 = found["box"]
                x, y = ((x1 + x2) / 2 - centre_x) / width + 0.5, ((y1 + y2) / 2 - centre_y) / height + 0.5
                cells[min(max(int(x * GRID), 0), GRID - 1), min(max(int(y * GRID), 0), GRID - 1)] += 1


def summarize(record: str | os.PathLike[str]) -> Summary:
    summary = Summary()
    for number, line in enumerate(read_record(record), 1):
        try:
            summary.add(line)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{record}: verdict {number} is damaged ({type(error).__name__}: {error})") from error
    return summary
