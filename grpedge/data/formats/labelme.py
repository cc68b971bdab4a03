"""LabelMe, and the tools that copy its format: one JSON file a picture."""

import math
from pathlib import Path
from typing import Any

from grpedge.data.formats.annotation import Annotation, Labels, expecting, extent, number, stated_size


def recognizes(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def read(document: dict[str, Any], file: Path, labels: Labels) -> None:
    with expecting("a LabelMe file"):
        size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
        annotation = Annotation(file, (document.get("imagePath") or "").strip(), size)
        for shape in document["shapes"]:
            kind = (shape.get("shape_type") or "polygon").lower()
            points = [(number(x), number(y)) for x, y in shape["points"]]
            if kind in ("point", "points") or not points:
                annotation.warn("no_box", "a point gives no box and is left out")
                continue
            if kind == "circle":
                (x, y), radius = points[0], math.dist(points[0], points[1])
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            # LabelMe's own converters give these two labels no box.
            if shape["label"] not in ("__ignore__", "_background_"):
                annotation.add(shape["label"], extent([value for point in points for value in point]))
    labels.annotations.append(annotation)
