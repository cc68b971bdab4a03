"""The time from starting a process to its first result, and the memory that it has then taken."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.detector import Detector
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame

_FIRST_RESULT = """
import json, sys
import numpy, grpedge
model, picture, settings = sys.argv[1:]
detector = grpedge.Detector(model, **json.loads(settings))
pixels = numpy.load(picture)
detector(pixels)
print(flush=True)
from grpedge.bench.machine import peak_memory_mb
print(json.dumps(peak_memory_mb()))
"""


def cold_start(detector: Detector, frame: Frame, device: int, threads: int | None) -> dict[str, Any]:
    """A GPU compiles for minutes on an empty cache, so only a CPU is also timed with one."""
    backend = detector.backend
    settings = {"backend": backend.name, "precision": backend.precision, "size": str(detector.canvas_for(frame))}
    settings |= {"device": device, "threads": threads, "bit_depth": frame.bit_depth}  # type: ignore[dict-item]
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "frame.npy"), frame.pixels)
        arguments = [str(detector.path), str(Path(folder, "frame.npy")), json.dumps(settings)]
        if backend.name != "cpu":
            return dict(zip(("warm_cache_s", "peak_memory_mb"), _run(arguments, {}), strict=True))
        cache = {"GRPEDGE_CACHE": str(Path(folder, "cache"))}
        (empty, _), (warm, memory) = _run(arguments, cache), _run(arguments, cache)
        return {"empty_cache_s": empty, "warm_cache_s": warm, "peak_memory_mb": memory}


def _run(arguments: list[str], environment: Mapping[str, str]) -> tuple[float, float | None]:
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        start = time.perf_counter()
        command = [sys.executable, "-c", _FIRST_RESULT, *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=os.environ | environment) as child:
            assert child.stdout is not None
            child.stdout.readline()
            seconds, memory = time.perf_counter() - start, child.stdout.read()
        if child.returncode:
            errors.seek(0)
            raise GrpEdgeError(f"a new process could not run the model: {errors.read().strip()[-300:]}")
    return round(seconds, 3), json.loads(memory)
