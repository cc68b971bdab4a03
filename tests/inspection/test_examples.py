import asyncio
import json
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import cv2
import pytest

from grpedge import Detector
from grpedge.inspection import IDLE, Code, Feed, PartSettings, read_record

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def without_network(*command):
    """Ray and GenTL producers look around the network, so they run where there is only a loopback of their own."""
    wrapper = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace (unshare and iproute2)")
    return [*wrapper, *map(str, command)]


@contextmanager
def modbus_server(port):
    from pymodbus.server import ModbusTcpServer
    from pymodbus.simulator import DataType, SimData, SimDevice

    async def start():
        server = ModbusTcpServer(SimDevice(1, [SimData(0, 200, 0, DataType.REGISTERS)]), address=("127.0.0.1", port))
        await server.serve_forever(background=True)
        return server

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result(200)
    try:
        yield
    finally:
        asyncio.run_coroutine_threadsafe(server.shutdown(), loop).result(200)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def test_the_modbus_station_does_the_handshake_and_survives_the_plc_restarting(station, picture):
    client = pytest.importorskip("pymodbus.client").ModbusTcpClient
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    scene = {"defects": []}

    def camera():
        while True:
            time.sleep(0.02)
            defects = scene["defects"]
            yield IDLE if defects is None else picture(*defects)

    def status_when(register, plc):
        give_up = time.monotonic() + 200
        while not (status := plc.read_holding_registers(100, count=6).registers)[register]:
            assert time.monotonic() < give_up
            time.sleep(0.01)
        return status

    def cycle(plc, part_id, defects):
        inspector.recipe = brief if defects is None else patient
        assert status_when(1, plc)[1:] == [1, 0, 0, 0, 0]
        scene["defects"] = defects
        plc.write_registers(0, [1, part_id])
        beat, *status = status_when(2, plc)
        plc.write_register(0, 0)
        beats.append(beat)
        return status

    inspector, frames, beats = station(), Feed(camera(), live=True, depth=1000), []
    patient, brief = (station(part=PartSettings(timeout_s=seconds)).recipe for seconds in (200, 0.1))
    serve = runpy.run_path(str(EXAMPLES / "modbus_station.py"))["serve"]
    link = client("127.0.0.1", port=port, timeout=100, retries=0)
    worker = threading.Thread(target=serve, args=[link, frames, inspector, 0.05, False], daemon=True)
    worker.start()
    try:
        with modbus_server(port), client("127.0.0.1", port=port, timeout=100) as plc:
            assert cycle(plc, 11, []) == [0, 1, 1, Code.PASS, 11]
            assert cycle(plc, 12, [(0, 0.9, (5, 5, 20, 20))]) == [0, 1, 0, Code.DEFECT, 12]
            assert cycle(plc, 13, [(0, 0.3, (5, 5, 20, 20))]) == [0, 1, 0, Code.DOUBTFUL_DEFECT, 13]
            assert cycle(plc, 14, None) == [0, 1, 0, Code.MISSING, 14]
        with modbus_server(port), client("127.0.0.1", port=port, timeout=100) as plc:
            assert cycle(plc, 15, []) == [0, 1, 1, Code.PASS, 15]
            frames.stop()
            worker.join(200)
    finally:
        frames.stop()
        link.close()
    assert beats == sorted(set(beats)) and sum(inspector.counts.values()) == 5


def test_the_genicam_example_runs_on_a_simulated_camera(tmp_path):
    producer = Path(pytest.importorskip("genicam").__file__).with_name("viky.cti")
    pytest.importorskip("harvesters")
    (tmp_path / "recipe.toml").write_text('[model]\npath = "steel"\nbackend = "cpu"')
    options = [tmp_path / "recipe.toml", "--producer", producer, "--record", tmp_path / "record.jsonl"]
    command = without_network(sys.executable, EXAMPLES / "genicam_camera.py", *options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as example:
        assert all(example.stdout.readline() for _ in range(3))
        example.terminate()
        example.communicate(timeout=200)
    parts = [line["part"] for line in read_record(tmp_path / "record.jsonl")]
    assert example.returncode == 0 and parts == list(range(parts[0], parts[0] + len(parts)))


@pytest.mark.slow
def test_ray_scores_an_archive_as_one_detector_would(tmp_path, picture):
    pytest.importorskip("ray")
    table = pytest.importorskip("pyarrow.parquet")
    archive = tmp_path / "archive"
    archive.mkdir()
    for number in range(3):
        cv2.imwrite(str(archive / f"{number}.png"), picture((0, 0.1, (20, 30, 60 + 9 * number, 70))))
    (archive / "3.jpg").write_text("damaged")
    options = [archive, "--model", "steel", "--output", tmp_path / "scores", "--workers", "1"]
    subprocess.run(without_network(sys.executable, EXAMPLES / "rescore_with_ray.py", *options), check=True, timeout=900)
    *rows, damaged = sorted(table.read_table(tmp_path / "scores").to_pylist(), key=lambda row: row["source"])
    detector = Detector("steel", threads=1)
    assert len(rows) == 3 and "3.jpg" in damaged["error"] and not damaged["result"]
    assert all(json.loads(row["result"]) == detector(row["source"]).to_json() for row in rows)
