"""Where training runs: the device, its number format, and the other processes that torchrun started."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from grpedge.errors import GrpEdgeError, UnavailableError, UsageError

T = TypeVar("T")
_LONGEST_WAIT = timedelta(hours=2)  # the others wait while the first process validates
_MOST_LOADERS = 8
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    world: int = 1

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> Machine:
        """`device` is auto, cpu or a GPU's index. Under torchrun, auto gives each process its own GPU."""
        chosen = _device(device.lower())
        precision = precision.lower()
        offered = _precisions(chosen)
        if precision not in ("auto", *offered):
            raise UnavailableError(f"precision {precision}: training on this {chosen.type} runs {', '.join(offered)}")
        dtype = _DTYPES[offered[0] if precision == "auto" else precision]
        return cls(chosen, dtype, int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def leads(self) -> bool:
        """Only the first process validates, reports and writes files."""
        return self.rank == 0

    @property
    def loaders(self) -> int:
        """The processes that prepare batches for this one. On a CPU the cores are better spent on the network."""
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return min(max(cores - 1, 1), _MOST_LOADERS) if self.on_gpu else 0

    def __str__(self) -> str:
        place = (
            torch.cuda.get_device_name(self.device) if self.on_gpu else f"the CPU ({torch.get_num_threads()} threads)"
        )
        precision = next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)
        return f"{place} in {precision}" + (f", {self.world} processes" if self.world > 1 else "")

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Meet the other processes, if there are any and that has not been done."""
        if self.on_gpu:
            torch.cuda.set_device(self.device)
        if self.world == 1 or distributed.is_initialized():
            yield
            return
        distributed.init_process_group("nccl" if self.on_gpu else "gloo", timeout=_LONGEST_WAIT)
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the processes, in place."""
        if self.world > 1:
            distributed.all_reduce(values)
        return values.div_(self.world)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the first process, and give its result or its error to all."""
        if self.world == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except GrpEdgeError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], GrpEdgeError):
            raise outcome[0]
        result: T = outcome[0]
        return result


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if name != "auto" and not name.isdecimal():
        raise UsageError(f"device {name!r}: use auto, cpu or a GPU's index such as 0")
    index = int(os.environ.get("LOCAL_RANK", 0) if name == "auto" else name)
    if index >= torch.cuda.device_count():
        raise UnavailableError(
            f"device {index}: torch sees {torch.cuda.device_count()} GPUs here; see `grpedge doctor`"
        )
    return torch.device("cuda", index)


def _precisions(device: torch.device) -> tuple[str, ...]:
    """The fastest first. bfloat16 without the hardware for it is emulated, and slower than float32."""
    if device.type == "cuda":
        return ("bf16", "fp16", "fp32") if torch.cuda.get_device_capability(device)[0] >= 8 else ("fp16", "fp32")
    return ("bf16", "fp32") if torch.cpu._is_avx512_bf16_supported() else ("fp32", "bf16")
