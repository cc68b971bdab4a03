"""Boxes and labels on a picture."""

import cv2
import numpy as np

from grpedge.detections import Detections
from grpedge.frames import Frame

# Okabe and Ito's colours, which colour-blind readers can tell apart, as BGR.
_COLOURS = ((0, 159, 230), (233, 180, 86), (115, 158, 0), (66, 228, 240), (167, 121, 204), (0, 94, 213), (178, 114, 0))
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(frame: Frame, found: Detections) -> np.ndarray:
    """A BGR copy of the frame, at its own size, with each detection's box, class and score."""
    pixels = frame.to_8_bits()
    picture = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if frame.grey else pixels.copy()
    zoom = min(max(frame.height, frame.width), 2 * min(frame.height, frame.width)) / 1000
    line, text_scale = max(1, round(2.5 * zoom)), max(0.36, 0.7 * zoom)
    marks = list(zip(found.boxes.round().astype(int).tolist(), found.class_ids, found.scores, strict=True))[::-1]
    for (x1, y1, x2, y2), class_id, _ in marks:
        cv2.rectangle(picture, (x1, y1), (x2 - 1, y2 - 1), _COLOURS[class_id % len(_COLOURS)], line)
    for (x1, y1, _, _), class_id, score in marks:
        text = f"{found.class_names[class_id]} {score:.2f}"
        (width, height), descent = cv2.getTextSize(text, _FONT, text_scale, max(1, line // 2))
        left, top = max(0, min(x1, frame.width - width - 2)), max(0, y1 - height - descent - 2)
        corner = (left + width + 2, top + height + descent + 1)
        cv2.rectangle(picture, (left, top), corner, _COLOURS[class_id % len(_COLOURS)], cv2.FILLED)
        cv2.putText(picture, text, (left + 1, top + height + 1), _FONT, text_scale, (0, 0, 0), max(1, line // 2))
    return picture
