"""Starts ultralytics' models in their own environment, cut off from the network, and times them on request."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from grpedge.bench.timing import Sampler
from grpedge.errors import UnavailableError
from grpedge.frames import Frame

WORKER = Path(__file__).with_name("ultralytics_worker.py")
NO_NETWORK = ("unshare", "--map-root-user", "--net")
_NAMES = {"yolov5s": "YOLOv5su", "yolov8s": "YOLOv8s", "yolo11n": "YOLO11n", "yolo26n": "YOLO26n"}


@dataclass(frozen=True)
class Outsider:
    """`route` is pytorch, onnxruntime, openvino or openvino-int8."""

    model: str
    route: str
    size: int
    classes: int
    batch: int = 1
    device: str = "cpu"

    def __str__(self) -> str:
        return f"ultralytics {_NAMES[self.model]}, {self.route}"


@dataclass(frozen=True)
class Environment:
    """`python` has ultralytics installed. Its exports are kept in `cache`."""

    python: Path | None
    cache: Path

    def start(
        self, outsiders: Sequence[Outsider], frames: Sequence[Frame], stack: ExitStack
    ) -> tuple[dict[str, Sampler], list[dict[str, Any]], str | None]:
        """Samplers that work until `stack` closes, a row for each peer that cannot run, and ultralytics' version."""
        pictures = Path(stack.enter_context(tempfile.TemporaryDirectory()), "pictures.npz")
        np.savez(
            pictures, *(cv2.cvtColor(f.to_8_bits(), cv2.COLOR_GRAY2BGR) if f.grey else f.to_8_bits() for f in frames)
        )
        samplers, not_run, version = {}, [], None
        for outsider in outsiders:
            try:
                samplers[str(outsider)], version = self._started(outsider, pictures, stack)
            except (OSError, UnavailableError) as error:
                not_run.append({"name": str(outsider), "not_run": str(error)})
        return samplers, not_run, version

    def _started(self, outsider: Outsider, pictures: Path, stack: ExitStack) -> tuple[Sampler, str]:
        if self.python is None:
            raise UnavailableError("give --ultralytics, the Python of an environment that has it")
        self.cache.mkdir(parents=True, exist_ok=True)
        flags = {name: getattr(outsider, name) for name in ("size", "classes", "batch", "device")}
        flags |= {"pictures": pictures, "cache": self.cache.absolute()}
        command = [*NO_NETWORK, self.python, WORKER, outsider.model, outsider.route]
        command += [f"--{name}={value}" for name, value in flags.items()]
        log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        pipe = subprocess.PIPE
        worker = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True))

        def reply() -> Any:
            if line := worker.stdout.readline():
                return json.loads(line)
            log.seek(0)
            raise UnavailableError((log.read().strip() or "it stopped").splitlines()[-1])

        def sample(seconds: float) -> list[float]:
            print(seconds, file=worker.stdin, flush=True)
            return reply()

        return sample, reply()["version"]
