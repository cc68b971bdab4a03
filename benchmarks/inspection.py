"""The figures in docs/inspection*.md: `python benchmarks/inspection.py --help`."""

import itertools
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import typer

from grpedge import Detector, Frame
from grpedge.bench.timing import interleave, over
from grpedge.cli.console import print_table
from grpedge.cli.dataset_options import open_dataset, part_rule
from grpedge.data.classes import class_map
from grpedge.data.synthetic import render_bearing
from grpedge.geometry import box_iou
from grpedge.inspection import (
    Feed,
    FrameLimits,
    Inspector,
    Keeper,
    ModelChoice,
    Recipe,
    Record,
    Region,
    Shot,
    TileSettings,
)
from grpedge.inspection.bound import UnreachableError, caught, choose, rejected
from grpedge.inspection.calibration import calibrate
from grpedge.inspection.checks import fault_in, measure, to_grey
from grpedge.inspection.normal import learn_limits, learn_normal
from grpedge.pictures import find_pictures, read_picture

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, help=__doc__)


@app.command()
def overhead(pictures: Path, model: str = "steel", seconds: float = 2, ring: tuple[float, float] = (0, 0)) -> None:
    """Frame to verdict beside frame to boxes, taking turns on one Detector and the same decoded pictures."""
    frames = [read_picture(path).pixels for path in find_pictures([pictures])[:200]]
    height, width = frames[0].shape[:2]
    recipe = Recipe(ModelChoice(model), normal=learn_normal([[measure(Frame(each))] for each in frames]))
    corner = Region(polygon=((0, 0), (width / 4, 0), (0, height / 4)))
    regions = replace(recipe, inspect=(Region(rectangle=(4, 4, width - 4, height - 4)),), ignore=(corner,))
    with tempfile.TemporaryDirectory() as folder, Record(Path(folder, "record.jsonl")) as record:
        stations = {
            "verdict": Inspector(recipe),
            "verdict and record": Inspector(recipe, record=record),
            "verdict, two regions": Inspector(regions),
            **({"verdict, ring found": Inspector(replace(recipe, inspect=(Region(ring=ring),)))} if ring[1] else {}),
        }
        detector = Detector(model)
        for station in stations.values():
            station.detector.backend = detector.backend
        calls = {name: over(call, frames) for name, call in {"detector": detector, **stations}.items()}
        interleave(calls, 0.2)
        times = interleave(calls, seconds, rounds=20)
    base = times["detector"].p50_ms
    rows = [(name, f"{each.p50_ms:.3f}", f"{each.p50_ms / base - 1:+.1%}") for name, each in times.items()]
    print_table(["", "median ms", "added"], rows, f"{detector}; frames of {width} x {height}")


@app.command()
def memory(folder: Path, frames: int = 100_000, size: int = 64) -> None:
    """Resident memory over a long stream, with a record and kept pictures in FOLDER. A small size makes it quick."""
    pictures = [render_bearing(seed, size, defects=int(seed % 10 == 0)).pixels for seed in range(100)]
    shots = (Shot(pixels, f"part {n}") for n, pixels in zip(range(frames), itertools.cycle(pictures)))
    recipe = Recipe(ModelChoice("bearing-demo", size=size), tiles=TileSettings(enabled=False))
    with Record(folder / "record.jsonl") as record:
        inspector = Inspector(recipe, record=record, threads=1)
        with Keeper(folder / "kept", inspector.detector.class_names, max_mb=5) as inspector.keeper:
            for count, _ in enumerate(inspector.run(Feed(shots)), 1):
                if count % (frames // 10) == 0:
                    pages = int(Path("/proc/self/statm").read_text().split()[1])
                    print(f"{count:>7} frames: {pages * resource.getpagesize() / 1e6:.2f} MB", flush=True)
    print(inspector.counts)


def _filled(pixels: np.ndarray) -> np.ndarray:
    return np.vstack([pixels[: len(pixels) // 2], np.full_like(pixels[len(pixels) // 2 :], 128)])


def _noisy(pixels: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(0).normal(0, 2, pixels.shape[:2])
    return np.clip(np.atleast_3d(pixels) + noise[:, :, None], 0, 255).round().astype(np.uint8)


SPOILERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "lower half grey": _filled,
    "exposure x 0.05, noise": lambda pixels: _noisy(pixels * 0.05),
    "exposure x 8": lambda pixels: cv2.convertScaleAbs(pixels, alpha=8),
    "blur, sigma 3": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 3),
    "blur, sigma 5, noise": lambda pixels: _noisy(cv2.GaussianBlur(pixels, (0, 0), 5)),
    "blur, sigma 8, noise": lambda pixels: _noisy(cv2.GaussianBlur(pixels, (0, 0), 8)),
    "motion, 31 pixels": lambda pixels: cv2.blur(pixels, (31, 1)),
}


@app.command()
def checks(dataset: Path) -> None:
    """How many pictures trip the frame checks: all as they are, and the held-out ones spoilt. Those also calibrate."""
    labelled = open_dataset(dataset)
    held_out = [read_picture(sample.path).pixels for sample in labelled.split()]
    limits = FrameLimits(), learn_limits([[measure(Frame(pixels))] for pixels in held_out], FrameLimits())
    looks = {"sound": [measure(read_picture(sample.path)) for sample in labelled.samples]}
    looks |= {name: [measure(Frame.of(spoil(pixels))) for pixels in held_out] for name, spoil in SPOILERS.items()}
    rows = [
        (name, len(each), *(f"{np.mean([bool(fault_in(look, limit)) for look in each]):.1%}" for limit in limits))
        for name, each in looks.items()
    ]
    print_table(["frames", "count", "errors by default", "errors, calibrated"], rows)


@app.command()
def escapes(dataset: Path, model: str, rates: list[float], part_gap: int | None = None, views: str = "auto") -> None:
    """Calibrate on the held-out parts; then, 1,000 times, on a random half of them, to score the other half."""
    detector = Detector(model)
    labelled = open_dataset(dataset, part_rule(None, part_gap, None, None, detector.card), detector.card)
    rows, random = [], np.random.default_rng(0)
    for rate in rates:
        try:
            result = calibrate(labelled, Recipe(ModelChoice(model)), rate, views=views, detector=detector)  # type: ignore[arg-type]
        except UnreachableError as error:
            print(error)
            continue
        shown, unseen = result.recipe.calibration, []
        assert shown
        for _ in range(1000):
            (bad, other_bad), (good, other_good) = (
                np.array_split(random.permutation(each), 2) for each in (result.bad, result.good)
            )
            try:
                reviews = choose(bad, good, rate, shown.confidence).reviews
            except UnreachableError:
                continue
            unseen.append(
                (1 - caught(other_bad, reviews).mean(), rejected(other_good, reviews).sum() / max(1, len(other_good)))
            )
        counts = f"{shown.escaped} of {shown.bad_parts}", f"{shown.false_rejects} of {shown.good_parts}"
        halves = [f"{mean:.1%}" for mean in np.mean(unseen, axis=0)] if unseen else ["too few", "too few"]
        scores = " ".join(f"{score:g}" for score in dict.fromkeys(result.choice.reviews))
        rows.append((f"{rate:.0%}", f"{shown.escape_bound:.1%}", scores, *counts, *halves))
    headers = ["accepted", "bound", "review", "escapes", "false rejects", "other half: escapes", "false rejects"]
    print_table(headers, rows, str(detector))


@app.command()
def tiles(dataset: Path, model: str, rows: int = 10, columns: int = 8) -> None:
    """Recall at IoU 0.5 on one grey frame made of held-out pictures of one size, whole and in tiles."""
    detector = Detector(model)
    labelled = open_dataset(dataset, None, detector.card)
    samples = list(itertools.islice(itertools.cycle(labelled.split()), rows * columns))
    pictures = [to_grey(read_picture(sample.path).pixels, 8) for sample in samples]
    frame = np.vstack([np.hstack(pictures[row * columns : (row + 1) * columns]) for row in range(rows)])
    height, width = pictures[0].shape[:2]
    corners = [np.array((n % columns * width, n // columns * height) * 2) for n in range(len(samples))]
    truth = np.vstack([sample.boxes_xyxy + corner for sample, corner in zip(samples, corners, strict=True)])
    classes = class_map(labelled.class_names, detector.class_names)[
        np.concatenate([each.class_ids for each in samples])
    ]

    def row(name: str, boxes: np.ndarray, class_ids: np.ndarray, seconds: float) -> list[object]:
        hits = (box_iou(truth, boxes) >= 0.5) & (classes[:, None] == class_ids)
        recalls = [hits.any(axis=1)[classes == index].mean() for index in range(len(detector.class_names))]
        counts = int((hits.sum(axis=1) > 1).sum()), int((~hits.any(axis=0)).sum())
        return [name, *(f"{each:.1%}" for each in (hits.any(axis=1).mean(), *recalls)), *counts, f"{seconds:.2f}"]

    table = []
    for name, enabled in (("whole frame", False), ("tiles", True)):
        recipe = Recipe(ModelChoice(model), tiles=TileSettings(enabled))
        inspector = Inspector(recipe)
        inspector.warm_up(*frame.shape)
        result = inspector(frame)
        found = result.views[0].found
        assert found is not None, result.reason
        table.append(row(f"{name} ({result.views[0].tiles})", found.boxes, found.class_ids, result.latency_ms / 1000))
    start = time.perf_counter()
    alone = detector.batch(pictures)
    boxes = np.vstack([found.boxes + corner for found, corner in zip(alone, corners, strict=True)])
    table.append(
        row(
            "each picture alone",
            boxes,
            np.concatenate([found.class_ids for found in alone]),
            time.perf_counter() - start,
        )
    )
    title = f"{detector}; {frame.shape[1]} x {frame.shape[0]} pixels, {len(truth)} defects"
    print_table(["", "recall", *detector.class_names, "found twice", "other boxes", "seconds"], table, title)


if __name__ == "__main__":
    app()
