"""Gathers a stream's frames into parts, so that each part is decided exactly once."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from grpedge.inspection.recipe import PartSettings
from grpedge.inspection.results import Code, Reason, Shot, View

MAX_OPEN_PARTS = 64
REMEMBERED_IDS = 200  # fewer than a PLC's 8-bit counter has, so that one may wrap


@dataclass
class Part:
    """The clocks are `time.monotonic()`: since when its next view is awaited, and of its latest frame's capture."""

    part_id: str | int
    awaited: float
    captured: float
    views: dict[int, View] = field(default_factory=dict)

    def ordered(self, expected: int) -> list[View]:
        """Its views by number, with a fault in the place of each that has not come."""
        views = self.views
        return [
            views.get(number) or View(number, "", fault=Reason(Code.MISSING, "missing frame: it never came", number))
            for number in range(1, max(expected, *views, 1) + 1)
        ]


class Assembly:
    """Frames of different parts may interleave. Those without a part id are taken in turn, camera by camera."""

    def __init__(self, settings: PartSettings, examine: Callable[[Shot, int], View], new_id: Callable[[], int]) -> None:
        self._settings, self._examine, self._new_id = settings, examine, new_id
        self._open: dict[object, Part] = {}
        self._decided: dict[object, int] = {}  # the views that each still owed
        self._order: deque[object] = deque()
        self._surplus = 0
        self.notes: list[str] = []

    def add(self, shot: Shot) -> Iterator[Part]:
        """Examine a frame. Yields the parts that can now be decided."""
        now, expected = time.monotonic(), self._settings.views
        captured = now if shot.captured is None else shot.captured
        key = (shot.camera,) if shot.part_id is None else shot.part_id
        if self._decided.get(key):
            self._decided[key] -= 1
            self.notes.append(f"a frame of part {key} came after the part had been rejected as incomplete")
            return
        part = self._open.get(key)
        number = shot.view
        if number is None:
            number = next(n for n in range(1, expected + 1) if n not in part.views) if part else 1
        if key in self._decided or not 1 <= number <= expected or (part and number in part.views):
            yield self._refuse(shot, now)
            return
        if part is None:
            if len(self._open) >= MAX_OPEN_PARTS:
                yield self._close(next(iter(self._open)))
            part_id = self._new_id() if shot.part_id is None else shot.part_id
            part = self._open[key] = Part(part_id, captured, captured)
        part.views[number], part.captured = self._examine(shot, number), captured
        part.awaited = shot.captured or time.monotonic()
        if len(part.views) == expected:
            yield self._close(key)

    def overdue(self, now: float) -> list[Part]:
        """The parts whose next view had not come by `now`, and will be waited for no longer."""
        keys = [key for key, part in self._open.items() if now - part.awaited > self._settings.timeout_s]
        return [self._close(key) for key in keys]

    def _close(self, key: object) -> Part:
        part = self._open.pop(key)
        if not isinstance(key, tuple):
            self._decided[key] = self._settings.views - len(part.views)
            self._order.append(key)
            if len(self._order) > REMEMBERED_IDS:
                del self._decided[self._order.popleft()]
        return part

    def _refuse(self, shot: Shot, now: float) -> Part:
        """A frame that no part can take is an error of its own, since the part that it names gets one verdict only."""
        self._surplus += 1
        text = f"surplus frame for part {shot.part_id}: part.views is {self._settings.views}, and ids must not repeat"
        views = range(1, self._settings.views + 1)
        faults = {n: View(n, shot.source, fault=Reason(Code.SURPLUS, text, n)) for n in views}
        return Part(f"{shot.part_id} (surplus frame {self._surplus})", now, now, faults)
