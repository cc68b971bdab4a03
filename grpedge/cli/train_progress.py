"""Shows a training run: a bar on a terminal, and everywhere a line an epoch with the time left."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import Progress

from grpedge.cli.console import progress, say
from grpedge.training.fit import Watcher
from grpedge.training.run_folder import Epoch


class _Shown(Watcher):
    def __init__(self, bar: Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Training", total=None)
        self._first: tuple[float, float] | None = None
        self._seconds_left = 0.0

    def note(self, text: str) -> None:
        say(text)

    def step(self, work_done: float) -> None:
        self._bar.update(self._task, completed=100 * work_done, total=100)
        self._first = first_time, first_work = self._first or (time.monotonic(), work_done)
        if work_done > first_work:
            self._seconds_left = (time.monotonic() - first_time) * (1 - work_done) / (work_done - first_work)

    def epoch(self, epoch: Epoch, epochs: int) -> None:
        losses = f"box {epoch.box_loss:.3f}  object {epoch.object_loss:.3f}  class {epoch.class_loss:.3f}"
        scores = ""
        if epoch.map50 is not None and epoch.map50_95 is not None:
            scores = f"  mAP50 {100 * epoch.map50:.1f}  mAP50-95 {100 * epoch.map50_95:.1f}"
        say(f"epoch {epoch.epoch}/{epochs}  {losses}  {timedelta(seconds=round(self._seconds_left))} left{scores}")


@contextmanager
def showing_progress() -> Iterator[Watcher]:
    with progress() as bar:
        yield _Shown(bar)
