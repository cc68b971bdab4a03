"""Times what users wait for besides one frame's latency, through the command line and through Python.

python benchmarks/waiting.py PICTURES [--model steel] [--count 10000]
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np

import grpedge
from grpedge.pictures import find_pictures, read_picture, write_picture

# A child inherits its parent's peak memory, so a small process in between starts it.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def process(*arguments: object, repeats: int = 3, **variables: str) -> str:
    """The median time and the peak memory of a new Python process."""
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, *map(str, arguments)]
    runs = [subprocess.check_output(command, env=os.environ | variables).split() for _ in range(repeats)]
    return f"{statistics.median(float(run[0]) for run in runs):.2f} s, {max(float(run[1]) for run in runs):.0f} MB"


def call(work: Callable[[], object], repeats: int = 9) -> str:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    median = statistics.median(seconds)
    return f"{median:.2f} s" if median > 0.5 else f"{1000 * median:.1f} ms"


def rows(pictures: list[Path], model: str, count: int, scratch: Path) -> Iterator[tuple[str, str, str]]:
    detect = ("-m", "grpedge", "detect", "--backend", "cpu", "--model", model)
    detector = grpedge.Detector(model, "cpu")
    detector(pictures[0])
    yield "`--help`; `import grpedge`", process("-m", "grpedge", "--help"), process("-c", "import grpedge")
    first = f"import grpedge; grpedge.Detector({model!r}, 'cpu')({str(pictures[0])!r})"
    yield "process start to first result", process(*detect, pictures[0]), process("-c", first)
    cold = process(*detect, pictures[0], repeats=1, GRPEDGE_CACHE=str(scratch / "one"))
    yield "the same, with an empty cache", cold, process("-c", first, repeats=1, GRPEDGE_CACHE=str(scratch / "two"))

    for size in (count // 10, count):
        (folder := scratch / str(size)).mkdir()
        for index, picture in enumerate(islice(cycle(pictures), size)):
            shutil.copyfile(picture, folder / f"{index}{picture.suffix}")
        python = call(lambda folder=folder: sum(map(len, detector.stream(find_pictures([folder])))), repeats=1)
        yield f"a folder of {size:,} pictures", process(*detect, folder, repeats=1), python

    tile = read_picture(pictures[0]).pixels
    grey = np.tile(np.atleast_3d(tile)[:, :, 0], (5120 // tile.shape[0] + 1, 5120 // tile.shape[1] + 1))[:5120, :5120]
    for name, frame in (("grey", grey.copy()), ("colour", cv2.merge([grey, grey // 2, grey]))):
        write_picture(scratch / "large.jpg", frame)
        python = call(lambda frame=frame: detector(frame))
        yield f"a 25-megapixel {name} frame: a JPEG; an array", process(*detect, scratch / "large.jpg"), python

    crowded = detector.clone(conf=0, size=640)
    python = call(lambda: crowded(tile))
    yield "25,200 candidates (`--conf 0 --size 640`)", process(*detect, "--conf", 0, "--size", 640, pictures[0]), python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path)
    parser.add_argument("--model", default="steel")
    parser.add_argument("--count", type=int, default=10_000)
    options = parser.parse_args()
    print("| what | command line | Python |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for row in rows(find_pictures([options.pictures]), options.model, options.count, Path(scratch)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
