import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from grpedge.data import load_dataset
from grpedge.errors import InputError
from grpedge.pictures import read_picture

FORMATS = ("yolo", "voc", "labelme", "coco", "cvat")
DENT, SCRATCH = ("dent", 10, 5, 30, 25), ("scratch", 40, 10, 80, 12)
PICTURES = {"a.png": [DENT, SCRATCH], "b 划痕 [1].png": [SCRATCH], "good.png": []}
AS_SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\ufeff\n" + text.replace("\n", "\n\n") + "\n",
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "no last newline": lambda text: text.rstrip(),
    "upper-case picture names": lambda text: text.replace(".png", ".PNG"),
}


def kinds(dataset):
    return [problem.kind for problem in dataset.problems]


def one_label(sets, folder, name, content, **more):
    return load_dataset(sets.write(folder, {"a.png": None, name: content, **more}))


@pytest.mark.parametrize("variant", AS_SAVED)
@pytest.mark.parametrize("kind", FORMATS)
def test_files_as_people_save_them_give_the_same_boxes(sets, tmp_path, kind, variant):
    files = {
        name: text if text is None else AS_SAVED[variant](text) for name, text in sets.files(kind, PICTURES).items()
    }
    dataset = load_dataset(sets.write(tmp_path, files))
    assert (dataset.format, dataset.class_names, dataset.problems) == (kind, ("dent", "scratch"), ())
    assert sets.boxes(dataset) == PICTURES


@pytest.mark.parametrize("kind", FORMATS)
def test_utf_16_is_refused_by_name(sets, tmp_path, kind):
    files = {name: text and text.encode("utf-16") for name, text in sets.files(kind, PICTURES).items()}
    with pytest.raises(InputError, match="UTF-16: save it as UTF-8"):
        load_dataset(sets.write(tmp_path, files))


def test_another_encoding_matters_only_in_a_class_name(sets, tmp_path):
    stale = sets.voc([DENT], "图片.png").encode("gbk")
    assert sets.boxes(one_label(sets, tmp_path, "a.xml", stale)) == {"a.png": [DENT]}
    with pytest.raises(InputError, match=r"a\.xml.*not in UTF-8"):
        one_label(sets, tmp_path, "a.xml", sets.voc([("划痕", 1, 1, 9, 9)]).encode("gbk"))


def test_letter_case_of_tags_suffixes_and_classes(sets, tmp_path):
    files = {"A.PNG": None, "a.XML": sets.voc([DENT, DENT[:1] + SCRATCH[1:]]), "b.png": None}
    files["b.xml"] = sets.voc([DENT]).partition("\n")[2].upper()
    dataset = load_dataset(sets.write(tmp_path, files))
    assert dataset.class_names == ("dent",)
    assert sets.boxes(dataset)["b.png"] == [DENT]
    assert kinds(dataset) == ["class_spelling"]


@pytest.mark.parametrize(
    "line",
    [
        "0\t0.25\t0.375\t0.25\t0.5",
        "0.0 2.5e-1 .375 0.25 0.5  # checked",
        "0,0.25,0.375,0.25,0.5",
        "0, 0.25, 0.375, 0.25, 0.5",
        "0 0,25 0,375 0,25 0,5",
        "0;0,25;0,375;0,25;0,5",
        "dent 0.25 0.375 0.25 0.5",
        "0 0.25 0.375 0.25 0.5 0.93",
        "0 0.125 0.2 0.375 0.125 0.3 0.625",
    ],
)
def test_yolo_lines(sets, tmp_path, line):
    assert sets.boxes(one_label(sets, tmp_path, "a.txt", line, **{"classes.txt": "dent"})) == {"a.png": [DENT]}


def test_yolo_keypoints_are_not_taken_for_a_polygon(sets, tmp_path):
    config = {"data.yaml": "names: [dent]\nkpt_shape: [1, 2]"}
    assert sets.boxes(one_label(sets, tmp_path, "a.txt", "0 .25 .375 .25 .5 .9 .9", **config)) == {"a.png": [DENT]}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 20 15 20 20", "line 2: 20 looks like a pixel value"),
        ("7 .5 .5 .1 .1", "line 2: class 7, but classes.txt names 2 classes"),
        ("0 .5 .5 .1", "line 2: it has 4 values"),
        ("0 .5 nan .1 .1", "'nan' is not a usable number"),
        ("-1 .5 .5 .1 .1", "'-1' is not a class number"),
        ("0.5 .5 .5 .1 .1", "'0.5' is not a class number"),
    ],
)
def test_bad_yolo_lines_name_the_file_and_the_cause(sets, tmp_path, line, message):
    with pytest.raises(InputError, match=rf"a\.txt: .*{message}"):
        one_label(sets, tmp_path, "a.txt", f"0 .5 .5 .1 .1\n{line}", **{"classes.txt": "dent\nscratch"})


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"data.yaml": "Names:\n  1: no\n  0: 007\nNC: 2"}, ("007", "no")),
        ({"data.yaml": "\ufeffnames: dent, big pit\r\n"}, ("dent", "big pit")),
        ({"obj.names": "dent\r\n\r\nbig pit\r\n\r\n"}, ("dent", "big pit")),
        ({"CLASSES.TXT": "0 dent\n1: pit"}, ("dent", "pit")),
        ({}, ("class_0", "class_1")),
    ],
)
def test_class_lists(sets, tmp_path, config, names):
    dataset = one_label(sets, tmp_path, "a.txt", "1 .5 .5 .1 .1", **config)
    assert (dataset.class_names, dataset.samples[0].class_ids.tolist()) == (names, [1])


def test_class_lists_that_disagree_are_refused(sets, tmp_path):
    with pytest.raises(InputError, match=r"data.yaml and classes.txt number the classes differently"):
        one_label(sets, tmp_path, "a.txt", "1 .5 .5 .1 .1", **{"data.yaml": "names: [a, b]", "classes.txt": "b\na"})


def test_labelme_shapes(sets, tmp_path):
    shapes = [("circle", [[20, 20], [23, 24]]), ("linestrip", [[5, 9], [30, 9]]), ("point", [[3, 3]])]
    document = {"shapes": [{"label": "dent", "shape_type": kind, "points": points} for kind, points in shapes]}
    dataset = one_label(sets, tmp_path, "a.json", json.dumps(document))
    assert sets.boxes(dataset) == {"a.png": [("dent", 15, 15, 25, 25), ("dent", 5, 8.5, 30, 9.5)]}
    assert kinds(dataset) == ["no_box"]


def test_cvat_and_voc_shapes(sets, tmp_path):
    shapes = (
        '<box label="dent" xtl="10" ytl="15" xbr="30" ybr="25" rotation="90"/><tag label="night"/>'
        '<ellipse label="dent" cx="20" cy="20" rx="5" ry="10"/><polyline label="dent" points="15,10;25,30"/>'
        '<mask label="dent" left="15" top="10" width="10" height="20" rle="200"/>'
    )
    upright = ("dent", 15, 10, 25, 30)
    dataset = one_label(
        sets, tmp_path / "1", "x.xml", f'<annotations><image name="a.png">{shapes}</image></annotations>'
    )
    assert sets.boxes(dataset) == {"a.png": [upright] * 4}
    turned = f"<robndbox><cx>20</cx><cy>20</cy><w>20</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>"
    dataset = one_label(
        sets, tmp_path / "2", "a.xml", f"<annotation><object><name>dent</name>{turned}</object></annotation>"
    )
    assert sets.boxes(dataset) == {"a.png": [upright]}


def test_cvat_tracks(sets, tmp_path):
    boxes = "".join(f'<box frame="{at}" outside="{at}" xtl="10" ytl="5" xbr="30" ybr="25"/>' for at in (0, 1))
    files = dict.fromkeys(["images/frame_000000.PNG", "images/frame_000001.PNG"])
    files["annotations.xml"] = f'<annotations><track label="dent">{boxes}</track></annotations>'
    assert list(sets.boxes(load_dataset(sets.write(tmp_path, files))).values()) == [[DENT], []]


def edited_coco(sets, folder, edit):
    files = sets.files("coco", PICTURES)
    document = json.loads(files["labels.json"])
    edit(document)
    return load_dataset(sets.write(folder, files | {"labels.json": json.dumps(document)}))


def test_coco_oddities(sets, tmp_path):
    def edit(document):
        first, second, third = document["annotations"]
        first.update(image_id="0", category_id=10.0, bbox=[], segmentation=[[10, 5, 30, 5, 20, 25]])
        third.update(iscrowd=1)
        document["annotations"].append(second | {"image_id": 99})
        document["categories"] = [each | {"supercategory": "project"} for each in document["categories"]]
        document["categories"].append({"id": 0, "name": "project", "supercategory": "none"})

    dataset = edited_coco(sets, tmp_path, edit)
    assert dataset.class_names == ("dent", "scratch")
    assert sets.boxes(dataset)["a.png"] == [DENT, SCRATCH]
    assert [(len(each.crowds), each.good) for each in dataset.samples] == [(0, False), (1, False), (0, True)]
    assert kinds(dataset) == ["missing_picture"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: [each.update(image_id=each["image_id"] - 1) for each in d["annotations"]], "may be shifted"),
        (lambda d: d["annotations"][0].update(category_id=3), "annotation 1 has category_id 3"),
        (lambda d: d["images"][1].update(id=0), "two of its images have the id 0"),
        (lambda d: d["images"][1].pop("file_name"), "'file_name' is missing"),
        (lambda d: [each.update(bbox=[0.1, 0.2, 0.3, 0.3]) for each in d["annotations"]], "must be pixels"),
        (lambda d: d.update(annotations=[d["annotations"][0] | {"bbox": [50, 20, 70, 35]}] * 5), "another convention"),
    ],
)
def test_coco_that_would_be_misread_is_refused(sets, tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        edited_coco(sets, tmp_path, edit)


def test_odd_boxes_are_mended_and_reported(sets, tmp_path):
    odd = [("dent", 70, 5, 82.96, 25), ("dent", 30, 25, 10, 5), DENT, ("dent", 5, 5, 5, 5), ("dent", 90, 5, 99, 9)]
    dataset = one_label(sets, tmp_path, "a.xml", sets.voc(odd))
    assert sets.boxes(dataset) == {"a.png": [("dent", 70, 5, 80, 25), DENT, DENT]}
    assert kinds(dataset) == ["clipped_box", "reversed_box", "repeated_box", "empty_box", "outside_box"]


def test_a_picture_whose_only_box_is_unusable_is_no_good_part(sets, tmp_path):
    files = sets.files("voc", {"a.png": [DENT], "b.png": [("dent", 90, 5, 99, 9)]})
    assert sets.boxes(load_dataset(sets.write(tmp_path, files))) == {"a.png": [DENT]}


@pytest.mark.parametrize(
    ("stated", "box", "expected"),
    [
        ((0, 0), DENT, DENT),
        ((40, 80), SCRATCH, SCRATCH),
        ((160, 80), ("scratch", 80, 20, 160, 24), SCRATCH),
        ((20, 20), SCRATCH, SCRATCH),
        ((160, 80), DENT, None),
    ],
)
def test_a_stated_size_that_is_not_the_pictures(sets, tmp_path, stated, box, expected):
    if expected is None:
        with pytest.raises(InputError, match="state 160 x 80 pixels, but it has 80 x 40"):
            one_label(sets, tmp_path, "a.xml", sets.voc([box], size=stated))
    else:
        assert sets.boxes(one_label(sets, tmp_path, "a.xml", sets.voc([box], size=stated))) == {"a.png": [expected]}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_without_the_exif_rotation_turn_with_the_picture(sets, tmp_path, orientation):
    pixels, exif = np.zeros((40, 80), np.uint8), Image.Exif()
    pixels[5:25, 10:30], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif, quality=95)
    (sample,) = load_dataset(sets.write(tmp_path, {"a.xml": sets.voc([DENT])})).samples
    rows, columns = np.nonzero(read_picture(sample.path).pixels > 128)
    assert sample.boxes_xyxy.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def spans(limit):
    return st.lists(st.integers(0, limit), min_size=2, max_size=2, unique=True).map(sorted)


BOXES = st.builds(
    lambda n, x, y: (n, 2 * x[0], 2 * y[0], 2 * x[1], 2 * y[1]),
    st.sampled_from(["dent", "scratch"]),
    spans(40),
    spans(20),
)


@given(st.sampled_from(FORMATS), st.lists(st.lists(BOXES, max_size=4), min_size=1, max_size=3))
def test_any_boxes_come_back(sets, tmp_path_factory, kind, labels):
    pictures = {f"{index}.png": boxes for index, boxes in enumerate(labels)}
    folder = sets.write(tmp_path_factory.mktemp("set") / "val", sets.files(kind, pictures))
    assert sets.boxes(load_dataset(folder)) == pictures


SCRAPS = ["", "0", "-", "1e999", "NaN", "null", "[]", "{}", '"', "<", "&", ",", "\n", "\0", "é", "9" * 30, "true"]


@settings(max_examples=300)
@given(st.sampled_from(FORMATS), st.integers(0, 999), st.integers(0, 12), st.sampled_from(SCRAPS))
def test_a_damaged_file_gives_sound_boxes_or_an_input_error(sets, tmp_path_factory, kind, start, length, scrap):
    files = sets.files(kind, {"a.png": [DENT, SCRATCH]})
    name, text = list(files.items())[1]
    start %= len(text)
    files[name] = text[:start] + scrap + text[start + length :]
    try:
        dataset = load_dataset(sets.write(tmp_path_factory.mktemp("set") / "val", files))
    except InputError:
        return
    for sample in dataset.samples:
        near, far = sample.boxes_xyxy[:, :2], sample.boxes_xyxy[:, 2:]
        assert ((near >= 0) & (near < far) & (far <= (80, 40))).all()
        assert (sample.class_ids < len(dataset.class_names)).all()


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.sampled_from(["coco", "labelme"]), st.data(), JSON_VALUES)
def test_json_with_a_field_of_any_type_never_crashes(sets, tmp_path_factory, kind, data, value):
    files = sets.files(kind, {"a.png": [DENT]})
    name = list(files)[1]
    node = document = json.loads(files[name])
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.integers(0, 4)) == 0:
            break
        node = node[key]
    node[key] = value
    try:
        dataset = load_dataset(sets.write(tmp_path_factory.mktemp("set") / "val", files | {name: json.dumps(document)}))
    except InputError as error:
        assert "val" in str(error)
    else:
        assert all(np.isfinite(sample.boxes_xyxy).all() for sample in dataset.samples)
