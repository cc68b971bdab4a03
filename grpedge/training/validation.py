"""Scores a model during training, through the same geometry, decoding and evaluator as `grpedge val`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from grpedge.backends.base import Backend, Options
from grpedge.detections import Detections, Thresholds
from grpedge.graph.model import Model
from grpedge.metrics import MeanAP, mean_ap
from grpedge.training.pieces import Piece, PieceReader

_THRESHOLDS = Thresholds(conf=0.001, iou=0.6)


def validate(model: Model, pieces: Sequence[Piece], bit_depth: int | None = None, device: int = 0) -> MeanAP:
    from grpedge.backends.torch import TorchBackend

    return score(TorchBackend(model, Options(device=device)), pieces, bit_depth)


def score(backend: Backend, pieces: Sequence[Piece], bit_depth: int | None = None) -> MeanAP:
    """Needs no torch. A model that is trained on tiles is scored tile by tile."""
    reader, size = PieceReader(backend.card, bit_depth), backend.card.size

    def detections() -> Iterator[Detections]:
        for canvas, run in groupby(
            pieces, lambda piece: backend.canvas or size.trimmed_to(piece.sample.height, piece.sample.width)
        ):
            alike = list(run)
            for first in range(0, len(alike), backend.preferred_batch):
                frames = [reader.frame(piece) for piece in alike[first : first + backend.preferred_batch]]
                yield from backend.detect(frames, canvas, _THRESHOLDS)

    return mean_ap(detections(), [piece.sample for piece in pieces], backend.card.class_names)
