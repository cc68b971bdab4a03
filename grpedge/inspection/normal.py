"""What a product's frames normally look like, and the limits that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grpedge.inspection.checks import Look
from grpedge.inspection.drift import part_levels
from grpedge.inspection.recipe import FrameLimits, Normal

NO_LIMITS = FrameLimits(
    min_lit=0, max_saturated=1, max_blank=1, min_sharpness=0, min_detail=0, ring_level=(0, 255), check_frozen=False
)
_FEWEST_PARTS = 20  # to tighten a limit: fewer say too little about how much frames vary
_MOST_FAULTY = 0.1  # if more frames than this break a default limit, that is how the product looks


class _Room(NamedTuple):
    """Limits from the worst sound frame's value. A default gives way to `least`, and is tightened as far as `ample`."""

    least: Callable[[float], float]
    ample: Callable[[float, float], float]  # of the worst and the median
    fewest_parts: int = _FEWEST_PARTS


_ROOMS = {
    "min_lit": _Room(lambda worst: 0.5 * worst, lambda *_: 0),
    "min_brightness": _Room(lambda _: 0, lambda worst, _: 0.4 * worst),
    "max_brightness": _Room(lambda _: 255, lambda worst, _: 1.7 * worst),
    "max_saturated": _Room(lambda worst: 0.4 + 0.6 * worst, lambda worst, _: 0.7 + 0.3 * worst),
    "max_blank": _Room(lambda worst: min(1, 1.25 * worst), lambda *_: 1),
    # The more the frames vary, the further below the worst of them the next may be.
    "min_sharpness": _Room(lambda worst: 0.7 * worst, lambda worst, usual: worst * min(0.7, 0.8 * worst / usual), 50),
    "min_detail": _Room(lambda worst: 0.6 * worst, lambda worst, usual: worst * min(0.5, 0.8 * worst / usual), 50),
}


def learn_limits(parts: Sequence[Sequence[Look]], given: FrameLimits) -> FrameLimits:
    """Limits that the sound frames of these parts keep with room to spare. Those that `given` has changed stay."""
    looks, defaults = [look for part in parts for look in part], FrameLimits()
    values = {key: np.array([getattr(look, key[4:]) for look in looks]) for key in _ROOMS}
    sound = np.ones(len(looks), bool)
    for key, measured in values.items():
        within = measured >= getattr(defaults, key) if key.startswith("min") else measured <= getattr(defaults, key)
        if within.mean() >= 1 - _MOST_FAULTY:
            sound &= within
    learned: dict[str, Any] = {}
    for key, room in _ROOMS.items():
        looser, tighter = (min, max) if key.startswith("min") else (max, min)
        worst, usual = float(looser(values[key][sound])), max(float(np.median(values[key][sound])), 1e-9)
        limit = looser(getattr(defaults, key), room.least(worst))
        if len(parts) >= room.fewest_parts:
            limit = tighter(limit, room.ample(worst, usual))
        learned[key] = round(float(limit), 3)
    if len({(look.width, look.height) for look in looks}) == 1:
        learned |= {"min_width": looks[0].width, "min_height": looks[0].height}
    if len(parts) >= _FEWEST_PARTS and (levels := [look.ring_level for look in looks if look.ring_level is not None]):
        learned["ring_level"] = (round(0.6 * min(levels), 1), round(min(255.0, 1.6 * max(levels)), 1))
    return replace(
        given, **{key: value for key, value in learned.items() if getattr(given, key) == getattr(defaults, key)}
    )


def learn_normal(parts: Sequence[Sequence[Look]]) -> Normal | None:
    if len(parts) < 2:
        return None
    levels = np.array([part_levels(part) for part in parts])
    brightness, sharpness = np.stack([levels.mean(axis=0), levels.std(axis=0, ddof=1)], axis=1).round(3).tolist()
    return Normal(len(parts), tuple(brightness), tuple(sharpness))
