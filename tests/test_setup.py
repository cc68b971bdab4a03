"""setup.py without a compiler. tests/csrc builds and runs what it makes with one."""

import os
import shutil
import sys
import zipfile

from tests.csrc.native import ROOT, run


def test_a_wheel_builds_without_a_compiler_and_carries_the_kernels_sources(tmp_path):
    for name in ("grpedge", "csrc"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so", "*.grp", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    run(sys.executable, "-c", build, cwd=tmp_path, env=os.environ | dict.fromkeys(("CC", "CXX"), "no-such-compiler"))
    names = zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))).namelist()
    assert {"grpedge/backends/cpu.py", "grpedge/csrc/kernels/nms.cu", "grpedge/csrc/kernels/records.h"} <= set(names)
    assert not [name for name in names if name.endswith(".so")]
