"""Slow changes that no single frame shows: an ageing lamp, dust on the lens, a focus that creeps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from grpedge.inspection.checks import Look
from grpedge.inspection.recipe import Normal

_MEASURES = ("brightness", "sharpness")
_WEIGHT = 0.02  # of the newest part in the moving average, which thus remembers about the last hundred
_LEAST_CHANGE = 0.1  # of the normal value
_STANDARD_ERRORS = 4


def part_levels(looks: Sequence[Look]) -> tuple[float, float]:
    """A part's brightness and sharpness: the means over its views."""
    return sum(look.brightness for look in looks) / len(looks), sum(look.sharpness for look in looks) / len(looks)


class DriftWatch:
    """Compares moving averages with the calibration. `drifting` names the measures that are away from it now."""

    def __init__(self, normal: Normal) -> None:
        chance = _STANDARD_ERRORS * math.sqrt(_WEIGHT / (2 - _WEIGHT) + 1 / normal.parts)
        self._normal = [normal.brightness[0], normal.sharpness[0]]
        self._band = [
            max(_LEAST_CHANGE * mean, chance * spread) for mean, spread in (normal.brightness, normal.sharpness)
        ]
        self._average = list(self._normal)
        self.drifting: set[str] = set()

    def update(self, looks: Sequence[Look]) -> list[str]:
        """Take in a part. Returns a note when a drift starts or ends."""
        notes = []
        for index, value in enumerate(part_levels(looks)):
            self._average[index] += _WEIGHT * (value - self._average[index])
            name, now, normal = _MEASURES[index], self._average[index], self._normal[index]
            if name not in self.drifting and abs(now - normal) > self._band[index]:
                self.drifting.add(name)
                way = "risen" if now > normal else "fallen"
                notes.append(f"drift: {name} has {way} to {now:.3g}, from {normal:.3g} at calibration")
            elif name in self.drifting and abs(now - normal) < self._band[index] / 2:
                self.drifting.remove(name)
                notes.append(f"drift ended: {name} is back at {now:.3g}")
        return notes
