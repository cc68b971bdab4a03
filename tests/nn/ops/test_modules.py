import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

from grpedge.backends.cpu_runtime import forbid_telemetry
from grpedge.graph.architecture import Architecture
from grpedge.nn import blocks, ops
from grpedge.nn.fold import trace
from grpedge.nn.network import Network


def stack(kit, depth=1):
    return nn.Sequential(kit.ConvUnit(3, 16, 3, 2), kit.ResC2Net(16, 16, depth), kit.PConv(16))


def twins(depth=1):
    plain, fused = stack(blocks, depth), stack(ops, depth)
    fused.load_state_dict(plain.state_dict())
    return plain, fused


def test_training_steps_match_the_plain_modules(launches):
    plain, fused = twins(depth=2)
    before = copy.deepcopy(plain.state_dict())
    x, target = torch.rand(2, 3, 10, 12), torch.randn(2, 16, 5, 6)
    for network in (plain, fused):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.2, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x), target).backward()
            optimizer.step()
    assert list(fused.state_dict()) == list(before)
    for name, value in fused.state_dict().items():
        change, expected = value - before[name], plain.state_dict()[name] - before[name]
        assert (change - expected).abs().max() <= 2e-3 * expected.abs().max(), name
    assert launches.count("conv") == 3 * 2 * 12, "every convolution of the block, forward and backward"


@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda network: network[1].blocks[0].chain[1].norm.eval()])
def test_frozen_statistics_are_used_and_stay(launches, freeze):
    plain, fused = twins()
    freeze(plain), freeze(fused)
    x = torch.rand(2, 3, 8, 8)
    torch.testing.assert_close(fused(x), plain(x), atol=1e-4, rtol=0)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


def test_on_a_cpu_they_are_the_plain_modules():
    plain, fused = twins()
    x = torch.rand(2, 3, 8, 8)
    assert torch.equal(fused(x), plain(x))


def test_sync_batch_norm_is_never_bypassed(launches):
    nn.SyncBatchNorm.convert_sync_batchnorm(ops.ResC2Net(8, 8))(torch.rand(2, 8, 4, 4))
    assert not launches


def test_compiled_whole_under_autocast(launches):
    eager = nn.Sequential(ops.Gamma(), *twins()[1]).to(memory_format=torch.channels_last)
    traced = copy.deepcopy(eager)
    x, dy = torch.rand(2, 3, 8, 8), torch.randn(2, 16, 4, 4)
    runs = []
    for network, run in ((eager, eager), (traced, torch.compile(traced, backend="aot_eager", fullgraph=True))):
        launches.clear()
        with torch.autocast("cpu", torch.float16):
            y = run(x)
        y.backward(dy.half())
        runs.append(([y, *network.buffers(), *(each.grad for each in network.parameters())], sorted(launches)))
    torch.testing.assert_close(runs[1][0], runs[0][0])
    assert runs[1][1] == runs[0][1] != []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_has_standard_operators_only(launches, dynamo):
    forbid_telemetry()
    runtime = pytest.importorskip("onnxruntime")
    network, x = nn.Sequential(ops.Gamma(), *twins()[1]).eval(), torch.rand(2, 3, 8, 8) ** 2
    file = io.BytesIO()
    if dynamo:
        pytest.importorskip("onnxscript")
        program = torch.onnx.export(network, (x,), input_names=["x"], dynamo=True, verbose=False)
        file.write(program.model_proto.SerializeToString())
    else:
        torch.onnx.export(network, (x,), file, input_names=["x"], dynamo=False)
    (y,) = runtime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(y, network(x).detach(), atol=1e-5)


def test_a_switched_network_keeps_its_parameters_and_folds_alike(launches):
    network = Network(Architecture.named("grp-n"), 2)
    graph, state = trace(network), network.state_dict(keep_vars=True)
    ops.use_fused_ops(network)
    assert isinstance(network.stages[0], ops.ResC2Net)
    assert trace(network) == graph
    assert [(name, id(value)) for name, value in network.state_dict(keep_vars=True).items()] == [
        (name, id(value)) for name, value in state.items()
    ]
