import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from grpedge import Detector
from grpedge.agreement import FLOAT32, HALF, compare
from grpedge.backends.cpu_runtime import core, forbid_telemetry
from grpedge.data.synthetic import render_bearing, write_bearings
from grpedge.errors import GrpEdgeError, InputError
from grpedge.export.portable import PortableSettings, as_detections, check, portable_form
from grpedge.graph.model import load_model

forbid_telemetry()
onnxruntime = pytest.importorskip("onnxruntime")
PICTURES = np.stack(
    [render_bearing(seed, 320, defects=count).pixels[40:260] for seed, count in ((1, 3), (2, 0), (3, 3))]
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, cli):
    path = tmp_path_factory.mktemp("export") / "轴承 (1).onnx"
    run = cli("export", "--model", "bearing-demo", "--format", "onnx", "-o", path)
    assert run.exit_code == 0, run.stderr
    assert "logits are within" in run.stdout and "Next: grpedge bench" in run.stderr
    return path


@pytest.fixture(scope="module")
def original():
    return Detector("bearing-demo", "cpu")


@pytest.mark.parametrize("channels", [3, 1])
def test_onnx_runtime_takes_a_batch_of_raw_frames_to_the_same_detections(exported, original, channels):
    onnx.checker.check_model(onnx.load(exported), full_check=True)
    session, frames = onnxruntime.InferenceSession(exported), np.ascontiguousarray(PICTURES[..., :channels])
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == list(original.class_names)
    rows, examined = session.run(None, {"frames": frames})
    assert examined.tolist() == [True] * 3
    matched = 0
    for index, expected in enumerate(original.batch(frames)):
        found = as_detections(rows[rows[:, 0] == index], expected, original.thresholds)
        agreement = compare(found, expected, original.thresholds, FLOAT32)
        assert agreement, agreement.differences
        matched += agreement.matched
    assert matched >= 3


def test_the_file_is_a_model_with_the_same_geometry_at_any_depth(exported, original):
    detector = Detector(exported, bit_depth=12)
    assert (detector.class_names, detector.size) == (original.class_names, original.size)
    for pixels in (PICTURES[0], PICTURES[2, :, :, 1].astype(np.uint16) * 16):
        agreement = compare(detector(pixels), original(detector.frame(pixels)), original.thresholds, FLOAT32)
        assert agreement and agreement.matched and agreement.score_error < 1e-3


def test_int8_openvino_is_scored_and_keeps_its_canvas_and_precision(tmp_path, cli, original):
    dataset, folder = write_bearings(tmp_path / "set", 20, size=256), tmp_path / "station"
    flags = "--format", "openvino", "-o", folder, "--size", "192x256", "--int8", dataset
    run = cli("export", "--model", "bearing-demo", *flags, "--max-loss", 20)
    assert run.exit_code == 0, run.stderr
    assert "mAP50 on the val split" in run.stdout and "ms in int8" in run.stdout
    detector = Detector(folder)
    assert (str(detector.backend.canvas), detector.backend.precision) == ("192x256", "int8")
    reference = original.clone(size="192x256", iou=1.0)(PICTURES[0])
    agreement = compare(detector(PICTURES[0]), reference, detector.thresholds, replace(HALF, box_px=6, score=0.1))
    assert agreement and agreement.matched
    assert "already exists" in cli("export", "--model", "bearing-demo", *flags).stderr
    (folder / "model.bin").unlink()
    with pytest.raises(InputError, match=r"model\.bin is missing"):
        Detector(folder / "model.xml")


def test_an_export_that_differs_is_refused():
    model, name = load_model("bearing-demo"), "stages.2.blocks.1.chain.2.conv.weight"
    broken = replace(model, state={**model.state, name: np.zeros_like(model.state[name])})
    settings = PortableSettings(model.card.size.parse(64))
    with pytest.raises(GrpEdgeError, match=r"logits are .* off"):
        check(core().read_model(portable_form(broken, settings).SerializeToString()), model, settings, [])


def test_foreign_newer_and_damaged_files_are_refused(exported, tmp_path):
    proto, path = onnx.load(exported), tmp_path / "m.onnx"
    for facts, message in (({}, "was not written by"), ({"grpedge_portable": "2"}, "upgrade grpedge")):
        onnx.helper.set_model_props(proto, facts)
        onnx.save(proto, path)
        with pytest.raises(InputError, match=message):
            Detector(path)
    for content in (exported.read_bytes()[:5000], b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            Detector(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o m.txt", "give --format"),
        ("--format onnx -o m.grp", "ends in .onnx"),
        ("-o m.onnx --arch sm_87 --batch 2", "--batch, --arch: not for --format onnx"),
        ("-o m.grpx --int8 set", "--int8: not for --format program"),
        ("-o m.onnx --precision fp16", "fp32 or int8"),
        ("-o m.onnx --precision int8", "--int8 DATASET"),
        ("-o m.onnx --conf 2", "from 0 to 1"),
        ("-o m.engine --frame 5MP", "height x width"),
    ],
)
def test_a_flag_is_used_or_refused(cli, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    run = cli("export", "--model", "bearing-demo", *flags.split())
    assert (run.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert message in run.stderr
