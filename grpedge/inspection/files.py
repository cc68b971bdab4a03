"""Picture files as a source: a list of them, or a folder that is watched."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.inspection.feed import IDLE, TICK_S
from grpedge.inspection.recipe import Recipe
from grpedge.inspection.results import Code, Reason, Shot
from grpedge.pictures import find_pictures, read_picture

if TYPE_CHECKING:
    from grpedge.data.parts import PartRule


def part_rule(recipe: Recipe) -> PartRule | None:
    """How the recipe groups files into parts."""
    part = recipe.part
    if (part.pattern, part.gap, part.csv) == (None, None, None):
        return None
    from grpedge.data.parts import PartRule

    return PartRule(part.pattern, recipe.folder / part.csv if part.csv else None, part.column or "part", part.gap)


def group_files(paths: Sequence[Path], recipe: Recipe) -> list[tuple[str, list[Path]]]:
    """Each part's id and files. A part's views are numbered in order of name."""
    rule = _required_rule(recipe)
    if rule is None:
        return [(str(path), [path]) for path in paths]
    try:
        ids = rule.assign(paths)
    except InputError:
        # A file that the rule does not cover is a part of its own, which is incomplete if it should have more views.
        covered = [path for path in paths if _part_of(path, rule) != str(path)]
        known = dict(zip(covered, rule.assign(covered), strict=True))
        ids = [known.get(path, str(path)) for path in paths]
    parts: dict[str, list[Path]] = {}
    for part_id, path in zip(ids, paths, strict=True):
        parts.setdefault(part_id, []).append(path)
    return [(part_id, sorted(files, key=str)) for part_id, files in parts.items()]


def _required_rule(recipe: Recipe) -> PartRule | None:
    rule = part_rule(recipe)
    if rule is None and recipe.part.views > 1:
        raise UsageError(f"part.views is {recipe.part.views}: set part.pattern, to say which files show one part")
    return rule


def _part_of(path: Path, rule: PartRule | None) -> str:
    try:
        return rule.assign([path])[0] if rule else str(path)
    except InputError:
        return str(path)


def read_shot(path: Path, part_id: str, bit_depth: int | None, captured: float | None = None) -> Shot:
    """Decode a file. One that cannot be read is a Shot with a fault."""
    try:
        frame = read_picture(path, bit_depth)
    except GrpEdgeError as error:
        return Shot(None, part_id, source=str(path), fault=Reason(Code.UNREADABLE, str(error)))
    frame.pixels.flags.writeable = False  # tells a Feed that nobody will reuse the buffer
    return Shot(frame, part_id, captured=captured, source=str(path))


@dataclass
class _Sighting:
    state: tuple[int, int, int]  # inode, size and time of change
    since: float
    done: bool = False


def watch(folder: str | os.PathLike[str], recipe: Recipe, *, settle_s: float = 0.5) -> Iterator[Any]:
    """Endlessly, the pictures that are in a folder and those that appear or change, each once it is whole.

    A file is whole when it has not changed for `settle_s`, nobody has it open for writing, and it decodes. One that
    is still not whole after the recipe's timeout is a fault.
    """
    if not Path(folder).is_dir():
        raise UsageError(f"{folder} is not a folder, so it cannot be watched")
    rule = _required_rule(recipe) if recipe.part.views > 1 else None
    if rule and rule.gap is not None:
        raise UsageError("part.gap needs all of a part's files at once: to watch a folder, use part.pattern alone")
    if rule and (
        isinstance(recipe.mm_per_pixel, tuple) or any(each.view for each in (*recipe.inspect, *recipe.ignore))
    ):
        raise UsageError("a watched folder's files may come in any order, so the recipe must treat all views alike")
    return _watch(Path(folder), recipe, rule, settle_s)


def _watch(folder: Path, recipe: Recipe, rule: PartRule | None, settle_s: float) -> Iterator[Any]:
    seen: dict[Path, _Sighting] = {}
    reachable = True
    while True:
        now = time.monotonic()
        if folder.is_dir():
            seen, reachable = _scan(folder, seen, now), True
        elif reachable:
            reachable = False
            yield Shot(None, source=str(folder), fault=Reason(Code.CAMERA_LOST, f"the folder {folder} is gone"))
        pause = max(2 * TICK_S, 4 * (time.monotonic() - now))
        settled = [path for path, each in seen.items() if not each.done and now - each.since >= settle_s]
        for path in sorted(settled, key=lambda path: (seen[path].state[2], str(path))):
            if _open_for_writing(path):
                fault = Reason(Code.INCOMPLETE, f"{path} is still open for writing")
                shot = Shot(None, _part_of(path, rule), source=str(path), fault=fault)
            else:
                shot = read_shot(path, _part_of(path, rule), recipe.frames.bit_depth, time.monotonic())
            if _state(path) == seen[path].state and (not shot.fault or now - seen[path].since > recipe.part.timeout_s):
                seen[path].done = True
                # A camera may write the same name again and again: each time it is a new part.
                yield shot if rule else [shot]
        for _ in range(round(pause / TICK_S)):
            time.sleep(TICK_S)
            yield IDLE


def _scan(folder: Path, earlier: dict[Path, _Sighting], now: float) -> dict[Path, _Sighting]:
    states = {path: _state(path) for path in find_pictures([folder]) if path != folder}
    return {
        path: earlier[path] if path in earlier and earlier[path].state == state else _Sighting(state, now)
        for path, state in states.items()
        if state
    }


def _state(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Where no lease can be had at all, the other tests must do."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            # A writer that comes during the lease is announced by a signal, and the default one ends the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
