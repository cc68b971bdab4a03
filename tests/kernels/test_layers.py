"""conv, pair, pconv, split_add, res2 and sppf against torch, with the tiles that they would have on a GPU."""

from dataclasses import replace

import numpy as np
import pytest
from acceptance.layer_cases import CASES, TOLERANCE

from grpedge.compiler.host import HostExecutor
from grpedge.compiler.program import WEIGHTS
from grpedge.compiler.targets import INTERPRETER, target_for

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=BY_NAME)
def test_the_kernels_agree_with_torch(case, strict):
    program = case.program(target_for(90))
    assert " ".join(launch.kernel.name for launch in program.launches) == case.kernels
    executor = strict(program)
    assert case.error(executor) <= TOLERANCE
    (output,) = program.outputs
    written = executor.read(output.region).view(np.uint16).reshape(program.batch, -1, output.pitch)
    assert (written[-1] == 0xFFFF).all() and (written[..., output.channels :] == 0xFFFF).all()


@pytest.mark.parametrize("name", ["Res2 of 64 on 21x11", "chain of 32", "pconv", "SPPF"])
def test_the_interpreters_large_tiles_agree_too(name, strict):
    assert BY_NAME[name].error(strict(BY_NAME[name].program(INTERPRETER))) <= TOLERANCE


def test_the_comparison_notices_one_tap_of_one_stage():
    case = BY_NAME["Res2 of 128 on 11x9"]
    program = case.program(INTERPRETER)
    taps = program.launches[0].pointers[3]
    assert taps.region == WEIGHTS
    weights = program.weights.copy()
    weights[taps.offset : taps.offset + 2 * 32 * 32] = 0
    assert case.error(HostExecutor(replace(program, weights=weights))) > 5 * TOLERANCE
