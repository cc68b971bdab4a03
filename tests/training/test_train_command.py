import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from grpedge.data.synthetic import write_bearings
from grpedge.graph.model import load_model
from grpedge.training.learner import Learner
from grpedge.training.run_folder import RunFolder

QUICK = ("--epochs", 2, "--batch", 8)


@pytest.fixture
def pictures(spots, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(spots.root, tmp_path / "零件 [1]")


def test_a_run_is_written_resumed_and_never_overwritten(cli, pictures, tmp_path, monkeypatch):
    step = Learner.step

    def step_until_ctrl_c(learner, batch, number, rate):
        if number == 3:
            raise KeyboardInterrupt
        return step(learner, batch, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step_until_ctrl_c)
        cut = cli("train", pictures, *QUICK)
    folder = tmp_path / "runs" / pictures.name
    assert cut.exit_code == 130 and "--resume 'runs/零件 [1]'" in cut.stderr and "epoch 1/2" in cut.stderr

    label = pictures / "train" / "labels" / "0.txt"
    text = label.read_text()
    label.write_text("0 0.5 0.5 0.3 0.3\n")
    edited = cli("train", "--resume", folder)
    assert edited.exit_code == 1 and "labels or settings have changed" in edited.stderr
    label.write_text(text)
    assert cli("train", "--resume", folder, "--epochs", 9).exit_code == 2

    resumed = cli("train", "--resume", folder, "--json")
    assert resumed.exit_code == 0 and "epoch 1/2" not in resumed.stderr and " left" in resumed.stderr
    assert json.loads(resumed.stdout)["epochs"] == 2
    assert resumed.stderr.splitlines()[-1].startswith("Next: grpedge val ")
    assert load_model(folder / "model.grp").card.class_names == ("bright", "dark")
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")

    again = cli("train", pictures, "--out", folder)
    assert again.exit_code == 2 and "--overwrite" in again.stderr


def test_it_stops_before_the_first_step_without_labels(cli, pictures, tmp_path):
    for split in ("train", "val"):
        shutil.rmtree(pictures / split / "labels")
    run = cli("train", pictures)
    assert run.exit_code == 1 and "label" in run.stderr and pictures.name in run.stderr
    assert not (tmp_path / "runs").exists()


def test_a_damaged_picture_stops_it_before_the_first_step(cli, pictures, tmp_path):
    picture = pictures / "train" / "images" / "3.png"
    picture.write_bytes(picture.read_bytes()[:-900])
    run = cli("train", pictures)
    assert run.exit_code == 1 and "3.png" in run.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("arguments", [(), (".", "--device", "99"), (".", "--precision", "int8"), (".", "-o", "a.grp")])
def test_wrong_usage(cli, arguments):
    assert cli("train", *arguments).exit_code == 2


def test_tiled_training_records_its_scale(cli, make_spots, tmp_path):
    frames = make_spots(tmp_path / "frames", train=2, val=2, side=400)
    run = cli("train", frames, "--tile", "--size", 64, "--epochs", 1, "--out", tmp_path / "run")
    assert run.exit_code == 0, run.stderr
    card = load_model(tmp_path / "run" / "model.grp").card
    assert str(card.size) == "64x64" and card.training["tiled"] and 0.36 < card.training["scale"] < 0.63


_WORKER = """
import os, sys, torch
from grpedge.cli.main import main
from grpedge.training.learner import Learner

def step(learner, *arguments, step=Learner.step):
    terms = step(learner, *arguments)
    torch.save((list(learner._network.parameters())[:9], arguments[0].pixels), f"rank{os.environ['RANK']}.pt")
    return terms

Learner.step = step
main(sys.argv[1:])
"""


def test_two_processes_under_torchrun_train_one_model(pictures, tmp_path, request):
    (tmp_path / "worker.py").write_text(_WORKER)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = [*launcher, "worker.py", "train", pictures, *QUICK, "--device", "cpu", "--json"]
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath), "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, timeout=900)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["epochs"] == 2
    assert run.stderr.count("epoch 2/2") == 1 and "2 processes" in run.stderr
    assert len(list((tmp_path / "runs").iterdir())) == 1
    (weights, pixels), (other_weights, other_pixels) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert len(pixels) == 4 and not torch.equal(pixels, other_pixels)
    assert all(map(torch.equal, weights, other_weights))


def test_one_epoch_on_a_few_pictures_does_not_wreck_the_start(cli, tmp_path):
    pictures = write_bearings(tmp_path / "bearings", 40, seed=7)
    run = cli(
        "train", pictures, "--from", "bearing-demo", "--epochs", 1, "--batch", 8, "-o", tmp_path / "run", "--json"
    )
    assert json.loads(run.stdout)["map50"] > 0.5
    ours, start = load_model(tmp_path / "run" / "model.grp").card, load_model("bearing-demo").card
    assert (ours.size, ours.heads) == (start.size, start.heads)


def test_a_nan_stops_it_with_the_cause_and_keeps_the_last_good_checkpoint(cli, pictures, tmp_path, monkeypatch):
    step = Learner.step

    def spoil_in_the_second_epoch(learner, batch, number, rate):
        if number == 3:
            next(learner._network.parameters()).data.fill_(torch.inf)
        return step(learner, batch, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", spoil_in_the_second_epoch)
        run = cli("train", pictures, *QUICK, "--size", 64, "--out", tmp_path / "run")
    assert run.exit_code == 1 and "not finite" in run.stderr and "checkpoint of epoch 1 is kept" in run.stderr
    assert all(value.isfinite().all() for value in RunFolder(tmp_path / "run").read_checkpoint().tensors.values())


def test_it_learns_from_pictures_as_their_exif_turns_them(cli, pictures, tmp_path, monkeypatch):
    turned, exif, first = shutil.copytree(pictures, tmp_path / "turned"), Image.Exif(), []
    exif[0x0112] = 6
    for path in turned.rglob("*.png"):
        Image.open(path).rotate(90).save(path, exif=exif)

    def note_and_stop(learner, batch, number, rate):
        first.append(batch.pixels)
        raise KeyboardInterrupt

    monkeypatch.setattr(Learner, "step", note_and_stop)
    for folder in (pictures, turned):
        cli("train", folder, *QUICK, "--size", 64)
    assert torch.equal(*first)
