"""What the names on a command line stand for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from grpedge.errors import UsageError
from grpedge.inspection.capture import camera, is_camera, video
from grpedge.inspection.feed import Feed
from grpedge.inspection.files import group_files, read_shot, watch
from grpedge.inspection.recipe import Recipe
from grpedge.pictures import find_pictures, is_video

_FILES_AHEAD = 2  # a line-scan strip may be gigabytes


def open_sources(names: Sequence[str], recipe: Recipe, *, watching: bool = False) -> tuple[Feed, int | None]:
    """A Feed of pictures and videos, of cameras, or of watched folders; and its number of parts, if that is known."""
    if watching:
        return Feed(*(watch(name, recipe) for name in names), depth=_FILES_AHEAD), None
    cameras = [name for name in names if is_camera(name) and not (Path(name).is_file() or Path(name).is_dir())]
    if cameras and len(cameras) < len(names):
        raise UsageError("cameras and files cannot be inspected in one run")
    if cameras:
        return camera(*cameras), None
    files = dict.fromkeys(find_pictures(names, videos=True))
    videos, pictures = list(filter(is_video, files)), [path for path in files if not is_video(path)]
    parts = group_files(pictures, recipe) if pictures else []

    def read() -> Iterator[Any]:
        for part_id, paths in parts:
            yield [read_shot(path, part_id, recipe.frames.bit_depth) for path in paths]
        for path in videos:
            yield from video(path)

    return Feed(read(), depth=_FILES_AHEAD), None if videos else len(parts)
