"""What plans look like. Nothing is compiled or run here."""

from functools import cache

import numpy as np
import pytest

from grpedge.compiler.plan import Planner, plan, unfused_bytes
from grpedge.compiler.targets import target_for, target_named
from grpedge.errors import UnavailableError, UsageError
from grpedge.geometry import Canvas
from grpedge.graph.architecture import Architecture
from grpedge.graph.card import Card, default_heads
from grpedge.graph.nodes import Conv, ConvWeights, Graph, Input
from grpedge.preprocess import Preprocessing

torch = pytest.importorskip("torch")

from grpedge.nn.fold import trace  # noqa: E402
from grpedge.nn.network import Network  # noqa: E402

CANVAS = Canvas(640, 640)


@cache
def network(name):
    """The Graph, with weights of zero, and a card."""
    architecture = Architecture.named(name)
    with torch.device("meta"):
        module = Network(architecture, 3)
    nodes, outputs = trace(module)
    shapes = {key.removesuffix(".weight"): value.shape for key, value in module.state_dict().items()}
    weights = {}
    for node in (node for node in nodes if isinstance(node, Conv)):
        shape = shapes.get(f"{node.name}.conv") or shapes[node.name]
        weights[node.name] = ConvWeights(np.zeros(shape, np.float32), np.zeros(node.channels, np.float32))
    card = Card(("a", "b", "c"), default_heads(architecture.strides), CANVAS, Preprocessing())
    return Graph(nodes, outputs, weights), card


def planner(name="grp-s", arch=90, **options):
    graph, card = network(name)
    return Planner(graph, CANVAS, target_for(arch), card=card, **options)


def test_unfused_bytes_are_the_published_count():
    assert round(unfused_bytes(network("grp-s")[0], CANVAS) / 1e6, 1) == 216.7


@pytest.mark.parametrize(
    ("name", "arch", "fuse", "batch"),
    [("grp-s", 90, "auto", 1), ("grp-n+p2", 120, "all", 32), ("grp-m", 89, "all", 3), ("yolov5n+p", 87, "none", 1)],
)
def test_a_plan_does_all_of_the_arithmetic_and_copies_nothing(name, arch, fuse, batch):
    program = planner(name, arch, fuse=fuse, batch=batch).plan().program
    assert sum(launch.flops for launch in program.launches) == network(name)[0].flops(CANVAS)
    assert all(launch.flops or launch.kernel.name in ("resize", "gamma", "sppf") for launch in program.launches)


def test_siblings_merge_and_concatenations_are_one_view():
    launches = {launch.label: launch for launch in planner("grp-n", fuse="none").plan().program.launches}
    assert "top_down.0.c3.enter+bypass" in launches
    for label in ("stages.2.leave", "stages.2.blocks.0.leave", "sppf.leave", "top_down.0.c3.leave"):
        assert len(dict(launches[label].kernel.constants)["GEMM"].sources) == 1


def test_a_grey_camera_gets_a_narrower_stem():
    stems = [planner("grp-n", grey=grey, fuse="none").plan().program.launches[2] for grey in (False, True)]
    assert [dict(stem.kernel.constants)["GEMM"].sources[0].channels for stem in stems] == [16, 4]


def test_k_is_split_only_where_multiprocessors_would_idle():
    assert any(launch.grid.z > 1 for launch in planner().plan().program.launches)
    assert all(launch.grid.z == 1 for launch in planner(batch=32).plan().program.launches)


def test_measured_times_overrule_the_cost_model_and_unfit_tiles_are_avoided():
    planning = planner("grp-n")
    chooser, group = planning.chooser, next(group for group in planning.groups if len(group.ways) == 3)
    chosen = chooser(group)
    other_way = next(way for way in group.ways if way[0] is not chosen[0].op)
    underdogs = [chooser.ranked(op)[-1] for op in other_way]
    chooser.seconds.update({step.key: 1.0 for step in chosen} | {step.key: 0.01 for step in underdogs})
    assert [step.key for step in chooser(group)] == [step.key for step in underdogs]
    chooser.unfit.add(underdogs[0].key)
    assert underdogs[0].key not in [step.key for step in chooser(group)]


def test_what_the_kernels_cannot_run_is_refused_by_name():
    def single(kernel, gain=1.0):
        nodes = Input("x", (), 8, 1), Conv("odd.one", ("x",), 8, kernel, 1, kernel // 2, False)
        weights = ConvWeights(np.full((8, 8, kernel, kernel), gain, np.float32), np.zeros(8, np.float32))
        return Graph(nodes, ("odd.one",), {"odd.one": weights})

    with pytest.raises(UsageError, match=r"odd\.one is 9 x 9"):
        plan(single(9), CANVAS, target_for(90))
    with pytest.raises(UsageError, match=r"odd\.one do not fit half precision"):
        plan(single(1, 1e6), CANVAS, target_for(90))
    with pytest.raises(UsageError, match="batch 0"):
        plan(single(1), CANVAS, target_for(90), batch=0)


def test_architectures_are_read_as_people_write_them():
    assert {target_named(name).arch for name in ("sm_87", "SM87", "87", "8.7")} == {87}
    assert target_named("sm_90a").arch == 90 and target_named("sm_121").shared_bytes == target_for(120).shared_bytes
    with pytest.raises(UnavailableError, match="tensorrt back end"):
        target_named("sm_75")
    with pytest.raises(UsageError, match="sm_87"):
        target_named("orin")
