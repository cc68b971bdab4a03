"""The whole Program against the torch modules: each degree of fusion, batches, and frames that are on the GPU."""

from collections.abc import Iterator

import numpy as np
import torch

from acceptance.results import Result, Setup
from grpedge.agreement import HALF, before_nms, compare, head_error
from grpedge.backends.torch import TorchBackend
from grpedge.backends.triton import TritonBackend
from grpedge.detections import Thresholds
from grpedge.errors import GrpEdgeError
from grpedge.frames import Frame
from grpedge.graph.model import load_model

_REPEATS = 200


def run(setup: Setup) -> Iterator[Result]:
    model, canvas, first = load_model(setup.model_path), setup.canvas, setup.frames[0]
    reference, thresholds = TorchBackend(model), Thresholds()

    def agreement(name: str, backend: TritonBackend, frames: list[Frame], on_host: list[Frame] | None = None) -> Result:
        try:
            heads = backend.heads(frames, canvas)
            found = backend.detect(frames, canvas, thresholds)
        except GrpEdgeError as refusal:
            return Result(name, False, str(refusal))
        error = head_error(heads, reference.heads(on_host or frames, canvas))
        # From our own heads: an untrained model's classes are often so close that rounding decides between them.
        expected = reference._decode_on_host(heads, frames, canvas, before_nms(thresholds))
        pairs = [compare(ours, theirs, thresholds, HALF, canvas) for ours, theirs in zip(found, expected, strict=True)]
        detail = backend.fallback or "; ".join([difference for pair in pairs for difference in pair.differences][:3])
        figures = {"head_error": error, "boxes": sum(pair.matched for pair in pairs)}
        return Result(name, error <= HALF.head and not detail, detail, figures)

    backend = TritonBackend(model)
    yield agreement("the cost model's plan", backend, [first])
    if not setup.on_gpu:
        return
    for fuse in ("all", "none"):
        yield agreement(f"fuse {fuse}", TritonBackend(model, fuse=fuse), [first])
    yield agreement("a grey frame", backend, [Frame(np.ascontiguousarray(first.pixels[:, :, 1]))])
    yield agreement(
        "a short batch of three sizes", backend, [Frame(first.pixels[cut:, : -1 - cut]) for cut in (0, 9, 20)]
    )
    if torch.cuda.is_available():
        window = np.s_[3:-4, 5:-6]
        on_device = Frame.of(torch.from_numpy(first.pixels).cuda()[window])
        yield agreement("a pitched torch tensor on the GPU", backend, [on_device], [Frame(first.pixels[window])])

    once = backend.heads([first], canvas)
    repeats = _REPEATS if torch.cuda.is_available() else 1
    same = all(all(map(np.array_equal, once, backend.heads([first], canvas))) for _ in range(repeats))
    yield Result("repeated runs give the same bits", same, figures={"runs": repeats})
