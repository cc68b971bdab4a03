"""The settings that build the torch modules, and the names that users know them by."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from grpedge.errors import UsageError

MAX_WIDTH, MAX_DEPTH = 4096, 64
# First width, backbone depths, neck depth.
_SIZES = {
    "n": (16, (1, 2, 3, 1), 1),
    "s": (32, (1, 2, 3, 1), 1),
    "m": (48, (2, 4, 6, 2), 2),
    "l": (64, (3, 6, 9, 3), 3),
}
_NAME = re.compile(r"(?:grp-(?P<grp>[nsml])|yolov5(?P<plain>[nsml]))(?P<switches>(?:\+(?:p2|[grp]))*)")


@dataclass(frozen=True)
class Architecture:
    """`widths` are the backbone's channels at strides 2 to 32, and `depths` its block counts at strides 4 to 32.

    `gamma`, `res2` and `pconv` are the paper's G, R and P. `pruned` gives a layer, by its module path, another number
    of output channels; `<path>.hidden` is the width inside a C3, ResC2Net or SPPF.
    """

    widths: tuple[int, ...]
    depths: tuple[int, ...]
    neck_depth: int
    gamma: bool = True
    res2: bool = True
    pconv: bool = True
    stride4: bool = False
    pruned: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        widths, depths = (*self.widths, *self.pruned.values()), (*self.depths, self.neck_depth)
        if (len(self.widths), len(self.depths)) != (5, 4):
            raise ValueError("an architecture has five widths and four depths")
        if not all(0 < width <= MAX_WIDTH for width in widths) or not all(0 < depth <= MAX_DEPTH for depth in depths):
            raise ValueError(f"a layer may have up to {MAX_WIDTH} channels, and a stage up to {MAX_DEPTH} blocks")

    @property
    def strides(self) -> tuple[int, ...]:
        """The stride of each head."""
        return (4, 8, 16, 32) if self.stride4 else (8, 16, 32)

    @classmethod
    def named(cls, name: str) -> Architecture:
        """Read `grp-s` or `yolov5s` (sizes n, s, m, l), followed by any of `+g`, `+r`, `+p` and `+p2` (stride 4)."""
        match = _NAME.fullmatch(name.lower())
        if match is None:
            raise UsageError(
                f"architecture {name!r}: use grp-n, -s, -m, -l or yolov5n, s, m, l, with +g, +r, +p or +p2"
            )
        width, depths, neck_depth = _SIZES[match["grp"] or match["plain"]]
        on = set(match["switches"].split("+")) | (set("grp") if match["grp"] else set())
        widths = tuple(width << level for level in range(5))
        return cls(widths, depths, neck_depth, gamma="g" in on, res2="r" in on, pconv="p" in on, stride4="p2" in on)


def is_architecture_name(name: str) -> bool:
    return _NAME.fullmatch(name.lower()) is not None
