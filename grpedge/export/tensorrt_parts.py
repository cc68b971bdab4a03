"""The parts of a Graph that `--plugin blocks` hands to the plugin.

They are the stem, and wherever channels are split and joined again. That finds each ResC2Net and each PConv without
knowing them by name.
"""

from collections.abc import Iterator, Sequence

from grpedge.graph.nodes import Concat, Conv, Graph, Input, Node, Slice

_CHANNEL_MULTIPLE = 8  # TensorRT's channels-last format pads to it, and a Program's tensors are dense


def split_parts(graph: Graph) -> Iterator[Graph]:
    """Each run of nodes from a split to the concatenation that closes it, with the 1x1s on either side."""
    nodes = graph.nodes
    last_use = {source: index for index, node in enumerate(nodes) for source in node.sources}
    last_use |= dict.fromkeys(graph.outputs, len(nodes))
    taken = 0
    for start, split in enumerate(nodes):
        if start < taken or not isinstance(split, Slice):
            continue
        reach = 0
        for join in range(start, len(nodes)):
            if reach <= join and isinstance(nodes[join], Concat):
                break
            reach = max(reach, last_use.get(nodes[join].name, 0))
        else:
            return
        stop = join + 1
        while stop < len(nodes) and _is_1x1(nodes[stop]) and nodes[stop].sources == (nodes[join].name,):
            stop += 1
        if start > taken and _is_1x1(nodes[start - 1]) and split.sources == (nodes[start - 1].name,):
            start -= 1
        taken = stop
        outputs = tuple(node.name for node in nodes[start:stop] if last_use.get(node.name, 0) >= stop)
        part = _subgraph(graph, nodes[start:stop], outputs)
        if all(part.shapes[name].channels % _CHANNEL_MULTIPLE == 0 for name in (*inputs_of(part), *outputs)):
            yield part


def stem_part(graph: Graph) -> Graph | None:
    """The first convolution. The gamma kernel writes its input in a layout of its own, so the two go together."""
    canvas, stem, *rest = graph.nodes
    fits = isinstance(stem, Conv) and stem.channels % _CHANNEL_MULTIPLE == 0
    alone = not any(canvas.name in node.sources for node in rest)
    return _subgraph(graph, [stem], (stem.name,)) if fits and alone else None


def inputs_of(part: Graph) -> list[str]:
    return [node.name for node in part.nodes if isinstance(node, Input)]


def _is_1x1(node: Node) -> bool:
    return isinstance(node, Conv) and node.kernel == 1


def _subgraph(graph: Graph, nodes: Sequence[Node], outputs: tuple[str, ...]) -> Graph:
    inside = {node.name for node in nodes}
    outside = dict.fromkeys(source for node in nodes for source in node.sources if source not in inside)
    inputs = [Input(name, (), graph.shapes[name].channels, graph.shapes[name].stride) for name in outside]
    return Graph((*inputs, *nodes), outputs, {name: each for name, each in graph.weights.items() if name in inside})
