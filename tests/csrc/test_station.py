"""The installed library and the station kit, as an integrator builds them, and a trained model on a real picture."""

import numpy as np
import pytest
from acceptance import plugin

from grpedge.backends.cuda_build import build_program, choose_target
from grpedge.detections import Detections, Thresholds
from grpedge.frames import Frame
from grpedge.geometry import Canvas
from grpedge.graph.model import load_model
from grpedge.pictures import read_picture
from tests.csrc.native import CUDA, ROOT, building, built, need, need_tensorrt_headers, run, standin
from tests.csrc.programs import assert_agrees, blotches, reference_for, tiny_model, tiny_program

CROP = Canvas(64, 64)


def build_station(runtime_build, folder, *options):
    run("cmake", "--install", runtime_build, "--prefix", folder / "prefix")
    package = next((folder / "prefix").glob("lib*/cmake/grpedge"))
    run("cmake", "-S", ROOT / "export/cpp-station", "-B", folder / "station", f"-Dgrpedge_DIR={package}", *options)
    run("cmake", "--build", folder / "station")
    return folder / "station" / "station"


def read_verdict(line, frame, class_names):
    _, verdict, *defects = line.split("\t")
    assert verdict == ("fail" if defects else "pass")
    fields = [defect.rsplit(" ", 5) for defect in defects]
    numbers = np.array([each[1:] for each in fields], np.float32).reshape(-1, 5)
    class_ids = np.array([class_names.index(each[0]) for each in fields], np.int64)
    return Detections(numbers[:, 1:], numbers[:, 0], class_ids, class_names, frame.width, frame.height)


@pytest.mark.slow
def test_the_station_built_for_a_jetson_runs_under_emulation():
    compiler = "aarch64-linux-gnu-g++"
    need("cmake", compiler, "qemu-aarch64-static")
    program, frames = tiny_program(), [Frame(blotches(45, 70, seed)) for seed in (1, 2)]
    with building("aarch64") as folder:
        cross = f"-DCMAKE_TOOLCHAIN_FILE={ROOT / 'export/jetson/aarch64.cmake'}", "-DCMAKE_BUILD_TYPE=None"
        run("cmake", "-S", ROOT / "csrc", "-B", folder / "runtime", *cross)
        run("cmake", "--build", folder / "runtime")
        station = build_station(folder / "runtime", folder, *cross)
        driver = ROOT / "tests/csrc/standin/libcuda.cpp", "-isystem", CUDA / "include", "-o", folder / "libcuda.so.1"
        run(compiler, "-std=c++17", "-shared", "-fPIC", *driver)
        command = "qemu-aarch64-static", "-L", "/usr/aarch64-linux-gnu", station, program, 70, 45, "BGR8"
        stream = b"".join(frame.pixels.tobytes() for frame in frames) + b"half a frame"
        result = standin().run(*command, input=stream, settings={"LD_LIBRARY_PATH": str(folder)}, check=False)
    *verdicts, last = result.stdout.decode().splitlines()
    assert (result.returncode, result.stderr, last) == (1, b"", "2\terror\tthe frame is cut short")
    for line, frame in zip(verdicts, frames, strict=True):
        assert_agrees(read_verdict(line, frame, tiny_model().card.class_names), frame)


def crop_with_a_defect(model, pictures):
    """The interpreter's time grows with the canvas, so this is the small square in which the model is surest."""
    corners = range(0, 200 - CROP.height, 32)
    whole = [read_picture(path).pixels for path in pictures]
    crops = [Frame(each[y : y + CROP.height, x : x + CROP.width]) for each in whole for y in corners for x in corners]
    found = reference_for(model).detect(crops, CROP, Thresholds())
    return crops[int(np.argmax([each.scores.max(initial=0) for each in found]))]


@pytest.mark.slow
def test_the_station_and_the_plugin_find_a_real_defect_in_steel(shared, tmp_path):
    need_tensorrt_headers()
    model, program = load_model("steel"), tmp_path / "steel.grpx"
    frame = crop_with_a_defect(model, sorted((shared / "data/neu-det/val/images").glob("inclusion_*.jpg"))[:3])
    with standin().learning():
        program.write_bytes(build_program(model, choose_target("sm_87"), CROP, grey=frame.grey))

    library = built("runtime/libgrpedge_plugin.so")
    built("grpedge-bench")
    with building("station") as folder:
        station = build_station(library.parent, folder, "-DCMAKE_CXX_FLAGS=-fsanitize=address,undefined")
        size = frame.width, frame.height, "Mono8" if frame.grey else "BGR8"
        (line,) = standin().run(station, program, *size, input=frame.pixels.tobytes()).stdout.decode().splitlines()
    assert_agrees(read_verdict(line, frame, model.card.class_names), frame, model=model, canvas=CROP)

    result = plugin.enqueue(
        standin().run, built("plugin_harness"), library, program, plugin.engine_inputs(frame, Thresholds())
    )
    assert_agrees(result.detections(0, frame, model.card.class_names), frame, model=model, canvas=CROP)
