"""Where a Graph's slices divide each tensor's channels."""

from grpedge.graph.nodes import Concat, Conv, Graph, Slice


def channel_cuts(graph: Graph) -> dict[str, list[int]]:
    """The channels at which each tensor, or anything that it is passed on to, is sliced; with 0 and its width."""
    cuts = {name: {0, shape.channels} for name, shape in graph.shapes.items()}
    for node in reversed(graph.nodes):
        if isinstance(node, Conv):
            continue
        offset = node.start if isinstance(node, Slice) else 0
        for source in node.sources:
            channels = graph.shapes[source].channels
            cuts[source] |= {cut + offset for cut in cuts[node.name] if 0 < cut + offset < channels}
            offset -= channels if isinstance(node, Concat) else 0
    return {name: sorted(edges) for name, edges in cuts.items()}
