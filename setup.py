"""Lists the base dependencies, and builds the optional C++ parts.

Without a compiler, or off Linux and Windows, the package is whole but for those parts.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

PLUGIN = "libgrpedge_plugin"
CSRC = Path("csrc")
DEPENDENCIES = [
    "jinja2>=3.1",
    "matplotlib>=3.7",
    "numpy>=1.24",
    "onnx>=1.16",
    "openvino>=2025.4",
    "pillow>=10.3",
    "pycocotools>=2.0.8",
    "pyyaml>=6",
    "rich>=13",
    "safetensors>=0.4",
    "tomlkit>=0.12",
    "typer>=0.19",
]
OWN_OPENCV = """
import cv2, importlib.metadata, numpy
assert tuple(map(int, cv2.__version__.split(".")[:2])) >= (4, 6)
assert not any(importlib.metadata.distributions(name="opencv-python-headless"))
print(numpy.__version__)
"""


def opencv():
    """Every OpenCV wheel installs as `cv2`, so ours would overwrite a desktop build and hide JetPack's.

    `-E` looks past pip's build isolation, at the environment that is being installed into.
    """
    probe = subprocess.run([sys.executable, "-E", "-c", OWN_OPENCV], capture_output=True, text=True)
    if probe.returncode:
        return ["opencv-python-headless>=4.8"]
    return ["numpy<2"] if probe.stdout.startswith("1.") else []  # a build for NumPy 1 does not load under 2


def folder_with(header, variable, usual):
    folders = [Path(os.environ[variable], "include")] if variable in os.environ else []
    return next((str(folder) for folder in [*folders, Path(usual)] if (folder / header).is_file()), None)


def extensions():
    if sys.platform not in ("linux", "win32"):
        return
    linux = sys.platform == "linux"
    shared = {
        "include_dirs": ["csrc", "csrc/include"],
        "define_macros": [("grpedge_EXPORTS", None)],
        "depends": sorted(path.as_posix() for path in CSRC.glob("*/**/*.*")),
        "libraries": ["dl"] if linux else [],
        "optional": True,
    }
    yield Pybind11Extension("grpedge._runtime", ["csrc/runtime.cpp", "csrc/python/module.cpp"], cxx_std=17, **shared)

    multiarch = sysconfig.get_config_var("MULTIARCH")
    tensorrt = folder_with("NvInferRuntime.h", "TENSORRT_ROOT", f"/usr/include/{multiarch}")
    cuda = folder_with("cuda_runtime_api.h", "CUDA_HOME", "/usr/local/cuda/include")
    if linux and tensorrt and cuda:
        yield Extension(
            f"grpedge.{PLUGIN}",
            ["csrc/runtime.cpp", "csrc/plugin/plugin.cpp"],
            extra_compile_args=["-std=c++17", "-fvisibility=hidden", "-g0", "-isystem", tensorrt, "-isystem", cuda],
            extra_link_args=["-Wl,--version-script=csrc/plugin/exports.map"],
            **shared,
        )


class BuildExtensions(build_ext):
    def get_ext_filename(self, fullname):
        """TensorRT loads the plugin, not Python, so its name carries no Python version."""
        if fullname.endswith(PLUGIN):
            return f"{Path(*fullname.split('.'))}.so"
        return super().get_ext_filename(fullname)


class BuildPackage(build_py):
    def run(self):
        """The CUDA kernels ship as source: an export compiles them for the station's GPU."""
        super().run()
        if not self.editable_mode:
            self.copy_tree(str(CSRC / "kernels"), str(Path(self.build_lib, "grpedge", "csrc", "kernels")))


setup(
    install_requires=[*DEPENDENCIES, *opencv()],
    ext_modules=list(extensions()),
    cmdclass={"build_ext": BuildExtensions, "build_py": BuildPackage},
)
