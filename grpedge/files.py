"""Outputs that appear whole or not at all, and replace nothing unasked."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpedge.errors import UsageError


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Call before slow work whose result goes to `path`."""
    if not overwrite and (path.is_file() or path.is_dir()):
        raise UsageError(f"{path} already exists: choose another name, or pass --overwrite")


@contextmanager
def staged(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write a file or folder to; it takes that name if the block succeeds.

    A `durable` file is on the disk before it is renamed, so a power cut leaves the old one or the new one.
    """
    if path.is_char_device() or path.is_fifo():
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    stage = path.with_name(f".{secrets.token_hex(6)}.partial{path.suffix}")
    try:
        yield stage
        if durable and stage.is_file():
            with stage.open("rb+") as file:
                os.fsync(file.fileno())
        stage.replace(path)
    except OSError as error:
        if error.errno is not None and error.filename in (None, str(stage)):
            error.filename = str(path)
        raise
    finally:
        if stage.is_dir():
            shutil.rmtree(stage)
        stage.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    with staged(path, durable=durable) as stage:
        stage.write_bytes(content.encode() if isinstance(content, str) else content)


def sha256_of(path: Path) -> str:
    """The hash of a file, or of an OpenVINO model: an .xml with its .bin, or the folder that holds them."""
    parts = sorted(path.glob("*.xml")) if path.is_dir() else [path]
    parts += [part.with_suffix(".bin") for part in parts if part.suffix == ".xml" and part.with_suffix(".bin").exists()]
    return hashlib.sha256(b"".join(part.read_bytes() for part in parts)).hexdigest()
