"""Review scores whose escape rate is bounded, although they were searched: see docs/inspection-calibration.md.

A part's critical score for a class is the highest review score at which that class still rejects it, or 0 if none does.
Good parts are an array of [parts, classes]. Bad parts are [parts, ways, classes], with a row for each way in which the
station may get to see the part, and escape if they do so in any.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from grpedge.errors import InputError

LOWEST_SCORE = 0.001  # calibration looks no lower
_ROUNDING_MARGIN = 0.999  # a batch or another processor moves a score in its last digits


@dataclass(frozen=True, eq=False)
class Choice:
    """With the confidence that was asked for, at most `bound` of all bad parts pass at these `reviews`."""

    reviews: np.ndarray
    bound: float
    weights: np.ndarray  # `reviews` is these times one number, before rounding


class UnreachableError(InputError):
    """No review score gives the escape rate that was asked for."""


def chance_of_at_most(escapes: int, parts: int, rate: float) -> float:
    """The binomial distribution function."""
    if escapes < 0 or rate >= 1:
        return float(escapes >= parts)
    return float(_binomial_chances(parts, rate)[: escapes + 1].sum())


def _binomial_chances(parts: int, rate: float) -> np.ndarray:
    counts = np.arange(1, parts + 1)
    ratios = np.log((parts - counts + 1) / counts) + math.log(rate) - math.log1p(-rate)
    return np.exp(parts * math.log1p(-rate) + np.concatenate([[0], ratios.cumsum()]))


def allowed_escapes(parts: int, rate: float, risk: float) -> int:
    """The most escapes that a true rate of `rate` or more would give with a chance of at most `risk`, or -1."""
    return int(np.searchsorted(_binomial_chances(parts, rate).cumsum(), risk, side="right")) - 1


def parts_needed(rate: float, confidence: float, escapes: int = 0) -> int:
    """The fewest bad parts that show an escape rate of at most `rate` although `escapes` of them pass."""
    low, high = 0, math.ceil(math.log1p(-confidence) / math.log1p(-rate))
    if not escapes:
        return high
    while chance_of_at_most(escapes, high, rate) > 1 - confidence:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if chance_of_at_most(escapes, middle, rate) > 1 - confidence else (low, middle)
    return high


def upper_bound(parts: int, confidence: float, *escapes: int) -> float:
    """Clopper and Pearson's bound on a rate; for several counts of escapes, one that holds for all of them at once."""
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        too_likely = sum(chance_of_at_most(count, parts, middle) for count in escapes) > 1 - confidence
        low, high = (middle, high) if too_likely else (low, middle)
    return high


def rejected(critical: np.ndarray, reviews: np.ndarray) -> np.ndarray:
    return np.asarray((critical >= reviews).any(axis=1))


def caught(bad: np.ndarray, reviews: np.ndarray) -> np.ndarray:
    return np.asarray((bad >= reviews).max(axis=2).min(axis=1))


def choose(bad: np.ndarray, good: np.ndarray, max_escape: float, confidence: float) -> Choice:
    """The review scores that reject the fewest good parts, of those that can be certified.

    Two families are searched: one score for all classes, and scores in proportion to how strongly each class fires on
    good parts. Neither depends on the bad parts, and each is ordered, so its best member is an order statistic, whose
    risk is a binomial tail. The first family gets all the risk that it can use, and the second what is left.
    """
    count, risk = len(bad), 1 - confidence
    families = [np.ones(bad.shape[2]), *([_weights(good)] if good.any() and bad.shape[2] > 1 else [])]
    allowances, candidates = [], []
    for weights in families:
        if (allowed := allowed_escapes(count, max_escape, risk)) < 0:
            break
        risk -= chance_of_at_most(allowed, count, max_escape)
        allowances.append(allowed)
        if level := np.sort((bad / weights).max(axis=2).min(axis=1))[allowed]:
            candidates.append((np.array([_round_down(level * weight) for weight in weights]), weights))
    if not candidates:
        raise UnreachableError(_shortfall(bad, max_escape, confidence))
    reviews, weights = min(candidates, key=lambda candidate: rejected(good, candidate[0]).sum())
    return Choice(reviews, min(max_escape, upper_bound(count, confidence, *allowances)), weights)


def _weights(good: np.ndarray) -> np.ndarray:
    """Each class's mean score on the quarter of good parts that it suspects most, drawn towards the classes' mean."""
    suspicion = np.sort(good, axis=0)[-math.ceil(len(good) / 4) :].mean(axis=0)
    weights = suspicion + 0.25 * suspicion.mean()
    return weights / weights.max()


def _round_down(score: float) -> float:
    """To three digits. A lower review score only ever rejects more parts, so the bound still holds."""
    score = max(min(score, 1) * _ROUNDING_MARGIN, LOWEST_SCORE)
    digits = 2 - math.floor(math.log10(score))
    return max(math.floor(score * 10**digits) / 10**digits, LOWEST_SCORE)


def _shortfall(bad: np.ndarray, max_escape: float, confidence: float) -> str:
    count, unseen = len(bad), int((bad.max(axis=2).min(axis=1) == 0).sum())
    needed = parts_needed(max_escape, confidence)
    claim = f"an escape rate of at most {max_escape * 100:g}% with {confidence * 100:g}% confidence"
    if count < needed:
        text = f"{claim} takes {needed} bad parts, and there are {count}: label {needed - count} more"
    else:
        text = (
            f"{claim} cannot be shown: {unseen} of the {count} bad parts pass at any review score, and at most "
            f"{allowed_escapes(count, max_escape, 1 - confidence)} may. Train a better model; or, if no other part "
            f"were missed, {parts_needed(max_escape, confidence, unseen) - count} more bad parts would do"
        )
    reachable = math.ceil(upper_bound(count, confidence, unseen) * 1000) / 1000 if count else 1
    return text + (f". These parts can show --max-escape {reachable:g}" if reachable < 1 else "")
