"""The TensorRT plugin: through a harness on the stand-in driver, under sanitizers, and in TensorRT's lean runtime."""

import sys
from importlib.util import find_spec

import cv2
import numpy as np
import pytest
from acceptance import plugin
from acceptance.plugin import HWC8, LINEAR

from grpedge.backends.cuda_build import build_part, choose_target
from grpedge.detections import Thresholds
from grpedge.errors import UsageError
from grpedge.frames import Frame
from grpedge.graph.nodes import Add, Conv, ConvWeights, Graph, Input
from grpedge.preprocess import to_canvas
from tests.csrc.native import built, need_tensorrt_headers, package_parts, run, standin
from tests.csrc.programs import CANVAS, assert_agrees, blotches, tiny_model, tiny_program

FLOAT, HALF, INT32 = 0, 1, 3


@pytest.fixture(autouse=True)
def _headers():
    need_tensorrt_headers()


def enqueue(program, inputs, rows=300):
    return plugin.enqueue(
        standin().run, built("plugin_harness"), built("runtime/libgrpedge_plugin.so"), program, inputs, rows
    )


def part_file(folder, graph, **options):
    with standin().learning():
        (folder / "part.grpx").write_bytes(build_part(graph, choose_target("sm_87"), CANVAS, 2, **options))
    return folder / "part.grpx"


def silu(values):
    return values / (1 + np.exp(-values))


def test_the_whole_network_gives_each_picture_its_own_region_and_thresholds():
    frames = [Frame(blotches(50, 90, 1)), Frame(blotches(32, 40, 2))]
    thresholds = [Thresholds(0.15, 0.6), Thresholds(0.3, 0.3)]
    pixels = np.full((2, 50, 90, 3), np.nan, np.float16)
    pixels[0], pixels[1, 9:41, 21:61] = frames[0].pixels, frames[1].pixels
    regions = np.array([(0, 0, 50, 90, -1, 255), (9, 21, 32, 40, -1, 255)], np.float32)
    result = enqueue(
        tiny_program(), [pixels, regions, np.array([(t.conf, t.iou) for t in thresholds], np.float32)], 256
    )

    assert result.shapes == [(-1, 256, 4), (-1, 256), (-1, 256), (-1,), (-1,)]
    assert result.formats == [[(FLOAT, LINEAR), (HALF, LINEAR)]] + [[(FLOAT, LINEAR)]] * 4 + [[(INT32, LINEAR)]] * 3
    boxes, scores, _, counts, _ = result.outputs
    assert not boxes[1, counts[1] :].any() and not scores[1, counts[1] :].any()
    assert scores[0, counts[0] - 1] < 0.3 < scores[1, counts[1] - 1]
    boxes[1] -= (21, 9, 21, 9)
    for index, frame in enumerate(frames):
        assert_agrees(result.detections(index, frame, tiny_model().card.class_names), frame, thresholds[index])


def test_a_deep_grey_tile_is_examined_beside_a_region_that_is_out_of_range():
    frame = Frame(blotches(32, 64, 3)[:, :, 0].astype(np.uint16) * 16, 12, mean=0.3)
    pixels = np.stack([frame.pixels] * 2)[..., None].astype(np.float32)
    regions = np.array([(1, 0, 32, 64, -1, 4095), (0, 0, 32, 64, 0.3, 4095)], np.float32)
    result = enqueue(tiny_program(), [pixels, regions, np.array([(0.25, 0.45)] * 2, np.float32)])
    assert (result.outputs[3][0], result.outputs[4][0]) == (0, 4)
    assert_agrees(result.detections(1, frame, tiny_model().card.class_names), frame)


def test_a_part_with_two_inputs_and_two_outputs(tmp_path):
    random = np.random.default_rng(0)
    weights = ConvWeights(
        random.normal(0, 0.3, (16, 24, 1, 1)).astype(np.float32), random.normal(size=16).astype(np.float32)
    )
    nodes = Input("x", (), 24, 8), Input("skip", (), 16, 8), Conv("mix", ("x",), 16, 1, 1, 0, True)
    graph = Graph(
        (*nodes, Add("sum", ("mix", "skip")), Conv("next", ("x",), 16, 1, 1, 0, False)),
        ("sum", "next"),
        {"mix": weights, "next": weights},
    )
    x, skip = (random.normal(size=(1, 4, 8, channels)).astype(np.float16) for channels in (24, 16))
    result = enqueue(part_file(tmp_path, graph), [x, skip])
    assert result.shapes == [(-1, 16, 4, 8)] * 2 and result.formats == [[(HALF, HWC8)]] * 4
    linear = x @ weights.weight[:, :, 0, 0].T + weights.bias
    np.testing.assert_allclose(result.outputs, [silu(linear) + skip, linear], atol=0.01)


def test_a_part_from_pixels_to_the_stem(tmp_path):
    model, frame = tiny_model(), Frame(blotches(32, 64, 4))
    stem = model.graph.weights["stem"]
    path = part_file(tmp_path, Graph(model.nodes[:2], ("stem",), {"stem": stem}), card=model.card)
    (found,) = enqueue(path, plugin.engine_inputs(frame, Thresholds())).outputs
    rgb = cv2.copyMakeBorder(to_canvas(frame, CANVAS, model.card.preprocessing), *[2] * 4, cv2.BORDER_CONSTANT)[
        ..., ::-1
    ]
    windows = np.lib.stride_tricks.sliding_window_view(rgb, (6, 6), (0, 1))[::2, ::2]
    np.testing.assert_allclose(
        found[0], silu(np.einsum("hwcij,ocij->hwo", windows, stem.weight) + stem.bias), atol=0.02
    )


def test_an_output_that_tensorrt_would_pad_is_refused():
    with pytest.raises(UsageError, match="multiple of 8 channels"):
        build_part(tiny_model().graph, choose_target("sm_87"), CANVAS)


@pytest.mark.parametrize(
    ("batch", "channels", "rows", "words"),
    [(3, 3, 300, "exported with --batch 2"), (1, 2, 300, r"\(pixels\) .* wrong shape"), (1, 3, 5000, "max_detections")],
)
def test_what_does_not_fit_is_refused_through_tensorrts_logger(batch, channels, rows, words):
    inputs = [np.zeros((batch, 8, 8, channels), np.float16), np.zeros((batch, 6), "f4"), np.zeros((batch, 2), "f4")]
    with pytest.raises(AssertionError, match=f"logged: GrpEdgeProgram: .*{words}"):
        enqueue(tiny_program(), inputs, rows)


LEAN_RUNTIME = """
import os, sys
import numpy as np
import tensorrt_lean_bindings as trt

logger = trt.Logger(trt.Logger.ERROR)
registry = trt.get_plugin_registry()
assert registry.load_library(sys.argv[1])
creator = registry.get_creator("GrpEdgeProgram", "1", "")
print(*[field.name for field in creator.field_names])
for content in (np.fromfile(sys.argv[2], np.int8), np.fromfile(sys.argv[2], np.int8)[:-1]):
    fields = trt.PluginFieldCollection([trt.PluginField("program", content, trt.PluginFieldType.INT8)])
    made = creator.create_plugin("layer", fields, trt.TensorRTPhase.BUILD)
    print(made and made.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name, flush=True)
os._exit(0)  # Without a GPU, TensorRT crashes as it shuts down.
"""


def test_the_lean_runtime_loads_the_plugin_that_pip_builds():
    if not find_spec("tensorrt_lean_bindings"):
        pytest.skip("needs TensorRT's lean runtime")
    result = run(sys.executable, "-c", LEAN_RUNTIME, package_parts() / "libgrpedge_plugin.so", tiny_program())
    assert result.stdout.decode().splitlines() == ["program max_detections", "GrpEdgeProgram", "None"]
    assert b"cut short" in result.stderr
