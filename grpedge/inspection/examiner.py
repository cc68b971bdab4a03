"""One frame under a recipe: read it, check it, find the part, and detect in the regions."""

from __future__ import annotations

import math
import os
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from grpedge.detections import Detections, Thresholds
from grpedge.detector import Detector
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.frames import Frame
from grpedge.inspection.checks import Look, fault_in, measure, repeats
from grpedge.inspection.recipe import Point, Recipe, Region
from grpedge.inspection.regions import Area
from grpedge.inspection.results import Code, Reason, Shot, View
from grpedge.inspection.ring import EDGE_RANGE, Located, locate
from grpedge.inspection.rules import Rules
from grpedge.inspection.tiles import WEAKEST_PIECE, detect_in_tiles, tiling_for
from grpedge.tiling import Tiling

_JUST_UNDER = 0.99  # a Detector keeps scores above its threshold, and a recipe counts those equal to its own
_MAX_CAMERAS = 4096


def open_detector(recipe: Recipe, backend: str | None = None, **options: Any) -> Detector:
    """The recipe's model, refused if the file is another than the one that it names by hash."""
    model = recipe.model
    settings: dict[str, Any] = {
        "iou": model.iou,
        "size": model.size,
        "precision": model.precision,
        "bit_depth": recipe.frames.bit_depth,
    }
    detector = Detector(recipe.model_source, backend or model.backend, **settings, **options)
    if model.sha256 and model.sha256.lower() != detector.sha256:
        raise UsageError(
            f"{detector.path} is not the model that the recipe was made for (its sha256 starts {detector.sha256[:12]}, "
            f"the recipe's {model.sha256[:12]}): restore that file, or calibrate again"
        )
    return detector


class Examiner:
    """Sets the thresholds of `detector`, so it needs one of its own. It is for one thread at a time."""

    def __init__(self, recipe: Recipe, detector: Detector) -> None:
        self.recipe, self.detector = recipe, detector
        self.rules = Rules.of(recipe, detector.class_names)
        self._reviews = np.array([rule.review for rule in self.rules.classes])
        lowest = float(self._reviews.min()) * _JUST_UNDER
        self._whole, self._tiled = (Thresholds(conf, recipe.model.iou) for conf in (lowest, lowest * WEAKEST_PIECE))
        self._areas: dict[int, tuple[Area, Region | None]] = {}
        self._shown: deque[tuple[int, int, int]] = deque(maxlen=16)
        self._latest: dict[object, Look] = {}

    def examine(self, shot: Shot, number: int) -> View:
        """Never raises: whatever goes wrong is the view's fault."""
        image = shot.image
        source = shot.source or (os.fspath(image) if isinstance(image, str | os.PathLike) else "")
        if shot.fault or image is None:
            fault = shot.fault or Reason(Code.MISSING, "missing frame: the camera gave no picture")
            return View(number, source, fault=replace(fault, view=number))
        frame, code = None, Code.UNREADABLE
        try:
            frame = self.detector.frame(_on_host(image))
            code = Code.DETECTOR_FAILED
            return self._examine(frame, shot, number, source)
        except Exception as error:  # a station must give this part a verdict, and go on to the next
            text = str(error) if isinstance(error, GrpEdgeError) else f"{type(error).__name__}: {error}"
            return View(number, source, frame, fault=Reason(code, text, number))

    def warm_up(self, height: int, width: int) -> None:
        tiling = tiling_for(self.detector, self.recipe.tiles, height, width)
        shape = (min(height, tiling.height), min(width, tiling.width)) if tiling else (height, width)
        # A back end may compile one network for grey frames and another for colour.
        both = [np.zeros(shape, np.uint8), np.full((*shape, 3), (0, 0, 1), np.uint8)]
        self.detector.batch(both)
        if tiling:  # and others once it is given long batches
            self.detector.batch(both * self.detector.backend.preferred_batch)

    def area(self, number: int) -> tuple[Area, Region | None]:
        """A view's regions, and the ring by which its part is found."""
        if number not in self._areas:
            area = Area.of(self.recipe, number)
            self._areas[number] = area, area.leading_ring
        return self._areas[number]

    def _examine(self, frame: Frame, shot: Shot, number: int, source: str) -> View:
        height, width = frame.pixels.shape[:2]
        tiling = tiling_for(self.detector, self.recipe.tiles, height, width)
        look = measure(frame, tiling)
        fault, frozen = fault_in(look, self.recipe.frames), self._frozen(look, shot, number)
        (area, ring), centre, radius = self.area(number), None, math.inf
        # An empty fixture has little detail too, and "no part" is then the better reason.
        if ring and (fault is None or fault.code is Code.BLURRED):
            part = locate(frame, ring, ring.centre or shot.centre)
            fault = self._absence(part, ring) or fault
            if part:
                look, centre = replace(look, ring_level=part.level), part.centre
                radius = radius if ring.edge else part.radius
        if fault is None and frozen:
            fault = Reason(Code.FROZEN, "frozen frame: the same as the one before (see frames.check_frozen)")
        if fault is None and area.inspect and area.overhangs(height, width, centre, radius):
            fault = Reason(
                Code.INCOMPLETE, f"a region to inspect reaches beyond the frame of {width} x {height} pixels"
            )
        if fault is None and area.ignore and not self._shows_area(number, height, width, centre):
            fault = Reason(Code.INCOMPLETE, "the recipe ignores the whole frame, so there is nothing to examine")
        if fault:
            return View(number, source, frame, None, replace(fault, view=number), look)
        found, tiles = self._detect(frame, tiling, area, centre)
        return View(number, source, frame, found, None, look, centre, tiles)

    def _shows_area(self, number: int, height: int, width: int, centre: Point | None) -> bool:
        if (number, height, width) not in self._shown:
            if not self.area(number)[0].needs(np.array([[0, 0, width, height]]), centre)[0]:
                return False
            self._shown.append((number, height, width))
        return True

    def _frozen(self, look: Look, shot: Shot, number: int) -> bool:
        """Compares with the camera's last frame, and with its last of this view."""
        if not self.recipe.frames.check_frozen:
            return False
        latest, camera = self._latest, shot.camera
        before, same_view = latest.get(camera), latest.get((camera, number))
        if len(latest) > _MAX_CAMERAS:
            latest.clear()
        latest[camera] = latest[camera, number] = look
        return repeats(look, before, shot.lossy) or (same_view is not before and repeats(look, same_view, shot.lossy))

    def _absence(self, part: Located | None, ring: Region) -> Reason | None:
        assert ring.ring
        if part is None:
            low, high = (factor * (ring.edge or ring.ring[1]) for factor in EDGE_RANGE)
            return Reason(Code.NO_PART, f"no part in the ring: no round edge of radius {low:.0f} to {high:.0f} pixels")
        low, high = self.recipe.frames.ring_level
        if not low <= part.level <= high:
            return Reason(Code.NO_PART, f"no part in the ring: its level is {part.level:.0f}, not {low:g} to {high:g}")
        return None

    def _detect(self, frame: Frame, tiling: Tiling | None, area: Area, centre: Point | None) -> tuple[Detections, int]:
        tiles = 1
        if tiling is None:
            self.detector.thresholds = self._whole
            found = self.detector(frame)
        else:
            windows = tiling.windows(frame.height, frame.width)
            windows = windows[area.needs(windows, centre)]
            self.detector.thresholds = self._tiled
            found, tiles = detect_in_tiles(self.detector, frame, windows), len(windows)
        if len(found.scores):
            keep = found.scores >= self._reviews[found.class_ids]
            if area.inspect or area.ignore:
                keep &= area.counts(found.boxes, centre)
            if False in keep.tolist():
                found = found.select(keep)
        return found, tiles


def _on_host(image: Any) -> Any:
    """The checks read the pixels, so an array on a GPU is copied back: a torch tensor by cpu(), others by get()."""
    if isinstance(image, Frame):
        return (
            replace(image, pixels=Frame.of(_on_host(image.pixels), image.bit_depth).pixels)
            if image.on_device
            else image
        )
    if isinstance(image, np.ndarray) or not hasattr(image, "__cuda_array_interface__"):
        return image
    return image.cpu().numpy() if hasattr(image, "cpu") else image.get()
