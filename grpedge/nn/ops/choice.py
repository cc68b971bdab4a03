"""The trainer's start-up question: are the fused ops right on this GPU, and are they faster?"""

import copy
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from grpedge.nn.ops.library import why_no_kernels
from grpedge.nn.ops.modules import FUSED_TWINS, use_fused_ops

_CHECKED_PICTURES = 4
_ERROR_FLOOR = 0.01
_GRADIENT = "the gradient of"
_TIMED_ROUNDS = 5
_STEPS_A_ROUND = 3


@dataclass(frozen=True)
class Choice:
    """Whether the network now runs on the fused ops, and why, in one line."""

    fused: bool
    reason: str


def accelerate(network: nn.Module, canvas: Tensor, dtype: torch.dtype | None = None) -> Choice:
    """Switch `network` to the fused ops if they agree with its plain modules on this GPU and train faster.

    `canvas` is a batch of the size that will be trained on, and `dtype` is autocast's type. The trial runs on copies
    and uses no global random numbers, so it changes nothing about the run but its speed and rounding.
    """
    obstacle = why_no_kernels(canvas.device, dtype or torch.float32) if canvas.is_cuda else "there is no GPU"
    if obstacle:
        return Choice(False, f"plain modules: {obstacle}")
    try:
        choice = choose(network, canvas, dtype)
    except Exception as error:  # A kernel that does not compile or fit on this GPU must not cost the user the run.
        choice = Choice(False, f"plain modules: the fused ops failed with {error!r:.300}")
    torch.cuda.empty_cache()
    if choice.fused:
        use_fused_ops(network)
    return choice


def choose(network: nn.Module, canvas: Tensor, dtype: torch.dtype | None) -> Choice:
    """Check each block and then the whole network, and time a training step both ways."""
    plain = copy.deepcopy(network).train()
    sample = random_like(canvas[:_CHECKED_PICTURES])
    # In a whole network, rounding changes which value a max pool picks, and with it the gradients.
    for name, block, x in [*_blocks_and_inputs(plain, sample, dtype), ("the network", plain, sample)]:
        if fault := disagreement(block, x, dtype, gradients=block is not plain):
            return Choice(False, f"plain modules: the fused ops differ from them in {name} ({fault})")
    x = random_like(canvas)
    plain_ms, fused_ms = time_steps([training_step(each, x, dtype) for each in (plain, fused_copy(plain))], x.device)
    if fused_ms < plain_ms:
        return Choice(True, f"fused ops: {fused_ms:.1f} ms a step, against {plain_ms:.1f} ms on the plain modules")
    return Choice(False, f"plain modules: {plain_ms:.1f} ms a step, against {fused_ms:.1f} ms on the fused ops")


def fused_copy(module: nn.Module) -> nn.Module:
    fused = copy.deepcopy(module)
    use_fused_ops(fused)
    return fused


def random_like(x: Tensor) -> Tensor:
    """Values on [-1, 1] in float32, the same for the same shape."""
    values = torch.empty_like(x, dtype=torch.float32, memory_format=torch.channels_last)
    return values.uniform_(-1, 1, generator=torch.Generator(x.device).manual_seed(0))


def training_step(module: nn.Module, x: Tensor, dtype: torch.dtype | None) -> Callable[[], list[Tensor]]:
    """A function that runs `module` forward and backward, and returns its outputs."""
    gradients: list[Tensor] = []

    def step() -> list[Tensor]:
        module.zero_grad()
        x.grad = None
        with torch.autocast(x.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            result = module(x)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        if not gradients:
            gradients.extend(random_like(output).flip(3).to(output.dtype) for output in outputs)
        torch.autograd.backward(outputs, gradients)
        return [output.detach() for output in outputs]

    return step


def disagreement(plain: nn.Module, x: Tensor, dtype: torch.dtype | None, gradients: bool = True) -> str | None:
    """The first output, gradient or running statistic that the ops get wrong, if any.

    Wrong is further from the plain module in float32 than three times the plain module's own error in `dtype`, plus
    1%. Without `gradients`, those need only be finite.
    """
    x = x.to(dtype or x.dtype)
    reference = _results(copy.deepcopy(plain), x.float(), None)
    usual, errors = (
        {name: float((found[name] - value).norm() / value.norm().clamp_min(1e-12)) for name, value in reference.items()}
        for found in (_results(copy.deepcopy(plain), x, dtype), _results(fused_copy(plain), x, dtype))
    )
    # A tensor of a few values can be nearly exact by luck.
    typical = statistics.median(error for name, error in usual.items() if _GRADIENT in name) if gradients else 0
    for name, error in errors.items():
        explained = max(usual[name], typical)
        limit = 3 * explained + _ERROR_FLOOR if gradients or _GRADIENT not in name else math.inf
        if not error < limit:
            return f"{name} is off by {error:.1%}, and rounding explains {explained:.1%}"
    return None


def time_steps(steps: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Each step's median milliseconds, taken in turns after a round that warms up."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def milliseconds(step: Callable[[], object]) -> float:
        start = now()
        for _ in range(_STEPS_A_ROUND):
            step()
        return (now() - start) * 1000 / _STEPS_A_ROUND

    rounds = [[milliseconds(step) for step in steps] for _ in range(1 + _TIMED_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _results(module: nn.Module, x: Tensor, dtype: torch.dtype | None) -> dict[str, Tensor]:
    x = x.detach().requires_grad_()
    results: dict[str, Tensor | None] = {f"output {i}": y for i, y in enumerate(training_step(module, x, dtype)())}
    results[f"{_GRADIENT} the input"] = x.grad
    results |= {f"{_GRADIENT} {name}": value.grad for name, value in module.named_parameters()}
    results |= dict(module.named_buffers())
    return {name: value.float() for name, value in results.items() if value is not None}


def _outermost_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if type(child) in FUSED_TWINS:
            yield prefix + name, child
        else:
            yield from _outermost_blocks(child, f"{prefix}{name}.")


def _blocks_and_inputs(
    network: nn.Module, canvas: Tensor, dtype: torch.dtype | None
) -> list[tuple[str, nn.Module, Tensor]]:
    """Each block that would be switched, with a random input of the shape that it sees."""
    inputs: dict[nn.Module, Tensor] = {}
    blocks = list(_outermost_blocks(network))

    def record(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[block] = random_like(arguments[0])

    hooks = [block.register_forward_pre_hook(record) for _, block in blocks]
    training_step(network, canvas, dtype)()
    for hook in hooks:
        hook.remove()
    return [(name, block, inputs[block]) for name, block in blocks if block in inputs]
