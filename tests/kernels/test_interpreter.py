import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
from grpedge.backends.triton import TritonBackend
from grpedge.compiler.build import build
from grpedge.compiler.targets import target_for
from grpedge.detections import Thresholds
from grpedge.frames import Frame
from tests.csrc.programs import CANVAS, blotches, tiny_model

model = tiny_model()
print(len(TritonBackend(model).detect([Frame(blotches(32, 64))], CANVAS, Thresholds())[0]) > 0, "torch" in sys.modules)
build(model.graph, CANVAS, target_for(87), card=model.card)
"""


def test_with_triton_interpret_set_it_runs_without_torch_and_says_why_it_cannot_compile():
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).resolve().parents[2]
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=root, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False"], done.stderr
    assert "TRITON_INTERPRET is set: unset it" in done.stderr
