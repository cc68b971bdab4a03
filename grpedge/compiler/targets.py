"""The GPUs that Programs are planned for. The figures are nominal: they rank candidates and draw rooflines."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from grpedge.errors import UnavailableError, UsageError


@dataclass(frozen=True)
class Target:
    """`macs` (float16 into float32) and `l2_bytes` (read from L2) are for one clock of one multiprocessor."""

    arch: int
    example: str
    multiprocessors: int
    clock_hz: float
    macs: int
    l2_bytes: int
    bytes_per_s: float
    shared_bytes: int  # the most that a block may have

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def flops_per_s(self) -> float:
        return 2 * self.macs * self.multiprocessors * self.clock_hz


INTERPRETER = Target(0, "Triton's interpreter", 1, 1e9, 1, 1, 1e9, 1 << 30)

_KNOWN = (
    Target(80, "A100", 108, 1.41e9, 1024, 32, 1555e9, 163 << 10),
    Target(86, "RTX A4000", 48, 1.56e9, 512, 24, 448e9, 99 << 10),
    Target(87, "Jetson Orin Nano", 8, 1.02e9, 1024, 32, 102e9, 163 << 10),
    Target(89, "L4", 58, 2.04e9, 512, 24, 300e9, 99 << 10),
    Target(90, "H100", 132, 1.75e9, 2048, 32, 3350e9, 227 << 10),
    Target(100, "B200", 148, 1.9e9, 4096, 32, 7700e9, 227 << 10),
    Target(110, "Jetson Thor", 20, 1.57e9, 4096, 32, 273e9, 227 << 10),
    Target(120, "RTX PRO 4000", 70, 2.0e9, 512, 24, 672e9, 99 << 10),
)


def target_for(arch: int) -> Target:
    """The target of a compute capability such as 87. One that is not listed takes its family's figures."""
    if arch < _KNOWN[0].arch:
        raise UnavailableError(
            f"sm_{arch}: the kernels get tensor cores only from sm_80 on, so use the tensorrt back end on this GPU"
        )
    family = [target for target in _KNOWN if target.arch // 10 == arch // 10 and target.arch <= arch]
    if not family:
        raise UnavailableError(f"sm_{arch} is not a known architecture: use {', '.join(t.name for t in _KNOWN)}")
    return replace(family[-1], arch=arch)


def target_named(name: str) -> Target:
    """Read `sm_87`, `sm87`, `87` or `8.7`."""
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", name.strip().lower())
    if match is None:
        raise UsageError(f"architecture {name!r}: use {', '.join(target.name for target in _KNOWN)}")
    return target_for(int(match[1] + match[2]))
