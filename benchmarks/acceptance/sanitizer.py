"""The Programs under compute-sanitizer. As a script, this is the process that it watches."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from acceptance.results import Result, Setup
from grpedge.backends.triton import TritonBackend
from grpedge.detections import Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model

_TOOLS = ("memcheck", "synccheck", "racecheck")
_TIMEOUT_S = 60


def run(setup: Setup) -> Iterator[Result]:
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    # This also leaves the cubins and the passed self-checks in the cache, so that the watched process needs no torch.
    exercise(setup.model_path, setup.canvas, ("auto", "all") if setup.on_gpu else ("auto",))
    for tool in _TOOLS:
        if not (setup.on_gpu and sanitizer):
            yield Result(tool, None, "it needs a GPU and compute-sanitizer")
            continue
        watched = [sys.executable, "-m", "acceptance.sanitizer", str(setup.model_path), str(setup.canvas)]
        yield watch(tool, [sanitizer, "--tool", tool, "--error-exitcode", "1", *watched])


def watch(name: str, command: list[str]) -> Result:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S, env=environment, check=False)
    except subprocess.TimeoutExpired:
        return Result(name, None, f"it did not finish in {_TIMEOUT_S} s")
    if "Device not supported" in done.stdout:
        return Result(name, None, "compute-sanitizer cannot attach to this GPU")
    lines = (done.stdout + done.stderr).strip().splitlines()
    return Result(
        name, done.returncode == 0, "\n".join(lines[-1:] if done.returncode == 0 else lines[:30] + lines[-1:])
    )


def exercise(model_path: Path, canvas: Canvas, fusions: tuple[str, ...] = ("auto", "all")) -> None:
    """A frame that is resized and padded, with every anchor a candidate."""
    pixels = np.random.default_rng(0).integers(0, 256, (canvas.height * 3 // 2 + 1, canvas.width + 7, 3), np.uint8)
    for fuse in fusions:
        TritonBackend(load_model(model_path), fuse=fuse).detect([Frame(pixels)], canvas, Thresholds(conf=0))


if __name__ == "__main__":
    exercise(Path(sys.argv[1]), Canvas.parse(sys.argv[2]))
