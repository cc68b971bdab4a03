import json

import cv2
import numpy as np
import pytest

WIDTH, HEIGHT = 80, 40
NAMES = ("dent", "scratch")


def yolo(boxes, **_):
    return "".join(
        f"{NAMES.index(name)} {(x1 + x2) / 2 / WIDTH} {(y1 + y2) / 2 / HEIGHT} "
        f"{(x2 - x1) / WIDTH} {(y2 - y1) / HEIGHT}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def voc(boxes, picture="", size=(WIDTH, HEIGHT)):
    objects = "".join(
        f"<object><name>{name}</name>\n<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>\n"
        for name, x1, y1, x2, y2 in boxes
    )
    head = f"<filename>{picture}</filename>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotation>\n{head}\n{objects}</annotation>\n'


def labelme(boxes, picture=""):
    shapes = [{"label": name, "shape_type": "rectangle", "points": [box[2:], box[:2]]} for name, *box in boxes]
    return json.dumps({"shapes": shapes, "imagePath": picture, "imageWidth": WIDTH, "imageHeight": HEIGHT}, indent=1)


def coco(pictures):
    images = [{"id": at, "file_name": name, "width": WIDTH, "height": HEIGHT} for at, name in enumerate(pictures)]
    annotations = [
        {"image_id": at, "category_id": 10 + NAMES.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for at, boxes in enumerate(pictures.values())
        for name, x1, y1, x2, y2 in boxes
    ]
    categories = [{"id": 10 + at, "name": name} for at, name in enumerate(NAMES)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories}, indent=1)


def cvat(pictures):
    images = "".join(
        f'<image name="{picture}" width="{WIDTH}" height="{HEIGHT}">\n'
        + "".join(f'<box label="{n}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>\n' for n, a, b, c, d in boxes)
        + "</image>\n"
        for picture, boxes in pictures.items()
    )
    return f"<annotations>\n<version>1.1</version>\n{images}</annotations>\n"


class Sets:
    """Writes small labelled sets of 80 x 40 pictures, and reads the result back as plain values."""

    yolo, voc, labelme, coco, cvat = map(staticmethod, (yolo, voc, labelme, coco, cvat))

    @staticmethod
    def write(root, files):
        """`files` maps each path to its text, its bytes, or None for a picture of noise."""
        for index, (name, content) in enumerate(files.items()):
            if content is None:
                noise = np.random.default_rng(index).integers(0, 256, (HEIGHT, WIDTH), np.uint8)
                content = cv2.imencode(".png", noise)[1].tobytes()
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    @classmethod
    def files(cls, kind, pictures):
        """The files of a flat set in one format, from the boxes of each picture."""
        files = dict.fromkeys(pictures)
        if kind in ("coco", "cvat"):
            return files | {"labels.json" if kind == "coco" else "labels.xml": getattr(cls, kind)(pictures)}
        suffix = {"yolo": ".txt", "voc": ".xml", "labelme": ".json"}[kind]
        files |= {name[:-4] + suffix: getattr(cls, kind)(boxes, picture=name) for name, boxes in pictures.items()}
        return files | ({"classes.txt": "dent\nscratch\n"} if kind == "yolo" else {})

    @staticmethod
    def boxes(dataset, root=None):
        return {
            sample.path.relative_to(root or dataset.root).as_posix(): [
                (dataset.class_names[class_id], *box.round(3).tolist())
                for class_id, box in zip(sample.class_ids, sample.boxes_xyxy, strict=True)
            ]
            for sample in dataset.samples
        }


@pytest.fixture(scope="session")
def sets():
    return Sets
