"""Keeps the pictures of parts that did not pass, as a YOLO data set with the model's boxes for labels."""

from __future__ import annotations

import json
import os
import queue
import re
import threading
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from grpedge.detections import Detections
from grpedge.errors import GrpEdgeError, UsageError
from grpedge.files import write_whole
from grpedge.inspection.results import Result
from grpedge.pictures import write_picture

MAX_PICTURES = 20_000
_QUEUED_PICTURES = 8
_BLOCK = 4096  # what even a short label takes up on a disk
_EDITED_AFTER_S = 2.0  # a label that is this much younger than its picture has been worked on
_OURS = re.compile(r"\d{8}-\d{6}-\d{6}-(review|fail|error)-[\w-]*-\d+\.png")
_HEADING = "# Kept by grpedge inspect, version 1. The labels are the model's own: correct them before training.\n"


class Keeper:
    """Writes on a thread of its own, and deletes its oldest pictures to stay under `max_mb`.

    If the disk cannot keep up, `keep` waits, or with `wait=False` (for a camera) skips the picture and adds to `notes`.
    """

    def __init__(
        self, folder: str | os.PathLike[str], class_names: Sequence[str], max_mb: float = 1000, *, wait: bool = True
    ) -> None:
        self.folder, self.max_bytes, self._wait = Path(folder).absolute(), max_mb * 1e6, wait
        self.notes: list[str] = []
        self.skipped = 0
        try:
            self._prepare(class_names)
            for unfinished in self.folder.glob("*/.*.partial.*"):  # from a run that was killed
                unfinished.unlink()
            pictures = [path for name in ("images", "errors") for path in (self.folder / name).glob("*.png")]
            ours = sorted((path.name, self._size(path.name)) for path in pictures if _OURS.fullmatch(path.name))
        except OSError as error:
            raise UsageError(f"pictures cannot be kept in {folder}: {error.strerror}") from error
        self._kept = deque(ours)
        self._bytes = sum(size for _, size in ours)
        self._last_us = 0
        self._queue: queue.Queue[tuple[str, np.ndarray, Detections | None] | None] = queue.Queue(_QUEUED_PICTURES)
        self._writer = threading.Thread(target=self._write_all, daemon=True)
        self._writer.start()

    def __enter__(self) -> Keeper:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def keep(self, result: Result) -> dict[str, str]:
        """Queue a part's pictures. Returns where each will be, by view number, with that of the decisive view first."""
        self._last_us = max(self._last_us + 1, int(result.time * 1e6))
        seconds, microseconds = divmod(self._last_us, 10**6)
        # An id is anyone's text, and often a path: only its harmless end goes into a name.
        part = re.sub(r"[^\w-]+", "_", str(result.part_id), flags=re.ASCII)[-40:]
        stem, places = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:06}", {}
        for view in sorted(result.views, key=lambda view: view.number != result.reasons[0].view):
            if view.frame is None:
                continue
            if not self._wait and self._queue.full():
                self._skip("the disk is too slow")
                continue
            verdict = "error" if view.found is None else "review" if result.verdict == "error" else result.verdict
            name = f"{stem}-{verdict}-{part}-{view.number}.png"
            pixels, depth = view.frame.pixels, view.frame.bit_depth
            # The caller may reuse its buffer. Deep pixels go to the top of their words, where viewers expect them.
            self._queue.put((name, pixels.copy() if pixels.dtype == np.uint8 else pixels << (16 - depth), view.found))
            places[str(view.number)] = str(self._paths(name)[0])
        return places

    def close(self) -> None:
        """Wait for the pictures that are queued."""
        if self._writer.is_alive():
            self._queue.put(None)
            self._writer.join()

    def _prepare(self, class_names: Sequence[str]) -> None:
        config, text = (
            self.folder / "data.yaml",
            f"{_HEADING}train: images\nnames: {json.dumps(class_names, ensure_ascii=False)}\n",
        )
        if config.is_file() and config.read_bytes() == text.encode():
            return
        if self.folder.exists() and any(self.folder.iterdir()):
            raise UsageError(f"{self.folder} holds other files than this model's kept pictures: choose another folder")
        write_whole(config, text)
        write_whole(self.folder / "labels" / "classes.txt", "".join(f"{name}\n" for name in class_names))

    def _paths(self, name: str) -> list[Path]:
        """The picture, and its label. A frame that was not examined lies apart, or it would be trained on as good."""
        if name.split("-")[3] == "error":
            return [self.folder / "errors" / name]
        return [self.folder / "images" / name, (self.folder / "labels" / name).with_suffix(".txt")]

    def _size(self, name: str) -> int:
        return sum(-(-path.stat().st_size // _BLOCK) * _BLOCK for path in self._paths(name) if path.exists())

    def _write_all(self) -> None:
        while (job := self._queue.get()) is not None:
            name, pixels, found = job
            picture, *label = self._paths(name)
            try:
                if found is not None:
                    write_whole(label[0], _yolo_lines(found), durable=False)
                write_picture(picture, pixels)
                self._kept.append((name, self._size(name)))
                self._bytes += self._kept[-1][1]
                while self._bytes > self.max_bytes or len(self._kept) > MAX_PICTURES:
                    self._forget_oldest()
            except (OSError, GrpEdgeError) as error:
                self._skip(getattr(error, "strerror", None) or str(error))
                if label and not picture.exists() and label[0].is_file():
                    label[0].unlink()

    def _forget_oldest(self) -> None:
        name, size = self._kept.popleft()
        self._bytes -= size
        paths = [path for path in self._paths(name) if path.exists()]
        if len(paths) < 2 or paths[1].stat().st_mtime < paths[0].stat().st_mtime + _EDITED_AFTER_S:
            for path in paths:
                path.unlink()

    def _skip(self, cause: str) -> None:
        self.skipped += 1
        if self.skipped & (self.skipped - 1) == 0:  # ever more rarely
            self.notes.append(f"{self.skipped} pictures so far were not kept: {cause}")


def _yolo_lines(found: Detections) -> str:
    boxes = found.boxes / np.array((found.width, found.height) * 2)
    rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]).tolist()
    pairs = zip(found.class_ids.tolist(), rows, strict=True)
    return "".join(
        f"{class_id} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for class_id, (x, y, w, h) in pairs if w > 0 and h > 0
    )
