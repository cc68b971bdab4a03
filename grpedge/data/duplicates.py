"""Copies among a set's pictures. Each picture is compared with a few neighbours, so time grows with n log n."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from grpedge import __version__, cache
from grpedge.data import likeness
from grpedge.data.dataset import Sample
from grpedge.data.fingerprints import fingerprint_of
from grpedge.data.groups import Groups
from grpedge.errors import InputError
from grpedge.pictures import read_picture

_NEIGHBOURS = 8
_LEAF = 1024  # this many pictures are compared all with all
_TREES = 4
_PIXELS_AT_ONCE = 256 << 20
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

Progress = Callable[[str, int, int], None]  # the step, how much of it is done, and its total


@dataclass(frozen=True, eq=False)
class Copies:
    """Every picture is in one group, most of them alone. `unreadable` holds those that could not be decoded."""

    groups: Groups
    unreadable: dict[int, InputError]


def find_copies(samples: Sequence[Sample], bit_depth: int | None = 16, progress: Progress | None = None) -> Copies:
    """Decode every picture, and group the equal ones, the look-alikes, and those that Roboflow made from one source.

    The answer is kept for as long as no file changes, since every step from checking to calibrating asks for it.
    """
    files = __version__, [_stamp(sample.path) for sample in samples]
    if kept := cache.recall("copies", (files, bit_depth)):
        copies = Copies(Groups(len(samples)), {})
        copies.groups.join_equal(np.frombuffer(kept, np.int64).tolist())
        return copies
    copies = _search(samples, bit_depth, progress)
    leaders = np.array([copies.groups.leader(at) for at in range(len(samples))], np.int64)
    for depth in () if copies.unreadable else {bit_depth, 16}:
        cache.keep("copies", (files, depth), leaders.tobytes())
    return copies


def _stamp(path: Path) -> tuple[object, ...]:
    """The change time moves with every write, even one that restores the modification time."""
    try:
        status = path.stat()
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _search(samples: Sequence[Sample], bit_depth: int | None, progress: Progress | None) -> Copies:
    largest = max((sample.width * sample.height for sample in samples), default=1)
    workers = max(1, min(8, os.cpu_count() or 1, _PIXELS_AT_ONCE // largest))

    def each(step: str, work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
        chunks = [items[start : start + 16] for start in range(0, len(items), 16)]
        done = 0
        with ThreadPoolExecutor(workers) as pool:
            for start in range(0, len(chunks), 64):
                for results in pool.map(lambda chunk: list(map(work, chunk)), chunks[start : start + 64]):
                    yield from results
                    done += len(results)
                    if progress:
                        progress(step, done, len(items))

    views = (True,) if all(sample.width == sample.height for sample in samples) else (True, False)
    outlines = np.zeros((len(views), len(samples), likeness.RINGS, likeness.HARMONICS), np.complex64)
    prints: list[str | None] = [None] * len(samples)
    copies = Copies(Groups(len(samples)), {})

    def describe(index: int) -> None:
        try:
            pixels = read_picture(samples[index].path, bit_depth).pixels
        except InputError as error:
            copies.unreadable[index] = error
            return
        prints[index], picture = fingerprint_of(pixels), likeness.grey(pixels)
        outlines[:, index] = [likeness.outline(picture, stretch) for stretch in views]

    list(each("Reading pictures", describe, range(len(samples))))
    copies.groups.join_equal(prints)
    distinct = np.array([at for at, mark in enumerate(prints) if mark and copies.groups.leader(at) == at], np.int64)
    copies.groups.join_equal(_roboflow_source(sample.path) for sample in samples)

    @lru_cache(maxsize=8)
    def picture(index: int) -> np.ndarray:
        return likeness.grey(read_picture(samples[index].path, bit_depth).pixels)

    def alike(pair: tuple[int, int, bool]) -> bool:
        return likeness.detail_match(picture(pair[0]), picture(pair[1]), pair[2]) >= likeness.MIN_DETAIL_MATCH

    for stretch, view in zip(views, outlines, strict=True) if len(distinct) > 1 else ():
        ranked = _likeliest(view[distinct], stretch)
        queues = {int(at): distinct[row[row >= 0]].tolist() for at, row in zip(distinct, ranked, strict=True)}
        # A picture goes on to its next likeliest neighbour for as long as they turn out to be copies.
        while asked := _next_pairs(queues, copies.groups):
            pairs = sorted({(min(pair), max(pair), stretch) for pair in asked.items()})
            answers = zip(pairs, each("Comparing look-alikes", alike, pairs), strict=True)
            for first, second, _ in [pair for pair, same in answers if same]:
                copies.groups.join(first, second)
            leader = copies.groups.leader
            queues = {at: queues[at] for at, other in asked.items() if leader(at) == leader(other)}
    return copies


def _roboflow_source(path: Path) -> str | None:
    """Roboflow calls each augmented copy SOURCE.rf.HASH."""
    source, mark, _ = path.stem.rpartition(".rf.")
    return source if mark else None


def _next_pairs(queues: dict[int, list[int]], groups: Groups) -> dict[int, int]:
    apart = (
        (at, next((other for other in queue if groups.leader(other) != groups.leader(at)), None))
        for at, queue in queues.items()
    )
    return {at: other for at, other in apart if other is not None}


def _likeliest(outlines: np.ndarray, stretch: bool) -> np.ndarray:
    """For each outline, the neighbours that could be copies, best first, and then -1."""
    neighbours = _nearest(np.abs(outlines).reshape(len(outlines), -1))
    for start in range(0, len(outlines), 256):
        rows = neighbours[start : start + 256]
        matches = likeness.outline_match(outlines[start : start + 256, None], outlines[rows], stretch)
        order = np.argsort(-matches, axis=1, kind="stable")
        rows[:] = np.take_along_axis(np.where(matches >= likeness.MIN_OUTLINE_MATCH, rows, -1), order, axis=1)
    return neighbours


def _nearest(points: np.ndarray) -> np.ndarray:
    """Near neighbours by a few trees that halve the points along random directions; exact for a small set."""
    count, rng = min(_NEIGHBOURS, len(points) - 1), np.random.default_rng(0)
    trees = 1 if len(points) <= _LEAF else _TREES
    found = np.empty((len(points), trees, count), np.int64)
    distances = np.empty(found.shape, np.float32)
    for tree in range(trees):
        pending = [np.arange(len(points))]
        while pending:
            members = pending.pop()
            local = points[members] - points[members].mean(axis=0)
            if len(members) > _LEAF:
                one, other = local[rng.choice(len(members), 2, replace=False)]
                pending += np.array_split(members[np.argsort(local @ (one - other), kind="stable")], 2)
                continue
            lengths = (local * local).sum(axis=1)
            table = lengths - 2 * local @ local.T
            np.fill_diagonal(table, np.inf)
            best = np.argpartition(table, count - 1, axis=1)[:, :count]
            found[members, tree] = members[best]
            distances[members, tree] = np.take_along_axis(table, best, axis=1) + lengths[:, None]
    by_index = np.argsort(found.reshape(len(points), -1), axis=1)
    indices, lengths = (np.take_along_axis(each.reshape(len(points), -1), by_index, 1) for each in (found, distances))
    lengths = np.where(np.diff(indices, axis=1, prepend=-1) == 0, np.inf, lengths)  # found by several trees
    return np.take_along_axis(indices, np.argsort(lengths, axis=1)[:, :count], axis=1)
