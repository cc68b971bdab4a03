import json

import pytest

from grpedge.graph.model import save_model
from tests.csrc.programs import tiny_model

pytest.importorskip("triton")


@pytest.mark.parametrize("arch", ["sm_87", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_the_most_fused_grp_s_meets_its_targets(cli, arch):
    pytest.importorskip("torch")
    run = cli("plan", "--model", "grp-s", "--arch", arch, "--fuse", "all", "--json")
    assert run.exit_code == 0, run.stderr
    report = json.loads(run.stdout)
    launches = report["launches"]
    assert len(launches) + 1 <= 48  # NMS is one more
    assert report["bytes"] == sum(launch["bytes"] for launch in launches) <= report["unfused_bytes"] / 2
    assert not any(launch["spill_bytes"] for launch in launches)
    assert all(launch["tensor_cores"] and launch["load_bytes"] == 16 for launch in launches if launch["flops"])
    # The widest load could be the weights' alone.
    assert not any("LDG.2" in launch["loads"] for launch in launches if launch["flops"])
    convs = [launch for launch in launches if launch["kernel"] == "conv"]
    assert {kind for launch in convs for kind in launch["loads"] if kind.startswith("LDGSTS")} == {"LDGSTS.16"}
    assert all(launch["dependent_launch"] == (arch == "sm_90") for launch in launches)
    assert [launch["kernel"] for launch in launches if launch["kernel"] in ("res2", "split_add")] == ["res2"] * 6 + [
        "split_add"
    ]


def test_the_table_names_each_launch_and_the_totals(cli, tmp_path):
    save_model(tiny_model(), tmp_path / "tiny.grp")
    run = cli("plan", "--model", tmp_path / "tiny.grp", "--arch", "8.7", "--batch", 2)
    assert run.exit_code == 0, run.stderr
    assert all(
        word in run.stdout
        for word in ("sm_87, 32x64, batch 2", "resize", "HMMA", "5 launches before NMS", "0 bytes spilled")
    )
    assert "cost model" in run.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--arch", "sm_75"], "tensorrt"),
        (["--arch", "sm_87", "--fuse", "most"], "auto, all, none"),
        (["--arch", "sm_87", "--batch", "0"], "from 1 to"),
        (["--arch", "sm_87", "--tune"], "leave out --arch"),
        (["--device", "99"], "--arch sm_87"),
    ],
)
def test_wrong_usage_names_the_way_out(cli, arguments, advice):
    run = cli("plan", "--model", "bearing-demo", *arguments)
    assert run.exit_code == 2 and advice in run.stderr
