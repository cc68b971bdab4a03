import pytest
import torch

from grpedge.nn.ops import interpreting

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3}


@pytest.fixture
def launches(monkeypatch):
    """Runs the kernels in the interpreter, with NaN in fresh memory, and lists their names."""
    interpreter = pytest.importorskip("grpedge.kernels.interpreter")
    names, interpret = [], interpreter.interpret

    def record(kernel, grid, output, *arguments, **constants):
        names.append(kernel.fn.__name__)
        output.fill_(float("nan"))
        interpret(kernel, grid, output, *arguments, **constants)

    monkeypatch.setattr(interpreter, "interpret", record)
    torch.manual_seed(0)
    with interpreting():
        yield names


@pytest.fixture
def pixels():
    """Random N x C x H x W: `planar`, channels-last `dense`, or a `slice` of channels whose neighbours are NaN."""

    def make(shape, dtype=torch.float32, layout="dense"):
        values = torch.randn(shape).to(dtype)
        if layout == "slice":
            nan = torch.full_like(values, float("nan"))
            wide = torch.cat([nan, values, nan], 1).contiguous(memory_format=torch.channels_last)
            return wide[:, shape[1] : 2 * shape[1]]
        return values if layout == "planar" else values.contiguous(memory_format=torch.channels_last)

    return make


@pytest.fixture
def matches_autograd(launches, pixels):
    """Compares a function on the ops with one in plain float64: every result, and the gradient of every input."""

    def run(function, inputs, dy):
        inputs = [None if each is None else each.detach().requires_grad_() for each in inputs]
        results = function(*inputs)
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        leaves = [each for each in inputs if each is not None]
        return results + list(torch.autograd.grad(results[0], leaves, dy.to(results[0].dtype)))

    def check(fused, plain, *inputs, tolerance=None):
        exact = [None if each is None else each.double() for each in inputs]
        result = plain(*exact)
        dy = pixels((result if isinstance(result, torch.Tensor) else result[0]).shape, inputs[0].dtype, "slice")
        found, expected = run(fused, inputs, dy), run(plain, exact, dy)
        assert launches, "the op fell back to plain torch"
        assert found[0].dtype == inputs[0].dtype
        for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert ours.shape == theirs.shape
            error = (ours - theirs).abs().max() / theirs.abs().max()
            assert error <= (tolerance or TOLERANCES[inputs[0].dtype]), f"tensor {index}"

    return check
