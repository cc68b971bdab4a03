"""Runs a compiled Program on a GPU. A batch of frames is one CUDA graph: descriptors in, launches, candidates out."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from grpedge.compiler.driver import Device
from grpedge.compiler.executor import Executor
from grpedge.compiler.frames import device_pixels, frame_record, read_candidates
from grpedge.compiler.ops import round_up
from grpedge.compiler.program import CANDIDATES, COUNTS, FRAMES, SETTINGS, WEIGHTS, CompiledProgram, Launch
from grpedge.detections import Candidates
from grpedge.errors import InputError
from grpedge.frames import Frame
from grpedge.kernels import records

_ALIGNMENT = 256
_USUAL_CANDIDATES = 256  # for a picture: these come back with the graph, and more take a second copy
_REPEATS, _ROUNDS = 20, 5  # of a launch that is timed: in one graph, and of that graph


class GpuExecutor(Executor):
    def __init__(self, compiled: CompiledProgram, index: int = 0) -> None:
        self.program, self.device = compiled.program, Device(index)
        self._cubins = compiled.cubins
        self._graphs: dict[int, int] = {}
        self._staging, self._staging_bytes = 0, 0
        regions = self.program.regions
        with self.device.current():
            self._functions = {kernel: self.device.load(cubin) for kernel, cubin in self._cubins.items()}
            self.addresses: dict[str, int] = {}
            # Neighbours, so that one copy serves both. The others stand alone, where a memory checker sees their ends.
            for names in ((SETTINGS, FRAMES), (COUNTS, CANDIDATES), *((name,) for name in regions)):
                if all(name in regions and name not in self.addresses for name in names):
                    offsets = [0, *accumulate(round_up(regions[name], _ALIGNMENT) for name in names[:-1])]
                    base = self.device.allocate(offsets[-1] + regions[names[-1]])
                    self.addresses |= {name: base + offset for name, offset in zip(names, offsets, strict=True)}
            if self.program.anchors:
                self._pin()
        self.write(WEIGHTS, self.program.weights)

    def _pin(self) -> None:
        batch, self._rows = self.program.batch, min(_USUAL_CANDIDATES, self.program.anchors)
        frames_at, rows_at = (
            self.addresses[b] - self.addresses[a] for a, b in ((SETTINGS, FRAMES), (COUNTS, CANDIDATES))
        )
        self._sent = self.device.pinned(frames_at + batch * records.FRAME.itemsize)
        self._received = self.device.pinned(rows_at + batch * self._rows * records.CANDIDATE.itemsize)
        self._settings = self._sent[: records.SETTINGS.itemsize].view(records.SETTINGS)
        self._frames = self._sent[frames_at:].view(records.FRAME)
        self._counts = self._received[: batch * records.COUNT.itemsize].view(records.COUNT)
        self._candidates = self._received[rows_at:].view(records.CANDIDATE).reshape(batch, self._rows)
        self._first_received = self._received[: rows_at + self._candidates[0].nbytes]

    def write(self, region: str, data: np.ndarray) -> None:
        assert data.nbytes <= self.program.regions[region]
        with self.device.current():
            self.device.upload(self.addresses[region], data)
            self.device.wait()

    def read(self, region: str) -> np.ndarray:
        with self.device.current():
            return self._fetch(np.empty(self.program.regions[region], np.uint8), self.addresses[region])

    def run(self, batch: int) -> None:
        with self.device.current():
            self._enqueue(self.program.launches, self.program.checked_batch(batch))
            self.device.wait()

    def examine(self, frames: Sequence[Frame], conf: float, logits: np.ndarray | None = None) -> list[Candidates]:
        self.program.check_frames(frames)
        device, batch = self.device, len(frames)
        with device.current():
            if batch not in self._graphs:
                self._graphs[batch] = device.capture(lambda: self._enqueue_frames(batch))
            dump = 0 if logits is None else device.allocate(logits.nbytes)
            try:
                self._settings[0] = conf, 0, dump
                self._describe(frames)
                device.replay(self._graphs[batch])
            finally:
                device.wait()  # Also after an error, since a queued copy may still read the caller's frame.
                if logits is not None:
                    self._fetch(logits, dump)
                    device.free(dump)
                    self._settings[0] = conf, 0, 0
                    self.write(SETTINGS, self._settings)
            return [self._collect(index) for index in range(batch)]

    def time(self, launches: Sequence[Launch], batch: int) -> float:
        """The median seconds of these launches, repeated back to back in a graph."""
        repeated = [*launches] * max(1, _REPEATS // len(launches))
        with self.device.current():
            seconds = self.device.time(lambda: self._enqueue(repeated, batch), _ROUNDS)
        return statistics.median(seconds) * len(launches) / len(repeated)

    def close(self) -> None:
        self.device.close()

    def _enqueue(self, launches: Sequence[Launch], batch: int) -> None:
        for index, launch in enumerate(launches):
            function, cubin = self._functions[launch.kernel], self._cubins[launch.kernel]
            arguments = launch.arguments(self.addresses, batch)
            self.device.launch(function, cubin, launch.grid.at(batch), arguments, dependent=index > 0)

    def _enqueue_frames(self, batch: int) -> None:
        self.device.upload(self.addresses[SETTINGS], self._sent)
        self._enqueue(self.program.launches, batch)
        self.device.download(self._first_received, self.addresses[COUNTS])
        for index in range(1, batch):
            self.device.download(self._candidates[index], self._candidates_address(index))

    def _describe(self, frames: Sequence[Frame]) -> None:
        """Fill in the descriptors, and queue the upload of the frames that are on the host."""
        canvas = self.program.canvas
        on_host = {index: np.ascontiguousarray(f.pixels) for index, f in enumerate(frames) if not f.on_device}
        offsets = [0, *accumulate(round_up(pixels.nbytes, _ALIGNMENT) for pixels in on_host.values())]
        if offsets[-1] > self._staging_bytes:
            if self._staging_bytes:
                self._staging_bytes = 0
                self.device.free(self._staging)
            self._staging, self._staging_bytes = self.device.allocate(offsets[-1]), offsets[-1]
        for (index, pixels), offset in zip(on_host.items(), offsets, strict=False):
            self._frames[index] = frame_record(frames[index], canvas, self._staging + offset, pixels.strides)
            self.device.upload(self._staging + offset, pixels)
        streams = set()
        for index, frame in enumerate(frames):
            if index not in on_host:
                address, strides, stream = device_pixels(frame.pixels)
                if not self.device.holds(address):
                    raise InputError(
                        f"the array is not in the memory of GPU {self.device.index}, where the model runs, or not in "
                        "its primary CUDA context (with pycuda, import pycuda.autoprimaryctx)"
                    )
                self._frames[index] = frame_record(frame, canvas, address, strides)
                streams.add(stream)
        for stream in streams:
            self.device.follow(stream)

    def _collect(self, index: int) -> Candidates:
        count, rows = self._counts[index], self._candidates[index]
        if count["candidates"] > self._rows:
            rows = self._fetch(np.empty(count["candidates"], records.CANDIDATE), self._candidates_address(index))
        return read_candidates(count, rows)

    def _candidates_address(self, index: int) -> int:
        return self.addresses[CANDIDATES] + index * self.program.anchors * records.CANDIDATE.itemsize

    def _fetch(self, data: np.ndarray, address: int) -> np.ndarray:
        self.device.download(data, address)
        self.device.wait()
        return data
