"""The record: one JSON line a verdict, only ever appended to."""

from __future__ import annotations

import errno
import json
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from grpedge.errors import InputError, UsageError

VERSION = 1
SYNC_INTERVAL_S = 1.0
_START = b'{"record": %d, ' % VERSION
_ENCODER = json.JSONEncoder(check_circular=False, default=str)  # a part id may be a numpy integer or a UUID


def stamp(seconds: float) -> dict[str, Any]:
    """The fields that start a line: the format's version, and the time in UTC."""
    return {"record": VERSION, "time": f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"}


@lru_cache(maxsize=1)
def _whole_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class Record:
    """A line is one unbuffered write, so it outlives the process at once; a thread syncs it within a second.

    `notes` collects what the next line should say about lines that were lost.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.notes: list[str] = []
        self._lost = 0
        self._sync_failure: OSError | None = None
        self._closing = threading.Event()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise UsageError(f"the record {self.path} cannot be opened: {error.strerror}") from error
        try:
            if not stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                raise UsageError(f"the record {self.path} must be an ordinary file")
            self._claim()
            self._mend()
        except BaseException:
            self._file.close()
            raise
        self._syncer = threading.Thread(target=self._sync, daemon=True)
        self._syncer.start()

    def __enter__(self) -> Record:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, line: dict[str, Any]) -> None:
        """Write the whole line, or raise OSError and leave none of it."""
        if self._lost:
            line = line | {
                "notes": [*line.get("notes", ()), f"{self._lost} verdicts before this one were not recorded"]
            }
        content, written = f"{_ENCODER.encode(line)}\n".encode(), 0
        try:
            if failure := self._sync_failure:
                self._sync_failure = None
                raise failure
            if self._lost:
                self._cut_unfinished()
            while written < len(content):
                written += self._file.write(content[written:])
        except OSError:
            self._lost += 1
            with suppress(OSError):
                self._cut_unfinished()
            raise
        self._lost = 0

    def close(self) -> None:
        """Raises InputError if the last lines may not have reached the disk."""
        self._closing.set()
        self._syncer.join()
        self._file.close()
        if self._sync_failure:
            raise InputError(f"the last lines of {self.path} may be lost: {self._sync_failure.strerror}")

    def _claim(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UsageError(f"another process is writing {self.path}: give each its own record") from error

    def _mend(self) -> None:
        self._file.seek(0)
        if not _START.startswith(self._file.read(len(_START))):
            raise UsageError(f"{self.path} exists, and is not a record of version {VERSION}: choose another name")
        if cut := self._cut_unfinished():
            self.notes.append(f"the last run ended while it wrote a line: its {cut} bytes were removed")

    def _cut_unfinished(self) -> int:
        """Remove what follows the last complete line, and return its length."""
        size = end = self._file.seek(0, os.SEEK_END)
        while end:
            start = self._file.seek(max(0, end - (1 << 16)))
            last = self._file.read(end - start).rfind(b"\n")
            end = start + last + 1
            if last >= 0:
                break
        if end < size:
            self._file.truncate(end)
        return size - end

    def _sync(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(SYNC_INTERVAL_S)
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                if error.errno != errno.EINVAL:  # a file system that cannot sync
                    self._sync_failure = error


def read_record(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Each verdict of a record. An unfinished last line, which is being written or was never acted on, is left out."""
    try:
        with Path(path).open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") or line.isspace():
                    continue
                try:
                    fields = json.loads(line)
                except (ValueError, RecursionError):
                    fields = None
                if not isinstance(fields, dict) or fields.get("record") != VERSION:
                    raise InputError(f"{path} line {number} is not a verdict of a record of version {VERSION}")
                yield fields
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
