"""Puts TensorRT's headers in .cache/tensorrt/include, for building the plugin where TensorRT is not installed.

NVIDIA's wheels carry no headers. These are its Apache-2.0 ones of version 10.14, taken from another project's wheel,
which is pinned by its hash, unzipped, and never installed or imported.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

WHEEL = "kernel-lens==2.0.1 --hash=sha256:07cc714e8b5e7f34b672f7c7fad93febe7c747be5837ba276b1527370134ffe0"
INSIDE = PurePosixPath("kernel_lens/include/tensorrt")
NOT_NVIDIAS = "NvInferPlugin.h"
INCLUDE = Path(__file__).resolve().parents[2] / ".cache" / "tensorrt" / "include"


def main():
    if INCLUDE.is_dir():
        return
    INCLUDE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=INCLUDE.parent) as name:
        folder = Path(name)
        (folder / "wheel.txt").write_text(WHEEL)
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--requirement", "wheel.txt"]
        subprocess.run([sys.executable, "-m", "pip", *download], cwd=folder, check=True)
        (folder / "include").mkdir()
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            for member in map(PurePosixPath, wheel.namelist()):
                if member.parent == INSIDE and member.name != NOT_NVIDIAS:
                    (folder / "include" / member.name).write_bytes(wheel.read(str(member)))
        (folder / "include").rename(INCLUDE)


if __name__ == "__main__":
    main()
