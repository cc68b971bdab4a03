import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.nn import functional

from grpedge import InputError, UsageError
from grpedge.graph.model import BUNDLED, load_model, save_model
from grpedge.nn.fold import rebuild
from grpedge.nn.untrained import untrained_model


@pytest.fixture(scope="module")
def model():
    return untrained_model("grp-n", size=64)


@pytest.fixture
def path(model, tmp_path):
    save_model(model, tmp_path / "m.grp", half=False)
    return tmp_path / "m.grp"


def test_everything_survives_saving(model, path):
    loaded = load_model(path)
    assert (loaded.card, loaded.architecture, loaded.nodes) == (model.card, model.architecture, model.nodes)
    assert all(np.array_equal(loaded.state[name], value) for name, value in model.state.items())


def test_folded_weights_compute_what_the_modules_do(model):
    x, folded = torch.rand(1, 16, 8, 8), model.graph.weights["downs.0"]
    ours = functional.conv2d(x, torch.tensor(folded.weight), torch.tensor(folded.bias), 2, 1)
    torch.testing.assert_close(functional.silu(ours), rebuild(model).downs[0](x), atol=1e-4, rtol=1e-4)


def rewrite_header(path, change):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["grpedge"])
    save_file(load_file(path), path, {"grpedge": json.dumps(header | change)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1000]), "cut short"),
        (lambda path: path.write_bytes(b""), "not a grpedge model"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "checksum"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"class1", b"class7")), "checksum"),
        (lambda path: save_file({"w": np.ones(3)}, path), "another program"),
        (lambda path: rewrite_header(path, {"format_version": 2}), "format 2.*upgrade grpedge"),
        (lambda path: save_file({}, path, {"grpedge": "[" * 100_000}), "damaged"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_named_with_its_cause(path, spoil, cause):
    spoil(path)
    with pytest.raises(InputError, match=rf"m\.grp.*{cause}"):
        load_model(path)


def test_an_unknown_model_is_wrong_usage_and_the_bundled_ones_are_named():
    with pytest.raises(UsageError, match=r"stele: no such model file.*steel"):
        load_model("stele")


def test_weights_that_half_precision_cannot_hold_are_not_saved(model, tmp_path):
    huge = replace(model, state={**model.state, "stem.conv.weight": model.state["stem.conv.weight"] * 1e9})
    with pytest.raises(ValueError, match="stem are not finite"):
        save_model(huge, tmp_path / "m.grp")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "credit"), [("steel", "Northeastern"), ("steel-fast", "Northeastern"), ("bearing-demo", "synthetic")]
)
def test_bundled_models_are_small_and_credited(name, credit):
    assert (BUNDLED / f"{name}.grp").stat().st_size < 4_000_000
    assert credit.lower() in load_model(name).card.origin.lower()
