from functools import cache

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from grpedge.backends.cpu_runtime import forbid_telemetry
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph import onnx_stages
from grpedge.graph.onnx_form import OnnxBuilder
from grpedge.preprocess import Preprocessing, to_canvas

forbid_telemetry()
onnxruntime = pytest.importorskip("onnxruntime")
CANVAS = Canvas(64, 96)
SIDES = st.integers(1, 400)


@cache
def preprocessing(settings, trim):
    builder = OnnxBuilder()
    frames = builder.input("frames", np.uint8, "nhwc")
    canvas = onnx_stages.preprocess(builder, frames, onnx_stages.place(builder, frames, CANVAS, trim), settings)
    builder.output("canvas", canvas, np.float32, ["n", "rows", "columns", 3])
    return onnxruntime.InferenceSession(builder.finish().SerializeToString())


@given(SIDES, SIDES, st.sampled_from([1, 3]), st.sampled_from(["area", "bilinear"]), st.booleans())
@example(5, 192, 1, "area", True)  # 2.5 rows, which round to 2
@example(7, 192, 1, "area", True)  # 3.5 rows, which round to 4
def test_the_canvas_is_the_hosts_within_one_level(height, width, channels, method, trim):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)
    settings, canvas = Preprocessing(method, 1.0), CANVAS.trimmed_to(height, width) if trim else CANVAS
    expected = np.atleast_3d(to_canvas(Frame.of(pixels), canvas, settings))
    (found,) = preprocessing(settings, trim).run(None, {"frames": pixels[None]})[0]
    assert found.shape == (canvas.height, canvas.width, 3)
    assert np.abs(found - expected).max() < 1.01 / 255


@pytest.mark.parametrize("gamma", ["auto", 0.7])
def test_each_frame_of_a_batch_gets_its_own_gamma_and_the_padding_gets_none(gamma):
    random, settings = np.random.default_rng(0), Preprocessing(gamma=gamma)
    frames = np.stack(
        [random.integers(low, high, (40, 96, 3), np.uint8) for low, high in ((0, 1), (0, 90), (200, 256))]
    )
    (found,) = preprocessing(settings, False).run(None, {"frames": frames})
    np.testing.assert_allclose(found, [to_canvas(Frame(each), CANVAS, settings) for each in frames], atol=1e-4)
