import math

import numpy as np
import pytest

from grpedge.inspection.bound import UnreachableError, caught, choose, parts_needed, rejected, upper_bound


def test_the_known_figures():
    assert (parts_needed(0.05, 0.95), parts_needed(0.01, 0.95), parts_needed(0.05, 0.95, 1)) == (59, 299, 93)
    bound = upper_bound(200, 0.95, 4)
    assert sum(math.comb(200, k) * bound**k * (1 - bound) ** (200 - k) for k in range(5)) == pytest.approx(0.05)
    assert upper_bound(100_000, 0.95, 0) == pytest.approx(1 - 0.05**1e-5, rel=1e-3)


def test_too_few_parts_or_too_many_misses_say_what_is_needed():
    none = np.zeros((0, 1))
    assert choose(np.full((59, 1, 1), 0.5), none, 0.05, 0.95).reviews == [0.499]
    with pytest.raises(UnreachableError, match=r"takes 59 bad parts, and there are 58: label 1 more.*escape 0\.051"):
        choose(np.full((58, 1, 1), 0.5), none, 0.05, 0.95)
    with pytest.raises(UnreachableError, match=r"1 of the 60 bad parts pass at any review score.*33 more"):
        choose(np.linspace(0, 1, 60).reshape(60, 1, 1), none, 0.05, 0.95)


def population(random, count, bad, steps):
    """The first class fires on good parts too, the second hardly. `steps` makes ties."""
    scores = np.stack([random.beta(2, 6, count), random.beta(1, 60, count)], axis=1)
    if bad:
        kind = random.integers(0, 2, count)
        scores[np.arange(count), kind] = np.where(kind, random.beta(3, 5, count), random.beta(9, 3, count))
    scores = np.ceil(scores * steps) / steps
    return scores[:, None] if bad else scores


@pytest.mark.parametrize(("bad_parts", "good_parts", "steps"), [(59, 0, 1e6), (180, 100, 1e6), (180, 20, 50)])
def test_the_bound_holds_after_the_search(bad_parts, good_parts, steps):
    random, trials = np.random.default_rng(0), 500
    everyone, wrong = population(random, 20_000, True, steps), 0
    for _ in range(trials):
        choice = choose(
            everyone[random.integers(0, 20_000, bad_parts)], population(random, good_parts, False, steps), 0.05, 0.95
        )
        wrong += 1 - caught(everyone, choice.reviews).mean() > choice.bound
    assert wrong / trials <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / trials)
    assert wrong > 0 or steps == 50  # nor is it so timid that it could never be wrong


def test_good_parts_shape_the_scores_and_never_make_it_worse():
    random = np.random.default_rng(1)
    bad, good = population(random, 180, True, 1e6), population(random, 300, False, 1e6)
    shared, shaped = choose(bad, good[:0], 0.05, 0.95), choose(bad, good, 0.05, 0.95)
    assert shaped.reviews[0] > shared.reviews[0] == shared.reviews[1] > shaped.reviews[1]
    assert rejected(good, shaped.reviews).mean() < 0.5 * rejected(good, shared.reviews).mean()
