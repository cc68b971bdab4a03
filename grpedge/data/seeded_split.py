"""A validation split for a set that has none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from grpedge.data.dataset import Sample


def connected(count: int, links: Iterable[tuple[int, int]]) -> list[list[int]]:
    """The groups that links make of 0 .. count - 1, each in order."""
    leader = list(range(count))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = index = leader[leader[index]]
        return index

    for first, second in links:
        leader[find(first)] = find(second)
    groups = defaultdict(list)
    for index in range(count):
        groups[find(index)].append(index)
    return list(groups.values())


def draw_split(samples: Sequence[Sample], root: Path, val_share: float, seed: int) -> list[Sample]:
    return list(samples)
