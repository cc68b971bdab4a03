"""Builds the C++ parts for the tests, once, and starts the stand-in GPU that they run on."""

import ctypes
import faulthandler
import fcntl
import hashlib
import importlib
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, cached_property, wraps
from pathlib import Path
from unittest import mock

import pytest

import grpedge

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / ".cache" / "native"
TENSORRT = Path(os.environ.get("TENSORRT_ROOT", ROOT / ".cache" / "tensorrt"))
CUDA = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
TIMEOUT_S = 1200


def run(*command, check=True, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, timeout=TIMEOUT_S, **options)
    assert not (check and result.returncode), (result.stdout + result.stderr).decode(errors="replace")[-6000:]
    return result


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {' and '.join(missing)}")


def need_tensorrt_headers():
    if not (TENSORRT / "include" / "NvInferRuntime.h").is_file():
        pytest.skip("needs TensorRT's headers: run tests/csrc/fetch_tensorrt_headers.py")


@contextmanager
def building(name):
    """A build folder that no other test process is using."""
    folder = BUILD / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@cache
def built(target):
    """A target of tests/csrc/CMakeLists.txt. The runtime and the plugin have ASan and UBSan there."""
    need("cmake", "ninja", "c++")
    if not (CUDA / "include" / "cuda.h").is_file():
        pytest.skip("needs CUDA's headers")
    with building("tests") as folder:
        run("cmake", "-S", ROOT / "tests" / "csrc", "-B", folder, "-G", "Ninja", f"-DTENSORRT_ROOT={TENSORRT}")
        run("ninja", "-j1", "-C", folder, target)
    return folder / target


@cache
def package_parts():
    """The folder of the extension and the plugin as setup.py builds them, without optimization."""
    need("c++")
    with building("setup") as folder:
        environment = os.environ | {"CFLAGS": "-O0", "CXXFLAGS": "-O0", "TENSORRT_ROOT": str(TENSORRT)}
        command = "build_ext", "--build-lib", folder, "--build-temp", folder / "objects"
        result = run(sys.executable, "setup.py", *command, cwd=ROOT, env=environment)
    assert b"failed" not in result.stderr, result.stderr.decode()
    return folder / "grpedge"


class StandIn:
    """An sm_87 GPU for child processes that have `environment`. It runs the Programs compiled within `learning()`."""

    def __init__(self):
        self.driver = built("driver/libcuda.so.1")
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        command = [sys.executable, "-m", "tests.csrc.standin.server", self.folder, built("libhost_kernels.so")]
        self._server = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
        assert self._server.stdout.readline() == b"ready\n"
        self.environment = {"STANDIN_SERVER": str(self.folder / "socket"), "LD_LIBRARY_PATH": str(self.driver.parent)}

    def run(self, *command, settings=None, **options):
        return run(*command, env=os.environ | self.environment | (settings or {}), **options)

    def learning(self):
        return learning(self.folder)

    @cached_property
    def python(self):
        """A Python process that has this driver and the extension. It is apart, so that torch never sees the driver."""
        arguments = str(self.driver), self.environment, str(package_parts())
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _attach, arguments)


@cache
def standin():
    pytest.importorskip("triton")
    return StandIn()


@contextmanager
def learning(folder=None):
    """Tell the stand-in's server which Triton kernel lies behind each cubin that is compiled meanwhile."""
    folder = folder or Path(os.environ["STANDIN_SERVER"]).parent
    from grpedge.compiler import build, tune

    def compile_and_record(*arguments, **options):
        cubins = original(*arguments, **options)
        for kernel, cubin in cubins.items():
            (folder / f"{hashlib.sha256(cubin.binary).hexdigest()}.pickle").write_bytes(pickle.dumps((kernel, cubin)))
        return cubins

    original = build.compile_kernels
    with mock.patch.object(build, "compile_kernels", compile_and_record):  # noqa: SIM117
        with mock.patch.object(tune, "compile_kernels", compile_and_record):
            yield


def on_standin(test):
    """Run a test's body in `StandIn.python`. Its arguments must pickle."""

    @wraps(test)
    def in_child(**arguments):
        try:
            return standin().python.submit(_call, test.__module__, test.__name__, arguments).result(TIMEOUT_S)
        except BrokenExecutor:
            del standin().python  # The next test gets a new one.
            raise

    return in_child


def _attach(driver, environment, parts):
    faulthandler.enable()
    os.environ.update(environment)
    ctypes.CDLL(driver)
    grpedge.__path__.insert(0, parts)


def _call(module, name, arguments):
    return getattr(importlib.import_module(module), name).__wrapped__(**arguments)
