"""What a benchmark reports and refuses. Nothing here asserts that anything is fast."""

import json
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from grpedge import Detector
from grpedge.backends.cpu import CpuBackend
from grpedge.bench import breakdown, peers
from grpedge.bench.checks import Reference
from grpedge.bench.run import Benchmark, Plan, rendered_frames
from grpedge.bench.torch_peers import TorchPeer
from grpedge.compiler.plan import plan
from grpedge.compiler.targets import target_named
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError, UnavailableError
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model

QUICK = "--seconds", "0.01", "--batch", "1", "--backend", "cpu"
CANVAS = Canvas(160, 192)


@pytest.fixture(scope="module")
def model():
    return load_model("bearing-demo")


@pytest.fixture(scope="module")
def frames():
    return rendered_frames(192, 192)[:2]


@pytest.fixture(scope="module")
def reference(model, frames):
    return Reference(model, frames, CANVAS, Thresholds())


def test_a_whole_benchmark(cli, tmp_path, model):
    files = "-o", tmp_path / "b.json", "--plot", tmp_path / "b.png"
    run = cli("bench", "-m", "bearing-demo", "--size", 160, *QUICK, "--pace", 500, "--budget-ms", 1e5, *files)
    assert run.exit_code == 0, run.stderr
    report = json.loads((tmp_path / "b.json").read_text())
    assert report["detections_per_picture"] > 0 and "detections are the float32 reference's" in report["checked"]
    assert 0 < report["latency"]["p50_ms"] <= report["latency"]["p99_ms"] <= report["latency"]["worst_ms"]
    assert report["budget"] == {"budget_ms": 1e5, "p99_ms": report["paced"]["p99_ms"], "met": True}
    timed = {row["name"] for row in report["peers"] if "our_speedup" in row}
    assert {"PyTorch eager, fp32", "ONNX Runtime, fp32", "OpenVINO on plain ONNX, fp32"} <= timed
    convs = [row for row in report["launches"] if row["kernel"] == "conv"]
    assert [row["name"] for row in convs] == [conv.name for conv in model.graph.convs]
    assert sum(row["flops"] for row in convs) == pytest.approx(model.graph.flops(Canvas(160, 160)), rel=0.15)
    assert all(row["ms"] > 0 and row["roofline_ms"] > 0 for row in convs)
    assert set(report["cold_start"]) == {"empty_cache_s", "warm_cache_s", "peak_memory_mb"}
    assert cv2.imread(str(tmp_path / "b.png")).std() > 10
    assert all(text in run.stdout for text in ("p99 ms", "paced at 500 Hz", "roofline ms", report["hardware"]))
    assert "already exists" in cli("bench", "-m", "bearing-demo", *files).stderr


def test_a_missed_budget_sets_the_exit_status_and_an_architecture_needs_no_file(cli):
    flags = "--size", 64, "--no-peers", "--no-details", "--json", "--budget-ms", 1e-6, "--frame", "50x100", "--grey"
    run = cli("bench", "-m", "yolov5n", *QUICK, *flags)
    report = json.loads(run.stdout)
    assert (run.exit_code, report["budget"]["met"]) == (1, False)
    assert (report["frame"], report["canvas"]) == ("50x100 grey, 8 bits", "32x64")
    assert "over the budget" in run.stderr


def test_a_recipe_is_timed_to_its_verdict(cli, tmp_path):
    (tmp_path / "r.toml").write_text('[model]\npath = "bearing-demo"\nbackend = "cpu"\nsize = 160\n')
    run = cli("bench", "--recipe", tmp_path / "r.toml", "--size", 160, *QUICK, "--no-peers", "--no-details")
    assert run.exit_code == 0, run.stderr
    assert "to a verdict" in run.stdout and "Next: grpedge inspect" in run.stderr


@pytest.mark.parametrize(
    "flags", ["--batch 1;8", "--batch 0", "--pace 0", "--seconds nan", "--plot x.doc", "--frame 0x5"]
)
def test_wrong_usage(cli, flags):
    assert cli("bench", "-m", "bearing-demo", *flags.split()).exit_code == 2


def test_wrong_answers_are_not_timed(model, frames, reference):
    detector = Detector("bearing-demo", "cpu", size=CANVAS)
    dimmed = {
        k: v - np.float32(1) if k.startswith("heads") and k.endswith("bias") else v for k, v in model.state.items()
    }
    detector.backend = CpuBackend(replace(model, state=dimmed))
    with pytest.raises(GrpEdgeError, match="is not timed, because"):
        Benchmark(detector, frames, Plan())
    detector.backend.precision = "int8"  # which is allowed more error, but not this much
    with pytest.raises(GrpEdgeError, match="of its best candidates"):
        reference.check(detector.backend)


def test_the_pipeline_of_the_gpu_peers_agrees_on_padded_batches(model, reference):
    assert "detections are the" in reference.check(TorchPeer(model, CANVAS, 3, "eager"))


def test_gpu_peers_say_why_they_cannot_run(model, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    for peer in peers.gpu_peers(model, CANVAS, device=99):
        with pytest.raises(GrpEdgeError, match=r"GPU|tensorrt|calibrated"):
            peer.open()
    monkeypatch.setattr(peers, "find_spec", lambda _: None)
    with pytest.raises(UnavailableError, match="torch is not installed"):
        peers.cpu_peers(model, CANVAS)[0].open()


def test_a_gpus_launches_are_set_beside_its_peaks(model, frames):
    target = target_named("sm_87")
    launches = plan(model.graph, CANVAS, target, card=model.card).launches
    backend = SimpleNamespace(target=target, time_launches=lambda *_: [(launch, 1e-5) for launch in launches])
    found = breakdown.of_triton(backend, frames, CANVAS, whole_s=0.002)
    assert sum(stage["ms"] for stage in found.stages) == pytest.approx(2)
    assert found.stages[0]["flops"] >= 0.9 * model.graph.flops(CANVAS)
    assert all(row["roofline_ms"] >= 1e3 * row["bytes"] / target.bytes_per_s - 1e-5 for row in found.launches)
