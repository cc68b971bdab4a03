"""`grpedge import`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grpedge.cli.console import next_step, say
from grpedge.cli.options import OverwriteOption, SizeOption
from grpedge.errors import require
from grpedge.files import refuse_existing


def command(
    weights: Annotated[Path, Argument(help="A YOLOv5 checkpoint, v6.0 to v7.0.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The model file. Default: NAME.grp, here.")] = None,
    size: SizeOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Convert a classic YOLOv5 checkpoint to a model file, without running any code from it."""
    require("train", "importing a checkpoint")
    from grpedge.geometry import Canvas
    from grpedge.graph.model import save_model
    from grpedge.nn.yolov5 import import_checkpoint

    output = output or Path(f"{weights.stem}.grp")
    refuse_existing(output, overwrite)
    model = import_checkpoint(weights)
    if size:
        model = replace(model, card=replace(model.card, size=Canvas.parse(size)))
    save_model(model, output, half=model.state["stem.conv.weight"].itemsize == 2)
    say(f"Wrote {output}: {len(model.card.class_names)} classes, size {model.card.size}. {model.card.licence}")
    next_step("detect", "PICTURES", "--model", output)
