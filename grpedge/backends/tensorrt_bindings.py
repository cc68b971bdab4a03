"""What every engine takes and gives, with or without the plugin. docs/tensorrt.md describes it for integrators."""

from __future__ import annotations

import json
from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from grpedge.errors import InputError, UsageError
from grpedge.geometry import Canvas
from grpedge.graph.card import Card

FORMAT_VERSION = 1
INPUTS = ("pixels", "regions", "thresholds")
OUTPUTS = ("boxes", "scores", "class_ids", "count", "status", "card")
# In an ONNX file's metadata, this key marks these bindings. Its value is the variant: whole, blocks or none.
VARIANT_KEY = "grpedge_plugin"


class Status(IntFlag):
    """The bits of a picture's `status`."""

    NOT_FINITE = 1
    CAPPED = 2
    BAD_INPUT = 4
    NEEDS_NMS = 8
    ABOVE_FULL_SCALE = 16


@dataclass(frozen=True)
class EngineCard:
    """The `card` output: a constant, because that is all that trtexec carries from an ONNX file into an engine."""

    card: Card
    canvas: Canvas
    plugin: str
    precision: str

    def to_words(self) -> np.ndarray:
        """JSON in ASCII, padded with spaces, four characters to a little-endian int32."""
        fields = {"format_version": FORMAT_VERSION, "plugin": self.plugin, "precision": self.precision}
        text = json.dumps({**fields, "canvas": [self.canvas.height, self.canvas.width], **self.card.to_json()})
        return np.frombuffer((text + " " * (-len(text) % 4)).encode("ascii"), "<i4")

    @classmethod
    def from_words(cls, words: np.ndarray, name: str) -> EngineCard:
        try:
            fields = json.loads(words.astype("<i4").tobytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{name} has engine format {fields['format_version']}, and this grpedge reads up to "
                    f"{FORMAT_VERSION}: upgrade grpedge"
                )
            return cls(Card.from_json(fields), Canvas(*fields["canvas"]), fields["plugin"], fields["precision"])
        except (KeyError, TypeError, ValueError, UsageError) as error:
            raise InputError(f"{name} is damaged: its card cannot be read ({error}). Export it again") from error
