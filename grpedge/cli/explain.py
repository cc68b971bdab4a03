"""`grpedge explain`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grpedge.cli.console import say
from grpedge.cli.options import BitDepthOption, ConfOption, IouOption, ModelOption, OverwriteOption, SizeOption
from grpedge.errors import UsageError, require
from grpedge.files import refuse_existing

_SHOWN_SIDES = (448, 2048)


def command(
    image: Annotated[Path, Argument(help="A picture file.")],
    model: ModelOption,
    output: Annotated[
        Path | None, Option("--output", "-o", help="By default NAME.explained.png, here.", dir_okay=False)
    ] = None,
    class_name: Annotated[str | None, Option("--class", help="Explain this class alone.")] = None,
    conf: ConfOption = 0.25,
    iou: IouOption = 0.45,
    size: SizeOption = None,
    bit_depth: BitDepthOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Draw a picture's detections, and beside them a heat map of what they rest on."""
    require("train", "explain")
    from dataclasses import replace

    import cv2
    import numpy as np

    from grpedge.data.classes import class_map
    from grpedge.detections import Thresholds
    from grpedge.drawing import draw
    from grpedge.frames import Frame
    from grpedge.geometry import Canvas
    from grpedge.graph.model import load_model, locate
    from grpedge.nn.explain import Explainer, overlay
    from grpedge.pictures import read_picture, write_picture

    output = output or Path(f"{image.stem}.explained.png")
    if output.resolve() == image.resolve():
        raise UsageError(f"{output} is the input picture: choose another name")
    refuse_existing(output, overwrite)
    if (path := locate(model)).suffix != ".grp":
        raise UsageError(f"{model} is an export, which has no gradients: give the .grp file that it was made from")
    explainer = Explainer(load_model(path), Thresholds(conf, iou), None if size is None else Canvas.parse(size))
    names = explainer.card.class_names
    class_id = None if class_name is None else int(class_map([class_name], names)[0])
    if class_id == -1:
        raise UsageError(f"the model has no class {class_name!r}: it has {', '.join(names)}")
    frame = read_picture(image, bit_depth or explainer.card.training.get("bit_depth"))
    explanation = explainer(frame, class_id)

    longer = max(frame.height, frame.width)
    zoom = min(max(longer, _SHOWN_SIDES[0]), _SHOWN_SIDES[1]) / longer
    width, height = (max(1, round(side * zoom)) for side in (frame.width, frame.height))
    pixels = cv2.resize(
        frame.to_8_bits(), (width, height), interpolation=cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    )
    pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if frame.grey else pixels
    panels = (
        draw(Frame(pixels), replace(explanation.found, boxes=explanation.found.boxes * zoom)),
        overlay(pixels, explanation),
    )
    write_picture(output, np.concatenate(panels, axis=0 if width > 1.5 * height else 1))
    print(json.dumps({"source": str(image), **explanation.found.to_json(), "heat_map": str(output)}))
    say(f"{len(explanation.found)} detections; the heat map is in {output}")
