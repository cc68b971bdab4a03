"""From boxes to decisions: recipes, verdicts, calibration, live sources and the record. See docs/inspection.md."""

from grpedge.inspection.capture import camera, video
from grpedge.inspection.feed import IDLE, Feed
from grpedge.inspection.files import watch
from grpedge.inspection.inspector import Inspector
from grpedge.inspection.keeper import Keeper
from grpedge.inspection.recipe import (
    ClassRule,
    FrameLimits,
    ModelChoice,
    PartSettings,
    Recipe,
    Region,
    TileSettings,
)
from grpedge.inspection.record import Record, read_record
from grpedge.inspection.results import Code, Reason, Result, Shot, View

__all__ = [
    "IDLE",
    "ClassRule",
    "Code",
    "Feed",
    "FrameLimits",
    "Inspector",
    "Keeper",
    "ModelChoice",
    "PartSettings",
    "Reason",
    "Recipe",
    "Record",
    "Region",
    "Result",
    "Shot",
    "TileSettings",
    "View",
    "camera",
    "read_record",
    "video",
    "watch",
]
