"""grpedge beside ultralytics' detectors on a CPU, and the bearing paper's speed table under one protocol.

python -m venv ../peers && ../peers/bin/pip install ultralytics onnx onnxruntime openvino nncf
python -m benchmarks.peers grp-s --ultralytics ../peers/bin/python
"""

import argparse
import json
from pathlib import Path

from benchmarks.peers.outside import Environment
from benchmarks.peers.studies import PAPER_MODELS, against_ultralytics, papers_table
from grpedge.bench.run import PICTURES, rendered_frames
from grpedge.cache import cache_folder
from grpedge.cli.bench_tables import print_report
from grpedge.cli.console import print_table
from grpedge.cli.picture_options import sample_pictures
from grpedge.files import write_whole

RIVALS = {"grp-s": ("yolov5s", "yolov8s", "yolo11n", "yolo26n"), "steel-fast": ("yolo26n",)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=[*RIVALS, "paper"])
    parser.add_argument("pictures", nargs="*", help="by default, synthetic bearings")
    parser.add_argument("--ultralytics", type=Path, help="the Python of an environment that has ultralytics")
    parser.add_argument("--exports", type=Path, default=cache_folder() / "peers", help="where its exports are kept")
    parser.add_argument("--size", type=int, help="640, or 224 for steel-fast's rival")
    parser.add_argument("--models", nargs="+", help="other rivals, or other rows of the paper's table")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32], help="for the paper's table")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--output", type=Path, help="write the results here, as JSON")
    chosen = parser.parse_args(arguments)

    size = chosen.size or (224 if chosen.study == "steel-fast" else 640)
    frames = (
        sample_pictures(chosen.pictures, PICTURES, None)
        if chosen.pictures
        else rendered_frames(size, size, rough=chosen.study != "steel-fast")
    )
    common = frames, Environment(chosen.ultralytics, chosen.exports), chosen.seconds
    if chosen.study == "paper":
        result = papers_table(chosen.models or PAPER_MODELS, size, chosen.batches, *common)
        columns = list(result["pictures_per_s"][0])
        rows = [[row.get(column, "") for column in columns] for row in result["pictures_per_s"]]
        print_table(columns, rows, f"Pictures a second on {result['hardware']}; grpedge in {result['precision']}")
        for row in result["not_run"]:
            print(f"{row['name']} was not run: {row['not_run']}")
    else:
        own_size = size if chosen.study == "grp-s" else None
        result = against_ultralytics(chosen.study, own_size, chosen.models or RIVALS[chosen.study], size, *common)
        print_report(result)
    if chosen.output:
        write_whole(chosen.output, json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
