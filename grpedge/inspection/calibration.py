"""Calibration: from labelled parts to a recipe whose escape rate is bounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from grpedge.data import Dataset, Sample
from grpedge.data.classes import class_map
from grpedge.data.duplicates import find_copies
from grpedge.data.fingerprints import fingerprint
from grpedge.detections import Detections
from grpedge.detector import Detector
from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.inspection.bound import LOWEST_SCORE, Choice, UnreachableError, caught, choose, rejected
from grpedge.inspection.checks import Look, fault_in
from grpedge.inspection.examiner import Examiner, open_detector
from grpedge.inspection.normal import NO_LIMITS, learn_limits, learn_normal
from grpedge.inspection.recipe import Certificate, FrameLimits, Recipe
from grpedge.inspection.results import Shot, View
from grpedge.inspection.rules import Rules
from grpedge.inspection.tiles import TILED_NOTE, tiling_for
from grpedge.metrics.validation import default_split

Views = Literal["auto", "together", "single"]
Copies = list[list[Sample]]  # one physical part: its views, for each time that it appears in the set
_UNEXAMINED = "that could not be examined"


@dataclass(frozen=True, eq=False)
class Calibration:
    """`bad` and `good` hold the parts' critical scores, as bound.py has them. `notes` are for the user to read.

    `unexamined` counts the parts that were left out because a picture of theirs could not be examined.
    """

    recipe: Recipe
    class_names: tuple[str, ...]
    bad: np.ndarray
    good: np.ndarray
    choice: Choice
    notes: tuple[str, ...]
    unexamined: int


@dataclass
class _Evidence:
    bad: list[list[np.ndarray]] = field(default_factory=list)
    good: list[np.ndarray] = field(default_factory=list)
    looks: list[tuple[Path, list[Look], int | None]] = field(default_factory=list)  # with the part's place in `good`
    left_out: dict[str, list[str]] = field(default_factory=dict)

    def leave_out(self, why: str, example: object) -> None:
        self.left_out.setdefault(why, []).append(str(example))


def calibrate(
    dataset: Dataset,
    recipe: Recipe,
    max_escape: float = 0.05,
    confidence: float = 0.95,
    *,
    split: str | None = None,
    views: Views = "auto",
    detector: Detector | None = None,
    progress: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> Calibration:
    """Keep the recipe's model, regions and limits, and choose its scores and frame limits.

    A part's pictures are `together` the views that the station will have, or are repeats of which it takes a `single`
    one; `auto` means together if all parts have equally many. `detector` is the recipe's, if it is open already.
    Raises UnreachableError, which says what is missing, if the escape rate cannot be shown.
    """
    if not (1e-6 <= max_escape < 1 and 0.5 <= confidence < 1):
        raise UsageError(
            "the escape rate is a share between 0 and 1, such as 0.05, and the confidence from 0.5 to under 1"
        )
    detector = detector or open_detector(recipe)
    names, evidence = detector.class_names, _Evidence()
    to_model = class_map(dataset.class_names, names)
    if len(to_model) and (to_model < 0).all():
        raise InputError(
            f"{dataset.root} labels {list(dataset.class_names)}, and the model knows none of them: {list(names)}"
        )
    training, bit_depth = detector.card.training, recipe.frames.bit_depth
    split = split or default_split(dataset, detector.card)
    parts = _independent_parts(dataset, split, set(training.get("fingerprints", ())), bit_depth, evidence)
    recipe, parts, together = _settle_views(recipe, parts, views, evidence)
    rules = dict(zip(names, recipe.rules_for(names), strict=True))
    lowest = {name: replace(rule, review=LOWEST_SCORE, fail=1.0) for name, rule in rules.items()}
    examiner = Examiner(replace(recipe, classes=lowest, frames=NO_LIMITS), detector)
    for part in progress(parts):
        _weigh(part, examiner, to_model, together, evidence)

    notes = [f"Left out {len(each)} parts {why}, such as {each[0]}" for why, each in evidence.left_out.items()]
    if dataset.seeded_split and split == "all":
        notes.append("The set has no split of its own, so all of it was used.")
    if any(tiling_for(detector, recipe.tiles, part[0][0].height, part[0][0].width) for part in parts):
        notes.append(TILED_NOTE)
    ways = max(map(len, evidence.bad), default=1)
    bad = np.array([(each * ways)[:ways] for each in evidence.bad]).reshape(-1, ways, len(names))
    good = np.array(evidence.good).reshape(-1, len(names))
    try:
        choice = choose(bad, good, max_escape, confidence)
    except UnreachableError as error:
        raise UnreachableError("\n".join([str(error), *notes])) from None

    kept = FrameLimits(recipe.frames.bit_depth, check_frozen=recipe.frames.check_frozen)
    looks = [each for _, each, _ in evidence.looks]
    limits = learn_limits(looks, kept if recipe.calibration else recipe.frames)
    scrapped = rejected(good, choice.reviews)
    for path, its_looks, place in evidence.looks:
        if fault := next(filter(None, (fault_in(look, limits) for look in its_looks)), None):
            notes.append(f"The part of {path} would be an error at the station: {fault.text}")
            if place is not None:
                scrapped[place] = True
    # A part fails outright only from a score that no good part reached.
    beyond_good = [min(1, math.ceil(score * 1000 + 0.01) / 1000) for score in good.max(axis=0, initial=0).tolist()]
    recipe = replace(
        recipe,
        model=replace(
            recipe.model, sha256=detector.sha256, backend=detector.backend.name, precision=detector.backend.precision
        ),
        classes={
            name: replace(rule, review=review, fail=max(review, rule.fail, fail))
            for (name, rule), review, fail in zip(rules.items(), choice.reviews.tolist(), beyond_good, strict=True)
        },
        frames=limits,
        normal=learn_normal(looks),
    )
    counts = len(bad), int((~caught(bad, choice.reviews)).sum()), len(good), int(scrapped.sum())
    bound = min(max_escape, math.ceil(choice.bound * 1e4) / 1e4)
    certificate = Certificate(max_escape, confidence, bound, *counts, recipe.rule_digest())
    notes += _caveats(training, parts, together, bit_depth)
    unexamined = len(evidence.left_out.get(_UNEXAMINED, ()))
    return Calibration(replace(recipe, calibration=certificate), names, bad, good, choice, tuple(notes), unexamined)


def _independent_parts(
    dataset: Dataset, split: str, trained: set[str], bit_depth: int | None, evidence: _Evidence
) -> list[Copies]:
    """The split's parts that the model has not seen, not even as a turned or brightened copy."""
    chosen = {sample.part for sample in dataset.split(split)}
    seen = {sample.part for sample in dataset.samples if trained and _fingerprint(sample, bit_depth) in trained}
    samples = sorted(
        (each for each in dataset.samples if each.part in chosen or each.part in seen), key=lambda each: str(each.path)
    )
    groups = find_copies(samples, bit_depth or 16).groups
    groups.join_equal(sample.part for sample in samples)
    parts = []
    for members in groups.all():
        copies: dict[str, list[Sample]] = {}
        for index in members:
            copies.setdefault(samples[index].part, []).append(samples[index])
        if not seen.intersection(copies):
            parts.append(list(copies.values()))
        elif example := next((each for name, each in copies.items() if name in chosen), None):
            evidence.leave_out("that the model was trained on, or on a copy of", example[0].path)
    return parts


def _fingerprint(sample: Sample, bit_depth: int | None) -> str | None:
    """A picture that cannot be read is reported when its part is examined."""
    try:
        return fingerprint(sample.path, bit_depth or 16)
    except GrpEdgeError:
        return None


def _settle_views(
    recipe: Recipe, parts: list[Copies], views: Views, evidence: _Evidence
) -> tuple[Recipe, list[Copies], bool]:
    """The recipe with the number of views that the bound is for, the parts that fit it, and whether views combine."""
    stated = recipe.part.views
    if stated > 1 and views != "single":
        fitting = []
        for part in parts:
            if all(len(each) == stated or (views == "together" and len(each) > stated) for each in part):
                fitting.append(part)
            else:
                evidence.leave_out(f"that do not have the recipe's {stated} views", part[0][0].path)
        return recipe, fitting, True
    counts = {len(pictures) for part in parts for pictures in part} or {1}
    together = views == "together" or (views == "auto" and len(counts) == 1)
    return replace(recipe, part=replace(recipe.part, views=min(counts) if together else 1)), parts, together


def _weigh(part: Copies, examiner: Examiner, to_model: np.ndarray, together: bool, evidence: _Evidence) -> None:
    """Examine a part as a station would. It is bad if its labels break the same rules."""
    rules, ways, seen, foreign = examiner.rules, [], [], False
    for pictures in part:
        views, labelled = [], []
        for number, sample in enumerate(pictures, 1):
            view = examiner.examine(Shot(sample.path), number)
            if view.found is None:
                cause = view.to_json()["error"]
                evidence.leave_out(_UNEXAMINED, cause if str(sample.path) in cause else f"{sample.path}: {cause}")
                return
            truth = _labels(sample, to_model)
            truth = truth.select(examiner.area(number)[0].counts(truth.boxes, view.centre))
            foreign |= bool((truth.class_ids < 0).any())
            views.append(replace(view, frame=None))
            labelled.append(View(number, "", found=truth.select(truth.class_ids >= 0)))
        seen.append(views)
        if _critical(rules, labelled).any():
            showing = [view for view, truth in zip(views, labelled, strict=True) if _critical(rules, [truth]).any()]
            ways += [views] if together else [[view] for view in showing or views]
    place = None
    if ways:
        evidence.bad.append([_critical(rules, way) for way in ways])
    elif foreign:
        evidence.leave_out("whose only defects are of types that the model does not know", part[0][0].path)
    else:
        place = len(evidence.good)
        evidence.good.append(np.max([_critical(rules, views) for views in seen], axis=0))
    looks = [view.look for views in seen for view in views if view.look]
    evidence.looks.append(
        (part[0][0].path, [replace(look, signature=(b"", None), blocks=np.empty(0)) for look in looks], place)
    )


def _labels(sample: Sample, to_model: np.ndarray) -> Detections:
    """As certain detections in the model's classes, with -1 for a class that it lacks."""
    boxes = np.vstack([sample.boxes_xyxy, *(crowd.box_xyxy for crowd in sample.crowds)])
    class_ids = to_model[np.array([*sample.class_ids, *(crowd.class_id for crowd in sample.crowds)], np.int64)]
    return Detections(boxes, np.ones(len(boxes)), class_ids, (), sample.width, sample.height)


def _critical(rules: Rules, views: Sequence[View]) -> np.ndarray:
    scores = [0.0] * len(rules.classes)
    for violation in rules.violations(views):
        scores[violation.class_id] = max(scores[violation.class_id], violation.score)
    return np.array(scores)


def _caveats(training: Mapping[str, Any], parts: list[Copies], together: bool, bit_depth: int | None) -> list[str]:
    counts, notes = sorted({len(pictures) for part in parts for pictures in part}), []
    if "fingerprints" not in training:
        notes.append(
            "The model does not say what it was trained on. The bound holds only for parts that it has not seen."
        )
    elif any(_fingerprint(part[0][0], bit_depth) in training.get("val_fingerprints", ()) for part in parts[:50]):
        notes.append(
            "These pictures also picked the model's best epoch, which may flatter it a little: new parts are better."
        )
    if repeated := sum(len(part) > 1 for part in parts):
        notes.append(
            f"{repeated} parts appear more than once, as look-alike pictures. Each counted once, at its worst."
        )
    if counts == [1]:
        notes.append(
            "If several pictures show one part, say so with --part-pattern or --part-csv: the bound counts parts."
        )
    elif together:
        notes.append(f"The bound is for parts that come with all their views. Fewer than {counts[0]} is an error.")
    else:
        notes.append(
            "A bad part counted as escaped if any one picture of its defect passed, so the bound holds whichever the "
            "station gets. If it always gets them all, --views together rejects fewer good parts."
        )
    return notes
