"""PyTorch's times beside ours, which use the tiles that the `speed` section tuned."""

from collections.abc import Iterator

from acceptance.results import Result, Setup
from grpedge.backends.triton import TritonBackend
from grpedge.bench.checks import Reference
from grpedge.bench.peers import cpu_peers, gpu_peers
from grpedge.bench.timing import interleave
from grpedge.detections import Thresholds
from grpedge.graph.model import load_model


def run(setup: Setup) -> Iterator[Result]:
    """A ratio is recorded, not judged."""
    model, canvas, frames = load_model(setup.model_path), setup.canvas, setup.frames
    backend, thresholds = TritonBackend(model), Thresholds()
    reference = Reference(model, frames[:2], canvas, thresholds)
    reference.check(backend)
    for peer in gpu_peers(model, canvas) if setup.on_gpu else cpu_peers(model, canvas)[:1]:
        name = f"frame on the host to boxes on the host, beside {peer.name}"
        try:
            rival = peer.open()
            reference.check(rival)
        except Exception as error:  # another library may fail in any way
            yield Result(name, None, repr(error))
            continue
        calls = {
            key: lambda each=each: each.detect(frames[:1], canvas, thresholds)
            for key, each in (("ours", backend), ("peer", rival))
        }
        times = interleave(calls, 1.0 if setup.on_gpu else 0, rounds=4 if setup.on_gpu else 1)
        ours, theirs = times["ours"].p50_ms, times["peer"].p50_ms
        yield Result(name, True, figures={"ours_ms": ours, "peer_ms": theirs, "times_faster": theirs / ours})
