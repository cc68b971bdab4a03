from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpedge.compiler.arena import ALIGNMENT, Lifetime, check_hazards, pack, place
from grpedge.compiler.ops import ConvOp, Operand, Tensor
from grpedge.errors import UsageError

lifetimes = st.builds(
    lambda size, first, steps: Lifetime(size, first, first + steps),
    st.integers(1, 5000),
    st.integers(0, 12),
    st.integers(0, 6),
)


@given(st.lists(lifetimes, max_size=25))
def test_what_is_alive_together_never_overlaps(wanted):
    placed = list(zip(pack(wanted), wanted, strict=True))
    assert all(offset % ALIGNMENT == 0 for offset, _ in placed)
    for (at, one), (other_at, other) in combinations(placed, 2):
        apart = one.last < other.first or other.last < one.first
        assert apart or at + one.bytes <= other_at or other_at + other.bytes <= at


def test_memory_is_used_again():
    assert pack([Lifetime(1000, step, step + 1) for step in range(4)]) == [0, 1024, 0, 1024]


def chain(*reads, side=8):
    """Op i writes tensor i from the tensors that `reads[i]` lists."""
    tensors = [Tensor(f"t{index}", side, side, 8) for index in range(len(reads))]
    operands = [tuple(Operand(tensors[i].whole, np.zeros((8, 8, 1, 1))) for i in read) for read in reads]
    return tensors, [
        ConvOp(t.name, 0, each, 1, np.zeros(8), False, t) for t, each in zip(tensors, operands, strict=True)
    ]


def test_a_concatenation_lies_side_by_side():
    tensors, ops = chain([], [0], [1], [0, 2])
    places = place(ops, [], {}, 1).places
    assert places[tensors[2]] == replace(places[tensors[0]], channel=8)


@pytest.mark.parametrize(("victim", "message"), [(1, "t2 writes t2 over t1"), (0, "t2 writes t2 over t0")])
def test_writing_what_is_read_now_or_later_is_caught(victim, message):
    tensors, ops = chain([], [0], [1], [0])
    layout = place(ops, [], {}, 1)
    check_hazards(ops, layout, 1)
    with pytest.raises(AssertionError, match=message):
        check_hazards(ops, replace(layout, places={**layout.places, tensors[2]: layout.places[tensors[victim]]}), 1)


def test_more_than_int32_can_index_is_refused():
    with pytest.raises(UsageError, match="smaller batch or size"):
        place(chain([], [0], side=4096)[1], [], {}, 16)
