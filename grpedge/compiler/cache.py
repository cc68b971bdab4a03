"""What is kept on disk between runs: cubins, measured times and passed checks. Losing any of it only costs time."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpedge.files import write_whole

FORMAT_VERSION = 1


def _path(kind: str, key: object) -> Path:
    """Without platformdirs, which a GPU station need not have: Triton runs only on Linux."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (this one never raises)
    root = Path(os.environ.get("GRPEDGE_CACHE") or Path(home, "grpedge"))
    return root / kind / f"{hashlib.sha256(repr((FORMAT_VERSION, key)).encode()).hexdigest()}"


def recall(kind: str, key: object) -> Any:
    """What was kept under a key with this `repr`, or None if it is missing or damaged."""
    with suppress(OSError, ValueError):
        checksum, _, text = _path(kind, key).read_bytes().partition(b"\n")
        if checksum.decode() == hashlib.sha256(text).hexdigest():
            return json.loads(text)
    return None


def keep(kind: str, key: object, value: Any) -> None:
    """Does nothing where the cache cannot be written."""
    text = json.dumps(value).encode()
    with suppress(OSError):
        write_whole(_path(kind, key), hashlib.sha256(text).hexdigest().encode() + b"\n" + text, durable=False)
