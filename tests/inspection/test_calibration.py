import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from grpedge import InputError, UsageError
from grpedge.data import PartRule, load_dataset
from grpedge.data.fingerprints import fingerprint
from grpedge.inspection import ClassRule, Code, Inspector, ModelChoice, Recipe, Region
from grpedge.inspection.calibration import calibrate

BOX, OTHER, TINY = (20, 20, 26, 28), (32, 32, 38, 40), (20, 20, 22, 22)
BY_NAME = PartRule(r"(\w+)-")


def bad(count, first=0.3):
    return {f"bad{n}": [(n % 2, first + n / 256, BOX)] for n in range(count)}


def run(root, model, max_escape=0.3, rule=None, views="auto", **fields):
    return calibrate(load_dataset(root, parts=rule), Recipe(ModelChoice(str(model)), **fields), max_escape, views=views)


def test_the_command_writes_a_bound_recipe_that_inspect_agrees_with(cli, labelled, model, tmp_path, caplog):
    good = {f"good{n}": [(10, 0.1 + n / 50, BOX)] for n in range(20)}
    root, recipe = labelled(bad(93) | good), tmp_path / "out" / "recipe.toml"
    done = cli("calibrate", root, "--model", model, "--max-escape", "0.05", "-o", recipe)
    assert done.exit_code == 0 and "never trained on" in done.stdout and "Next: grpedge export" in done.stderr
    assert cv2.imread(str(recipe.with_suffix(".png"))).std() > 10
    shown = Recipe.load(recipe).calibration
    assert (shown.bad_parts, shown.escaped, shown.good_parts, shown.false_rejects) == (93, 1, 20, 9)

    lines = [json.loads(line) for line in cli("inspect", root, "--recipe", recipe).stdout.splitlines()]
    assert sum("bad" in line["part"][-9:] and line["verdict"] == "pass" for line in lines) == 1
    assert [line["verdict"] for line in lines[93:] if line["verdict"] != "pass"] == ["review"] * 9
    assert cli("calibrate", root, "--model", model, "-o", recipe).exit_code == 2

    recipe.write_text(recipe.read_text().replace("iou = 0.45", "iou = 0.3"))
    Inspector(recipe)
    assert "does not hold" in caplog.text
    model.write_text("another")
    assert "not the model" in cli("inspect", root, "--recipe", recipe).stderr


def test_too_few_parts_write_nothing(cli, labelled, model, tmp_path):
    done = cli("calibrate", labelled(bad(10)), "--model", model, "-o", tmp_path / "recipe.toml")
    assert done.exit_code == 1 and "label 49 more" in done.stderr and not list(tmp_path.glob("recipe.*"))
    assert cli("calibrate", tmp_path / "set", "--model", model, "--max-escape", "5").exit_code == 2


def test_copies_and_trained_parts_do_not_count(labelled, model, backend):
    root = labelled(bad(12))
    for number in (0, 5):
        pixels = cv2.imread(str(root / f"images/bad{number}.png"))
        cv2.imwrite(str(root / f"images/copy{number}.png"), pixels[::-1] + (pixels[::-1, :, 1:2] > 0) * np.uint8(9))
        shutil.copy(root / f"labels/bad{number}.txt", root / f"labels/copy{number}.txt")
    backend.card.training["fingerprints"] += [fingerprint(root / f"images/bad{number}.png") for number in (0, 1)]
    recipe = Recipe(ModelChoice(str(model)))
    result = calibrate(load_dataset(root), recipe, 0.3, split="all")
    assert result.recipe.calibration.bad_parts == 10
    assert "Left out 2 parts that the model was trained on" in result.notes[0]


def test_equal_numbers_of_pictures_are_views_that_the_station_must_have(labelled, model, picture):
    pictures = {f"p{n}-{view}": [(0, score, BOX)] for n in range(9) for view, score in enumerate((0.125, 0.75))}
    root = labelled(pictures)
    recipe = run(root, model, rule=BY_NAME).recipe
    assert (recipe.calibration.bad_parts, recipe.part.views, recipe.classes["pit"].review) == (9, 2, 0.749)
    assert Inspector(recipe)(picture()).code is Code.MISSING
    single = run(root, model, rule=BY_NAME, views="single").recipe
    assert (single.calibration.bad_parts, single.part.views, single.classes["pit"].review) == (9, 1, 0.124)


def test_unequal_numbers_of_pictures_count_at_their_worst(labelled, model):
    pictures = {f"p{n}-0": [(0, 0.75, BOX)] for n in range(9)} | {"p0-1": [(0, 0.25, BOX)], "p0-2": []}
    root = labelled(pictures)
    assert run(root, model, rule=BY_NAME).recipe.classes["pit"].review == 0.249
    assert run(root, model, rule=BY_NAME, views="together").recipe.classes["pit"].review == 0.749


def test_regions_and_limits_decide_what_is_bad_and_what_catches_it(labelled, model):
    pictures = {f"two{n}": [(1, 0.875, BOX), (1, 0.5 + n / 32, OTHER)] for n in range(5)}
    pictures |= {f"long{n}": [(0, 0.625, BOX), (0, 0.875, (2, 2, 9, 9))] for n in range(4)}
    pictures |= {"one": [(1, 0.875, BOX)], "short": [(0, 0.875, TINY)], "hidden": [(0, 0.875, (2, 2, 9, 9))]}
    pictures |= {"foreign": [(2, 0, BOX)]}
    classes = {"scratch": ClassRule(max_length_mm=0.5), "pit": ClassRule(max_count=1)}
    root = labelled(pictures, names=("Scratch", "pit", "rust"))
    result = run(root, model, mm_per_pixel=0.1, classes=classes, ignore=(Region(rectangle=(0, 0, 12, 12)),))
    recipe, shown = result.recipe, result.recipe.calibration
    assert (shown.bad_parts, shown.good_parts, shown.false_rejects, recipe.classes["pit"].review) == (9, 3, 0, 0.499)
    assert "types that the model does not know" in result.notes[0] and recipe.classes["pit"].max_count == 1
    assert recipe.certified and not replace(recipe, ignore=()).certified and replace(recipe, name="x").certified
    inspector = Inspector(recipe)
    passed = {name for name in pictures if inspector(root / "images" / f"{name}.png").passed}
    assert passed == {"one", "short", "hidden", "foreign"}


def test_other_classes_or_rates_are_refused(labelled, model):
    root = labelled(bad(9), names=("cat", "dog"))
    with pytest.raises(InputError, match="knows none of them"):
        run(root, model)
    with pytest.raises(UsageError, match=r"such as 0\.05"):
        run(root, model, 0)


def test_a_part_that_could_not_be_examined_sets_the_exit_status(cli, labelled, model, tmp_path):
    root = labelled({f"bad{n}": [(0, 0.9, (10, 10, 30, 20))] for n in range(7)})
    (cut := root / "images" / "bad0.png").write_bytes(cut.read_bytes()[:-200])
    run = cli("calibrate", root, "--model", model, "--max-escape", 0.5, "-o", tmp_path / "r.toml")
    assert run.exit_code == 1 and "bad0.png" in run.stderr and "0 of 6 bad parts" in run.stdout
