"""Which ptxas makes machine code that a station's driver can load."""

from __future__ import annotations

import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpedge.errors import UnavailableError, UsageError

OLDEST_CUDA = 12030  # kOldestDriver of csrc/runtime/driver.hpp
# The first CUDA whose ptxas knows each architecture that is newer than OLDEST_CUDA.
_FIRST_CUDA = {100: 12080, 103: 12090, 110: 13000, 120: 12080, 121: 12090}


@dataclass(frozen=True)
class JetPack:
    cuda: str
    archs: tuple[int, ...]


JETPACKS = {
    **dict.fromkeys(("6", "6.1", "6.2"), JetPack("12.6", (87,))),
    **dict.fromkeys(("7.0", "7.1"), JetPack("13.0", (110,))),
    "7": JetPack("13.0", (87, 110)),
    "7.2": JetPack("13.2", (87, 110)),
}


@dataclass(frozen=True)
class Ptxas:
    path: str
    version: int  # 12060 for 12.6, as the driver counts


def jetpack_named(name: str) -> JetPack:
    """Read `6`, `6.2` or `6.2.1`."""
    release = ".".join(name.strip().split(".")[:2])
    if release not in JETPACKS:
        raise UsageError(
            f"JetPack {name!r}: use {', '.join(sorted(JETPACKS))}, or give a later one's --cuda and --arch"
        )
    return JETPACKS[release]


def cuda_version(text: str) -> int:
    match = re.fullmatch(r"(\d{1,2})\.(\d{1,2})(?:\.\d+)?", text.strip())
    if match is None:
        raise UsageError(f"CUDA version {text!r}: write it as nvidia-smi does on the station, such as 12.6")
    return 1000 * int(match[1]) + 10 * int(match[2])


def version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def find_ptxas(arch: int, cuda: int | None = None) -> Ptxas:
    """Triton's own ptxas, unless that is newer than the station's `cuda`: then the newest installed one that is not."""
    from triton.knobs import NvidiaTool

    from grpedge.compiler.cubins import ptxas_for

    own_path, own_version = ptxas_for(arch)
    if cuda is None or own_version <= cuda:
        return Ptxas(str(own_path), own_version)
    oldest = _FIRST_CUDA.get(arch, OLDEST_CUDA)
    if cuda < oldest:
        raise UsageError(f"CUDA {version_text(cuda)}: a Program for sm_{arch} needs {version_text(oldest)} or later")
    paths = [
        *(path for packages in sys.path for path in Path(packages).glob("nvidia/*/bin/ptxas")),
        *own_path.parent.glob("ptxas*"),
        *Path("/usr/local").glob("cuda*/bin/ptxas"),
        *filter(None, [shutil.which("ptxas")]),
    ]
    tools = (
        Ptxas(tool.path, cuda_version(tool.version)) for tool in map(NvidiaTool.from_path, map(str, paths)) if tool
    )
    usable = [tool for tool in tools if oldest <= tool.version <= cuda]
    if not usable:
        package = "nvidia-cuda-nvcc-cu12" if cuda < 13000 else "nvidia-cuda-nvcc"
        raise UnavailableError(
            f"a station with CUDA {version_text(cuda)} needs code from a ptxas no newer than that, and Triton's is "
            f'{version_text(own_version)}: pip install "{package}=={version_text(cuda)}.*"'
        )
    return max(usable, key=lambda tool: tool.version)


@contextmanager
def compiling_with(ptxas: Ptxas, arch: int) -> Iterator[None]:
    """Make Triton assemble with this ptxas."""
    from triton import knobs

    with knobs.nvidia.scope():
        setattr(knobs.nvidia, "ptxas_blackwell" if arch >= 100 else "ptxas", ptxas.path)
        yield
