"""Compiles kernels for a named architecture, with or without a GPU, and reads what their machine code says."""

from __future__ import annotations

import json
import os
import re
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource
from triton.runtime.errors import PTXASError

from grpedge import cache
from grpedge.compiler.hazards import find_hazard
from grpedge.compiler.host import source_of
from grpedge.compiler.program import Cubin, Kernel, Parameter
from grpedge.errors import UnavailableError, UsageError
from grpedge.kernels import interpreter, records

Progress = Callable[[int, int], None]  # done, total

_MOST_THREADS = 16
_PARAMETER = re.compile(r"Ordinal\s*:\s*(0x\w+)\s+Offset\s*:\s*(0x\w+)\s+Size\s*:\s*(0x\w+)")
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z]\w*)((?:\.\w+)*)")
_LOAD_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


class _Source(ASTSource):
    """Triton's front end calls `ast.parse`, which crashes in CPython 3.11 if two threads are in it."""

    _front_end = threading.Lock()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._front_end:
            return super().make_ir(*args, **kwargs)


@dataclass(frozen=True)
class _Job:
    function: Any
    signature: Mapping[str, Any]
    constants: Mapping[str, Any]
    alignments: Mapping[tuple[int, ...], int]
    arch: int
    warps: int
    stages: int

    @property
    def key(self) -> object:
        toolchain = triton.__version__, ptxas_for(self.arch)[1], self.function.cache_key
        options = self.signature, self.constants, self.alignments, self.arch, self.warps, self.stages
        return toolchain, records.FRAME, records.SETTINGS, options


def ptxas_for(arch: int) -> tuple[Path, int]:
    """The assembler that Triton uses, and its CUDA version such as 12060. TRITON_PTXAS_PATH chooses another."""
    tool = get_ptxas(arch)
    major, minor = map(int, tool.version.split("."))
    return Path(tool.path), 1000 * major + 10 * minor


def compile_kernels(kernels: Iterable[Kernel], arch: int, progress: Progress | None = None) -> dict[Kernel, Cubin]:
    """Equal kernels are compiled once, several at a time, and kept on disk."""
    distinct = list(dict.fromkeys(kernels))
    return dict(zip(distinct, _compile_all([_job(kernel, arch) for kernel in distinct], progress), strict=True))


def _job(kernel: Kernel, arch: int) -> _Job:
    function = source_of(kernel)
    signature: dict[str, Any] = {}
    alignments: dict[tuple[int, ...], int] = {}
    for index, (name, group) in enumerate(zip(function.arg_names, kernel.parameters, strict=False)):
        if isinstance(group, Parameter):
            signature[name], alignments[index,] = f"*{group.dtype}", group.alignment
        else:
            signature[name] = tuple(f"*{each.dtype}" for each in group)
            alignments |= {(index, position): each.alignment for position, each in enumerate(group)}
    constants = {**dict(kernel.constants), "ARCH": arch}
    return _Job(function, {**signature, "batch": "i32"}, constants, alignments, arch, kernel.warps, kernel.stages)


def _compile_all(jobs: Sequence[_Job], progress: Progress | None) -> list[Cubin]:
    if knobs.runtime.interpret:
        raise UsageError(
            "Triton cannot compile while TRITON_INTERPRET is set: unset it, since grpedge does not need it"
        )
    with interpreter.LOCK:
        keys = [job.key for job in jobs]
        cubins = {index: _unpack(kept) for index, key in enumerate(keys) if (kept := cache.recall("triton", key))}
        missing = [index for index in range(len(jobs)) if index not in cubins]
        if missing:
            # Triton's passes and ptxas run without the GIL, so threads do help.
            with _private_triton_cache():
                pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
                try:
                    for done, cubin in enumerate(pool.map(_compile, (jobs[index] for index in missing))):
                        cubins[missing[done]] = cubin
                        cache.keep("triton", keys[missing[done]], _pack(cubin))
                        if progress:
                            progress(done + 1, len(missing))
                finally:
                    pool.shutdown(cancel_futures=True)
    return [cubins[index] for index in range(len(jobs))]


@contextmanager
def _private_triton_cache() -> Iterator[None]:
    """Triton's own cache would need a writable home, and keep a second copy of everything."""
    with TemporaryDirectory() as folder, knobs.cache.scope(), knobs.compilation.scope():
        knobs.cache.dir = folder
        knobs.compilation.store_binary_only = True
        knobs.compilation.disable_line_info = True
        yield


def _compile(job: _Job) -> Cubin:
    signature = {name: job.signature.get(name, "constexpr") for name in job.function.arg_names}
    hints = {path: [["tt.divisibility", alignment]] for path, alignment in job.alignments.items()}
    options = {"num_warps": job.warps, "num_stages": job.stages, "sanitize_overflow": False}
    try:
        compiled = triton.compile(
            _Source(job.function, signature, job.constants, hints), GPUTarget("cuda", job.arch, 32), options
        )
    except PTXASError as error:
        raise UnavailableError(f"Triton {triton.__version__} cannot assemble for sm_{job.arch}: {error}") from error
    metadata = compiled.metadata
    assert not metadata.global_scratch_size, "the hidden pointers are passed as null"
    return read_cubin(compiled.kernel, metadata.name, 32 * metadata.num_warps, metadata.shared)


def read_cubin(binary: bytes, entry: str, threads: int, shared_bytes: int) -> Cubin:
    """Everything else is read from the binary itself, by the cuobjdump that ships with Triton."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-elf", "-sass", file.name]
        environment = {**os.environ, "NVDISASM_PATH": str(Path(knobs.nvidia.nvdisasm.path).parent)}
        text = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
    ((registers, stack),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    parameters = sorted(tuple(int(number, 16) for number in found) for found in _PARAMETER.findall(text))
    instructions = _INSTRUCTION.findall(text)
    opcodes = Counter(opcode for opcode, _ in instructions)
    loads = Counter(
        f"{opcode}.{max((_LOAD_BYTES[part] for part in modifiers.split('.') if part in _LOAD_BYTES), default=4)}"
        for opcode, modifiers in instructions
        if opcode in ("LDG", "LDGSTS")
    )
    return Cubin(
        binary,
        entry,
        threads,
        shared_bytes,
        tuple((offset, size) for _, offset, size in parameters),
        dependent_launch="ACQBULK" in opcodes,  # griddepcontrol.wait
        registers=int(registers),
        spill_bytes=int(stack),
        loads=dict(loads.most_common()),
        instructions=dict(opcodes.most_common()),
        hazard=find_hazard(text),
    )


def _pack(cubin: Cubin) -> bytes:
    return json.dumps({**asdict(cubin), "binary": None}).encode() + b"\n" + cubin.binary


def _unpack(kept: bytes) -> Cubin:
    text, _, binary = kept.partition(b"\n")
    fields = json.loads(text)
    return Cubin(**{**fields, "binary": binary, "parameters": tuple(map(tuple, fields["parameters"]))})
