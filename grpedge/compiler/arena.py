"""Gives every tensor its place. Tensors that one convolution reads lie side by side, so that it sees a single view,
and buffers that are never needed at the same time share memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations

from grpedge.compiler.ops import HALF_BYTES, VECTOR, ConvOp, Op, PairOp, PixelsOp, Tensor, View, round_up
from grpedge.compiler.program import ARENA, Pointer, Port
from grpedge.errors import UsageError
from grpedge.kernels.shapes import TICKETS

ALIGNMENT = 256
TICKETS_POINTER = Pointer(ARENA, 0)
_FIRST_OFFSET = 4 * TICKETS
_MOST_VALUES = 2**31 - 2**24  # kernels index with int32, and reach a little past the end under a mask


@dataclass(frozen=True)
class Lifetime:
    """Bytes that are needed from step `first` to step `last`, both included."""

    bytes: int
    first: int
    last: int


@dataclass(frozen=True)
class Place:
    """A tensor's channels start at `channel` of a buffer whose pixels are `pitch` values apart."""

    buffer: Pointer
    pitch: int
    channel: int

    def pointer(self, channel: int = 0) -> Pointer:
        return Pointer(self.buffer.region, self.buffer.offset + (self.channel + channel) * HALF_BYTES)


@dataclass(frozen=True)
class Layout:
    places: Mapping[Tensor, Place]
    scratch: Mapping[int, Pointer]  # by the step that first needs it
    arena_bytes: int


def pack(lifetimes: Sequence[Lifetime]) -> list[int]:
    """An aligned offset for each, such that none overlap while both are alive. The largest go first."""
    offsets: dict[int, int] = {}
    for index in sorted(range(len(lifetimes)), key=lambda index: -lifetimes[index].bytes):
        own, offset = lifetimes[index], 0
        rivals = [i for i in offsets if lifetimes[i].first <= own.last and own.first <= lifetimes[i].last]
        for rival in sorted(rivals, key=offsets.__getitem__):
            if offset + own.bytes <= offsets[rival]:
                break
            offset = max(offset, round_up(offsets[rival] + lifetimes[rival].bytes, ALIGNMENT))
        offsets[index] = offset
    return [offsets[index] for index in range(len(lifetimes))]


def place(ops: Sequence[Op], scratch: Sequence[Lifetime], ports: Mapping[Tensor, Port], batch: int) -> Layout:
    """`scratch` is what steps need besides tensors."""
    rows = _rows(ops, ports)
    dense = {op.output for op in ops if isinstance(op, PixelsOp)}
    pitches = [round_up(sum(t.channels for t in row), 1 if row[0] in dense else VECTOR) for row in rows]
    used = [{*op.writes, *(view.tensor for view in op.reads)} for op in ops]
    lifetimes = []
    for row, pitch in zip(rows, pitches, strict=True):
        steps = [index for index, tensors in enumerate(used) if tensors.intersection(row)]
        lifetimes.append(Lifetime(buffer_bytes(row[0], pitch, batch), steps[0], steps[-1]))
    lifetimes += scratch
    pointers = [Pointer(ARENA, _FIRST_OFFSET + offset) for offset in pack(lifetimes)]

    places = {tensor: Place(Pointer(port.region, 0), port.pitch, 0) for tensor, port in ports.items()}
    for row, pitch, pointer in zip(rows, pitches, pointers, strict=False):
        for tensor, end in zip(row, accumulate(tensor.channels for tensor in row), strict=True):
            places[tensor] = Place(pointer, pitch, end - tensor.channels)
    ends = [pointer.offset + lifetime.bytes for pointer, lifetime in zip(pointers, lifetimes, strict=True)]
    by_step = {lifetime.first: pointer for lifetime, pointer in zip(scratch, pointers[len(rows) :], strict=True)}
    layout = Layout(places, by_step, round_up(max(ends, default=_FIRST_OFFSET), ALIGNMENT))
    check_hazards(ops, layout, batch)
    return layout


def buffer_bytes(tensor: Tensor, pitch: int, batch: int) -> int:
    values = batch * tensor.height * tensor.width * pitch
    if values > _MOST_VALUES:
        raise UsageError(
            f"at batch {batch}, {tensor.name} would hold {values:,} values, and the kernels index up to "
            f"{_MOST_VALUES:,}: use a smaller batch or size"
        )
    return values * HALF_BYTES


def check_hazards(ops: Sequence[Op], layout: Layout, batch: int) -> None:
    """Assert that no launch writes where it reads, since its tiles run in any order, nor over what is still needed."""

    def collide(first: Tensor, second: Tensor) -> bool:
        one, two = layout.places[first], layout.places[second]
        if (one.buffer, one.pitch) == (two.buffer, two.pitch):
            return one.channel < two.channel + second.channels and two.channel < one.channel + first.channels
        return (
            one.buffer.region == two.buffer.region
            and one.buffer.offset < two.buffer.offset + buffer_bytes(second, two.pitch, batch)
            and two.buffer.offset < one.buffer.offset + buffer_bytes(first, one.pitch, batch)
        )

    alive: set[Tensor] = set()
    for op in reversed(ops):
        reads = {view.tensor for view in op.reads}
        alive = (alive - set(op.writes)) | reads
        pairs = [*combinations(op.writes, 2), *((written, other) for written in op.writes for other in alive)]
        for written, other in pairs:
            if collide(written, other):
                raise AssertionError(f"{op.label} writes {written.name} over {other.name}")


def _rows(ops: Sequence[Op], ports: Mapping[Tensor, Port]) -> list[list[Tensor]]:
    """The tensors of each buffer, from its first channel to its last."""
    row_of = {tensor: [tensor] for op in ops for tensor in op.writes if tensor not in ports}

    def join(left: View, right: View) -> None:
        first, second = row_of.get(left.tensor), row_of.get(right.tensor)
        if first is None or second is None or first is second or left.upsample != right.upsample:
            return
        if (first[-1], left.stop) == (left.tensor, left.tensor.channels) and (second[0], 0) == (
            right.tensor,
            right.start,
        ):
            first += second
            row_of.update(dict.fromkeys(second, first))

    convs = [conv for op in ops for conv in ((op.inner, op.outer) if isinstance(op, PairOp) else (op,))]
    for conv in convs:
        if isinstance(conv, ConvOp):
            # The order of K is free, so the last operand may as well lie before the first.
            for left, right in zip(conv.operands, conv.operands[1:] + conv.operands[:1], strict=True):
                if left.kernel == right.kernel:
                    join(left.view, right.view)
    return list({id(row): row for row in row_of.values()}.values())
