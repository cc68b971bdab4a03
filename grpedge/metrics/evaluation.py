"""The figures of a validation, each with a 95% interval from resampling parts."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from grpedge.errors import UsageError
from grpedge.metrics.average_precision import average_precisions
from grpedge.metrics.matching import Matches

FEWEST_PARTS = 5  # for an interval
_Z = 1.959964
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Estimate:
    """`value` is None where there is nothing to measure it on, and the bounds also where nothing was resampled."""

    value: float | None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Scores:
    """For one class, or for all. Precision and recall count boxes above the confidence threshold, at IoU 0.5."""

    boxes: int
    detections: int
    precision: Estimate
    recall: Estimate
    f_score: Estimate
    miss_rate: Estimate
    map50: Estimate
    map50_95: Estimate


@dataclass(frozen=True)
class PartScores:
    """A good part has no defect in any picture. It is rejected by any alarm, and a defective one escapes with none."""

    good_parts: int
    defective_parts: int
    false_alarms_per_good_part: Estimate
    false_reject_rate: Estimate
    escape_rate: Estimate


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`best_conf` is the threshold at which the F-score would be highest on these pictures."""

    matches: Matches
    resamples: int
    overall: Scores
    classes: dict[str, Scores]
    parts: PartScores
    best_conf: float | None
    best_f_score: float | None

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "images": len(self.matches.samples),
            "parts": self.parts.good_parts + self.parts.defective_parts,
            "conf": self.matches.conf,
            **_flat(self.overall, self.parts),
            "resamples": self.resamples,
            "best_conf": self.best_conf,
            "best_f_score": self.best_f_score,
            "classes": {name: _flat(scores) for name, scores in self.classes.items()},
        }


def _flat(*records: Scores | PartScores) -> dict[str, Any]:
    fields = {name: value for record in records for name, value in asdict(record).items()}
    estimates = {name: value for name, value in fields.items() if isinstance(value, dict)}
    intervals = {name: [each["low"], each["high"]] for name, each in estimates.items() if each["low"] is not None}
    return fields | {name: each["value"] for name, each in estimates.items()} | {"intervals": intervals}


def part_indices(matches: Matches) -> tuple[np.ndarray, np.ndarray]:
    """Each picture's part, and for each part whether it is good."""
    numbers: dict[str, int] = {}
    parts = np.array([numbers.setdefault(sample.part, len(numbers)) for sample in matches.samples], np.int64)
    return parts, np.bincount(parts, [not sample.good for sample in matches.samples]) == 0


def evaluate(matches: Matches, resamples: int | None = None, seed: int = 0) -> Evaluation:
    """Count the figures. By default there are 1000 resamples, and down to 200 for thousands of pictures."""
    if not matches.samples:
        raise UsageError("there is no picture to score")
    if resamples is None:
        resamples = min(1000, max(200, 1_000_000 // len(matches.samples)))
    parts, good = part_indices(matches)
    resamples = resamples if len(good) >= FEWEST_PARTS else 0
    labelled, right, wrong = _counts_by_part(matches, parts, len(good))
    alarms = (right + wrong).sum(axis=1)
    columns = np.hstack([labelled, right, wrong, np.stack([good, good * alarms], axis=1)]).astype(np.float64)

    # Row 0 is the pictures as they are, and every other row a resample.
    rng, sums, tables = np.random.default_rng(seed), [], []
    step = max(1, _WEIGHTS_AT_ONCE // len(parts))
    for start in range(0, resamples + 1, step):
        draws = (rng.integers(len(good), size=len(good)) for _ in range(min(step, resamples + 1 - start)))
        weights = np.array([np.bincount(drawn, minlength=len(good)) for drawn in draws], np.int32)
        if start == 0:
            weights[0] = 1
        sums.append(weights @ columns)
        tables.append(average_precisions(matches, weights.take(parts, axis=1)))
    totals, table = np.vstack(sums), np.concatenate(tables)
    counts = totals[:, :-2].reshape(len(totals), 3, -1)

    # Resampling one or two parts would give an interval with no width.
    spread = np.where((labelled > 0).sum(axis=0) >= FEWEST_PARTS, len(table), 1)
    classes = {
        name: _scores(counts[: spread[at], :, at], table[: spread[at], at : at + 1])
        for at, name in enumerate(matches.class_names)
    }
    false_rejects = _share(int((alarms[good] > 0).sum()), int(good.sum()))
    part_scores = PartScores(
        int(good.sum()),
        int((~good).sum()),
        _widened(_estimate(_ratio(totals[:, -1], totals[:, -2])), None, false_rejects.high),
        false_rejects,
        _share(int((alarms[~good] == 0).sum()), int((~good).sum())),
    )
    return Evaluation(matches, resamples, _scores(counts.sum(axis=2), table), classes, part_scores, *_best(matches))


def _counts_by_part(matches: Matches, parts: np.ndarray, part_count: int) -> list[np.ndarray]:
    """Labelled boxes, right alarms and false ones, as [part, class]. The last column is for classes the set lacks."""
    width, false = len(matches.class_names) + 1, matches.alarms[matches.wrong]
    rows = (
        (matches.truth_pictures, matches.truth_class_ids),
        (matches.truth_pictures[matches.found], matches.truth_class_ids[matches.found]),
        (matches.pictures[false], matches.class_ids[false]),
    )
    return [
        np.bincount(parts[pictures] * width + class_ids % width, minlength=part_count * width).reshape(-1, width)
        for pictures, class_ids in rows
    ]


def _scores(counts: np.ndarray, table: np.ndarray) -> Scores:
    labelled, right, wrong = counts.T
    # A resample in which every box was found says nothing of the next box, so no interval is narrower than Wilson's.
    floors = _share(int(right[0]), int(right[0] + wrong[0])), _share(int(right[0]), int(labelled[0]))
    precision = _widened(_estimate(_ratio(right, right + wrong)), floors[0].low, floors[0].high)
    recall = _widened(_estimate(_ratio(right, labelled)), floors[1].low, floors[1].high)
    present = (~np.isnan(table[:, :, 0])).sum(axis=1)
    return Scores(
        int(labelled[0]),
        int(right[0] + wrong[0]),
        precision,
        recall,
        _unless_flat(_ratio(2 * right, labelled + right + wrong)),
        Estimate(*(None if value is None else 1 - value for value in (recall.value, recall.high, recall.low))),
        _unless_flat(_ratio(np.nansum(table[:, :, 0], axis=1), present)),
        _unless_flat(_ratio(np.nansum(table.mean(axis=2), axis=1), present)),
    )


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)


def _estimate(values: np.ndarray) -> Estimate:
    if np.isnan(values[0]):
        return Estimate(None)
    resampled = values[1:][~np.isnan(values[1:])]
    return Estimate(float(values[0]), *(np.percentile(resampled, (2.5, 97.5)).tolist() if len(resampled) else ()))


def _unless_flat(values: np.ndarray) -> Estimate:
    """Resamples that all agree, as at a perfect score, show a lack of evidence and not certainty."""
    estimate = _estimate(values)
    return estimate if estimate.low != estimate.high else Estimate(estimate.value)


def _widened(estimate: Estimate, low: float | None, high: float | None) -> Estimate:
    if estimate.low is None or estimate.high is None:
        return estimate
    return Estimate(estimate.value, min(estimate.low, math.inf if low is None else low), max(estimate.high, high or 0))


def _share(count: int, total: int) -> Estimate:
    """A proportion with Wilson's interval, which still has a width when the count is 0."""
    if not total:
        return Estimate(None)
    middle, half = count + _Z**2 / 2, _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4)
    low, high = ((middle + sign * half) / (total + _Z**2) for sign in (-1, 1))
    return Estimate(count / total, low if count else 0.0, high if count < total else 1.0)


def curve(matches: Matches, class_id: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Score, precision and recall at each right detection (IoU 0.5), best first, for one class or for all."""
    counted = matches.ignored & 1 == 0
    truth_scores = matches.truth_scores
    if class_id is not None:
        counted &= matches.class_ids == class_id
        truth_scores = truth_scores[matches.truth_class_ids == class_id]
    scores, hits = np.sort(matches.scores[counted]), np.sort(truth_scores[truth_scores > -np.inf])
    found, seen = (len(each) - np.searchsorted(each, hits[::-1]) for each in (hits, scores))
    return hits[::-1], found / seen, found / max(1, len(truth_scores))


def _best(matches: Matches) -> tuple[float | None, float | None]:
    scores, precision, recall = curve(matches)
    if not len(scores):
        return None, None
    f_scores = 2 * precision * recall / (precision + recall)
    return max(0, math.ceil(float(scores[f_scores.argmax()]) * 1000) - 1) / 1000, float(f_scores.max())
