"""Compiles the CUDA C++ kernels of csrc/kernels with what pip installs: NVRTC to PTX, then the Program's own ptxas."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpedge import cache
from grpedge.compiler.toolkit import Ptxas
from grpedge.errors import GrpEdgeError, UnavailableError, require

_PACKAGE = Path(__file__).parent.parent
# setup.py copies the sources into an installed package; a checkout has them beside it.
SOURCES = (_PACKAGE if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent) / "csrc" / "kernels"
# The kernels use nothing newer, and ptxas would refuse them if they did. So any NVRTC serves any station's CUDA.
_PTX_VERSION = b".version 8.0"


@dataclass(frozen=True)
class CudaKernel:
    binary: bytes
    entry: str
    threads: int
    parameters: int


def compile_cuda_kernel(name: str, arch: int, ptxas: Ptxas) -> CudaKernel:
    """The cubin of csrc/kernels/NAME.cu, whose one kernel is `grpedge_NAME`. It is kept on disk."""
    source, header = ((SOURCES / file).read_bytes() for file in (f"{name}.cu", "records.h"))
    key, entry = (source, header, arch, ptxas.version), f"grpedge_{name}"
    ptx = _kept(key[:2], lambda: _ptx(name, source, header))
    ((parameters, threads),) = re.findall(rf"\.entry {entry}\((.*?)\)\s*\.maxntid (\d+)", ptx.decode(), re.DOTALL)
    binary = _kept(key, lambda: _assemble(name, ptx, arch, ptxas.path))
    return CudaKernel(binary, entry, int(threads), parameters.count(".param "))


def _kept(key: object, make: Callable[[], bytes]) -> bytes:
    content = cache.recall("cuda-kernels", key)
    if content is None:
        cache.keep("cuda-kernels", key, content := make())
    return content


def _assemble(name: str, ptx: bytes, arch: int, ptxas: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, f"{name}.ptx"), Path(folder, f"{name}.cubin")
        source.write_bytes(re.sub(rb"\.version \S+", _PTX_VERSION, ptx, count=1))
        command = [ptxas, f"--gpu-name=sm_{arch}", source.name, "--output-file", cubin.name]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise GrpEdgeError(f"{ptxas} could not compile {name}.cu for sm_{arch}: {result.stderr.strip()}")
        return cubin.read_bytes()


def _ptx(name: str, source: bytes, header: bytes) -> bytes:
    require("gpu", "compiling the NMS kernel", "cuda")
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise GrpEdgeError(f"NVRTC failed on {name}.cu: {result[0].name}")
        return result[-1]

    try:
        program = checked(nvrtc.nvrtcCreateProgram(source, f"{name}.cu".encode(), 1, [header], [b"records.h"]))
    except RuntimeError as error:
        raise UnavailableError('compiling the NMS kernel needs NVRTC: pip install "cuda-bindings[all]"') from error
    try:
        options = [b"--gpu-architecture=compute_80", b"--std=c++17"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise GrpEdgeError(f"NVRTC could not compile {name}.cu:\n{log[:-1].decode()}")
        ptx = bytearray(checked(nvrtc.nvrtcGetPTXSize(program)))
        checked(nvrtc.nvrtcGetPTX(program, ptx))
        return bytes(ptx[:-1])
    finally:
        nvrtc.nvrtcDestroyProgram(program)
