"""What each network of the ablation costs: weights, arithmetic, and latency on the `cpu` back end."""

import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.papers.studies import ABLATION, STRIDE_4
from grpedge import Detector
from grpedge.data.synthetic import render_bearing
from grpedge.graph.model import load_model, save_model
from grpedge.nn.untrained import untrained_model


def measure(work: Path, size: str = "s", side: int = 640, rounds: int = 25) -> dict[str, Any]:
    """By default as the bearing paper measures. The networks take turns, so that drift touches all alike."""
    picture, detectors, rows = render_bearing(0, side).pixels, {}, {}
    for row, name in (ABLATION | STRIDE_4).items():
        path = work / f"{name.format(size)}-{side}.grp"
        if not path.exists():
            save_model(untrained_model(name.format(size), 3, side), path)
        model, detectors[row] = load_model(path), Detector(path, "cpu", conf=0.999)
        parameters = sum(folded.weight.size + folded.bias.size for folded in model.graph.weights.values())
        rows[row] = {
            "float32_mb": round(parameters * 4 / 2**20, 2),
            "gflops": round(model.graph.flops(model.card.size) / 1e9, 1),
        }
        detectors[row](picture)
    times: dict[str, list[float]] = {row: [] for row in detectors}
    for _ in range(rounds):
        for row, detector in detectors.items():
            started = time.perf_counter()
            detector(picture)
            times[row].append(time.perf_counter() - started)
    backend = detectors["GRP"].backend
    rows = {row: costs | {"median_ms": round(1000 * median(times[row]), 1)} for row, costs in rows.items()}
    return {"hardware": backend.hardware, "precision": backend.precision, "size": size, "side": side, "rows": rows}
