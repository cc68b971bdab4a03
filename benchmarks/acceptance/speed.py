"""Our times before and after tuning, and each launch's."""

from collections.abc import Iterator
from itertools import cycle, islice

from acceptance.results import Result, Setup
from grpedge.backends.triton import TritonBackend
from grpedge.detections import Thresholds
from grpedge.graph.model import load_model

_BATCH = 32


def run(setup: Setup) -> Iterator[Result]:
    """A time is recorded, not judged. Without a GPU these are the interpreter's, and mean nothing."""
    model, canvas, frames = load_model(setup.model_path), setup.canvas, setup.frames
    backend, thresholds = TritonBackend(model), Thresholds()

    def on_device(name: str, batch: int) -> Result:
        pictures = list(islice(cycle(frames), batch))
        executor = backend.executor(pictures, canvas)
        executor.examine(pictures, thresholds.conf)
        seconds = executor.time(executor.program.launches, batch)
        figures = {"ms": 1e3 * seconds, "pictures_per_s": batch / seconds, "launches": len(executor.program.launches)}
        name = f"frame on the device to candidates on the device, {name}"
        return Result(name, not backend.fallback, backend.fallback, figures)

    yield on_device("untuned unless it was tuned before", 1)
    if setup.on_gpu:
        backend.tune(frames[:1], canvas)
        yield on_device("tuned", 1)
        yield on_device(f"batch {_BATCH}", _BATCH)
    launches = backend.time_launches(frames[:1], canvas)
    yield Result(
        "each launch, in microseconds", True, figures={f"{x.kernel.name} {x.label}": 1e6 * s for x, s in launches}
    )
