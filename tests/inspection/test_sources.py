import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import cv2
import pytest

from grpedge import UsageError
from grpedge.inspection import IDLE, Code, ModelChoice, PartSettings, Recipe, camera, video, watch
from grpedge.inspection.capture import camera_frames, is_camera
from grpedge.inspection.files import group_files

# GStreamer's RTSP server, through Debian's own Python. It prints its port when it listens.
RTSP_SERVER = """
import sys, gi
gi.require_versions({"Gst": "1.0", "GstRtsp": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtsp, GstRtspServer
Gst.init(None)
server, media = GstRtspServer.RTSPServer(address="127.0.0.1", service=sys.argv[1]), GstRtspServer.RTSPMediaFactory()
media.set_launch("videotestsrc is-live=1 pattern=snow ! video/x-raw,format=I420,width=64,height=64,framerate=15/1"
                 " ! jpegenc ! rtpjpegpay name=pay0")
media.set_protocols(GstRtsp.RTSPLowerTrans.TCP)  # TCP only, so that no other port is opened
server.get_mount_points().add_factory("/line", media)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
"""


def write_video(path, codec, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*codec), 25, (128, 128))
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "MJPG"), ("a.mp4", "mp4v")])
def test_a_video_that_freezes_is_an_error_while_it_does(station, picture, tmp_path, name, codec):
    path = write_video(tmp_path / name, codec, [picture(), *[picture()] * 30, picture()])
    results = list(station().run(video(path)))
    assert [result.code for result in results] == [Code.PASS] * 2 + [Code.FROZEN] * 29 + [Code.PASS]
    assert results[-1].views[0].source == f"{path}#32"


def test_a_truncated_or_absent_video_is_an_error(station, picture, tmp_path):
    path = write_video(tmp_path / "a.avi", "MJPG", [picture() for _ in range(20)])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    *whole, last = station().run(video(path))
    assert whole and all(result.passed for result in whole) and last.code is Code.INCOMPLETE
    assert [result.code for result in station().run(video(tmp_path / "absent.mp4"))] == [Code.UNREADABLE]


@contextmanager
def serving(protocol, port):
    if protocol == "rtsp":
        command = ["/usr/bin/python3", "-c", RTSP_SERVER, str(port)]
    else:
        noise = ["-f", "lavfi", "-i", "color=gray:s=64x64:r=15,noise=c0s=50:c0f=t"]
        command = [
            "ffmpeg",
            "-re",
            *noise,
            "-q:v",
            "3",
            "-f",
            "mpjpeg",
            "-listen",
            "1",
            f"http://127.0.0.1:{port}/line",
        ]
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as server:
        try:
            if protocol == "rtsp" and not server.stdout.readline():
                pytest.skip("needs python3-gi, gir1.2-gst-rtsp-server-1.0 and gstreamer1.0-plugins-good")
            yield
        finally:
            server.kill()


@pytest.mark.parametrize("protocol", ["rtsp", "http"])
def test_a_lost_stream_is_an_error_and_is_connected_again(station, protocol):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    feed = camera(f"{protocol}://operator:secret@127.0.0.1:{port}/line", timeout_s=20, depth=200)
    results, give_up = station().run(feed), time.monotonic() + 120

    def until(code):
        result = next(each for each in results if each.code is code or time.monotonic() > give_up)
        assert result.code is code and "secret" not in str(result.to_json())

    for _ in range(2):
        with serving(protocol, port):
            for _ in range(3):
                until(Code.PASS)
        until(Code.CAMERA_LOST)
    feed.stop()
    assert all(not result.passed for result in results)


def test_a_usb_camera_is_opened_by_its_number_and_again_when_it_is_lost(monkeypatch, picture):
    opened = []

    class Unplugged:
        def __init__(self, address):
            opened.append(address)
            self.frames = [None, picture()]

        def read(self):
            return True, self.frames.pop()

        def release(self):
            opened.append("released")

    monkeypatch.setattr(cv2, "VideoCapture", Unplugged)
    shots = (shot for shot in camera_frames("2") if shot is not IDLE)
    assert [next(shots).source for _ in range(3)] == ["camera 2#1", "camera 2", "camera 2#2"]
    assert opened == [2, "released", 2]
    assert all(map(is_camera, ["0", "/dev/video1", "RTSP://host/x"])) and not any(map(is_camera, ["0.jpg", "C://a"]))


def next_shots(source, ticks=8):
    """What a watcher gives until it has been idle for a few scans."""
    shots = []
    while ticks:
        item = next(source)
        ticks -= item is IDLE
        shots += [] if item is IDLE else item
    return shots


def test_a_watched_folder_gives_each_file_once_and_only_when_it_is_whole(tmp_path, picture):
    content = cv2.imencode(".bmp", picture())[1].tobytes()
    (tmp_path / "old.bmp").write_bytes(content)
    source = watch(tmp_path, Recipe(ModelChoice("steel"), part=PartSettings(timeout_s=900)), settle_s=0.01)
    (tmp_path / "paused.bmp").write_bytes(content[:9000])
    with (tmp_path / "allocated.bmp").open("wb", buffering=0) as file:
        file.write(content[:9000])
        file.truncate(len(content))
        assert [shot.source for shot in next_shots(source)] == [str(tmp_path / "old.bmp")]
        file.write(content[9000:])
    (tmp_path / "paused.bmp").write_bytes(content)
    shots = next_shots(source)
    assert sorted(shot.source for shot in shots) == [str(tmp_path / name) for name in ("allocated.bmp", "paused.bmp")]
    assert all(shot.image.pixels.all() for shot in shots) and not next_shots(source)


def test_a_watched_file_that_never_becomes_whole_is_an_error(tmp_path):
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    source = watch(tmp_path, Recipe(ModelChoice("steel"), part=PartSettings(timeout_s=0.01)), settle_s=0.01)
    assert [shot.fault.code for shot in next_shots(source)] == [Code.UNREADABLE]


def test_files_are_grouped_by_the_recipes_pattern(tmp_path):
    b2, a1, b1, odd = (tmp_path / name for name in ("b_2.png", "a_1.png", "b_1.png", "odd.png"))
    recipe = Recipe(ModelChoice("steel"), part=PartSettings(views=2, pattern=r"(\w+)_\d"))
    assert group_files([b2, a1, b1, odd], recipe) == [("b", [b1, b2]), ("a", [a1]), (str(odd), [odd])]
    with pytest.raises(UsageError, match=r"set part\.pattern"):
        group_files([a1], Recipe(ModelChoice("steel"), part=PartSettings(views=2)))
