"""Between the torch modules and a Model: trace them into a Graph, and rebuild them from its state."""

import operator
from itertools import accumulate
from typing import Any

import torch
from torch import fx, nn

from grpedge.errors import InputError
from grpedge.graph.card import Card
from grpedge.graph.model import Model
from grpedge.graph.nodes import Add, Concat, Conv, Input, MaxPool, Node, Shape, Slice, Upsample
from grpedge.nn.blocks import ConvUnit
from grpedge.nn.network import Network


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, ConvUnit) or super().is_leaf_module(m, module_qualified_name)


def fold(network: Network, card: Card) -> Model:
    """A Model with a copy of the network's weights."""
    nodes, outputs = trace(network)
    state = {
        name: value.detach().to("cpu", torch.float32).contiguous().numpy().copy()
        for name, value in network.state_dict().items()
        if value.is_floating_point()
    }
    return Model(card, network.architecture, nodes, outputs, state)


def rebuild(model: Model) -> Network:
    """The model's modules, in float32 and in evaluation mode."""
    settings = model.architecture, len(model.card.class_names), len(model.card.heads[0].anchors_wh)
    # Built without memory, and filled only if the file's own tensors fit.
    with torch.device("meta"):
        network = Network(*settings)
    state = {name: torch.tensor(value, dtype=torch.float32) for name, value in model.state.items()}
    try:
        network.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise InputError("the model file is damaged: its weights do not fit its architecture") from error
    return network.eval()


def trace(module: nn.Module, channels: int = 3) -> tuple[tuple[Node, ...], tuple[str, ...]]:
    """The nodes and output names of a network or block that takes one tensor."""
    nodes: dict[fx.Node, Node] = {}
    shapes: dict[str, Shape] = {}
    *steps, last = _Tracer().trace(module).nodes
    for step in steps:
        if step.op == "call_method" and step.target in ("chunk", "split"):
            continue  # Each index into the result becomes a Slice.
        node = Input("canvas", (), channels, 1) if step.op == "placeholder" else _node(step, module, nodes, shapes)
        shapes[node.name] = node.shape([shapes[source] for source in node.sources])
        nodes[step] = node
    return tuple(nodes.values()), tuple(nodes[step].name for step in last.all_input_nodes)


def _node(step: Any, root: nn.Module, nodes: dict[fx.Node, Node], shapes: dict[str, Shape]) -> Node:
    if step.target is operator.getitem:
        split, index = step.args
        source, parts = nodes[split.args[0]].name, split.args[1]
        sizes = [shapes[source].channels // parts] * parts if split.target == "chunk" else parts
        edges = [0, *accumulate(sizes)]
        return Slice(step.name, (source,), edges[index], edges[index + 1])
    if step.target is torch.cat:
        return Concat(step.name, tuple(nodes[source].name for source in step.args[0]))
    sources = tuple(nodes[source].name for source in step.args)
    if step.target is operator.add:
        return Add(step.name, sources)
    module: Any = root.get_submodule(step.target) if step.op == "call_module" else None
    if isinstance(module, nn.Upsample):
        return Upsample(step.name, sources)
    if isinstance(module, nn.MaxPool2d) and isinstance(module.kernel_size, int):
        return MaxPool(step.name, sources, module.kernel_size)
    if isinstance(module, ConvUnit | nn.Conv2d):
        conv = module.conv if isinstance(module, ConvUnit) else module
        geometry = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        return Conv(step.target, sources, conv.out_channels, *geometry, silu=conv is not module)
    raise TypeError(f"a Graph has no node for {step.format_node()}")
