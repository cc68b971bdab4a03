"""The torch ops against the plain modules: are they right on this GPU, and how long does a training step take?"""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from acceptance.results import Result, Setup
from grpedge.graph.model import load_model
from grpedge.nn import blocks, ops
from grpedge.nn.fold import rebuild
from grpedge.nn.ops.choice import disagreement, fused_copy, random_like, time_steps, training_step
from grpedge.nn.ops.gamma import plain_gamma

BATCH = 32
TARGET_RATIO = 1.5  # eager cuDNN's time for a ResC2Net step, over ours


def run(setup: Setup) -> Iterator[Result]:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = setup.on_gpu
    device, batch = ("cuda", BATCH) if setup.on_gpu else ("cpu", 2)
    dtype = torch.bfloat16 if setup.on_gpu else torch.float16  # the interpreter has no bfloat16
    network = rebuild(load_model(setup.model_path)).train().to(device, memory_format=torch.channels_last)

    def batch_of(channels: int, stride: int) -> Tensor:
        shape = batch, channels, setup.canvas.height // stride, setup.canvas.width // stride
        return random_like(torch.empty(shape, device=device))

    with nullcontext() if setup.on_gpu else ops.interpreting():
        stages = [(stage, 4 << index) for index, stage in enumerate(network.stages)]
        for stage, stride in stages if setup.on_gpu else stages[-1:]:
            yield _measure(stage, batch_of(stage.enter.conv.in_channels, stride), dtype, TARGET_RATIO)
        channels = 256 if setup.on_gpu else 16
        yield _measure(blocks.PConv(channels).to(device), batch_of(channels, 8), dtype)
        yield _gamma(batch_of(3, 1).abs() ** 2)
        if setup.on_gpu:
            small = blocks.ResC2Net(24, 40, hidden=20).to(device)
            for each in (torch.float16, None):
                fault = disagreement(small, batch_of(24, 32)[:3, :, 1:], each)
                yield Result(f"ResC2Net of odd sizes in {each or torch.float32}", not fault, fault or "")
            choice = ops.accelerate(network, batch_of(3, 1), dtype)
            yield Result("the trainer's choice for the whole network", "ms a step" in choice.reason, choice.reason)
            yield _compiled(small, batch_of(24, 32))


def _measure(plain: nn.Module, x: Tensor, dtype: torch.dtype, target: float | None = None) -> Result:
    name = f"a training step of {type(plain).__name__} on {'x'.join(map(str, x.shape))} in {dtype}"
    if fault := disagreement(plain, x[:4], dtype):
        return Result(name, False, fault)
    if not x.is_cuda:
        return Result(name, True, "not timed without a GPU")

    def steps() -> list[Callable[[], object]]:
        modules = copy.deepcopy(plain), fused_copy(plain)
        return [training_step(module, x.to(dtype).requires_grad_(), dtype) for module in modules]

    # A graph leaves out the host's time, which on a large GPU can exceed that of the kernels.
    times = time_steps([*steps(), *map(_as_graph, steps())], x.device)
    figures = dict(zip(("cudnn_ms", "ops_ms", "cudnn_graph_ms", "ops_graph_ms"), times, strict=True))
    figures |= {"ratio": times[0] / times[1], "graph_ratio": times[2] / times[3]}
    verdict = f"the target of {target}x is {'met' if figures['ratio'] >= target else 'MISSED'}" if target else ""
    return Result(name, True, verdict, figures)


def _as_graph(step: Callable[[], object]) -> Callable[[], object]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda: (graph.replay(), step)  # The step holds the tensors that the graph uses.


def _gamma(images: Tensor) -> Result:
    images = images.clamp_min(0.01).requires_grad_()
    dy = random_like(images)

    def step(function: Callable[[Tensor, None], Tensor]) -> list[Tensor]:
        y = function(images, None)
        return [y.detach(), *torch.autograd.grad(y, images, dy)]

    functions = plain_gamma, torch.ops.grpedge.gamma
    error = max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(*map(step, functions), strict=True))
    figures = {"error": error}
    if images.is_cuda:
        plain_ms, ops_ms = time_steps([lambda each=each: step(each) for each in functions], images.device)
        figures |= {"torch_ms": plain_ms, "ops_ms": ops_ms, "ratio": plain_ms / ops_ms}
    return Result("gamma, forward and backward", error < 1e-4, figures=figures)


def _compiled(plain: nn.Module, x: Tensor) -> Result:
    gradients = []
    for wrap in (lambda module: module, lambda module: torch.compile(module, fullgraph=True)):
        module = fused_copy(plain)
        training_step(wrap(module), x, torch.float16)()
        gradients.append(torch.cat([each.grad.flatten() for each in module.parameters()]))
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    return Result("ResC2Net under torch.compile", error < 0.01, figures={"error": error})
