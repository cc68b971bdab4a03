"""Every kernel against torch or the host's preprocessing, on awkward shapes."""

from collections.abc import Iterator, Sequence

from acceptance.layer_cases import CASES, TOLERANCE, Case
from acceptance.pixel_cases import PIXEL_CASES, PixelCase
from acceptance.results import Result, Setup
from grpedge.compiler import build
from grpedge.compiler.driver import Device
from grpedge.compiler.gpu import GpuExecutor
from grpedge.compiler.host import HostExecutor
from grpedge.compiler.program import CompiledProgram
from grpedge.compiler.targets import target_for


def run(setup: Setup) -> Iterator[Result]:
    # In the interpreter the test suite goes through all the cases.
    return check([*CASES, *PIXEL_CASES] if setup.on_gpu else [CASES[0], PIXEL_CASES[0]], setup.on_gpu)


def check(cases: Sequence[Case | PixelCase], on_gpu: bool) -> Iterator[Result]:
    device = Device(0) if on_gpu else None  # While it lives, the context outlasts each case's executor.
    target = device.target() if device else target_for(90)
    programs = [case.program(target) for case in cases]
    kernels = [launch.kernel for program in programs for launch in program.launches]
    cubins = build.compile_kernels(kernels, target.arch) if on_gpu else {}
    for case, program in zip(cases, programs, strict=True):
        if on_gpu:
            own = {launch.kernel: cubins[launch.kernel] for launch in program.launches}
            if max(cubin.shared_bytes for cubin in own.values()) > target.shared_bytes:
                yield Result(case.name, None, "this GPU has too little shared memory for it")
                continue
            if hazard := max(cubin.hazard for cubin in own.values()):
                yield Result(case.name, None, f"ptxas made faulty code, so the planner would drop this tile: {hazard}")
                continue
        executor = GpuExecutor(CompiledProgram(program, target.arch, own)) if on_gpu else HostExecutor(program, seed=0)
        error, limit = case.error(executor), TOLERANCE if isinstance(case, Case) else 1
        executor.close()
        yield Result(case.name, error <= limit, figures={"error": error, "limit": limit})
