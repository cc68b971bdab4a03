import json
import shutil
import subprocess
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from grpedge.data import load_dataset
from grpedge.data.fingerprints import fingerprint
from grpedge.data.synthetic import write_bearings
from grpedge.graph.model import load_model, locate, save_model
from grpedge.metrics.validation import REPORT_FILES

DEMO = ("--model", "bearing-demo", "--backend", "cpu")


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    return write_bearings(tmp_path_factory.mktemp("val") / "rings", 20, seed=77).parent


@pytest.fixture
def rings(rendered, tmp_path):
    return shutil.copytree(rendered, tmp_path / "rings")


@pytest.fixture(scope="module")
def report(cli, rendered):
    folder = rendered.parent / "report"
    run = cli("val", rendered, *DEMO, "--split", "all", "--save", folder)
    assert run.exit_code == 0, run.stderr
    return run, folder, json.loads((folder / "metrics.json").read_text())


def val(cli, *arguments):
    run = cli("val", *arguments, "--json")
    assert run.exit_code == 0, run.stderr
    return json.loads(run.stdout)


def demo_with(path, **facts):
    model = load_model(locate("bearing-demo"))
    save_model(replace(model, card=replace(model.card, training={**model.card.training, **facts})), path)
    return "--model", path, "--backend", "cpu"


def test_figures_equal_pycocotools_on_the_saved_files(report):
    run, folder, result = report
    labels = COCO(folder / "labels.json")
    evaluator = COCOeval(labels, labels.loadRes(str(folder / "predictions.json")), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert (result["map50_95"], result["map50"]) == pytest.approx(evaluator.stats[:2], abs=1e-12)
    assert result["intervals"]["map50_95"][0] < result["map50_95"] < result["intervals"]["map50_95"][1]
    assert (result["images"], result["good_parts"], result["map50"] > 0.5) == (20, 5, True)
    assert f"{100 * result['map50']:.1f}" in run.stdout and "false alarms per good part" in run.stdout
    assert "synthetic" in run.stderr and "Next: grpedge compress" in run.stderr


def test_charts_are_written_and_not_overwritten(cli, rendered, report):
    folder = report[1]
    for name in set(REPORT_FILES) - {"losses.png"}:
        assert name.endswith(".json") or cv2.imread(str(folder / name)).std() > 5
    run = cli("val", rendered, *DEMO, "--save", folder)
    assert (run.exit_code, "--overwrite" in run.stderr) == (2, True)


def whole_coco_file(entries, labels):
    renumbered = [each | {"id": 9 - each["id"], "name": each["name"].upper()} for each in labels["categories"]]
    annotations = [each | {"category_id": 9 - each["category_id"]} for each in entries]
    return {"images": labels["images"], "categories": renumbered, "annotations": annotations}


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda entries, _: entries,
        lambda entries, _: [{key: value for key, value in each.items() if key != "file_name"} for each in entries],
        lambda entries, _: [each | {"image_id": 1, "category_id": each["category_id"] - 1} for each in entries],
        whole_coco_file,
    ],
)
def test_predictions_of_any_detector_score_the_same(cli, rendered, report, tmp_path, rewrite):
    _, folder, expected = report
    documents = (json.loads((folder / name).read_text()) for name in ("predictions.json", "labels.json"))
    (tmp_path / "theirs.json").write_text(json.dumps(rewrite(*documents)))
    result = val(cli, rendered, "--predictions", tmp_path / "theirs.json", "--split", "all")
    for name in ("map50", "map50_95", "precision", "recall", "false_alarms_per_good_part"):
        assert result[name] == pytest.approx(expected[name], abs=1e-9)


def test_a_coco_set_keeps_its_ids_and_is_scored_whole(cli, rings, report):
    labels = json.loads((report[1] / "labels.json").read_text().replace("train/", "a/").replace("val/", "b/"))
    (rings / "train").rename(rings / "a"), (rings / "val").rename(rings / "b")
    ids = {image["id"]: 500 - at for at, image in enumerate(labels["images"])}
    labels["images"] = [each | {"id": ids[each["id"]]} for each in labels["images"]]
    labels["categories"] = [each | {"id": 10 * each["id"]} for each in labels["categories"]]
    for each in labels["annotations"]:
        each.update(image_id=ids[each["image_id"]], category_id=10 * each["category_id"], score=0.9)
    (rings / "coco.json").write_text(json.dumps(labels))
    (rings.parent / "perfect.json").write_text(json.dumps(labels["annotations"]))
    result = val(cli, rings / "coco.json", "--predictions", rings.parent / "perfect.json")
    assert (result["split"], result["images"], result["map50_95"]) == ("all", 20, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file_name": "elsewhere.jpg"}, "'elsewhere.jpg' is not among the 20"),
        ({"category_id": 8}, "category_id 8 is none of the set's classes"),
        ({"bbox": [5, 5, -2, 3]}, "negative size"),
        ({"score": None}, "None is not a"),
    ],
)
def test_predictions_that_do_not_fit_are_refused(cli, rendered, report, tmp_path, change, message):
    first = json.loads((report[1] / "predictions.json").read_text())[0]
    (tmp_path / "bad.json").write_text(json.dumps([first | change]))
    run = cli("val", rendered, "--predictions", tmp_path / "bad.json", "--split", "all")
    assert (run.exit_code, message in run.stderr) == (1, True), run.stderr


def test_classes_correspond_by_name_or_are_refused(cli, rings, report):
    (rings / "data.yaml").write_text("names: [Scratch, ABRASION, groove]")
    swapped = val(cli, rings, *DEMO, "--split", "all")
    assert swapped["classes"]["ABRASION"]["map50"] == report[2]["classes"]["abrasion"]["map50"]
    assert swapped["classes"]["groove"]["recall"] == 0
    (rings / "data.yaml").write_text("names: [a, b, c]")
    run = cli("val", rings, *DEMO)
    assert (run.exit_code, "none does" in run.stderr) == (1, True)


def test_a_picture_that_was_not_examined_is_an_error_and_no_good_part(cli, rings):
    (good,) = [sample.path for sample in load_dataset(rings).split("val") if sample.good]
    good.write_bytes(good.read_bytes()[:3000])
    run = cli("val", rings, *DEMO, "--json")
    result = json.loads(run.stdout)
    assert (run.exit_code, result["images"], result["good_parts"], "truncated" in result["errors"][0]) == (
        1,
        3,
        0,
        True,
    )


def test_the_card_supplies_the_split_the_parts_and_the_losses(cli, rendered, tmp_path):
    redrawn = load_dataset(rendered, resplit=True)
    marks = [fingerprint(sample.path) for sample in redrawn.split("train")]
    history = [{"epoch": epoch, "box_loss": 1 / epoch, "map50": epoch / 9} for epoch in (1, 2, 3)]
    model = demo_with(tmp_path / "m.grp", fingerprints=marks, resplit=True, history=history)
    result = val(cli, rendered, *model, "--save", tmp_path / "out")
    assert result["images"] == len(redrawn.split("val")) and "too high" not in str(result["warnings"])
    assert (tmp_path / "out/losses.png").exists()
    result = val(cli, rendered, *demo_with(tmp_path / "n.grp", fingerprints=marks, parts={"gap": 1}), "--split", "all")
    assert result["parts"] == 1 and f"trained on {len(marks)} of the 20 pictures" in result["warnings"][0]


def test_a_model_that_was_trained_on_tiles_is_scored_in_tiles(cli, rendered, tmp_path):
    samples, folder = load_dataset(rendered).samples[:16], tmp_path / "val"
    folder.mkdir()
    rows = [np.hstack([cv2.imread(str(each.path)) for each in samples[at : at + 4]]) for at in range(0, 16, 4)]
    cv2.imwrite(str(folder / "tray.png"), np.vstack(rows))
    shapes = [
        {
            "label": ("groove", "abrasion", "scratch")[class_id],
            "points": (box.reshape(2, 2) + np.array([at % 4, at // 4]) * 320).tolist(),
        }
        for at, sample in enumerate(samples)
        for class_id, box in zip(sample.class_ids, sample.boxes_xyxy, strict=True)
    ]
    (folder / "tray.json").write_text(json.dumps({"shapes": shapes}))
    tiled = val(cli, folder, *demo_with(tmp_path / "m.grp", tiled=True))
    assert tiled["recall"] > val(cli, folder, *DEMO)["recall"] + 0.3


def test_it_needs_no_torch(rendered):
    script = "import sys; sys.modules['torch'] = None; from grpedge.cli.main import main; main()"
    run = subprocess.run(
        [sys.executable, "-c", script, "val", rendered, *DEMO, "--json"], capture_output=True, text=True
    )
    assert json.loads(run.stdout)["images"] == 4, run.stderr
