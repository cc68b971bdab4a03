"""One benchmark: open the model, check it, and time it beside its peers."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2

from grpedge.backends.base import Backend
from grpedge.bench import breakdown, machine
from grpedge.bench.checks import Reference
from grpedge.bench.cold_start import cold_start
from grpedge.bench.peers import cpu_peers, gpu_peers
from grpedge.bench.timing import Latency, Sampler, interleave, over, paced, sampler, take_turns
from grpedge.detector import Detector
from grpedge.errors import GrpEdgeError, UnavailableError, UsageError, require
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.architecture import is_architecture_name
from grpedge.graph.model import Model, load_model, save_model
from grpedge.texture import texture

FORMAT_VERSION = 1
OURS = "grpedge"
PICTURES = 8
MAX_BATCH = 256
_LEAST_PACED_FRAMES = 20
_WARM_UP_FRAMES = 64  # enough for the cpu back end to start overlapping frames

Say = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    """What to measure. Each figure gets about `seconds`."""

    seconds: float = 2.0
    batches: tuple[int, ...] = (1, 8, 32)
    pace_hz: float | None = None
    peers: bool = True
    details: bool = True  # stages, layers, cold start, clocks
    device: int = 0
    threads: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.seconds <= 86_400:
            raise UsageError(f"seconds {self.seconds}: it must be above 0, and at most a day")
        if self.pace_hz is not None and not 0.01 <= self.pace_hz <= 100_000:
            raise UsageError(f"pace {self.pace_hz}: give from 0.01 to 100,000 frames a second")
        if not all(1 <= batch <= MAX_BATCH for batch in self.batches):
            raise UsageError(f"each batch must be from 1 to {MAX_BATCH}")


def rendered_frames(height: int, width: int, grey: bool = False, *, rough: bool = False) -> list[Frame]:
    """Synthetic bearings with defects. Untrained weights need them `rough`: on even areas they magnify rounding."""
    from grpedge.data.synthetic import render_bearing

    side, frames = min(max(height, width, 128), 640), []
    for seed in range(PICTURES):
        pixels = render_bearing(seed, side, defects=3).pixels
        if rough:
            pixels = cv2.addWeighted(pixels, 0.3, texture(side, side, seed), 0.7, 0)
        frames.append(fitted(Frame(pixels), (height, width), grey))
    return frames


def fitted(frame: Frame, sides: tuple[int, int] | None, grey: bool) -> Frame:
    """The frame as a camera of that height and width would give it."""
    pixels = cv2.cvtColor(frame.pixels, cv2.COLOR_BGR2GRAY) if grey and not frame.grey else frame.pixels
    return Frame(cv2.resize(pixels, sides[::-1]) if sides else pixels, frame.bit_depth)


def is_untrained(name: str) -> bool:
    return is_architecture_name(name) and not Path(name).exists()


@contextmanager
def model_file(name: str, size: str | None, int8: bool, frames: Callable[[Canvas], Sequence[Frame]]) -> Iterator[str]:
    """`name` itself or, for an architecture such as grp-s, a file of untrained weights that find a few boxes."""
    if not is_untrained(name):
        yield name
        return
    require("train", f"an untrained {name}")
    from grpedge.export.calibration import calibrate
    from grpedge.nn.untrained import untrained_model

    canvas = Canvas.parse(size or 640)
    pictures = frames(canvas)
    model = untrained_model(name, size=canvas, frames=pictures)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"untrained {name}.grp")
        save_model(calibrate(model, pictures) if int8 else model, path)
        yield str(path)


class Benchmark:
    """Frames in host memory in, boxes out. Raises GrpEdgeError if the detector's results are wrong."""

    def __init__(self, detector: Detector, frames: Sequence[Frame], plan: Plan, say: Say = lambda _: None) -> None:
        self._detector, self._plan, self._say, backend = detector, plan, say, detector.backend
        if not getattr(backend, "on_gpu", True):
            raise UnavailableError("Triton's interpreter says nothing about speed: time --backend cpu, or use a GPU")
        self._canvas = detector.canvas_for(frames[0])
        self._frames = [frame for frame in frames if detector.canvas_for(frame) == self._canvas]
        self._on_gpu = backend.name != "cpu" and backend.hardware != "the CPU"
        self._model: Model | None = load_model(detector.path) if detector.path.suffix.lower() == ".grp" else None
        self._tune(1)
        say("Checking the results")
        self._reference = (
            Reference(self._model, self._frames, self._canvas, detector.thresholds) if self._model else None
        )
        try:
            self._checked = self._reference.check(backend) if self._reference else "it was checked when it was exported"
        except GrpEdgeError as error:
            raise GrpEdgeError(f"{detector.path.name} is not timed, because {error}") from error
        self._call = over(detector, [frame.pixels if frame.bit_depth == 8 else frame for frame in self._frames])

    def run(
        self, others: Mapping[str, Sampler] | None = None, verdict: Callable[[Frame], object] | None = None
    ) -> dict[str, Any]:
        """The report that docs/performance.md describes. `others` are peers in other processes."""
        detector, plan, first = self._detector, self._plan, self._frames[0]
        report: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "model": detector.path.name,
            "sha256": detector.sha256,
            **{name: getattr(detector.backend, name) for name in ("precision", "hardware")},
            "backend": detector.backend.name,
            "canvas": str(self._canvas),
            "frame": f"{first.height}x{first.width} {'grey' if first.grey else 'BGR'}, {first.bit_depth} bits",
            "pictures": len(self._frames),
            "detections_per_picture": sum(len(detector(frame)) for frame in self._frames) / len(self._frames),
            "checked": self._checked,
            "machine": machine.describe(),
        }
        report |= self._latencies(others or {})
        report["throughput"] = [self._throughput(batch) for batch in plan.batches]
        if plan.pace_hz:
            report["paced"] = self._paced(self._call, plan.pace_hz)
        if verdict:
            call = over(verdict, self._frames)
            call()
            report["verdict"] = (
                self._paced(call, plan.pace_hz) if plan.pace_hz else interleave({"": call}, plan.seconds)[""].to_json()
            )
        if plan.details:
            self._say("Timing the stages and a cold start")
            report |= self._breakdown(report["latency"]["p50_ms"] / 1e3)
            report["under_load"] = machine.under_load(self._call, plan.device if self._on_gpu else None)
            report["cold_start"] = cold_start(detector, first, plan.device, plan.threads)
        return report

    def _tune(self, batch: int) -> None:
        if tune := getattr(self._detector.backend, "tune", None):
            self._say(f"Timing the kernels' candidates on this GPU, for batches of {batch}")
            tune(list(islice(cycle(self._frames), batch)), self._canvas)

    def _latencies(self, others: Mapping[str, Sampler]) -> dict[str, Any]:
        opened, not_run = self.open_peers(1) if self._plan.peers else ({}, [])
        samplers = {
            OURS: sampler(self._call),
            **{n: sampler(self._batch_call(b, 1)) for n, b in opened.items()},
            **others,
        }
        self._say("Timing single frames")
        times = take_turns(samplers, self._plan.seconds)
        ours = times.pop(OURS)
        return {"latency": ours.to_json(), "peers": [*(peer_row(*pair, ours) for pair in times.items()), *not_run]}

    def open_peers(self, batch: int) -> tuple[dict[str, Backend], list[dict[str, Any]]]:
        """The peers that run and agree with the reference, and a row for each of the others."""
        if self._model is None or self._reference is None:
            return {}, [{"name": "every peer", "not_run": "they are made from the .grp file: give that as the model"}]
        model, canvas, plan, opened, not_run = self._model, self._canvas, self._plan, {}, []
        for peer in (
            gpu_peers(model, canvas, batch, plan.device) if self._on_gpu else cpu_peers(model, canvas, plan.threads)
        ):
            self._say(f"Preparing {peer.name}")
            try:
                backend = peer.open()
                self._reference.check(backend)
                opened[peer.name] = backend
            except Exception as error:  # another library's failure, of whatever type, must not end the benchmark
                not_run.append({"name": peer.name, "not_run": (str(error).strip() or repr(error)).splitlines()[0]})
        return opened, not_run

    def _batch_call(self, backend: Backend, batch: int) -> Callable[[], object]:
        turns, thresholds = cycle(self._frames), self._detector.thresholds
        return lambda: backend.detect(list(islice(turns, batch)), self._canvas, thresholds)

    def _throughput(self, batch: int) -> dict[str, Any]:
        self._say(f"Timing batches of {batch}")
        if batch > 1:
            self._tune(batch)
        turns = cycle(self._frames)
        calls = {OURS: lambda: self._detector.batch(islice(turns, batch))}
        for _ in range(math.ceil(_WARM_UP_FRAMES / batch) if batch > 1 else 1):
            calls[OURS]()
        # CPU peers take frames one by one, and building GPU peers is slow: they meet us at the largest batch only.
        if self._plan.peers and self._on_gpu and batch == max(self._plan.batches) > 1:
            calls |= {name: self._batch_call(peer, batch) for name, peer in self.open_peers(batch)[0].items()}  # type: ignore[misc]
        times = interleave(calls, self._plan.seconds / 2, rounds=1 if len(calls) == 1 else 4)
        rates = {name: round(batch * len(each.seconds) / sum(each.seconds), 1) for name, each in times.items()}
        return {"batch": batch, "pictures_per_s": rates.pop(OURS), "peers": rates}

    def _paced(self, call: Callable[[], object], rate_hz: float) -> dict[str, Any]:
        frames = max(_LEAST_PACED_FRAMES, round(rate_hz * self._plan.seconds))
        self._say(f"Pacing {frames} frames at {rate_hz:g} a second")
        return {"rate_hz": rate_hz, **paced(call, rate_hz, frames).to_json()}

    def _breakdown(self, whole_s: float) -> dict[str, Any]:
        backend: Any = self._detector.backend
        if hasattr(backend, "time_launches"):
            return asdict(breakdown.of_triton(backend, self._frames, self._canvas, whole_s))
        if hasattr(backend, "request_for"):
            graph, thresholds, plan = self._model.graph if self._model else None, self._detector.thresholds, self._plan
            return asdict(
                breakdown.of_cpu(backend, graph, self._frames, self._canvas, thresholds, plan.seconds, plan.threads)
            )
        return {}


def peer_row(name: str, latency: Latency, ours: Latency) -> dict[str, Any]:
    return {"name": name, **latency.to_json(), "our_speedup": round(latency.p50_ms / ours.p50_ms, 2)}
