"""Runs the stand-in driver's kernels: Triton's in the interpreter, and the CUDA C++ ones on host threads.

Usage: server.py FOLDER HOST_KERNELS. FOLDER gets the socket, and holds SHA256.pickle, the (Kernel, Cubin) behind each
Triton cubin. Each client has a forked process, so a kernel that faults takes only its own client's context with it.
"""

import ctypes
import hashlib
import mmap
import os
import pickle
import socketserver
import struct
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

from grpedge.compiler.host import run_kernel
from grpedge.files import write_whole

MAP_FIXED_NOREPLACE = 0x100000
# Attributes in a cubin's .nv.info.NAME section.
MAX_THREADS, REQUIRED_THREADS, PARAMETER, PARAMETER_V2 = 0x05, 0x10, 0x17, 0x45

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_size_t]
libc.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def sections(cubin):
    """Each section's name, and its offset and size."""
    (table,) = struct.unpack_from("<Q", cubin, 40)
    entry_bytes, count, names_index = struct.unpack_from("<3H", cubin, 58)
    entries = [struct.unpack_from("<I20xQQ", cubin, table + index * entry_bytes) for index in range(count)]
    names = cubin[entries[names_index][1] :]
    return {names[name : names.index(0, name)].decode(): (offset, size) for name, offset, size in entries}


def architecture(cubin):
    (flags,) = struct.unpack_from("<I", cubin, 48)
    return (flags >> 8 if cubin[8] >= 8 else flags) & 0xFF  # the field moved in version 8 of the ELF ABI


@dataclass
class Function:
    """A kernel as its cubin declares it."""

    name: str
    digest: str
    parameter_bytes: list
    required_threads: int = 0
    max_threads: int = 1024
    static_shared: int = 0

    @classmethod
    def read(cls, cubin, name):
        found = sections(cubin)
        function, sizes = cls(name, hashlib.sha256(cubin).hexdigest(), []), {}
        function.static_shared = found.get(f".nv.shared.{name}", (0, 0))[1]
        at, size = found[f".nv.info.{name}"]
        end = at + size
        while at < end:
            form, attribute, length = struct.unpack_from("<BBH", cubin, at)
            words = struct.unpack_from("<3I", cubin, at + 4)
            if attribute in (PARAMETER, PARAMETER_V2):
                sizes[words[1] & 0xFFFF] = words[2] >> 18 if attribute == PARAMETER else words[2] & 0xFFFF
            elif attribute == REQUIRED_THREADS:
                function.required_threads = words[0]
            elif attribute == MAX_THREADS:
                function.max_threads = words[0]
            at += 4 + (length if form == 4 else 0)
        function.parameter_bytes = [sizes[ordinal] for ordinal in range(len(sizes))]
        return function


class Client(socketserver.StreamRequestHandler):
    def handle(self):
        self.modules, self.functions = [], []
        for line in self.rfile:
            verb, *words = line.decode().split()
            try:
                answer = " ".join(map(str, getattr(self, verb)(*words) or ()))
            except Exception as error:
                traceback.print_exc()
                answer = f"!{error!r}"[:1000]
            self.wfile.write(f"{answer}\n".encode())

    def attach(self, path, base, size):
        self.base, self.size = int(base), int(size)
        flags = mmap.MAP_SHARED | MAP_FIXED_NOREPLACE
        assert libc.mmap(self.base, self.size, 0, flags, os.open(path, os.O_RDWR), 0) == self.base

    def module(self, text):
        self.modules.append(bytes.fromhex(text))
        return len(self.modules) - 1, architecture(self.modules[-1])

    def function(self, module, name):
        found = Function.read(self.modules[int(module)], name)
        self.functions.append(found)
        limits = found.required_threads, found.max_threads, found.static_shared
        return len(self.functions) - 1, *limits, *found.parameter_bytes

    def launch(self, *words):
        """A launch that was run before on the very same memory is not run again: tests repeat a run many times."""
        split = words.index("/")
        function = self.functions[int(words[0])]
        memory = self.expose([int(word) for word in words[split + 1 :]])
        before = [bytes(block) for block in memory]
        effect = FOLDER / f"{hash((function.digest, words[1:], *before))}.effect"
        if not effect.exists():
            self.run(function, *map(int, words[1:split]))
            changed = {index: block for index, block in enumerate(map(bytes, memory)) if block != before[index]}
            write_whole(effect, pickle.dumps(changed), durable=False)
        for index, block in pickle.loads(effect.read_bytes()).items():
            memory[index].raw = block

    def run(self, function, x, y, z, shared_bytes, *values):
        if function.name.startswith("grpedge_"):
            assert y == z == 1
            getattr(HOST_KERNELS, f"launch_{function.name}")(x, (ctypes.c_uint64 * len(values))(*values))
            return
        kernel, cubin = pickle.loads((FOLDER / f"{function.digest}.pickle").read_bytes())
        pointers = kernel.flat_parameters
        hidden = values[len(pointers) + 1 :]
        assert function.parameter_bytes == [8] * len(pointers) + [4] + [8] * len(hidden), "parameter layout"
        assert not any(hidden), "hidden pointers must be null"
        assert shared_bytes >= cubin.shared_bytes, "too little shared memory"
        assert all(value % each.alignment == 0 for value, each in zip(values, pointers, strict=False)), "misaligned"
        run_kernel(kernel, (x, y, z), values[: len(pointers) + 1])

    def expose(self, extents):
        """Let kernels touch the pages of live allocations, and no others. Returns those allocations."""
        libc.mprotect(self.base, self.size, 0)
        live = list(zip(extents[::2], extents[1::2], strict=True))
        for start, size in live:
            skip = start % mmap.PAGESIZE
            libc.mprotect(start - skip, size + skip, mmap.PROT_READ | mmap.PROT_WRITE)
        return [(ctypes.c_char * size).from_address(start) for start, size in live]


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    parent = os.getppid()

    def service_actions(self):
        super().service_actions()
        if os.getppid() != self.parent:
            sys.exit()


if __name__ == "__main__":
    FOLDER, HOST_KERNELS = Path(sys.argv[1]), ctypes.CDLL(sys.argv[2])
    with Server(str(FOLDER / "socket"), Client) as server:
        print("ready", flush=True)
        server.serve_forever()
