import json

from grpedge import diagnosis
from grpedge.devices import Gpu


def findings(cli):
    run = cli("doctor", "--json")
    return run.exit_code, {finding["subject"].split()[0]: finding for finding in json.loads(run.stdout)}


def test_a_working_install_has_nothing_broken(cli):
    run = cli("doctor")
    assert run.exit_code == 0 and "ok     cpu back end: OpenVINO" in run.stdout


def test_two_opencv_wheels_are_a_fault_and_the_desktop_one_is_kept(cli, monkeypatch):
    monkeypatch.setattr(diagnosis, "_version", {"opencv-python": "4.10", "opencv-python-headless": "5.1"}.get)
    status, found = findings(cli)
    assert status == 1 and found["OpenCV"]["fix"].endswith("&& pip install opencv-python")


def test_an_unwritable_cache_is_named(cli, monkeypatch, tmp_path):
    (tmp_path / "home").touch()
    monkeypatch.setenv("GRPEDGE_CACHE", str(tmp_path / "home" / ".cache"))
    status, found = findings(cli)
    assert status == 0 and "GRPEDGE_CACHE" in found["cache"]["fix"] and found["cpu"]["state"] == "ok"


def test_an_old_gpu_is_sent_to_tensorrt(cli, monkeypatch):
    monkeypatch.setattr(diagnosis, "find_gpus", lambda: [Gpu("Tesla T4", 75)])
    assert "tensorrt back end" in findings(cli)[1]["triton"]["detail"]
