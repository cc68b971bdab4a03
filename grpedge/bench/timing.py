"""Clocks: rivals take turns in short slices, so that heat and other load fall on all of them alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, TypeVar

import numpy as np

Sampler = Callable[[float], list[float]]  # works for so many seconds, and gives each call's seconds
Name = TypeVar("Name")
_ROUNDS = 6


@dataclass(frozen=True)
class Latency:
    """Each call's seconds."""

    seconds: Sequence[float]

    def percentile_ms(self, percent: float) -> float:
        """Always a time that was measured, and never one below the percentile."""
        return 1e3 * float(np.percentile(self.seconds, percent, method="higher"))

    @property
    def p50_ms(self) -> float:
        return self.percentile_ms(50)

    def to_json(self) -> dict[str, Any]:
        marks = {"p50_ms": 50, "p99_ms": 99, "worst_ms": 100}
        return {**{name: round(self.percentile_ms(at), 4) for name, at in marks.items()}, "calls": len(self.seconds)}


def over(function: Callable[[Any], object], inputs: Sequence[Any]) -> Callable[[], object]:
    """A call that takes the inputs in turn, so that no one of them stays in the processor's caches."""
    turns = cycle(inputs)
    return lambda: function(next(turns))


def sampler(call: Callable[[], object]) -> Sampler:
    def sample(duration: float) -> list[float]:
        seconds: list[float] = []
        end = time.perf_counter() + duration
        while (start := time.perf_counter()) < end or len(seconds) < 2:
            call()
            seconds.append(time.perf_counter() - start)
        return seconds

    return sample


def take_turns(samplers: Mapping[Name, Sampler], seconds: float, rounds: int = _ROUNDS) -> dict[Name, Latency]:
    """About `seconds` of each. A slice's first call is a warm-up, since a rival has just emptied the caches."""
    times: dict[Name, list[float]] = {name: [] for name in samplers}
    for _ in range(rounds):
        for name, sample in samplers.items():
            times[name] += sample(seconds / rounds)[1:]
    return {name: Latency(each) for name, each in times.items()}


def interleave(calls: Mapping[str, Callable[[], object]], seconds: float, rounds: int = _ROUNDS) -> dict[str, Latency]:
    """`take_turns` for calls in this process, which must return only once their work is done."""
    return take_turns({name: sampler(call) for name, call in calls.items()}, seconds, rounds)


def paced(call: Callable[[], object], rate_hz: float, frames: int) -> Latency:
    """Frames arrive on a line's beat. Each is timed from its arrival, so waiting behind a slow one counts."""
    seconds, first = [], time.perf_counter() + 1 / rate_hz
    for index in range(frames):
        arrival = first + index / rate_hz
        if (idle := arrival - time.perf_counter()) > 0:
            time.sleep(idle)
            arrival = time.perf_counter()  # oversleeping is this loop's fault, and a camera would not do it
        call()
        seconds.append(time.perf_counter() - arrival)
    return Latency(seconds)
