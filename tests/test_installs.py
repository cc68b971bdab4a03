"""Each way of installing, into a clean environment, then the main job as a locked-down station would run it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]
CHECKOUT = Path(__file__).parents[1]
PLAIN = {name: value for name, value in os.environ.items() if name not in ("CI", "PYTHONPATH", "GRPEDGE_CACHE")}


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **{"env": PLAIN, **options})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def works(*command):
    return shutil.which(command[0]) and not subprocess.run(command, capture_output=True).returncode


def oldest_python():
    others = sorted(Path.home().glob(".pyenv/versions/3.10.*/bin/python"))
    found = next((python for python in ("python3.10", *map(str, others)) if works(python, "-V")), None)
    return found or pytest.skip("needs Python 3.10")


class Station:
    """A new environment, whose commands run with no network and a home that cannot be written."""

    def __init__(self, folder, python=sys.executable):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        run(python, "-m", "venv", folder / "venv")

    def install(self, *requirements, **variables):
        run(self.bin / "pip", "install", "--no-compile", *requirements, env=PLAIN | variables, cwd=self.folder)

    def packages(self):
        return {each["name"].lower() for each in json.loads(run(self.bin / "pip", "list", "--format=json"))}

    def grpedge(self, line, status=0):
        offline = ("unshare", "-rn") if works("unshare", "-rn", "true") else ()
        command = [*offline, self.bin / "grpedge", *line.split()]
        environment = {"PATH": os.environ["PATH"], "HOME": "/proc/no-home"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.folder, env=environment)
        assert done.returncode == status, done.stderr
        return done

    def does_the_main_job(self):
        self.grpedge("data synth rings --count 80")
        found = self.grpedge("detect rings --model bearing-demo --save out").stdout.splitlines()
        assert sum(bool(json.loads(line)["detections"]) for line in found) > 40
        self.grpedge("data check rings")
        self.grpedge("val rings --model bearing-demo --save charts")
        self.grpedge("calibrate rings --model bearing-demo --split all --max-escape 0.2")
        verdicts = self.grpedge("inspect rings --recipe recipe.toml --report report.html").stdout.splitlines()
        assert {"pass", "fail"} <= {json.loads(line)["verdict"] for line in verdicts}
        self.grpedge("export --model steel -o steel.onnx")
        self.grpedge("bench --model steel.onnx --seconds 0.1")
        assert 'pip install ".[train]"' in self.grpedge("train rings", status=2).stderr
        assert 'pip install ".[gpu]"' in self.grpedge("detect rings --model steel --backend triton", status=2).stderr
        assert "torch" not in self.packages()
        return self.grpedge("doctor").stdout


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    for name in run("git", "ls-files", "-z", cwd=CHECKOUT).split("\0")[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, folder / name)
    run(sys.executable, "-m", "build", "--sdist", folder)
    return next((folder / "dist").iterdir())


def test_the_wheel(sdist, tmp_path):
    station = Station(tmp_path)
    run(station.bin / "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
    station.install(*tmp_path.glob("*.whl"))
    advice = station.does_the_main_job()
    assert "cannot be written" in advice and "torch is not installed" in advice
    (package,) = tmp_path.glob("venv/lib/*/site-packages/grpedge")
    assert (package / "py.typed").exists() and list(package.glob("_runtime*.so"))


def test_the_sdist_on_python_3_10_with_no_compiler_beside_an_old_desktop_opencv(sdist, tmp_path):
    station = Station(tmp_path, oldest_python())
    station.install("opencv-python==4.8.1.78", "numpy<2")
    if not works(str(station.bin / "python"), "-c", "import cv2"):
        pytest.skip("the desktop OpenCV needs libGL")
    station.install("--no-cache-dir", sdist, CC="/bin/false", CXX="/bin/false")
    advice = station.does_the_main_job()
    assert "4.8.1 from opencv-python\n" in advice and "runtime was not built" in advice
    assert "opencv-python-headless" not in station.packages()


def test_straight_from_git(tmp_path):
    station = Station(tmp_path)
    station.install(f"git+file://{CHECKOUT}", CC="/bin/false", CXX="/bin/false")
    station.does_the_main_job()
