"""The Detector: pictures in, detections out, on any back end."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpedge.backends.base import Options
from grpedge.backends.registry import open_backend
from grpedge.detections import Detections, Thresholds
from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.files import sha256_of
from grpedge.frames import Frame
from grpedge.geometry import Canvas, is_whole_canvas
from grpedge.graph.model import BUNDLED, locate
from grpedge.pictures import read_picture

Image = Any  # a path, a Frame, a numpy array (BGR or grey, as OpenCV gives it), or such an array on the GPU
_READ_AHEAD_PIXELS = 64 << 20
_log = logging.getLogger("grpedge")


@dataclass(frozen=True)
class Examined:
    """One picture of a stream. `frame` is None if it could not be read."""

    frame: Frame | None
    result: Detections | GrpEdgeError


class Detector:
    """Finds defects with `model`: a bundled name, a model file, or a file that `grpedge export` wrote.

    Threads may share one, and take turns; give each a `clone()` to run in parallel. `size` replaces the model's own:
    one number is the longer side, and the other is padded to a multiple of 32 (`pad="rect"`); height and width are the
    whole canvas (`pad="square"`). `bit_depth` is the depth of pixels that come in 16-bit words.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        backend: str = "auto",
        *,
        conf: float = Thresholds.conf,
        iou: float = Thresholds.iou,
        max_detections: int = Thresholds.max_detections,
        size: Canvas | int | str | tuple[int, int] | None = None,
        pad: Literal["rect", "square"] | None = None,
        precision: str = "auto",
        device: int = 0,
        threads: int | None = None,
        bit_depth: int | None = None,
    ) -> None:
        if pad not in (None, "rect", "square"):
            raise UsageError(f"pad {pad!r}: choose rect or square")
        asked_size = None if size is None else Canvas.parse(size)
        self.thresholds = Thresholds(conf, iou, max_detections)
        self.bit_depth = Frame.check_bit_depth(bit_depth)
        self.path = locate(os.fspath(model)).absolute()
        self.backend = open_backend(backend, self.path, Options(precision, device, threads))
        self.sha256 = sha256_of(self.path)
        self.card = self.backend.card
        compiled = self.backend.canvas
        if compiled and asked_size not in (None, compiled):
            raise UsageError(f"{model} was exported for size {compiled}: export it again with --size {asked_size}")
        self.size = compiled or asked_size or self.card.size
        self._trims = compiled is None and (pad == "rect" if pad else not is_whole_canvas(size))
        self._lock = threading.Lock()
        self._settings: dict[str, Any] = {
            **{"backend": backend, "conf": conf, "iou": iou, "max_detections": max_detections, "size": size},
            **{"pad": pad, "precision": precision, "device": device, "threads": threads, "bit_depth": bit_depth},
        }
        _log.info("%s", self)

    def __str__(self) -> str:
        backend, chosen = self.backend, " (chosen by auto)" if self._settings["backend"] == "auto" else ""
        where = f"{backend.name} back end{chosen}, {backend.precision}, on {backend.hardware}"
        return f"{self.path.name} at {self.size}: {where}"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.card.class_names

    def __call__(self, image: Image) -> Detections:
        """Examine one picture. Raises GrpEdgeError, and never returns an empty result, if it could not be examined."""
        frame = self.frame(image)
        with self._lock:
            return self.backend.detect([frame], self.canvas_for(frame), self.thresholds)[0]

    def batch(self, images: Iterable[Image]) -> list[Detections]:
        """Examine pictures of any sizes together. Each gets the result that it would get alone."""
        frames = [self.frame(image) for image in images]
        groups: dict[Canvas, list[int]] = {}
        for index, frame in enumerate(frames):
            groups.setdefault(self.canvas_for(frame), []).append(index)
        results: dict[int, Detections] = {}
        for canvas, members in groups.items():
            with self._lock:
                found = self.backend.detect([frames[index] for index in members], canvas, self.thresholds)
            results.update(zip(members, found, strict=True))
        return [results[index] for index in range(len(frames))]

    def stream(self, images: Iterable[Image]) -> Iterator[Detections | GrpEdgeError]:
        """Each picture's detections, or the error that kept it from being examined, in order and in bounded memory."""
        return (examined.result for examined in self.examine(images))

    def examine(self, images: Iterable[Image]) -> Iterator[Examined]:
        """`stream`, with each decoded frame beside its result. Files are decoded ahead, on other threads."""
        waiting: deque[Future[Frame]] = deque()
        step = 1
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "grpedge-read") as readers:
            for image in images:
                waiting.append(readers.submit(self.frame, image))
                # A camera's iterator may reuse its buffer for the next frame, and its caller is waiting for this one.
                live = not isinstance(images, Sequence) and not isinstance(image, str | os.PathLike)
                while len(waiting) >= (1 if live else 2 * step):
                    group = self._examine_group([waiting.popleft() for _ in range(min(step, len(waiting)))])
                    pixels = max((each.frame.height * each.frame.width for each in group if each.frame), default=0)
                    if pixels:
                        step = max(1, min(self.backend.preferred_batch, _READ_AHEAD_PIXELS // pixels))
                    yield from group
            while waiting:
                yield from self._examine_group([waiting.popleft() for _ in range(min(step, len(waiting)))])

    def _examine_group(self, reads: Sequence[Future[Frame]]) -> list[Examined]:
        try:
            frames = [read.result() for read in reads]
            return [Examined(*pair) for pair in zip(frames, self.batch(frames), strict=True)]
        except UsageError:
            raise
        except GrpEdgeError as error:
            if len(reads) > 1:
                return [examined for read in reads for examined in self._examine_group([read])]
            return [Examined(None if reads[0].exception() else reads[0].result(), error)]

    def frame(self, image: Image) -> Frame:
        """Read or check a picture as a call would."""
        if isinstance(image, str | os.PathLike):
            return read_picture(Path(image), self.bit_depth)
        frame = image if isinstance(image, Frame) else Frame.of(image, self.bit_depth)
        if frame.on_device and not self.backend.takes_device_frames:
            raise InputError(
                f"the array is on a GPU, where the {self.backend.name} back end does not read: copy it back"
            )
        return frame

    def canvas_for(self, frame: Frame) -> Canvas:
        return self.size.trimmed_to(frame.height, frame.width) if self._trims else self.size

    def clone(self, **changes: Any) -> Detector:
        """Another Detector on the same file, with its own buffers, and with any keyword of the constructor changed."""
        return _reopen(str(self.path), self.sha256, self._settings | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        model = self.path.stem if self.path.parent == BUNDLED else str(self.path)
        return _reopen, (model, self.sha256, self._settings)


def _reopen(model: str, sha256: str, settings: dict[str, Any]) -> Detector:
    detector = Detector(model, **settings)
    if detector.sha256 != sha256:
        raise InputError(f"{detector.path} is not the file that the Detector was made from: it has been replaced")
    return detector
