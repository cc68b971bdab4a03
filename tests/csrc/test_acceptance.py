"""The runtime's section of the GPU acceptance script, on the stand-in, with what the tests have built already."""

from unittest import mock

import pytest
from acceptance import runtime
from acceptance.results import Setup

from grpedge.frames import Frame
from grpedge.graph.model import save_model
from tests.csrc.native import built, learning, need_tensorrt_headers, on_standin, package_parts
from tests.csrc.programs import CANVAS, blotches, tiny_model


@pytest.fixture
def parts():
    need_tensorrt_headers()
    return package_parts(), *map(built, ("runtime/grpedge-bench", "runtime/libgrpedge_plugin.so", "plugin_harness"))


@on_standin
def test_every_check_runs_and_passes(parts, tmp_path):
    save_model(tiny_model(), tmp_path / "tiny.grp")
    setup = Setup(False, tmp_path / "tiny.grp", CANVAS, [Frame(blotches(32, 64))], tmp_path)
    with learning(), mock.patch.object(runtime, "build", lambda _: runtime.Built(*parts)):
        results = list(runtime.run(setup))
    assert len(results) == 7 and all(result.passed for result in results), results
    assert all(result.figures.get("boxes", 1) for result in results)
