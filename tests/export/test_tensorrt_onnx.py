"""The networks that TensorRT builds from, run by ONNX Runtime through the back end's own host code."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest

from grpedge.agreement import HALF, before_nms, compare
from grpedge.backends.cuda_self_test import float32_backend
from grpedge.backends.tensorrt import TensorRtBackend
from grpedge.backends.tensorrt_bindings import INPUTS, OUTPUTS, EngineCard, Status
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError, InputError, UsageError
from grpedge.export import tensorrt_onnx
from grpedge.export.tensorrt_onnx import PLUGIN_NAME, Shapes, engine_onnx
from grpedge.export.tensorrt_parts import inputs_of, split_parts
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import Preprocessing
from tests.csrc.programs import CANVAS, blotches, tiny_model
from tests.export.engines import OnnxRunner

pytest.importorskip("onnxruntime")
THRESHOLDS = Thresholds(conf=0.08, iou=0.7)


def backend_for(model, **shapes):
    return TensorRtBackend(OnnxRunner(engine_onnx(model, Shapes(CANVAS, **shapes), "none")), "m.engine")


def assert_agrees(backend, model, frames):
    expected = float32_backend(model).detect(frames, CANVAS, before_nms(THRESHOLDS))
    for found, reference in zip(backend.detect(frames, CANVAS, THRESHOLDS), expected, strict=True):
        agreement = compare(found, reference, THRESHOLDS, replace(HALF, box_px=0.2, score=0.01), CANVAS)
        assert agreement and agreement.matched > 3, agreement


def with_preprocessing(*settings):
    """The tiny model, with a favourite class for each anchor: rounding would decide a tie between classes."""
    model = tiny_model()
    state = {**model.state, "head.bias": model.state["head.bias"] - 4 * np.isin(np.arange(14), (6, 12))}
    return replace(model, state=state, card=replace(model.card, preprocessing=Preprocessing(*settings)))


@pytest.mark.parametrize("gamma", ["auto", 0.8, 1.0])
def test_frames_of_any_size_in_full_and_short_batches(gamma):
    model = with_preprocessing("area", gamma)
    frames = [Frame(blotches(*size, seed) // 2) for seed, size in enumerate([(32, 64), (90, 71), (13, 40)])]
    frames += [Frame(blotches(40, 130)[:, ::2, 0]), Frame(blotches(32, 32), mean=0.3)]
    backend = backend_for(model)
    assert (backend.card, backend.canvas, backend.precision) == (model.card, CANVAS, "fp16")
    assert_agrees(backend, model, frames)


@pytest.mark.parametrize(
    ("size", "method"), [((101, 333), "area"), ((64, 64), "area"), ((20, 21), "area"), ((150, 97), "bilinear")]
)
def test_a_cameras_frames_are_resized_in_the_engine(size, method):
    model = with_preprocessing(method)
    noise = np.random.default_rng(0).integers(0, 64, (*size, 3), np.uint8)
    assert_agrees(backend_for(model, frame=size), model, [Frame(blotches(*size) // 2 + noise)])


def test_deep_grey_frames_keep_their_depth():
    pixels = blotches(40, 70)[:, :, 0].astype(np.uint16)  # dark: at 8 bits, 16 levels would be left
    model = with_preprocessing()
    assert_agrees(backend_for(model, grey=True, deep=True), model, [Frame(pixels, 12)])


@pytest.mark.parametrize(
    ("shapes", "frame", "advice"),
    [
        ({}, Frame(np.zeros((32, 64), np.uint16), 12), "has 12 bits.*with --deep"),
        ({"grey": True}, Frame(blotches(32, 64)), "in colour.*without --grey"),
        ({"frame": (50, 50)}, Frame(blotches(32, 64)), "is 32x64.*takes 50x50"),
    ],
)
def test_a_frame_that_the_engine_cannot_take_is_refused(shapes, frame, advice):
    with pytest.raises(InputError, match=advice):
        backend_for(tiny_model(), **shapes).detect([frame], CANVAS, THRESHOLDS)


@pytest.mark.parametrize(
    ("tensor", "row", "status"),
    [
        ("regions", (0, 8, 32, 48, -1, 255), 0),
        ("regions", (0, 0, 32, 48, -1, 255), Status.BAD_INPUT),  # not centred
        ("regions", (8, 16, 16, 32, -1, 255), Status.BAD_INPUT),  # not resized
        ("regions", (0, 0, 32, 64, 128, 255), Status.BAD_INPUT),
        ("regions", (0, 0, 0, 0, 0, 0), Status.BAD_INPUT),
        ("regions", (0, 0, 32, 64, -1, 100), Status.ABOVE_FULL_SCALE),
        ("thresholds", (25, 0.45), Status.BAD_INPUT),
        ("thresholds", (np.nan, 0.45), Status.BAD_INPUT),
    ],
)
def test_wrong_inputs_set_the_status_of_their_own_picture_only(tensor, row, status):
    runner = OnnxRunner(engine_onnx(tiny_model(), Shapes(CANVAS, deep=True), "none"))
    for name, value in zip(INPUTS, (blotches(32, 64), (0, 0, 32, 64, -1, 255), (0.1, 0.45)), strict=True):
        runner.inputs[name][:] = value
    runner.inputs[tensor][1] = row
    outputs = runner.run(2)
    assert (outputs["status"] & ~int(Status.NOT_FINITE)).tolist() == [Status.NEEDS_NMS, Status.NEEDS_NMS | status]
    assert (outputs["count"] > 0).tolist() == [True, not status]
    assert not outputs["boxes"][1, outputs["count"][1] :].any()


def test_an_overflow_is_an_error_and_never_a_good_part():
    model = tiny_model()
    loud = replace(model, state={**model.state, "down.bias": np.full(16, 1e5, np.float32)})
    with np.errstate(over="ignore"), pytest.raises(GrpEdgeError, match=r"not examined.*not finite"):
        backend_for(loud).detect([Frame(blotches(32, 64))], CANVAS, THRESHOLDS)


def test_more_candidates_than_rows_keeps_the_best_and_says_so(monkeypatch):
    frames, every = [Frame(blotches(32, 64))], before_nms(THRESHOLDS)
    (whole,) = backend_for(tiny_model()).detect(frames, CANVAS, every)
    monkeypatch.setattr(tensorrt_onnx, "TOP_K", 5)
    (best,) = backend_for(tiny_model()).detect(frames, CANVAS, every)
    assert (whole.capped, best.capped) == (False, True)
    assert best.scores.tolist() == whole.scores[:5].tolist()


def test_a_card_from_a_later_version_or_a_damaged_one_is_refused():
    text = EngineCard(tiny_model().card, CANVAS, "none", "fp16").to_words().tobytes()
    with pytest.raises(InputError, match=r"m\.engine has engine format 9.*upgrade"):
        EngineCard.from_words(np.frombuffer(text.replace(b'version": 1', b'version": 9'), np.int32), "m.engine")
    with pytest.raises(InputError, match="damaged"):
        EngineCard.from_words(np.zeros(4, np.int32), "m.engine")


@pytest.mark.parametrize("shapes", [{"batch": 0}, {"frame": (0, 5)}, {"frame": (16000, 16000), "batch": 8}])
def test_shapes_past_the_limits_are_refused(shapes):
    with pytest.raises(UsageError):
        Shapes(CANVAS, **shapes)


class PickledPrograms:
    """In place of compiled Programs: the parts themselves."""

    def whole(self):
        return b"whole"

    def part(self, graph, from_pixels):
        return pickle.dumps((graph, from_pixels))


@cache
def steel_variants():
    shapes = Shapes(Canvas(64, 96))
    variants = {
        name: engine_onnx(load_model("steel"), shapes, name, programs=PickledPrograms())
        for name in ("whole", "blocks", "none")
    }
    return shapes, variants


def test_every_variant_is_valid_and_has_the_same_bindings():
    _, variants = steel_variants()
    for network in variants.values():
        onnx.checker.check_model(network)
        assert network.graph.input == variants["none"].graph.input
        assert network.graph.output[:5] == variants["none"].graph.output[:5]
        assert [each.name for each in network.graph.output] == list(OUTPUTS)
    assert {node.domain for node in variants["none"].graph.node} == {""}
    assert [node.op_type for node in variants["whole"].graph.node].count("Conv") == 0


def test_blocks_are_each_resc2net_and_each_pconv_with_its_1x1s():
    pytest.importorskip("torch")
    from grpedge.nn.untrained import untrained_model

    parts = list(split_parts(untrained_model("grp-n").graph))
    assert [part.outputs for part in parts[:4]] == [(f"stages.{index}.leave",) for index in range(4)]
    assert [inputs_of(part) for part in parts[:4]] == [[f"downs.{index}"] for index in range(4)]
    assert [[conv.name.split(".", 2)[2] for conv in part.convs] for part in parts[4:]] == [
        ["pconv.conv", "c3.enter", "c3.bypass"]
    ] * 4
    assert not list(split_parts(tiny_model().graph))


def test_blocks_are_wired_as_the_network_is():
    """Each plugin node is replaced by standard operators for the part that it was given."""
    model, (shapes, variants) = load_model("steel"), steel_variants()
    network, nodes = onnx.load_from_string(variants["blocks"].SerializeToString()), []
    for index, node in enumerate(network.graph.node):
        if node.op_type != PLUGIN_NAME:
            nodes.append(node)
            continue
        part, from_pixels = pickle.loads(next(each.t.raw_data for each in node.attribute if each.name == "program"))
        builder = OnnxBuilder(np.float16)
        if from_pixels:
            assert node.input[1:] == list(INPUTS[1:])
            canvas = tensorrt_onnx._Region(builder, shapes).canvas(model.card.preprocessing)
            builder.cast(canvas, np.float16, name=inputs_of(part)[0])
        builder.layers(part)
        inner = builder.finish().graph
        outer = dict(zip(part.outputs, node.output, strict=True))
        outer |= {name: name for name in INPUTS} if from_pixels else dict(zip(inputs_of(part), node.input, strict=True))
        for each in inner.initializer:
            each.name = f"{index}/{each.name}"
        for each in inner.node:
            each.name = f"{index}/{each.name}"
            for names in (each.input, each.output):
                names[:] = [outer.get(name, f"{index}/{name}") for name in names]
        network.graph.initializer.extend(inner.initializer)
        nodes += inner.node
    del network.graph.node[:]
    network.graph.node.extend(nodes)
    frames, leading = [Frame(blotches(50, 96))], Thresholds(0, 1, 20)
    (found,) = TensorRtBackend(OnnxRunner(network), "blocks").detect(frames, shapes.canvas, leading)
    (expected,) = float32_backend(model).detect(frames, shapes.canvas, leading)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=0.05)
