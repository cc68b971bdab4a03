"""Scores an archive of pictures again, on one machine or a Ray cluster. It needs `pip install "ray[data]"`.

    python examples/rescore_with_ray.py ARCHIVE --model model.grp --output scores --workers 8 [--address auto]

A Detector pickles as its model's path, hash and settings, so each worker opens the model itself and refuses another
file. Every machine must see the archive and the output folder at the same path, and the model too unless it is bundled.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from grpedge import Detector, GrpEdgeError
from grpedge.pictures import find_pictures


class Rescore:
    """Ray makes one for each worker, so the model is opened once there and not for each batch."""

    def __init__(self, detector: Detector) -> None:
        self.detector = detector

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        paths = [str(path) for path in batch["item"]]
        results = list(self.detector.stream(paths))
        return {
            "source": paths,
            "error": [str(each) if isinstance(each, GrpEdgeError) else "" for each in results],
            "result": ["" if isinstance(each, GrpEdgeError) else json.dumps(each.to_json()) for each in results],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the Parquet files")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--address", help="a cluster's address; without it, Ray starts on this machine")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} already exists")

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if options.address:
        ray.init(options.address)
    else:
        ray.init("local", num_cpus=options.workers + 1, include_dashboard=False, _node_ip_address="127.0.0.1")
    paths = [str(path) for path in find_pictures([options.archive.absolute()])]
    ray.data.from_items(paths, override_num_blocks=min(len(paths), 4 * options.workers)).map_batches(
        Rescore,
        fn_constructor_args=[Detector(options.model, threads=1)],
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=64,
        num_cpus=1,
    ).write_parquet(str(options.output.absolute()))


if __name__ == "__main__":
    main()
