"""Writes a compiled Program as a .grpx file. csrc/runtime/program.cpp is its one reader, field for field."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from grpedge.compiler.cuda_kernels import CudaKernel, compile_cuda_kernel
from grpedge.compiler.program import CANDIDATES as CANDIDATE_ROWS
from grpedge.compiler.program import COUNTS, FRAMES, SETTINGS, WEIGHTS, CompiledProgram, Launch, Program
from grpedge.compiler.toolkit import Ptxas
from grpedge.errors import UsageError
from grpedge.graph.card import Card
from grpedge.kernels import records

MAGIC = b"GRPEDGEX"
FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**31 - 1
# grpedge_detection of csrc/include/grpedge/grpedge.h
DETECTION = np.dtype([("box_xyxy", "<f4", 4), ("score", "<f4"), ("class_id", "<i4")])

_SELECTIONS, _SELECTION_BYTES = "selections", 24  # Selection of csrc/kernels/records.h
_ALIGNMENT = 256
_WEIGHTS_BASE, _SCRATCH_BASE, _FIRST_PORT_BASE = range(3)


@dataclass(frozen=True, eq=False)
class SelfTest:
    """A picture (uint8, grey or BGR), and what the reference computes from it.

    `logits` are those of `anchor_ids`. `candidates` are DETECTION rows before NMS, best first, down to the lowest score
    that could come out above `conf`; their class is -1 where two nearly tie.
    """

    pixels: np.ndarray
    conf: float
    logit_tolerance: float
    box_tolerance_px: float
    anchor_ids: np.ndarray
    logits: np.ndarray
    candidates: np.ndarray


def pack_program(
    compiled: CompiledProgram, ptxas: Ptxas, card: Card | None = None, test: SelfTest | None = None
) -> bytes:
    """The file's bytes. A whole network needs its `card` and `test`; a part of one has neither."""
    program = compiled.program
    places, layout = _place_regions(program)
    kernels = list(dict.fromkeys(launch.kernel for launch in program.launches))
    code = [
        _kernel(
            CudaKernel(each.binary, each.entry, each.threads, len(each.parameters)),
            each.shared_bytes,
            each.dependent_launch,
        )
        for each in (compiled.cubins[kernel] for kernel in kernels)
    ]
    own_kernels = []
    for name, needed in (("nms", program.anchors), ("describe", not program.inputs)):
        own_kernels.append(len(code) if needed else -1)
        if needed:
            code.append(_kernel(compile_cuda_kernel(name, compiled.arch, ptxas)))

    canvas = program.canvas
    body = b"".join(
        [
            _ints(
                compiled.arch, ptxas.version, canvas.height, canvas.width, program.batch, program.anchors, program.grey
            ),
            layout,
            _blob(json.dumps(card.to_json()).encode() if card else b""),
            _list(_blob(name.encode()) for name in (card.class_names if card else ())),
            *(
                _list(_ints(p.height, p.width, p.channels) for p in ports)
                for ports in (program.inputs, program.outputs)
            ),
            _blob(program.weights.tobytes()),
            _list(code),
            _ints(*own_kernels),
            _list(_launch(launch, kernels.index(launch.kernel), places) for launch in program.launches),
            _self_test(test) if test else b"",
        ]
    )
    header = MAGIC + struct.pack("<IIQ", FORMAT_VERSION, zlib.crc32(body), len(body))
    if len(header) + len(body) > MAX_FILE_BYTES:
        raise UsageError(f"the Program would take {len(body):,} bytes, and the limit is 2 GiB")
    return header + body


def _place_regions(program: Program) -> tuple[dict[str, tuple[int, int]], bytes]:
    """Each region's base and offset, and the file's Layout. What the host writes for a frame comes first."""
    ports = [port.region for port in (*program.inputs, *program.outputs)]
    places = {WEIGHTS: (_WEIGHTS_BASE, 0)} | {name: (_FIRST_PORT_BASE + i, 0) for i, name in enumerate(ports)}
    control = {
        SETTINGS: records.SETTINGS.itemsize,
        FRAMES: program.batch * records.FRAME.itemsize,
        _SELECTIONS: program.batch * _SELECTION_BYTES,
    }
    end = 0
    for name, size in (control | {COUNTS: 0, CANDIDATE_ROWS: 0} | dict(program.regions)).items():
        if name not in places:
            places[name] = _SCRATCH_BASE, end
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
    # The counts follow the control records, so their offset is also those records' length.
    offsets = (places[name][1] for name in (*control, COUNTS, COUNTS, CANDIDATE_ROWS))
    return places, struct.pack("<7Q", *offsets, end)


def _kernel(kernel: CudaKernel, shared_bytes: int = 0, dependent_launch: bool = False) -> bytes:
    numbers = _ints(kernel.threads, shared_bytes, kernel.parameters, dependent_launch)
    return _blob(kernel.entry.encode()) + _blob(kernel.binary) + numbers


def _launch(launch: Launch, kernel: int, places: Mapping[str, tuple[int, int]]) -> bytes:
    grid = launch.grid
    pointers = (struct.pack("<iQ", places[p.region][0], places[p.region][1] + p.offset) for p in launch.pointers)
    return _ints(kernel, grid.items, grid.items_per_block, grid.y, grid.z) + _list(pointers)


def _self_test(test: SelfTest) -> bytes:
    arrays = test.anchor_ids.astype("<u4"), test.logits.astype("<f4"), test.candidates
    return b"".join(
        [
            _ints(*np.atleast_3d(test.pixels).shape),
            _blob(test.pixels.tobytes()),
            struct.pack("<3f", test.conf, test.logit_tolerance, test.box_tolerance_px),
            *(_blob(array.tobytes()) for array in arrays),
        ]
    )


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _blob(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def _list(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return _ints(len(listed)) + b"".join(listed)
