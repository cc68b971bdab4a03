"""The comparisons' own logic, with a stand-in for the peer's process. ultralytics is never needed here."""

import json
import sys

import pytest

from benchmarks.peers import outside
from benchmarks.peers.__main__ import main

WORKER = """
import sys
if sys.argv[2] == "onnxruntime":
    sys.exit("no module named onnxruntime")
print('{"version": "0.0"}', flush=True)
for line in sys.stdin:
    print([9, 0.5, 0.5], flush=True)
"""
SMALL = "--size", "64", "--seconds", "0.01"


def test_peers_in_other_processes_are_timed_or_listed_as_not_run(tmp_path, monkeypatch):
    (tmp_path / "worker.py").write_text(WORKER)
    monkeypatch.setattr(outside, "WORKER", tmp_path / "worker.py")
    monkeypatch.setattr(outside, "NO_NETWORK", ())
    monkeypatch.setattr("grpedge.bench.run.cpu_peers", lambda *_: [])
    files = "--exports", str(tmp_path), "--output", str(tmp_path / "r.json")
    main(["steel-fast", "--ultralytics", sys.executable, *SMALL, *files])
    report = json.loads((tmp_path / "r.json").read_text())
    rows = {row["name"]: row for row in report["peers"]}
    int8 = rows["ultralytics YOLO26n, openvino-int8"]
    assert int8["worst_ms"] == 500 and int8["our_speedup"] == pytest.approx(500 / report["latency"]["p50_ms"], abs=0.1)
    assert rows["ultralytics YOLO26n, onnxruntime"]["not_run"] == "no module named onnxruntime"
    assert report["precision"] == "int8" and "grpedge, fp32" in rows


def test_the_papers_table(tmp_path, capsys):
    main(["paper", "--models", "yolov5n", "--batches", "2", *SMALL, "--output", str(tmp_path / "r.json")])
    (row,) = json.loads((tmp_path / "r.json").read_text())["pictures_per_s"]
    assert row["convolutions"] == 60 and row["eager, batch 2"] > 0 and row["grpedge, batch 2"] > 0
    assert "YOLOv8s, pytorch was not run" in capsys.readouterr().out
