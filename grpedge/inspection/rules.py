"""The decision rule: from the defects in a part's views to the reasons for rejecting it.

Inspection and calibration both call `violations`, so the escape bound is about the rule that is applied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from grpedge.inspection.recipe import ClassRule, Recipe
from grpedge.inspection.results import Code, Reason, View

_DOUBTFUL = {
    Code.DEFECT: Code.DOUBTFUL_DEFECT,
    Code.TOO_LONG: Code.DOUBTFUL_LENGTH,
    Code.TOO_LARGE: Code.DOUBTFUL_AREA,
    Code.TOO_MANY: Code.DOUBTFUL_COUNT,
}


class Violation(NamedTuple):
    """A way in which a part is out of tolerance, once defects that have this `score` are believed."""

    score: float
    class_id: int
    view: int
    code: Code
    measured: float
    limit: float


@dataclass(frozen=True)
class Rules:
    """A recipe's rules for a model's classes."""

    class_names: tuple[str, ...]
    classes: tuple[ClassRule, ...]
    mm_per_pixel: float | tuple[float, ...]

    @classmethod
    def of(cls, recipe: Recipe, class_names: tuple[str, ...]) -> Rules:
        return cls(class_names, recipe.rules_for(class_names), recipe.mm_per_pixel or 1.0)

    def violations(self, views: Sequence[View]) -> Iterator[Violation]:
        """Whatever the review and fail scores are. A length is a box's diagonal, and counts run over all views."""
        counted: dict[int, list[tuple[float, int]]] = {}
        for view in views:
            found, scale = view.found, self.mm_per_pixel
            if not found:
                continue
            scale = scale[min(view.number, len(scale)) - 1] if isinstance(scale, tuple) else scale
            for (x1, y1, x2, y2), score, class_id in zip(
                found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist(), strict=True
            ):
                rule = self.classes[class_id]
                length, area = math.hypot(x2 - x1, y2 - y1) * scale, (x2 - x1) * (y2 - y1) * scale * scale
                if rule.max_length_mm is not None and length > rule.max_length_mm:
                    yield Violation(score, class_id, view.number, Code.TOO_LONG, length, rule.max_length_mm)
                elif rule.max_area_mm2 is not None and area > rule.max_area_mm2:
                    yield Violation(score, class_id, view.number, Code.TOO_LARGE, area, rule.max_area_mm2)
                elif rule.max_length_mm is None and rule.max_area_mm2 is None and rule.max_count is None:
                    yield Violation(score, class_id, view.number, Code.DEFECT, 0, 0)
                if rule.max_count is not None:
                    counted.setdefault(class_id, []).append((score, view.number))
        for class_id, members in counted.items():
            allowed = self.classes[class_id].max_count or 0
            if len(members) > allowed:
                score, number = sorted(members, reverse=True)[allowed]
                yield Violation(score, class_id, number, Code.TOO_MANY, len(members), allowed)

    def reasons(self, views: Sequence[View]) -> list[Reason]:
        """Why the part is not a pass, gravest first."""
        faults, failures, doubts = [view.fault for view in views if view.fault], [], []
        for violation in sorted(self.violations(views), reverse=True):
            rule, name = self.classes[violation.class_id], self.class_names[violation.class_id]
            if violation.score >= rule.fail:
                failures.append(Reason(violation.code, _describe(name, violation), violation.view, name))
            elif violation.score >= rule.review:
                text = f"possible {_describe(name, violation)}"
                doubts.append(Reason(_DOUBTFUL[violation.code], text, violation.view, name))
        for view in views:
            if view.found is not None and view.found.capped:
                text = "more detections than the detector keeps, so some were not judged"
                doubts.append(Reason(Code.TOO_MANY_DETECTIONS, text, view.number))
        return faults + failures + doubts


def _describe(name: str, violation: Violation) -> str:
    measured, limit = violation.measured, violation.limit
    if violation.code is Code.DEFECT:
        return f"{name}, score {violation.score:.2g}"
    if violation.code is Code.TOO_MANY:
        return f"{name} x {measured}, limit {limit}"
    digits = next((n for n in range(1, 6) if round(measured, n) > round(limit, n) == limit), 6)
    unit = "mm" if violation.code is Code.TOO_LONG else "mm2"
    return f"{name} {measured:.{digits}f} {unit}, limit {limit:.{digits}f} {unit}"
