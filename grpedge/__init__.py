"""GRP-Edge finds surface defects on manufactured parts. Start with `grpedge.Detector`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from grpedge.errors import GrpEdgeError, InputError, UnavailableError, UsageError

if TYPE_CHECKING:
    from grpedge.detections import Detections
    from grpedge.detector import Detector
    from grpedge.frames import Frame
    from grpedge.inspection import Inspector

__version__ = "0.1.0"
__all__ = [
    "Detections",
    "Detector",
    "Frame",
    "GrpEdgeError",
    "InputError",
    "Inspector",
    "UnavailableError",
    "UsageError",
]

MAX_PIXELS = 2**32
# OpenCV reads this once, as it loads. Its own limit of 2**30 would refuse a line-scan strip.
os.environ.setdefault("OPENCV_IO_MAX_IMAGE_PIXELS", str(MAX_PIXELS))

_HOMES = {"Detections": "detections", "Detector": "detector", "Frame": "frames", "Inspector": "inspection"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grpedge' has no attribute {name!r}")
    return getattr(import_module(f"grpedge.{_HOMES[name]}"), name)
