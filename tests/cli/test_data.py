import json
import os
import shutil

import cv2
import numpy as np
import pytest


@pytest.fixture(scope="module")
def rendered(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("synth") / "rings"
    run = cli("data", "synth", folder, "--count", 10, "--size", 256)
    assert (run.exit_code, "synthetic" in run.stderr, f"Next: grpedge data check {folder}" in run.stderr) == (
        0,
        True,
        True,
    )
    return folder


@pytest.fixture
def rings(rendered, tmp_path):
    return shutil.copytree(rendered, tmp_path / "rings")


def check(cli, *arguments):
    run = cli("data", "check", *arguments, "--json")
    report = json.loads(run.stdout)
    return run, report, {problem["kind"]: f"{problem['file']}: {problem['message']}" for problem in report["problems"]}


def test_counts(cli, rings):
    run, report, problems = check(cli, rings)
    lines = [line for file in rings.glob("*/labels/*") for line in file.read_text().splitlines()]
    assert (run.exit_code, report["images"], report["good_images"], report["boxes"]) == (0, 10, 2, len(lines))
    assert list(report["classes"].values()) == [sum(line[0] == digit for line in lines) for digit in "012"]
    assert "rare_class" in problems and "leak" not in problems
    table = cli("data", "check", rings)
    assert "abrasion" in table.stdout and table.stderr.strip() == f"Next: grpedge train {rings}"


def test_a_turned_copy_across_splits_is_found_and_resplit_mends_it(cli, rings):
    cv2.imwrite(
        str(rings / "val/images/turned.jpg"), np.rot90(cv2.imread(str(rings / "train/images/bearing_00002.jpg")))
    )
    run, report, problems = check(cli, rings)
    assert report["duplicates"] == [["train/images/bearing_00002.jpg", "val/images/turned.jpg"]]
    assert "1 of 3 held-out pictures" in problems["leak"] and run.stderr.strip().endswith("--resplit")
    assert check(cli, rings, "--resplit")[1]["leaked"] == 0


def test_a_part_across_splits_is_found(cli, rings):
    run, report, problems = check(cli, rings, "--part-gap", 1)
    assert (report["parts"], report["leaked"], "part_across_splits" in problems) == (1, 2, True)
    assert "--part-gap 1" in run.stderr


def test_an_overhanging_box_is_clipped_and_small_ones_are_reported(cli, rings):
    for file in rings.glob("*/labels/*"):
        file.write_text("")
    (rings / "train/labels/bearing_00000.txt").write_text("0 0.937 0.5 0.2 0.2\n1 0.5 0.5 0.04 0.04")
    run, report, problems = check(cli, rings, "--size", 64)
    assert (run.exit_code, report["boxes"]) == (0, 2)
    assert "bearing_00000.txt" in problems["clipped_box"]
    assert "1 of 2 boxes are too small at size 64x64" in problems["small_defects"]
    assert "--size 160" in problems["small_defects"]
    assert "small_defects" not in check(cli, rings, "--size", 160)[2]


def test_errors_fail_the_check_and_the_rest_is_still_counted(cli, rings):
    (rings / "train/labels/bearing_00000.txt").write_text("0 120 80 30 30")
    picture = rings / "train/images/bearing_00001.jpg"
    picture.write_bytes(picture.read_bytes()[:3000])
    run, report, _ = check(cli, rings)
    errors = [f"{each['file']} {each['message']}" for each in report["problems"] if each["severity"] == "error"]
    assert (run.exit_code, report["images"], "Next" in run.stderr) == (1, 9, False)
    assert "pixel value" in errors[0] and "truncated" in errors[1]


def test_a_folder_without_labels_says_where_it_looked(cli, rings):
    for folder in rings.glob("*/labels"):
        shutil.rmtree(folder)
    run = cli("data", "check", rings)
    assert (run.exit_code, "no labels were found" in run.stderr, str(rings) in run.stderr) == (1, True, True)


def test_the_copies_in_real_sets(cli, shared):
    report = check(cli, shared / "data/neu-det")[1]
    assert report["duplicates"] == [["train/images/patches_101.jpg", "train/images/patches_105.jpg"]]
    report = check(cli, shared / "data/aluminium-sheet")[1]
    assert (len(report["duplicates"]), report["leaked"]) == (100, 40)


def test_an_edited_label_is_seen_at_once(cli, rings):
    file, before = rings / "train/labels/bearing_00000.txt", check(cli, rings)[1]["boxes"]
    stamp = file.stat().st_mtime_ns
    file.write_text(file.read_text() + "\n0 0.5 0.5 0.2 0.2\n")
    os.utime(file, ns=(stamp, stamp))
    assert check(cli, rings)[1]["boxes"] == before + 1
