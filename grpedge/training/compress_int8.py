"""Quantizes a model on a labelled set, and measures what that does to its accuracy and speed. This needs no torch."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from grpedge.backends.base import Backend, Options
from grpedge.backends.cpu import CpuBackend
from grpedge.backends.registry import open_backend
from grpedge.bench.timing import interleave, over
from grpedge.data import Dataset, Sample
from grpedge.data.classes import class_map
from grpedge.detections import Thresholds
from grpedge.errors import InputError, UnavailableError
from grpedge.export.calibration import calibrate
from grpedge.frames import Frame
from grpedge.graph.card import Card
from grpedge.graph.model import Model, save_model
from grpedge.training.pieces import Piece, PieceReader, pieces_of
from grpedge.training.validation import score

CALIBRATION_PICTURES = 300
_TIMED_PICTURES = 8


@dataclass(frozen=True, eq=False)
class Measured:
    """A model with its held-out accuracy in points, and its median time from a frame to its boxes."""

    name: str
    model: Model
    map50: float
    map50_95: float
    ms: float = 0.0

    @property
    def precision(self) -> str:
        return "int8" if self.model.int8 else "float"

    def to_json(self) -> dict[str, Any]:
        graph, size = self.model.graph, self.model.card.size
        return {
            "name": self.name,
            "precision": self.precision,
            "size": str(size),
            "widths": list(self.model.architecture.widths),
            "parameters": sum(each.weight.size + each.bias.size for each in graph.weights.values()),
            "gflops": round(graph.flops(size) / 1e9, 3),
            "map50": round(self.map50, 2),
            "map50_95": round(self.map50_95, 2),
            "ms": round(self.ms, 3),
        }


class Yardstick:
    """Calibrates on the train split, scores on the held-out one, and times on `backend` here."""

    def __init__(self, dataset: Dataset, card: Card, bit_depth: int | None = None, backend: str = "cpu") -> None:
        self.dataset, self.backend = dataset, backend
        self.bit_depth = bit_depth or card.training.get("bit_depth")
        ids = class_map(dataset.class_names, card.class_names)
        self._held_out = [_known_only(sample, ids) for sample in dataset.split()]
        if not any(len(sample.class_ids) for sample in self._held_out):
            raise InputError(
                f"{dataset.root}: its {dataset.held_out} split has no labelled defect of the model's classes "
                f"({', '.join(card.class_names[:8])}), so accuracy cannot be checked"
            )
        self._train = [sample for sample in dataset.samples if sample.split == "train"] or self._held_out

    def quantized(self, model: Model) -> Model:
        """Half of the pictures hold defects where the set allows, since those give the strongest responses."""
        pieces = pieces_of(self._train, model.card)
        bad = _spread([piece for piece in pieces if not piece.sample.good], CALIBRATION_PICTURES // 2)
        chosen = {*bad, *_spread(pieces, CALIBRATION_PICTURES - len(bad))}
        reader = PieceReader(model.card, self.bit_depth)
        return calibrate(model, (reader.frame(piece) for piece in pieces if piece in chosen))

    def scored(self, name: str, model: Model, backend: Backend | None = None) -> Measured:
        found = score(backend or CpuBackend(model), pieces_of(self._held_out, model.card), self.bit_depth)
        return Measured(name, model, 100 * found.map50, 100 * found.map50_95)

    def frames(self, card: Card) -> list[Frame]:
        reader = PieceReader(card, self.bit_depth)
        return [reader.frame(piece) for piece in _spread(pieces_of(self._held_out, card), _TIMED_PICTURES)]

    def milliseconds(self, models: Sequence[Model], seconds: float) -> list[float]:
        """Side by side. A model that works on tiles is timed for all the tiles of a picture."""
        calls = {str(index): self._call(model) for index, model in enumerate(models)}
        times = interleave(calls, seconds).values()
        tiles = (len(pieces_of(self._held_out, model.card)) / len(self._held_out) for model in models)
        return [latency.p50_ms * count for latency, count in zip(times, tiles, strict=True)]

    def _call(self, model: Model) -> Callable[[], object]:
        backend, thresholds = self._opened(model), Thresholds()
        jobs = [([frame], model.card.size.trimmed_to(frame.height, frame.width)) for frame in self.frames(model.card)]
        call = over(lambda job: backend.detect(job[0], job[1], thresholds), jobs)
        for _ in jobs:
            call()
        return call

    def _opened(self, model: Model) -> Backend:
        if self.backend == "cpu":
            return CpuBackend(model)
        with tempfile.TemporaryDirectory() as folder:
            save_model(model, Path(folder, "model.grp"))
            backend = open_backend(self.backend, Path(folder, "model.grp"), Options())
        if not getattr(backend, "on_gpu", True):
            raise UnavailableError("Triton's interpreter says nothing about speed: use --backend cpu, or a GPU")
        return backend


def _known_only(sample: Sample, ids: np.ndarray) -> Sample:
    """With classes numbered as the model numbers them. The others would be missed alike by every candidate."""
    known = ids[sample.class_ids] >= 0
    return replace(sample, boxes_xyxy=sample.boxes_xyxy[known], class_ids=ids[sample.class_ids][known])


def _spread(pieces: Sequence[Piece], count: int) -> list[Piece]:
    return [pieces[index] for index in np.linspace(0, len(pieces) - 1, min(count, len(pieces)), dtype=int)]
