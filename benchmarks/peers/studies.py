"""The comparisons. In each, every contender is timed in turns on the same pictures, from a frame to its boxes."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Any

from benchmarks.peers.outside import Environment, Outsider
from grpedge import Detector
from grpedge.bench import machine
from grpedge.bench.checks import Reference
from grpedge.bench.peers import cpu_peers, gpu_peers
from grpedge.bench.run import Benchmark, Plan, model_file
from grpedge.bench.timing import over, sampler, take_turns
from grpedge.devices import find_gpus
from grpedge.frames import Frame
from grpedge.graph.model import load_model

CPU_ROUTES = ("openvino-int8", "openvino", "onnxruntime")
PAPER_MODELS = ("yolov5s", "yolov5s+g", "yolov5s+r", "yolov5s+p", "grp-s")
_ROUNDS = 4  # on a CPU, one batch of 32 already takes seconds


def against_ultralytics(
    model: str,
    size: int | None,
    rivals: Sequence[str],
    rival_size: int,
    frames: Sequence[Frame],
    environment: Environment,
    seconds: float,
) -> dict[str, Any]:
    """`grpedge bench` in INT8 on the CPU, with our float precisions and ultralytics' models as further peers."""
    with ExitStack() as stack:
        file = stack.enter_context(model_file(model, size and str(size), True, lambda _: frames))
        detector = Detector(file, "cpu", size=size)
        classes = len(detector.class_names)
        outsiders = [Outsider(rival, route, rival_size, classes) for rival in rivals for route in CPU_ROUTES]
        others, not_run, version = environment.start(outsiders, frames, stack)
        for precision in detector.backend.precisions[1:]:
            others[f"grpedge, {precision}"] = sampler(over(detector.clone(precision=precision), frames))
        report = Benchmark(detector, frames, Plan(seconds, batches=(32,), details=False)).run(others)
    report["peers"] += not_run
    report["machine"]["versions"]["ultralytics"] = version
    return report


def papers_table(
    models: Sequence[str],
    size: int,
    batches: Sequence[int],
    frames: Sequence[Frame],
    environment: Environment,
    seconds: float,
) -> dict[str, Any]:
    """Pictures a second for each of the paper's switches, run the paper's way (eager PyTorch) and ours."""
    on_gpu, rows, samplers, not_run = bool(find_gpus()), {}, {}, []
    with ExitStack() as stack:
        for name in models:
            file = stack.enter_context(model_file(name, str(size), not on_gpu, lambda _: frames))
            model, detector = load_model(file), Detector(file, size=f"{size}x{size}")
            canvas, thresholds, ours = detector.size, detector.thresholds, detector.backend
            facts = {"convolutions": len(model.graph.convs), "layers": len(model.nodes) - 1}
            rows[name] = {"model": name, **facts, "gflops": round(model.graph.flops(canvas) / 1e9, 1)}
            reference = Reference(model, frames[:1], canvas, thresholds)
            reference.check(ours)
            for batch in batches:
                eager = (gpu_peers(model, canvas, batch) if on_gpu else cpu_peers(model, canvas, batch=batch))[0].open()
                if batch == min(batches):
                    reference.check(eager)
                parts = [list(islice(cycle(frames), first, first + batch)) for first in range(len(frames))]
                if on_gpu:
                    ours.tune(parts[0], canvas)
                for way, backend in (("eager", eager), ("grpedge", ours)):
                    detect = partial(backend.detect, canvas=canvas, thresholds=thresholds)
                    samplers[name, way, batch] = sampler(over(detect, parts))
                samplers[name, "grpedge", batch](0)
        for batch in batches:
            rival = Outsider("yolov8s", "pytorch", size, 3, batch, "0" if on_gpu else "cpu")
            others, missing, _ = environment.start([rival], frames, stack)
            if others:
                samplers["YOLOv8s", "eager", batch] = others[str(rival)]
            not_run += missing
        for (name, way, batch), latency in take_turns(samplers, seconds, rounds=_ROUNDS if on_gpu else 1).items():
            rows.setdefault(name, {"model": name})[f"{way}, batch {batch}"] = round(1e3 * batch / latency.p50_ms, 1)
    facts = {"size": size, "backend": ours.name, "precision": ours.precision, "hardware": ours.hardware}
    return {**facts, "machine": machine.describe(), "pictures_per_s": list(rows.values()), "not_run": not_run}
