"""What is kept on disk between runs, such as compiled models and measured times. Losing any of it only costs time."""

import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

from grpedge.files import write_whole

MAX_BYTES_A_KIND = 2 << 30
FORMAT_VERSION = 1


def cache_folder() -> Path:
    """`GRPEDGE_CACHE`, or `grpedge` in the user's cache folder. It may not exist, and may not be writable."""
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("GRPEDGE_CACHE") or Path(base, "grpedge"))


def recall(kind: str, key: object) -> bytes | None:
    """What was kept under a key with this `repr`, or None if it is missing or damaged."""
    with suppress(OSError), _path(kind, key).open("rb") as file:
        checksum, content = file.read(4), file.read()
        if checksum == _checksum(content):
            return content
    return None


def keep(kind: str, key: object, content: bytes) -> None:
    """Does nothing where the cache cannot be written. The oldest entries of the kind make room."""
    path, total = _path(kind, key), 0
    with suppress(OSError):
        write_whole(path, _checksum(content) + content, durable=False)
        for entry in sorted(os.scandir(path.parent), key=lambda each: each.stat().st_mtime, reverse=True):
            total += entry.stat().st_size
            if total > MAX_BYTES_A_KIND:
                Path(entry).unlink()


def _path(kind: str, key: object) -> Path:
    return cache_folder() / kind / hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()


def _checksum(content: bytes) -> bytes:
    return (zlib.crc32(content) ^ 0xFFFFFFFF).to_bytes(4, "little")  # inverted, so that a file of zeros fails
