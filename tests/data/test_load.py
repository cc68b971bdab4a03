import os
import shutil
from collections import Counter

import numpy as np
import pytest

from grpedge.data import load_dataset
from grpedge.errors import InputError, UsageError

DENT, SCRATCH = ("dent", 10, 5, 30, 25), ("scratch", 40, 10, 80, 12)
DENT_LINE, SCRATCH_LINE = "0 0.25 0.375 0.25 0.5", "1 0.75 0.275 0.5 0.05"
NAMES = "names: [dent, scratch]\n"


def summary(dataset):
    """Each picture's split and classes."""
    return sorted(
        (each.split, each.path.name, *(dataset.class_names[at] for at in each.class_ids)) for each in dataset.samples
    )


def kinds(dataset):
    return [problem.kind for problem in dataset.problems]


def two_splits(pictures, labels, train="train", val="val"):
    """Both splits have a 1.png, with different labels."""
    return {
        f"{pictures.format(train)}/1.png": None,
        f"{pictures.format(train)}/2.png": None,
        f"{pictures.format(val)}/1.png": None,
        f"{labels.format(train)}/1.txt": DENT_LINE,
        f"{labels.format(val)}/1.txt": SCRATCH_LINE,
    }


TWO_SPLITS = [("train", "1.png", "dent"), ("train", "2.png"), ("val", "1.png", "scratch")]


@pytest.mark.parametrize(
    ("layout", "config"),
    [
        (("images/{}", "labels/{}"), "path: ../datasets/parts\ntrain: images/train\nval: images/val\ntest:"),
        (("{}/images", "{}/labels", "train", "valid"), "train: ../train/images\nval: ../valid/images"),
        (("{}/images", "{}/labels"), "train: /content/drive/x/train/images\nval: /content/drive/x/val/images/"),
        (("data/images/{}", "data/labels/{}", "a", "b"), "train: D:\\old\\data\\images\\a\nval: [data\\images\\b]"),
        (("{}", "{}", "Training", "Validation"), ""),
        (("{}_images", "{}_labels"), "train: nowhere\nval: nowhere"),
        (("JPEGImages/{}2017", "txt/{}2017"), ""),
        (("{}Set/img", "{}Set/ann", "Train", "Val"), ""),
    ],
)
def test_yolo_layouts(sets, tmp_path, layout, config):
    sets.write(tmp_path, two_splits(*layout) | {"data.yaml": NAMES + config})
    assert summary(load_dataset(tmp_path)) == summary(load_dataset(tmp_path / "data.yaml")) == TWO_SPLITS


def test_a_yaml_file_away_from_its_set(sets, tmp_path):
    sets.write(tmp_path / "datasets/parts", two_splits("images/{}", "labels/{}"))
    config = NAMES + "path: ../datasets/parts\ntrain: images/train\nval: images/val"
    sets.write(tmp_path / "trainer/data", {"parts.yaml": config, "other.yaml": "names: [x]", "images/bus.png": None})
    assert summary(load_dataset(tmp_path / "trainer/data/parts.yaml")) == TWO_SPLITS


def test_roboflow_paths_never_reach_a_neighbouring_set(sets, tmp_path):
    sets.write(tmp_path, {"test/images/9.png": None, "test/labels/9.txt": DENT_LINE})
    config = NAMES + "train: ../train/images\nval: ../val/images\ntest: ../test/images"
    sets.write(tmp_path / "ours", two_splits("{}/images", "{}/labels") | {"data.yaml": config})
    assert summary(load_dataset(tmp_path / "ours")) == TWO_SPLITS


@pytest.mark.parametrize("inner", ["val", "val/images", "val/labels"])
def test_one_split_given_alone_keeps_its_names_and_is_scored_whole(sets, tmp_path, inner):
    sets.write(tmp_path, two_splits("{}/images", "{}/labels") | {"data.yaml": NAMES, "val/images/3.png": None})
    dataset = load_dataset(tmp_path / inner)
    assert summary(dataset) == [("val", "1.png", "scratch"), ("val", "3.png")]
    with pytest.raises(UsageError, match="--resplit"):
        dataset.split("train")


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "C:\\x\\images\\a.jpg\r\n./images/B.png\r\n", "val.txt": "/home/me/c.png"},
        {"ImageSets/Main/trainval.txt": "a\nb\nc", "ImageSets/Main/val.txt": "c", "ImageSets/Main/dent_val.txt": "a 1"},
        {"train_list.txt": "images/a.png xml/a.xml\nimages/b.png xml/b.xml", "val_list.txt": "images/c.png xml/c.xml"},
        {"train.txt": "a.png\nb.png", "test.txt": "c.png", "obj.data": "train = x/train.txt\nvalid = x/test.txt"},
        {"one.txt": "images/a.png\nimages/b.png", "two.txt": "c.png", "data.yaml": "train: one.txt\nval: two.txt"},
    ],
)
def test_list_files(sets, tmp_path, lists):
    files = {f"images/{name}.png": None for name in "abc"} | {f"xml/{name}.xml": sets.voc([DENT]) for name in "abc"}
    dataset = load_dataset(sets.write(tmp_path, files | lists))
    assert summary(dataset) == [("train", "a.png", "dent"), ("train", "b.png", "dent"), ("val", "c.png", "dent")]
    assert not dataset.seeded_split


def test_coco_layouts(sets, tmp_path):
    files = dict.fromkeys(["train2017/1.png", "train2017/2.png", "val2017/1.png", "test2017/7.png"])
    files["annotations/instances_train2017.json"] = sets.coco({"1.png": [DENT], "2.png": []})
    files["annotations/instances_val2017.json"] = sets.coco({"1.png": [SCRATCH]})
    files["annotations/person_keypoints_val2017.json"] = sets.coco({"1.png": []})
    dataset = load_dataset(sets.write(tmp_path, files))
    assert (summary(dataset), kinds(dataset)) == (TWO_SPLITS, ["left_out"])
    assert summary(load_dataset(tmp_path / "annotations")) == TWO_SPLITS
    assert summary(load_dataset(tmp_path / "annotations/instances_val2017.json")) == TWO_SPLITS[2:]
    (tmp_path / "train2017/1.png").unlink()
    assert summary(load_dataset(tmp_path)) == TWO_SPLITS[1:]


def test_batches_keep_their_own_pictures_and_class_lists(sets, tmp_path):
    files = two_splits("{}/images", "{}/labels", "monday", "friday")
    files |= {"monday/labels/classes.txt": "dent\nscratch", "friday/labels/classes.txt": "pit\ndent"}
    files["friday/labels/2.txt"] = DENT_LINE
    dataset = load_dataset(sets.write(tmp_path, files))
    found = {name: [box[0] for box in boxes] for name, boxes in sets.boxes(dataset).items()}
    assert found == {"monday/images/1.png": ["dent"], "monday/images/2.png": [], "friday/images/1.png": ["dent"]}
    assert "missing_picture" in kinds(dataset)


def test_only_pictures_known_to_be_good_count_as_good(sets, tmp_path):
    others = ["images/b.png", "OK/c.png", "masks/a.png", "images/a_mask.png", "unsorted/d.png", "runs/train/plot.png"]
    hidden = {"images/._a.png": b"\0\5", "__MACOSX/a.xml": b"\0\5", "xml/.ipynb_checkpoints/a.xml": "<"}
    files = {"images/a.png": None, "xml/a.xml": sets.voc([DENT]), "images/b.json": '{"exposure": 3}'}
    dataset = load_dataset(sets.write(tmp_path, files | dict.fromkeys(others) | hidden))
    assert sets.boxes(dataset) == {"OK/c.png": [], "images/a.png": [DENT], "images/b.png": []}
    assert Counter(kinds(dataset)) == {"no_label_file": 1, "left_out": 4}


def test_a_tool_that_was_switched_midway_loses_no_label(sets, tmp_path):
    files = sets.files("voc", {"a.png": [DENT], "b.png": [DENT]}) | sets.files("yolo", {"c.png": [SCRATCH]})
    dataset = load_dataset(sets.write(tmp_path, files))
    assert sets.boxes(dataset) == {"a.png": [DENT], "b.png": [DENT], "c.png": [SCRATCH]}
    assert kinds(dataset) == ["several_formats"]


def test_the_name_inside_a_label_file_counts_only_where_its_own_name_fits_nothing(sets, tmp_path):
    files = dict.fromkeys(["a.png", "b.png", "c.png"])
    files |= {
        "a.xml": sets.voc([DENT], "b.png"),
        "7.xml": sets.voc([SCRATCH], "..\\c.bmp"),
        "8.xml": sets.voc([], "a.png"),
    }
    assert sets.boxes(load_dataset(sets.write(tmp_path, files))) == {"a.png": [DENT], "b.png": [], "c.png": [SCRATCH]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/a.png": None}, "no labels were found for the 1 pictures .* Looked in"),
        ({"images/a.png": None, "labels/b.txt": DENT_LINE}, "b.txt needs a picture called b. Looked in"),
        ({"train/a.png": None, "val/b.png": None, "val/b.txt": DENT_LINE}, "no labels .* of the train split"),
        ({"a.png": None, "a.jpg": None, "a.txt": DENT_LINE}, "could label any of a.jpg, a.png"),
        ({"a.png": None, "one/a.txt": DENT_LINE, "two/a.txt": SCRATCH_LINE}, "label it differently"),
        ({"a.png": None, "a.txt": DENT_LINE, "b.png": None, "b.xml": "<annotation><obj"}, "b.xml: it is not valid XML"),
        ({"a.png": None, "a.json": '{"shapes": []}', "b.png": None, "b.json": "{}"}, "b.json: it is in none of the"),
        ({"a.png": b"not a picture", "a.txt": DENT_LINE}, "a.png: is not a picture"),
        ({"a.yaml": "names: [x]", "b.yaml": "names: [y]"}, "give the one that you mean"),
        ({"data.yaml": 'train: "C:\\Users"\nnames: [x]'}, "data.yaml: it is not valid YAML"),
        (
            {"a.png": None, "a.txt": ""} | {f"{n}.png": None for n in "123"} | {f"0{n}.txt": DENT_LINE for n in "123"},
            "their names probably differ",
        ),
    ],
)
def test_what_would_be_misread_is_refused(sets, tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        load_dataset(sets.write(tmp_path, files))


def test_validating_on_the_training_pictures_draws_a_split(sets, tmp_path):
    files = sets.files("yolo", {f"images/{index}.png": [DENT] for index in range(10)})
    dataset = load_dataset(sets.write(tmp_path, files | {"data.yaml": NAMES + "train: images\nval: images"}))
    assert (dataset.split_sizes, dataset.seeded_split, kinds(dataset)) == (
        {"train": 8, "val": 2},
        True,
        ["split_overlap"],
    )


def test_links_are_followed_but_not_in_circles_and_pipes_are_not_read(sets, tmp_path):
    sets.write(tmp_path, {"store/a.png": None, "set/a.txt": DENT_LINE})
    for name, target in (("images", "../store"), ("up", ".."), ("loop", "loop")):
        (tmp_path / "set" / name).symlink_to(target)
    os.mkfifo(tmp_path / "set/classes.txt")
    assert list(sets.boxes(load_dataset(tmp_path / "set"))) == ["images/a.png"]


def test_edits_are_seen_and_nothing_is_written(sets, tmp_path):
    files = sets.files("yolo", {"a.png": [DENT]})
    load_dataset(sets.write(tmp_path, files))
    assert sets.boxes(load_dataset(sets.write(tmp_path, {"a.txt": SCRATCH_LINE}))) == {"a.png": [SCRATCH]}
    assert sorted(os.listdir(tmp_path)) == sorted(files)  # noqa: PTH208


@pytest.mark.parametrize(
    ("folder", "pictures", "boxes", "good", "classes"),
    [
        ("data/neu-det", (1440, 180), (3353, 416), 0, 6),
        ("data/aluminium-sheet", (320, 40), (850, 109), 0, 4),
        ("data/magnetic-tile", (797, 270), (264, 83), 765, 5),
        ("formats/roboflow-yolo-windows-paths", (5, 3), (33, 19), 0, 5),
        ("formats/labelimg-yolo-side-by-side", (6, 2), (4, 2), 2, 1),
        ("formats/roboflow-coco-dummy-category", (4, 2, 2), (21, 17, 15), 1, 1),
        ("formats/labelimg-voc-zero-size", (6, 2), (12, 6), 0, 3),
        ("formats/roboflow-yolo-polygons", (5, 2, 1), (34, 11, 4), 1, 7),
    ],
)
def test_real_sets(shared, folder, pictures, boxes, good, classes):
    dataset = load_dataset(shared / folder)
    assert tuple(dataset.split_sizes.values()) == pictures
    assert tuple(sum(len(each.class_ids) for each in dataset.split(name)) for name in dataset.split_sizes) == boxes
    assert (sum(each.good for each in dataset.samples), len(dataset.class_names)) == (good, classes)


def test_one_real_set_in_seven_formats(shared, sets):
    root = shared / "formats/same-images-many-formats"
    readings = [sets.boxes(load_dataset(source), root) for source in (root, *(root / "gts").iterdir())]
    rows = [sorted((name, *box) for name, boxes in reading.items() for box in boxes) for reading in readings]
    assert [len(each) for each in rows] == [21] * 8
    for other in rows[1:]:
        assert [row[:2] for row in other] == [row[:2] for row in rows[0]]
        np.testing.assert_allclose([row[2:] for row in other], [row[2:] for row in rows[0]], atol=0.0015)


def test_the_unsplit_originals_beside_their_splits_are_not_counted_twice(sets, tmp_path):
    sets.write(tmp_path, two_splits("{}/images", "{}/labels") | {"classes.txt": "dent\nscratch"})
    shutil.copytree(tmp_path / "val", tmp_path / "all")
    assert summary(load_dataset(tmp_path)) == TWO_SPLITS
