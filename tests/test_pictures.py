import io
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from grpedge import InputError, UsageError
from grpedge.frames import Frame
from grpedge.pictures import find_pictures, picture_size, read_picture, write_picture

BGR = cv2.resize(np.random.default_rng(0).integers(0, 255, (6, 8, 3), np.uint8), (128, 96))
RGB = Image.fromarray(BGR[:, :, ::-1].copy())


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("mode", "name", "error"),
    [("RGB", "a.bmp", 0), ("RGBA", "a.png", 0), ("P", "a.png", 0), ("CMYK", "a.jpg", 3), ("CMYK", "a.tif", 1)],
)
def test_any_colour_mode_gives_the_same_pixels(tmp_path, mode, name, error):
    image = RGB.convert(mode)
    image.save(tmp_path / name, **({"quality": 98} if name.endswith("jpg") else {}))
    expected = np.asarray(image.convert("RGB"))[:, :, ::-1].astype(int)
    assert np.abs(read_picture(tmp_path / name).pixels - expected).mean() <= error


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_exif_rotation_is_applied_to_pixels_and_size_alike(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    RGB.save(tmp_path / name, exif=exif, **({} if name == "a.tif" else {"quality": 98}))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / name)))[:, :, ::-1].astype(int)
    assert picture_size(tmp_path / name) == upright.shape[:2]
    assert np.abs(read_picture(tmp_path / name).pixels - upright).mean() < 2


@pytest.mark.parametrize("tail", [b"", b"\xff\xd9", bytes(20_000)], ids=["cut", "cut and closed", "zero filled"])
def test_a_truncated_jpeg_is_an_error(tmp_path, tail):
    whole = encoded(RGB, "JPEG", quality=95, comment=b"a thumbnail ends with \xff\xd9")
    (tmp_path / "a.jpg").write_bytes(whole[: len(whole) * 2 // 3] + tail)
    with pytest.raises(InputError, match=r"a\.jpg is a truncated JPEG"):
        read_picture(tmp_path / "a.jpg")


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_whole_jpeg_may_be_mid_grey_and_carry_a_trailer(tmp_path, options):
    (tmp_path / "a.jpg").write_bytes(encoded(Image.new("L", (64, 48), 128), "JPEG", **options) + b"\xff\xdatrailer")
    assert read_picture(tmp_path / "a.jpg").pixels.tolist() == [[128] * 64] * 48


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "WEBP"])
def test_other_truncated_files_are_errors(tmp_path, kind):
    whole = encoded(RGB, kind)
    (tmp_path / "a.png").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(InputError, match=r"a\.png"):
        read_picture(tmp_path / "a.png")


def test_a_header_past_the_pixel_limit_is_refused_before_decoding(tmp_path):
    content = bytearray(encoded(RGB, "PNG"))
    content[16:24] = struct.pack(">II", 900_000, 900_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="too large"):
        read_picture(tmp_path / "a.png")


def test_deep_pictures_keep_their_depth_or_say_why_they_look_black(tmp_path):
    twelve_bits = BGR.astype(np.uint16) * 16
    write_picture(tmp_path / "a.png", twelve_bits)
    with pytest.raises(InputError, match="--bit-depth 12"):
        read_picture(tmp_path / "a.png")
    with pytest.raises(InputError, match="does not fit the stated bit depth of 10"):
        read_picture(tmp_path / "a.png", 10)
    frame = read_picture(tmp_path / "a.png", 12)
    assert frame.full_scale == 4095 and np.array_equal(frame.pixels, twelve_bits)


def test_folders_are_searched_for_names_as_people_have_them(tmp_path):
    names = ["[1] 划痕 a.JPG", "sub/b.tiff"]
    for name in [*names, "._a.jpg", ".hidden/c.jpg"]:
        write_picture(tmp_path / name, BGR)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_pictures([tmp_path]) == [tmp_path / name for name in names]
    assert find_pictures([tmp_path / names[0], tmp_path / "s*/*.*"]) == [tmp_path / name for name in names]
    assert read_picture(tmp_path / names[0]).width == 128


def test_a_wildcard_may_name_folders_and_an_empty_name_is_not_this_folder(tmp_path):
    write_picture(tmp_path / "line 1" / "a.png", BGR)
    assert find_pictures([tmp_path / "line *"]) == find_pictures([tmp_path / "**"]) == [tmp_path / "line 1" / "a.png"]
    with pytest.raises(UsageError, match="empty"):
        find_pictures([""])


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp", "a.gif"])
def test_a_file_of_several_pictures_is_refused(tmp_path, name):
    RGB.save(tmp_path / name, save_all=True, append_images=[ImageOps.flip(RGB)])
    with pytest.raises(InputError, match="holds several pictures"):
        read_picture(tmp_path / name)


def test_a_tiff_may_carry_smaller_versions_of_its_picture(tmp_path):
    RGB.save(tmp_path / "a.tif", save_all=True, append_images=[RGB.reduce(2), RGB.reduce(4)])
    assert np.array_equal(read_picture(tmp_path / "a.tif").pixels, BGR)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (BGR / 255, "float64, whose range is ambiguous"),
        (BGR.transpose(2, 0, 1), "has shape"),
        (BGR[:0], "has shape"),
        (None, "returned no picture"),
        (RGB, "Pillow"),
    ],
)
def test_ambiguous_arrays_are_refused(array, cause):
    with pytest.raises(InputError, match=cause):
        Frame.of(array)


@pytest.mark.slow
def test_a_line_scan_strip_is_examined_and_is_refused_cleanly_where_memory_is_short(tmp_path):
    height, width = 100_000, 16_384
    with (tmp_path / "strip.pgm").open("wb") as file:
        file.write(b"P5 %d %d 255\n" % (width, height))
        file.truncate(file.tell() + height * width)

    def detect(memory):
        command = f"ulimit -v {memory >> 10}; exec '{sys.executable}' -m grpedge detect strip.pgm -m steel"
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "MALLOC_ARENA_MAX": "1"}
        return subprocess.run(["sh", "-c", command], cwd=tmp_path, env=environment, capture_output=True, timeout=300)

    line = json.loads(detect(64 << 30).stdout)
    assert (line["height"], line["width"]) == (height, width)
    short = detect(3 << 30)
    assert short.returncode == 1 and "strip.pgm" in json.loads(short.stdout)["error"]
