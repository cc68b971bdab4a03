"""Inspects the frames of a GigE Vision or USB3 Vision camera. It needs `pip install harvesters`.

    python examples/genicam_camera.py recipe.toml --producer /opt/vendor/lib/producer.cti --record verdicts.jsonl

The producer is the GenTL driver in the camera maker's SDK. Give the camera a hardware trigger with the maker's viewer,
so that each frame is a part.
"""

import argparse
import signal
from collections.abc import Iterator
from typing import Any

from harvesters.core import Harvester, ImageAcquirer

from grpedge import Frame
from grpedge.inspection import IDLE, Code, Feed, Inspector, Reason, Record, Shot

DEPTHS = {"Mono8": 8, "Mono10": 10, "Mono12": 12, "Mono16": 16}
MOST_LOST = 1000  # a longer jump in the frame counter is taken for its restart


def frames(camera: ImageAcquirer) -> Iterator[Any]:
    """Harvesters discards a frame that lost packets. The gap in the camera's counter shows it, and it is an error."""
    previous = None
    while True:
        buffer = camera.try_fetch(timeout=0.2)
        if buffer is None:
            yield IDLE
            continue
        with buffer:
            number, image = buffer.module.frame_id, buffer.payload.components[0]
            if previous is not None and number - previous <= MOST_LOST:
                for lost in range(previous + 1, number):
                    yield Shot(None, lost, fault=Reason(Code.DROPPED, "dropped frame: it did not arrive whole"))
            previous = number
            pixels = image.data.reshape(image.height, -1)[:, : image.width]
            # The Feed copies the pixels before this generator goes on and gives the buffer back to the driver.
            yield Shot(Frame.of(pixels, DEPTHS[image.data_format]), number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--producer", required=True, help="the .cti file")
    parser.add_argument("--camera", type=int, default=0, help="which of the producer's cameras")
    parser.add_argument("--pixel-format", choices=DEPTHS, default="Mono8")
    parser.add_argument("--record", required=True, help="the file that verdicts are appended to")
    options = parser.parse_args()

    with Harvester() as harvester, Record(options.record) as record:
        inspector = Inspector(options.recipe, record=record)
        inspector.warm_up()
        harvester.add_file(options.producer, check_existence=True)
        harvester.update()
        with harvester.create(options.camera) as camera:
            camera.remote_device.node_map.PixelFormat.value = options.pixel_format
            feed = Feed(frames(camera), live=True)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: feed.stop())
            camera.start()
            for result in inspector.run(feed):
                print(result.part_id, result.verdict, result.reason, *result.notes, flush=True)


if __name__ == "__main__":
    main()
