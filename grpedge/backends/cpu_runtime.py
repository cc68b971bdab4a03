"""OpenVINO, imported with its usage reporting off."""

import os
from functools import cache
from typing import Any


def forbid_telemetry() -> None:
    """Call before importing OpenVINO, NNCF or ONNX Runtime: each would otherwise send usage data."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def openvino() -> Any:
    forbid_telemetry()
    import openvino

    return openvino


@cache
def core() -> Any:
    return openvino().Core()
