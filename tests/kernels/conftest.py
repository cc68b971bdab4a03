import numpy as np
import pytest

pytest.importorskip("triton")
pytest.importorskip("torch")

from triton.runtime.interpreter import interpreter_builder

from grpedge.compiler.host import HostExecutor
from grpedge.compiler.program import FRAMES, SETTINGS, WEIGHTS


@pytest.fixture
def strict(monkeypatch):
    """Makes executors that shuffle their programs and check what the interpreter does not: that a pointer is aligned,
    that one near a region stays inside it, that a masked load says what it gives, and that constants stay constant."""

    def make(program):
        executor = HostExecutor(program, seed=0)
        load, store = interpreter_builder.create_masked_load, interpreter_builder.create_masked_store

        def region_of(pointers, mask):
            addresses = np.broadcast_to(pointers.data, np.broadcast_shapes(pointers.data.shape, mask.data.shape))
            addresses = addresses[np.broadcast_to(mask.data, addresses.shape)]
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            assert not (addresses % size).any()
            for name, start in executor.addresses.items():
                inside = (addresses >= start) & (addresses + size <= start + program.regions[name])
                assert inside.all() or not inside.any(), f"an access runs off the end of {name}"
                if inside.any():
                    return name
            # Only a frame and the dump of the logits lie outside the regions.
            assert not addresses.size or FRAMES in program.regions, "an access lies in no region"
            return None

        def checked_load(pointers, mask, other, *options):
            assert other is not None or mask.data.all(), "a GPU leaves what is masked out undefined"
            region_of(pointers, mask)
            return load(pointers, mask, other, *options)

        def checked_store(pointers, values, mask, *options):
            assert region_of(pointers, mask) not in (WEIGHTS, FRAMES, SETTINGS, *(p.region for p in program.inputs))
            return store(pointers, values, mask, *options)

        monkeypatch.setattr(interpreter_builder, "create_masked_load", checked_load)
        monkeypatch.setattr(interpreter_builder, "create_masked_store", checked_store)
        return executor

    return make
