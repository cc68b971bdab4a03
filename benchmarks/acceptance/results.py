"""What a section is given, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path

from grpedge.frames import Frame
from grpedge.geometry import Canvas


@dataclass(frozen=True)
class Setup:
    """Without a GPU the model and the canvas are tiny. `folder` is for scratch files."""

    on_gpu: bool
    model_path: Path
    canvas: Canvas
    frames: list[Frame]
    folder: Path


@dataclass(frozen=True)
class Result:
    """`passed` is None for what was not run, and `detail` then says why."""

    name: str
    passed: bool | None
    detail: str = ""
    figures: dict[str, float] = field(default_factory=dict)
