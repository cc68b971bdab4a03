"""A bounded queue between the sources of frames, each on its own thread, and the Inspector."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from grpedge.frames import Frame
from grpedge.inspection.results import Code, Reason, Shot

IDLE = object()  # from a source or a Feed: nothing yet, but whoever waits may look at the clock
TICK_S = 0.05
MAX_DROPPED_WAITING = 10_000
_LAST_READ_S = 6.0  # longer than a camera's read may block


class Feed:
    """Reads `sources` ahead, keeping at most `depth` frames. Each gives pictures, Shots, or lists that are whole parts.

    When the queue is full, a source waits, unless it is `live`. A camera cannot wait, so its frame is dropped: it is
    counted in `dropped`, and keeps its place in the queue without its pixels, to get the verdict `error`.
    """

    def __init__(self, *sources: Iterable[Any], live: bool = False, depth: int = 8) -> None:
        self.sources, self.live, self.depth = sources, live, depth
        self.dropped = 0
        self._waiting: deque[tuple[Any, bool]] = deque()  # with whether it takes up one of the `depth` places
        self._held = self._running = 0
        self._changed = threading.Condition()
        self._stopping = False
        self._failure: BaseException | None = None

    def stop(self) -> None:
        """End the iteration after the frames that are already queued. A signal handler may call this."""
        self._stopping = True

    def __iter__(self) -> Iterator[Any]:
        threads = [threading.Thread(target=self._read, args=[each], daemon=True) for each in self.sources]
        self._running = len(threads)
        for thread in threads:
            thread.start()
        try:
            while True:
                with self._changed:
                    if not self._waiting and self._running and not self._stopping:
                        self._changed.wait(TICK_S)
                    if not self._waiting and (self._stopping or not self._running):
                        break
                    item, held = self._waiting.popleft() if self._waiting else (IDLE, False)
                    self._held -= held
                    self._changed.notify_all()
                yield item
        finally:
            self.stop()
            deadline = time.monotonic() + _LAST_READ_S
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
        if self._failure:
            raise self._failure

    def _read(self, source: Iterable[Any]) -> None:
        try:
            for item in source:
                if item is not IDLE:
                    self._put(self._own(item))
                if self._stopping:
                    break
            if isinstance(source, Generator):
                source.close()
        except BaseException as error:  # raised again in the thread that iterates
            self._failure, self._stopping = error, True
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _own(self, item: Any) -> Shot | list[Any]:
        """A camera's driver may reuse its buffer for the next frame, so arrays are copied."""
        if isinstance(item, list | tuple):
            return [self._own(each) for each in item]
        shot = item if isinstance(item, Shot) else Shot(item)
        if isinstance(shot.image, np.ndarray):
            shot = replace(shot, image=shot.image.copy())
        elif isinstance(shot.image, Frame) and not shot.image.on_device and shot.image.pixels.flags.writeable:
            shot = replace(shot, image=replace(shot.image, pixels=shot.image.pixels.copy()))
        return replace(shot, captured=time.monotonic()) if self.live and shot.captured is None else shot

    def _put(self, item: Shot | list[Any]) -> None:
        with self._changed:
            limit = MAX_DROPPED_WAITING if self.live else self.depth
            while len(self._waiting) >= limit and not self._stopping:
                self._changed.wait(TICK_S)
            held = self._held < self.depth or not self.live
            self._waiting.append((item if held else self._drop(item), held))
            self._held += held
            self._changed.notify_all()

    def _drop(self, item: Shot | list[Any]) -> Shot | list[Any]:
        if isinstance(item, list):
            return [self._drop(each) for each in item]
        if item.fault:
            return item
        self.dropped += 1
        text = f"dropped frame: frames come faster than they are examined ({self.dropped} dropped so far)"
        return replace(item, image=None, fault=Reason(Code.DROPPED, text))
