"""The records that the kernels share with whoever runs them. All are little-endian, and need no Triton to read."""

import numpy as np

SAMPLE_TYPES = ("uint8", "uint16", "float16", "float32")

# Where one picture's pixels are. Sample (y, x) of the red channel is at `address + y * pitch + x * step + red`, all in
# bytes, so any channel order, planar frames and views fit. A grey frame has red = green = blue.
FRAME = np.dtype(
    [
        ("address", "<u8"),
        ("pitch", "<i8"),
        ("step", "<i8"),
        ("red", "<i8"),
        ("green", "<i8"),
        ("blue", "<i8"),
        ("source_height", "<i4"),  # this and the next five are the Letterbox's
        ("source_width", "<i4"),
        ("height", "<i4"),
        ("width", "<i4"),
        ("top", "<i4"),
        ("left", "<i4"),
        ("sample_type", "<i4"),  # an index into SAMPLE_TYPES
        ("full_scale", "<f4"),
        ("mean", "<f4"),  # on [0, 1]; negative to have it measured
        ("reserved", "<i4", 3),
    ]
)

# `logits` is 0, or the address of float32 [batch, anchors, 5 + classes] that receives the raw heads in anchor order.
SETTINGS = np.dtype([("conf", "<f4"), ("reserved", "<i4"), ("logits", "<u8")])

# One for each picture. Unless `status` is 0, the picture was not examined.
COUNT = np.dtype([("candidates", "<i4"), ("status", "<i4")])
STATUS_NOT_FINITE = 1  # the network gave such a value
STATUS_ABOVE_FULL_SCALE = 16  # a resized sample does not fit the stated depth

# A picture has room for one for each anchor. Its first `COUNT.candidates` are filled, in any order.
CANDIDATE = np.dtype(
    [("box_xyxy", "<f4", 4), ("score", "<f4"), ("class_id", "<i4"), ("anchor_id", "<i4"), ("reserved", "<i4")]
)
