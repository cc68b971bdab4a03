"""The C++ runtime and the plugin's `enqueue`: built from the checkout, checked against the float32 model, and timed."""

import json
import os
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import grpedge
from acceptance import plugin
from acceptance.results import Result, Setup
from grpedge.agreement import HALF, before_nms, compare
from grpedge.backends.cuda import LoadedProgram
from grpedge.backends.cuda_build import PLUGIN_FILE, build_program, choose_target
from grpedge.backends.cuda_self_test import float32_backend
from grpedge.bench.timing import interleave
from grpedge.detections import Detections, Thresholds
from grpedge.devices import find_gpus
from grpedge.frames import Frame
from grpedge.graph.model import load_model

CHECKOUT = Path(__file__).resolve().parents[2]
_TENSORRT = Path(os.environ.get("TENSORRT_ROOT", CHECKOUT / ".cache" / "tensorrt"))
_CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


@dataclass(frozen=True)
class Built:
    """`package` holds the extension. Without TensorRT's headers there is no plugin, and `harness` is None."""

    package: Path
    bench: Path
    plugin: Path
    harness: Path | None


def execute(*command: object) -> subprocess.CompletedProcess[bytes]:
    result = subprocess.run([str(word) for word in command], cwd=CHECKOUT, capture_output=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed: {(result.stdout + result.stderr).decode(errors='replace')[-2000:]}")
    return result


def build_extension(package: Path) -> None:
    """Not through setup.py, which needs a recent setuptools, and carries on in silence if the compiler fails."""
    package.mkdir(parents=True, exist_ok=True)
    folders = "csrc", "csrc/include", import_module("pybind11").get_include(), sysconfig.get_path("include")
    options = "-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", *(f"-I{each}" for each in folders)
    execute("c++", *options, "csrc/runtime.cpp", "csrc/python/module.cpp", "-o", package / "_runtime.so", "-ldl")


def build(folder: Path) -> Built:
    with ThreadPoolExecutor() as pool:
        extension = pool.submit(build_extension, folder / "grpedge")
        execute("cmake", "-S", "csrc", "-B", folder, f"-DTENSORRT_ROOT={_TENSORRT}")
        execute("cmake", "--build", folder, "--parallel")
        harness = folder / "plugin_harness" if (folder / PLUGIN_FILE).exists() else None
        if harness:
            headers = "-isystem", _TENSORRT / "include", "-isystem", _CUDA / "include"
            # A container may keep the driver where only the loader looks.
            folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
            libraries = *(f"-L{each}" for each in folders), "-l:libcuda.so.1", "-ldl"
            execute("c++", "-std=c++17", *headers, "tests/csrc/plugin_harness.cpp", "-o", harness, *libraries)
        extension.result()
    return Built(folder / "grpedge", folder / "grpedge-bench", folder / PLUGIN_FILE, harness)


def _other_memory(frame: Frame) -> Iterator[tuple[str, Frame]]:
    """The runtime relies on what the driver says about an address, and the stand-in can only follow the docs there."""
    torch = import_module("torch")
    pixels = torch.from_numpy(frame.pixels)
    yield "a frame in pinned memory", Frame(pixels.pin_memory().numpy())
    if torch.cuda.mem_get_info()[0] > 8 << 30:
        tail = torch.empty(5 << 30, dtype=torch.uint8, device="cuda")[-pixels.numel() :]
        yield "a frame at the end of 5 GiB on the GPU", Frame.of(tail.view(pixels.shape).copy_(pixels))


def run(setup: Setup) -> Iterator[Result]:
    """It needs a driver, which may be the tests' stand-in. The kernels take the times of any earlier tuning."""
    if not find_gpus():
        yield Result("the C++ runtime and the plugin", None, "they need an NVIDIA driver")
        return
    model, canvas, thresholds, first = load_model(setup.model_path), setup.canvas, Thresholds(), setup.frames[0]
    reference, path = float32_backend(model), setup.folder / "model.grpx"
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build, setup.folder / "build")
        path.write_bytes(build_program(model, choose_target(), canvas, tune=False))
        built = building.result()
    grpedge.__path__.insert(0, str(built.package))

    def agreement(name: str, found: Sequence[Detections], frames: Sequence[Frame], asked: Thresholds) -> Result:
        expected = reference.detect(frames, canvas, before_nms(asked))
        pairs = [compare(ours, theirs, asked, HALF, canvas) for ours, theirs in zip(found, expected, strict=True)]
        detail = "; ".join([difference for pair in pairs for difference in pair.differences][:3])
        return Result(name, not detail, detail, {"boxes": sum(pair.matched for pair in pairs)})

    program = LoadedProgram(path.read_bytes(), path.name, 0)
    yield Result("the stored self-test", True)
    frames = [first, Frame(first.pixels[3:, :-9]), Frame(first.pixels[:, :, 1])]
    yield agreement("overlapped frames of three kinds", program.detect(frames, thresholds), frames, thresholds)
    crowded = Thresholds(0.001, 0.6)
    yield agreement("NMS with nearly every anchor", program.detect([first], crowded), [first], crowded)

    timed = {"host_frame": first}
    if setup.on_gpu:
        timed["device_frame"] = Frame.of(import_module("torch").from_numpy(first.pixels).cuda())
        for name, frame in (("a torch tensor on the GPU", timed["device_frame"]), *_other_memory(first)):
            yield agreement(name, program.detect([frame], thresholds), [first], thresholds)
    repeats = program.detect([first] * (500 if setup.on_gpu else 2), thresholds)
    yield Result("repeated runs give the same boxes", all(each.to_json() == repeats[0].to_json() for each in repeats))
    calls = {name: partial(program.detect, [frame], thresholds) for name, frame in timed.items()}
    times = interleave(calls, 1.0 if setup.on_gpu else 0, rounds=4 if setup.on_gpu else 1)
    yield Result("a frame to boxes, from Python", True, figures={f"{k}_ms": each.p50_ms for k, each in times.items()})

    cameras = [("--frames", 2000), ("--size", "2048x2448", "--frames", 20, "--rate", 5)]
    for options in cameras if setup.on_gpu else [("--frames", 1)]:
        report = json.loads(execute(built.bench, path, *options).stdout)
        figures = {name: report[name] for name in ("p50_ms", "p99_ms", "frames_per_s")}
        yield Result(f"grpedge-bench {' '.join(map(str, options))}", True, figures=figures)

    name = "the plugin's enqueue, captured, after a serialization round trip"
    if built.harness is None:
        yield Result(name, None, "it needs TensorRT's headers: run tests/csrc/fetch_tensorrt_headers.py first")
        return
    result = plugin.enqueue(execute, built.harness, built.plugin, path, plugin.engine_inputs(first, thresholds))
    yield agreement(name, [result.detections(0, first, model.card.class_names)], [first], thresholds)
