"""What this machine can run, and the command that fixes what it cannot."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from grpedge import __version__
from grpedge.cache import cache_folder, keep, recall
from grpedge.devices import OLDEST_CAPABILITY, Gpu, find_gpus
from grpedge.errors import install_line

_OPENCV_WHEELS = ("opencv-python", "opencv-contrib-python", "opencv-python-headless", "opencv-contrib-python-headless")
_JETSON_RELEASE = Path("/etc/nv_tegra_release")


@dataclass(frozen=True)
class Finding:
    """`broken` is for what is installed and does not work, and `absent` for what is merely not there."""

    subject: str
    state: Literal["ok", "absent", "broken"]
    detail: str
    fix: str = ""


def diagnose() -> Iterator[Finding]:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    yield Finding("grpedge", "ok", f"{__version__}, {system}. It needs no network, and sends nothing")
    yield _opencv()
    if _import_error("cv2"):
        return
    yield _cache()
    yield _cpu()
    gpu = next(iter(find_gpus()), None)
    if gpu:
        yield Finding("GPU", "ok", f"{gpu.name}, sm_{gpu.capability}")
    else:
        yield Finding("GPU", "absent", "no NVIDIA driver, or it shows no GPU", "if one is fitted, install its driver")
    yield _torch(gpu)
    yield _triton(gpu)
    yield _cuda(gpu)
    yield _tensorrt(gpu)


def _version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def _import_error(module: str) -> str | None:
    try:
        import_module(module)
    except (ImportError, OSError) as error:
        return str(error)
    return None


def _opencv() -> Finding:
    wheels = [name for name in _OPENCV_WHEELS if _version(name)]
    if error := _import_error("cv2"):
        if "numpy" in error.lower():
            return Finding("OpenCV", "broken", f"it was built for NumPy 1: {error}", 'pip install "numpy<2"')
        remove = f"pip uninstall -y {' '.join(wheels)} && " if wheels else ""
        return Finding("OpenCV", "broken", error, f"{remove}pip install opencv-python-headless")
    version = import_module("cv2").__version__
    if len(wheels) > 1:
        fix = f"pip uninstall -y {' '.join(wheels)} && pip install {wheels[0]}"
        return Finding("OpenCV", "broken", f"{' and '.join(wheels)} overwrite each other's files", fix)
    if wheels and _JETSON_RELEASE.exists():
        detail = f"{version} from {wheels[0]}, which hides JetPack's build and its GStreamer"
        return Finding("OpenCV", "ok", detail, f'for JetPack\'s: pip uninstall -y {wheels[0]} && pip install "numpy<2"')
    return Finding("OpenCV", "ok", f"{version} from {wheels[0] if wheels else 'the system'}")


def _cache() -> Finding:
    folder = cache_folder()
    probe = os.urandom(8)
    keep("doctor", "probe", probe)
    if recall("doctor", "probe") == probe:
        return Finding("cache", "ok", str(folder))
    detail = f"{folder} cannot be written. Everything works, but each start compiles again"
    return Finding("cache", "absent", detail, "export GRPEDGE_CACHE=/a/writable/folder")


def _cpu() -> Finding:
    from grpedge.data.synthetic import render_bearing
    from grpedge.detector import Detector

    if find_spec("openvino") is None:
        return Finding("cpu back end", "absent", "OpenVINO is not installed", "pip install openvino")
    try:
        detector = Detector("bearing-demo", "cpu")
        if not len(detector(render_bearing(0, defects=3).pixels)):
            raise RuntimeError("it finds none of the defects in a rendered picture")
    except Exception as error:  # whatever it is, saying so is this command's job
        return Finding("cpu back end", "broken", str(error), "pip install --force-reinstall openvino")
    return Finding("cpu back end", "ok", f"OpenVINO {_version('openvino')} on {detector.backend.hardware}")


def _torch(gpu: Gpu | None) -> Finding:
    subject = "torch back end, train, compress, import"
    if find_spec("torch") is None:
        return Finding(subject, "absent", "torch is not installed", install_line("train"))
    if error := _import_error("torch"):
        return Finding(subject, "broken", error, "pip install --force-reinstall torch")
    torch = import_module("torch")
    if gpu and not torch.cuda.is_available():
        fix = "install the torch build for this driver's CUDA version (on a Jetson, NVIDIA's build for its JetPack)"
        return Finding(subject, "broken", f"torch {torch.__version__} does not see the GPU", fix)
    return Finding(subject, "ok", f"torch {torch.__version__} on the {'GPU' if gpu else 'CPU'}")


def _triton(gpu: Gpu | None) -> Finding:
    subject = "triton back end, plan, Program export"
    if platform.system() != "Linux":
        return Finding(subject, "absent", "Triton runs on Linux only")
    if find_spec("triton") is None or find_spec("torch") is None:
        return Finding(subject, "absent", "it needs Triton and torch", install_line("gpu"))
    if gpu and gpu.capability < OLDEST_CAPABILITY:
        return Finding(subject, "absent", f"sm_{gpu.capability} is too old for it: use the tensorrt back end")
    where = "on the GPU" if gpu else "in its interpreter, which is slow. Compiling for a named GPU works"
    return Finding(subject, "ok", f"Triton {_version('triton')} {where}")


def _cuda(gpu: Gpu | None) -> Finding:
    from grpedge.backends.cuda import gpu_problem

    if problem := gpu_problem():
        unbuilt = gpu and find_spec("grpedge._runtime") is None
        compiler = "" if shutil.which("c++") else "sudo apt install g++ python3-dev && "
        fix = f"{compiler}pip install --force-reinstall --no-deps ." if unbuilt else ""
        return Finding("cuda back end", "absent", problem, fix)
    return Finding("cuda back end", "ok", "the C++ runtime is built")


def _tensorrt(gpu: Gpu | None) -> Finding:
    subject = "tensorrt back end"
    if gpu is None:
        return Finding(subject, "absent", "it needs a GPU. `export --format tensorrt` still writes the ONNX for one")
    if find_spec("tensorrt") is None:
        jetson = "sudo apt install python3-libnvinfer, and make the environment with --system-site-packages"
        fix = jetson if _JETSON_RELEASE.exists() else install_line("tensorrt")
        return Finding(subject, "absent", "TensorRT is not installed", fix)
    if error := _import_error("tensorrt"):
        return Finding(subject, "broken", error, "pip install --force-reinstall tensorrt")
    return Finding(subject, "ok", f"TensorRT {import_module('tensorrt').__version__}")
