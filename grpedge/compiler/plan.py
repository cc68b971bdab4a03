"""From a Graph to a Program. Planning needs neither Triton nor a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpedge.compiler import program as regions
from grpedge.compiler.arena import Lifetime, buffer_bytes, place
from grpedge.compiler.choose import Chooser, Step
from grpedge.compiler.emit.builder import Builder
from grpedge.compiler.emit.chain import chain_launch
from grpedge.compiler.emit.gemm import conv_launch, pair_launch, partial_sum_bytes
from grpedge.compiler.emit.heads import decode_launch
from grpedge.compiler.emit.pixels import level_sums, pixel_launches
from grpedge.compiler.emit.pools import pool_launch
from grpedge.compiler.fuse import Group, groups
from grpedge.compiler.lower import lower
from grpedge.compiler.ops import HALF_BYTES, VECTOR, ChainOp, ConvOp, DecodeOp, PairOp, PixelsOp, PoolOp, round_up
from grpedge.compiler.program import Launch, Pointer, Port, Program
from grpedge.compiler.targets import Target
from grpedge.compiler.tiles import ChainTile, GemmTile
from grpedge.errors import UsageError
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.graph.nodes import Graph, Input, Slice
from grpedge.kernels import records

MAX_BATCH = 1024


@dataclass(frozen=True)
class Plan:
    """A Program, and the step that each of its launches came from."""

    program: Program
    steps: tuple[Step, ...]


class Planner:
    """Plans one Graph for one canvas and largest batch, as often as the choices change.

    With a `card` the Program starts from frames, and unless `decode` is false it ends in candidates. Without one, the
    Graph's inputs and outputs are its ports.
    """

    def __init__(
        self,
        graph: Graph,
        canvas: Canvas,
        target: Target,
        *,
        card: Card | None = None,
        batch: int = 1,
        grey: bool = False,
        fuse: str = "auto",
        decode: bool = True,
    ) -> None:
        if not 1 <= batch <= MAX_BATCH:
            raise UsageError(f"batch {batch}: it must be from 1 to {MAX_BATCH}")
        self.canvas, self.target, self.batch, self.grey = canvas, target, batch, grey
        # Split-K needs its tickets cleared, which only the launch that reads the frames does.
        self.chooser = Chooser(target, batch, fuse, split_k=card is not None)
        self._lowered = lower(graph, canvas, card, grey, decode)
        self.groups = groups(self._lowered)

    def plan(self, choose: Callable[[Group], Sequence[Step]] | None = None) -> Plan:
        steps = [step for group in self.groups for step in (choose or self.chooser)(group)]
        inputs, outputs = (
            {
                tensor: Port(
                    f"{kind}{i}", name, tensor.height, tensor.width, tensor.channels, round_up(tensor.channels, VECTOR)
                )
                for i, (name, tensor) in enumerate(tensors)
            }
            for kind, tensors in (("input", self._lowered.inputs), ("output", self._lowered.outputs))
        )
        scratch = [each for each in (self._scratch(steps, index) for index in range(len(steps))) if each.bytes]
        layout = place([step.op for step in steps], scratch, inputs | outputs, self.batch)
        builder = Builder(layout)
        made = [
            (launch, step)
            for index, step in enumerate(steps)
            for launch in self._launches(builder, step, layout.scratch.get(index))
        ]

        sizes = {regions.ARENA: layout.arena_bytes, regions.WEIGHTS: len(builder.weights)}
        sizes |= {
            port.region: buffer_bytes(tensor, port.pitch, self.batch) for tensor, port in (inputs | outputs).items()
        }
        first, last = steps[0].op, steps[-1].op
        anchors = last.anchors if isinstance(last, DecodeOp) else 0
        if isinstance(first, PixelsOp):
            sizes[regions.FRAMES] = self.batch * records.FRAME.itemsize
            sizes[regions.COUNTS] = self.batch * records.COUNT.itemsize
        if anchors:
            sizes[regions.SETTINGS] = records.SETTINGS.itemsize
            sizes[regions.CANDIDATES] = self.batch * anchors * records.CANDIDATE.itemsize
        launches, ports = tuple(launch for launch, _ in made), (tuple(inputs.values()), tuple(outputs.values()))
        program = Program(self.canvas, self.batch, launches, sizes, builder.weights, anchors, self.grey, *ports)
        return Plan(program, tuple(step for _, step in made))

    def _scratch(self, steps: Sequence[Step], index: int) -> Lifetime:
        op, tile = steps[index].op, steps[index].tile
        if isinstance(op, PixelsOp):
            # Decoding reads the level sums too, for its status.
            return Lifetime(4 * self.batch * level_sums(self.canvas, self.target), index, len(steps) - 1)
        split = isinstance(op, ConvOp) and isinstance(tile, GemmTile) and partial_sum_bytes(op, tile, self.batch)
        return Lifetime(split or 0, index, index)

    def _launches(self, builder: Builder, step: Step, scratch: Pointer | None) -> list[Launch]:
        match step.op, step.tile:
            case PixelsOp() as op, None if scratch:
                return pixel_launches(builder, op, self.target, scratch)
            case ConvOp() as op, GemmTile() as tile:
                return [conv_launch(builder, op, tile, scratch)]
            case PairOp() as op, GemmTile() as tile:
                return [pair_launch(builder, op, tile)]
            case ChainOp() as op, ChainTile() as tile:
                return [chain_launch(builder, op, tile)]
            case PoolOp() as op, None:
                return [pool_launch(builder, op, self.target)]
            case DecodeOp() as op, None:
                return [decode_launch(builder, op, self.target, level_sums(self.canvas, self.target))]
        raise AssertionError(f"{step.op.label} cannot run with {step.tile}")


def plan(graph: Graph, canvas: Canvas, target: Target, **options: object) -> Program:
    """The cost model's Program. The options are a Planner's."""
    return Planner(graph, canvas, target, **options).plan().program  # type: ignore[arg-type]


def unfused_bytes(graph: Graph, canvas: Canvas) -> int:
    """What one picture moves if each node runs alone in half precision, reading its sources and writing its result."""
    sizes = {
        name: shape.channels * (canvas.height // shape.stride) * (canvas.width // shape.stride) * HALF_BYTES
        for name, shape in graph.shapes.items()
    }
    moving = [node for node in graph.nodes if not isinstance(node, Input | Slice)]
    return sum(sizes[name] for node in moving for name in (node.name, *node.sources))
