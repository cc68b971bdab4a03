"""A newly compiled Program is compared with the torch modules on its GPU before it examines anything."""

from __future__ import annotations

import hashlib

import numpy as np

from grpedge import cache
from grpedge.agreement import FLOAT32, HALF, before_nms, compare, head_error
from grpedge.backends.base import Backend, Options
from grpedge.compiler.executor import Executor
from grpedge.compiler.frames import split_heads
from grpedge.compiler.gpu import GpuExecutor
from grpedge.compiler.program import ARENA, CompiledProgram, Program
from grpedge.detections import Thresholds, finish
from grpedge.errors import GrpEdgeError, UnavailableError
from grpedge.frames import Frame
from grpedge.geometry import Letterbox
from grpedge.graph.decode import decode
from grpedge.graph.model import Model
from grpedge.texture import texture

_CANDIDATES = 50  # the threshold is set to give about this many, whatever the model makes of the picture


class DisagreementError(UnavailableError):
    def __str__(self) -> str:
        return f"{self.finding}. They are not used: choose the torch or cpu back end"

    @property
    def finding(self) -> str:
        return str(self.args[0])


def check_on_device(executor: GpuExecutor, compiled: CompiledProgram, model: Model) -> None:
    """Raise unless the Program agrees with the reference. A pass is remembered for these very bytes and this GPU."""
    digest = hashlib.sha256(compiled.program.weights.data)
    for launch in compiled.program.launches:
        digest.update(repr(launch).encode() + compiled.cubins[launch.kernel].binary)
    device = executor.device
    key = digest.hexdigest(), device.name, device.driver_version
    if cache.recall("kernel-checks", key):
        return
    if found := differences(executor, model, device.index):
        executor.close()
        raise DisagreementError(f"The kernels for {device.name} differ from the reference: {'; '.join(found[:3])}")
    cache.keep("kernel-checks", key, b"passed")


def differences(executor: Executor, model: Model, device: int = 0) -> list[str]:
    """How a full batch, on a poisoned arena, differs from the torch modules and from decoding on the host."""
    program, card = executor.program, model.card
    canvas, pictures = program.canvas, _pictures(program)
    expected = _reference(model, device).heads(pictures, canvas)
    order = np.arange(program.batch) % len(pictures)
    best = np.sort(decode([head[0] for head in expected], card.heads, 0).scores)[-_CANDIDATES:]
    thresholds = Thresholds(conf=float(best[0]) if len(best) else 0)
    logits = np.empty((program.batch, program.anchors, 5 + len(card.class_names)), np.float32)
    executor.write(ARENA, np.full(program.regions[ARENA], 0xFF, np.uint8))
    try:
        candidates = executor.examine([pictures[index] for index in order], thresholds.conf, logits)
    except GrpEdgeError as refusal:
        return [str(refusal)]
    heads = split_heads(logits, card, canvas)
    found = []
    if (error := head_error(heads, [head[order] for head in expected])) > HALF.head:
        found.append(f"the raw heads are off by {error:.2g} of their spread")
    for index, ours in enumerate(candidates):
        # Decoding is judged on the Program's own heads: rounding could make the reference pick another of two classes.
        theirs = decode([head[index] for head in heads], card.heads, max(0, thresholds.conf - FLOAT32.score))
        box = Letterbox.fit(canvas.height, canvas.width, canvas)
        pair = (
            finish(ours, box, thresholds, card.class_names),
            finish(theirs, box, before_nms(thresholds), card.class_names),
        )
        found += compare(*pair, thresholds, FLOAT32).differences
    return found


def _reference(model: Model, device: int) -> Backend:
    from grpedge.backends.torch import TorchBackend  # Only a Program that was never checked needs torch.

    return TorchBackend(model, Options("fp32", device))


def _pictures(program: Program) -> list[Frame]:
    """They need padding and halving. Each pixel is doubled, so that no resize filter has anything to round."""
    height, width = program.canvas.height, program.canvas.width
    textures = [texture(height - 6, width), texture(height, width - 10, seed=1)][: program.batch]
    return [Frame((each[:, :, 0] if program.grey else each).repeat(2, 0).repeat(2, 1)) for each in textures]
