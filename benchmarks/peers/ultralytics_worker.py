"""One ultralytics model in a process of its own. outside.py runs this with the peer environment's Python.

ultralytics is AGPL-3.0, so it is only ever called here, through its documented interface, with no network.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, TextIO

import cv2
import numpy as np

ROUTES: dict[str, tuple[str, dict[str, Any]]] = {
    "pytorch": (".pt", {}),
    "onnxruntime": (".onnx", {"format": "onnx", "simplify": False}),
    "openvino": ("_openvino_model", {"format": "openvino"}),
    "openvino-int8": ("_int8_openvino_model", {"format": "openvino", "int8": True}),
}


def build(name: str, classes: int, folder: Path) -> Path:
    """An untrained checkpoint. It finds nothing, so its NMS has no work: the peer's best case."""
    import torch
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    network = DetectionModel(f"{name}.yaml", nc=classes, verbose=False)
    peer = YOLO(f"{name}.yaml")
    peer.model = network.eval()
    # A file named like a published checkpoint would be replaced by a download.
    peer.save(folder / "peer.pt")
    return folder / "peer.pt"


def calibration_set(pictures: list[np.ndarray], classes: int, folder: Path) -> Path:
    for kind in ("images", "labels"):
        (folder / kind).mkdir()
    for index, picture in enumerate(pictures[:4]):
        cv2.imwrite(str(folder / "images" / f"{index}.png"), picture)
        (folder / "labels" / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    fields = {"path": str(folder), "train": "images", "val": "images", "names": [f"c{i}" for i in range(classes)]}
    (folder / "data.yaml").write_text(json.dumps(fields))
    return folder / "data.yaml"


def exported(arguments: argparse.Namespace, pictures: list[np.ndarray]) -> Path:
    from ultralytics import YOLO, __version__

    suffix, options = ROUTES[arguments.route]
    stem = f"peer-{arguments.name}-{arguments.size}-{arguments.classes}-{__version__}"
    path: Path = arguments.cache / f"{stem}{suffix}"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=arguments.cache) as scratch:
            checkpoint = build(arguments.name, arguments.classes, Path(scratch))
            if options.get("int8"):
                options = {**options, "data": str(calibration_set(pictures, arguments.classes, Path(scratch)))}
            made = YOLO(checkpoint).export(imgsz=arguments.size, device="cpu", **options) if options else checkpoint
            shutil.move(made, path)
    return path


def serve(arguments: argparse.Namespace, replies: TextIO) -> None:
    """For each line of input, a number of seconds, predict for that long and reply with each call's seconds."""
    from ultralytics import YOLO, __version__

    pictures = list(np.load(arguments.pictures).values())
    path = exported(arguments, pictures)
    if arguments.export_only:
        return
    peer = YOLO(path, task="detect")
    settings = {"imgsz": arguments.size, "conf": 0.25, "iou": 0.45, "device": arguments.device, "verbose": False}
    settings |= {} if arguments.device == "cpu" else {"half": True}
    boxes = sum(len(peer.predict(picture, **settings)[0].boxes) for picture in pictures)
    if boxes:
        sys.exit(f"the untrained peer found {boxes} boxes, whose NMS would count against it")
    print(json.dumps({"version": __version__}), file=replies, flush=True)
    turn = 0
    for line in sys.stdin:
        seconds, end = [], time.perf_counter() + float(line)
        while (start := time.perf_counter()) < end or len(seconds) < 2:
            peer.predict([pictures[(turn + at) % len(pictures)] for at in range(arguments.batch)], **settings)
            seconds.append(time.perf_counter() - start)
            turn += 1
        print(json.dumps(seconds), file=replies, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("route", choices=ROUTES)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--classes", type=int, required=True)
    parser.add_argument("--pictures", type=Path, required=True, help="an .npz of BGR arrays")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--export-only", action="store_true")
    arguments = parser.parse_args()
    os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(arguments.cache)}
    os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1"}
    # The libraries log to stdout, which carries the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    serve(arguments, replies)


if __name__ == "__main__":
    main()
