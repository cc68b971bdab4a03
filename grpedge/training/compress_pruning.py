"""A smaller network that starts from a trained one: plainer blocks, fewer of them, and its strongest channels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from grpedge.graph.architecture import Architecture
from grpedge.graph.cuts import channel_cuts
from grpedge.graph.model import Model
from grpedge.graph.nodes import Add, Conv, Graph, Input, Slice
from grpedge.nn.fold import fold, trace
from grpedge.nn.network import Network

_NORM = ("norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
_UNIT = ("conv.weight", *_NORM)

Run = tuple[str, int]  # a convolution, and which of the runs of channels that slices divide its result into


def prune(model: Model, architecture: Architecture) -> Model:
    """The model cut down to `architecture`, which is nowhere wider or deeper. It needs training to recover."""
    if model.architecture.pconv and not architecture.pconv:
        model = _without_pconv(model)
    if model.architecture.res2 and not architecture.res2:
        model = _without_res2(model)
    pupil = fold(_network(model, architecture), model.card)
    theirs, ours = _Runs(model.graph), _Runs(pupil.graph)
    strength = _strength(model, theirs)
    kept: dict[Run, np.ndarray] = {}
    for group in ours.groups():
        total = sum(strength[run] for run in group)
        kept |= dict.fromkeys(group, np.sort(np.argsort(-total, kind="stable")[: ours.width(group[0])]))

    state = {}
    for conv in pupil.graph.convs:
        rows = np.concatenate([theirs.start(run) + kept[run] for run in ours.of[conv.name]])
        for name in (name for name in pupil.state if name.startswith(f"{conv.name}.")):
            state[name] = model.state[name][rows].astype(np.float32)
            if state[name].ndim == 4 and (read := ours.of[conv.sources[0]]):
                widths = [theirs.width(run) for run in theirs.read_by[conv.name]]
                state[name] = _columns(state[name], widths, [kept[run] for run in read])
    return replace(pupil, state=state)


def _columns(weight: np.ndarray, widths: list[int], kept: list[np.ndarray]) -> np.ndarray:
    """A dropped residual block would have passed its input on, so its columns join those of the last one left."""
    parts = np.split(weight, np.cumsum(widths)[:-1], axis=1)
    parts[len(kept) - 1] = np.sum(parts[len(kept) - 1 :], axis=0)
    return np.concatenate([part[:, channels] for part, channels in zip(parts, kept, strict=False)], axis=1)


class _Runs:
    """Which runs make up each tensor, and which must keep the same channels because they are added together."""

    def __init__(self, graph: Graph) -> None:
        self._cuts = channel_cuts(graph)
        self.of: dict[str, list[Run]] = {}
        self.read_by: dict[str, list[Run]] = {}
        self._tied: dict[Run, list[Run]] = {}
        for node in graph.nodes:
            sources = [run for name in node.sources for run in self.of[name]]
            if isinstance(node, Conv):
                self.read_by[node.name] = sources
                self.of[node.name] = [(node.name, index) for index in range(len(self._cuts[node.name]) - 1)]
                self._tied |= {run: [run] for run in self.of[node.name]}
            elif isinstance(node, Slice):
                starts = accumulate(map(self.width, sources), initial=0)
                self.of[node.name] = [r for r, at in zip(sources, starts, strict=False) if node.start <= at < node.stop]
            elif isinstance(node, Add):
                for first, second in zip(*(self.of[name] for name in node.sources), strict=True):
                    group = [*self._tied[first], *self._tied[second]]
                    self._tied |= dict.fromkeys(group, group)
                self.of[node.name] = self.of[node.sources[1]]
            else:
                self.of[node.name] = [] if isinstance(node, Input) else sources

    def groups(self) -> list[list[Run]]:
        return [group for run, group in self._tied.items() if run == group[0]]

    def start(self, run: Run) -> int:
        return self._cuts[run[0]][run[1]]

    def width(self, run: Run) -> int:
        return self._cuts[run[0]][run[1] + 1] - self.start(run)


def _strength(model: Model, runs: _Runs) -> Mapping[Run, np.ndarray]:
    """Each channel's share of what its readers take in: its spread, which BatchNorm's gain sets, times its weights."""
    strength = {run: np.zeros(runs.width(run)) for group in runs.groups() for run in group}
    for conv in model.graph.convs:
        read = runs.read_by[conv.name]
        if read:
            spreads = [_spread(model, runs, run) for run in read]
            taken = np.sqrt(np.square(model.graph.weights[conv.name].weight).sum(axis=(0, 2, 3))) * np.concatenate(
                spreads
            )
            edges = pairwise(np.cumsum([0, *map(len, spreads)]))
            for run, (start, stop) in zip(read, edges, strict=True):
                strength[run] += taken[start:stop] / max(taken.sum(), 1e-12)
    return strength


def _spread(model: Model, runs: _Runs, run: Run) -> np.ndarray:
    gain = model.state.get(f"{run[0]}.norm.weight")
    return np.ones(runs.width(run)) if gain is None else np.abs(gain[runs.start(run) :][: runs.width(run)])


def _without_pconv(model: Model) -> Model:
    """The sum of a PConv's taps, which is what it does to an even area, moves into the two 1x1s that read it."""
    state = dict(model.state)
    for name in [name for name in state if name.endswith(".pconv.conv.weight")]:
        mixing = state.pop(name).astype(np.float32).sum(axis=(2, 3))
        for reader in ("enter", "bypass"):
            key = name.replace("pconv", f"c3.{reader}")
            state[key] = weight = state[key].astype(np.float32)
            weight[:, : len(mixing), 0, 0] = weight[:, : len(mixing), 0, 0] @ mixing
    return _rewired(model, replace(model.architecture, pconv=False), state)


def _without_res2(model: Model) -> Model:
    """Each ResC2Net becomes a C3, whose bottlenecks begin as the Res2 blocks would be without their 3x3s."""
    state = {name: value for name, value in model.state.items() if not name.startswith("stages.")}
    for index, depth in enumerate(model.architecture.depths):
        path = f"stages.{index}"
        for part in _UNIT:
            halves = np.split(model.state[f"{path}.enter.{part}"], 2)
            state[f"{path}.bypass.{part}"], state[f"{path}.enter.{part}"] = halves
            state[f"{path}.leave.{part}"] = model.state[f"{path}.leave.{part}"]
            for block in (f"{path}.blocks.{at}" for at in range(depth)):
                state[f"{block}.mix.{part}"] = model.state[f"{block}.enter.{part}"]
                closing = model.state[f"{block}.leave.{part}"]
                state[f"{block}.spatial.{part}"] = (
                    np.pad(closing, [(0, 0), (0, 0), (1, 1), (1, 1)]) if closing.ndim == 4 else closing
                )
        bypass, *chain = np.split(state[f"{path}.leave.conv.weight"], 2 + depth, axis=1)
        state[f"{path}.leave.conv.weight"] = np.concatenate([sum(chain), bypass], axis=1)
    return _rewired(model, replace(model.architecture, res2=False), state)


def _rewired(model: Model, architecture: Architecture, state: Mapping[str, np.ndarray]) -> Model:
    return Model(model.card, architecture, *trace(_network(model, architecture)), state)


def _network(model: Model, architecture: Architecture) -> Network:
    return Network(architecture, len(model.card.class_names), len(model.card.heads[0].anchors_wh))
