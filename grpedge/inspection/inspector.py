"""The Inspector: frames in, one verdict a part out."""

from __future__ import annotations

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from grpedge.errors import UsageError
from grpedge.inspection.drift import DriftWatch
from grpedge.inspection.examiner import Examiner, open_detector
from grpedge.inspection.feed import IDLE, Feed
from grpedge.inspection.keeper import Keeper
from grpedge.inspection.parts import Assembly, Part
from grpedge.inspection.recipe import Recipe
from grpedge.inspection.record import Record, stamp
from grpedge.inspection.results import VERDICTS, Code, Reason, Result, Shot

_PASS = (Reason(Code.PASS, "no defect beyond the limits"),)
_log = logging.getLogger("grpedge")


class Inspector:
    """Decides parts by a recipe. Trouble with a frame is the verdict `error`, never an exception.

    `backend` replaces the recipe's, at the recipe's precision; `device` and `threads` are a Detector's. With a
    `record`, a verdict is handed out only once it is written. Threads may share an Inspector, and take turns.
    """

    def __init__(
        self,
        recipe: Recipe | str | os.PathLike[str],
        backend: str | None = None,
        *,
        record: Record | None = None,
        keeper: Keeper | None = None,
        device: int = 0,
        threads: int | None = None,
    ) -> None:
        self.recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
        self.detector = open_detector(self.recipe, backend, device=device, threads=threads)
        self.record, self.keeper = record, keeper
        self.counts = dict.fromkeys(VERDICTS, 0)
        self._examiner = Examiner(self.recipe, self.detector)
        self._drift = DriftWatch(self.recipe.normal) if self.recipe.normal else None
        self._hashes = {"model_sha256": self.detector.sha256, "recipe_sha256": self.recipe.sha256}
        self._ids = itertools.count(1)
        self._lock = threading.RLock()
        if self.recipe.calibration and not self.recipe.certified:
            _log.warning("The recipe has been edited since it was calibrated, so its escape bound does not hold.")

    @property
    def drifting(self) -> set[str]:
        """Which of `brightness` and `sharpness` are away from the calibration's."""
        return set(self._drift.drifting) if self._drift else set()

    def inspect(
        self,
        images: Any,
        part_id: str | int | None = None,
        *,
        captured: float | None = None,
        centre: tuple[float, float] | None = None,
    ) -> Result:
        """Decide one part from a picture or Shot, or a list of them that holds all its views. See Shot for the rest."""
        now = time.monotonic()
        shots = [
            image if isinstance(image, Shot) else Shot(image, None, None, captured, centre)
            for image in (images if isinstance(images, list | tuple) else (images,))
        ]
        with self._lock:
            if part_id is None:
                part_id = shots[0].part_id if shots and shots[0].part_id is not None else next(self._ids)
            part = Part(part_id, now, max([each.captured or captured or now for each in shots], default=now))
            for place, shot in enumerate(shots, 1):
                number = shot.view or place
                if number in part.views or number < 1:
                    number = max(len(shots), *part.views) + 1
                    shot = replace(shot, fault=Reason(Code.SURPLUS, f"surplus frame: view {shot.view} is taken"))
                part.views[number] = self._examiner.examine(shot, number)
            return self._decide(part)

    __call__ = inspect

    def run(self, frames: Iterable[Any]) -> Iterator[Result]:
        """Decide the parts in a stream of pictures, Shots, or lists that are whole parts, as each is complete.

        A part that still lacks a view after the recipe's timeout, or when the stream ends or raises, is an error.
        """
        if isinstance(frames, str | os.PathLike | np.ndarray):
            raise UsageError("run() takes a list or an iterator of pictures: for a single one, call inspect()")
        if self.recipe.part.views > 1 and not isinstance(frames, Feed):
            frames = Feed(frames)  # so that the timeout runs while the source blocks
        if self.recipe.part.deadline_ms or (isinstance(frames, Feed) and frames.live):
            self.warm_up()
        assembly = Assembly(self.recipe.part, self._examiner.examine, self._ids.__next__)
        try:
            for item in frames:
                if isinstance(item, list | tuple):
                    yield self.inspect(item)
                    continue
                shot = None if item is IDLE else item if isinstance(item, Shot) else Shot(item)
                with self._lock:
                    # A frame that waited in the queue is not late for its part because the detector was busy.
                    now = (shot and shot.captured) or time.monotonic()
                    parts = [*assembly.overdue(now), *(assembly.add(shot) if shot else ())]
                    results = [self._decide(part, assembly.notes) for part in parts]
                yield from results
        except Exception:
            yield from self._abandon(assembly)
            raise
        yield from self._abandon(assembly)

    def warm_up(self, height: int | None = None, width: int | None = None) -> None:
        """Compile now for frames of this size (by default the calibration's), so that the first part is not late."""
        limits, size = self.recipe.frames, self.detector.size
        usual = (limits.min_height, limits.min_width) if limits.min_width > 1 else (size.height, size.width)
        with self._lock:
            self._examiner.warm_up(height or usual[0], width or usual[1])

    def to_json(self, result: Result) -> dict[str, Any]:
        """A verdict as the record has it."""
        return stamp(result.time) | result.to_json() | self._hashes

    def _abandon(self, assembly: Assembly) -> list[Result]:
        with self._lock:
            return [self._decide(part, assembly.notes) for part in assembly.overdue(math.inf)]

    def _decide(self, part: Part, news: list[str] | None = None) -> Result:
        settings, notes = self.recipe.part, []
        views = part.ordered(settings.views)
        reasons = self._examiner.rules.reasons(views)
        if self._drift and (looks := [view.look for view in views if view.look and not view.fault]):
            notes = self._drift.update(looks)
        for source in (news, self.keeper and self.keeper.notes, self.record and self.record.notes):
            while source:
                notes.append(source.pop(0))
        latency_ms = (time.monotonic() - part.captured) * 1000
        if settings.deadline_ms is not None and latency_ms > settings.deadline_ms:
            late = Reason(Code.LATE, f"late: decided after {latency_ms:.0f} ms, limit {settings.deadline_ms:g} ms")
            reasons.insert(sum(view.fault is not None for view in views), late)
        result = Result(part.part_id, tuple(reasons) or _PASS, tuple(views), time.time(), latency_ms, tuple(notes))
        kept = self.keeper.keep(result) if self.keeper and reasons else None
        if self.record:
            line = self.to_json(result)
            try:
                self.record.append(line | {"kept": kept} if kept else line)
            except OSError as error:
                text = f"not recorded: {self.record.path}: {error.strerror}"
                result = replace(result, reasons=(Reason(Code.NOT_RECORDED, text), *reasons))
        self.counts[result.verdict] += 1
        return result
