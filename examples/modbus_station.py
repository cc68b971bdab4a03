"""A station that inspects one part for each trigger of a PLC, over Modbus TCP. It needs `pip install pymodbus`.

    python examples/modbus_station.py recipe.toml --plc 192.168.0.10 --camera 0 --record verdicts.jsonl

The PLC is the server. It writes the holding registers 0 (trigger) and 1 (part id), and reads these:

    100 heartbeat     counts up while the station works; if it stands still, reject everything
    101 ready         1: put a part in place, write its id, and set the trigger to 1
    102 result valid  1: read the next three, then set the trigger to 0
    103 accept        1 only for a pass
    104 code          the reason, as grpedge.inspection.Code has it
    105 part id       of the part that the result is for
"""

import argparse
import signal
import sys
import time
from contextlib import suppress

from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ModbusException

from grpedge.inspection import Feed, Inspector, Record, Shot, camera

TRIGGER, STATUS = 0, 100
WITHDRAWN = [0, 0, 0, 0, 0]
READY = [1, 0, 0, 0, 0]


def serve(plc: ModbusTcpClient, frames: Feed, inspector: Inspector, settle_s: float, accept_review: bool) -> None:
    """The heartbeat comes from this loop, so it stops if the inspection hangs."""
    status, waiting = WITHDRAWN, None  # a trigger that is already set belongs to an earlier run
    for beat, shot in enumerate(frames):
        if waiting:
            part_id, earliest = waiting
            fresh = isinstance(shot, Shot) and (shot.captured or 0) >= earliest
            if fresh or time.monotonic() > earliest + inspector.recipe.part.timeout_s:
                result = inspector.inspect(shot if fresh else None, part_id)
                accept = result.passed or (accept_review and result.verdict == "review")
                status, waiting = [0, 1, int(accept), int(result.code), part_id], None
                print(part_id, result.verdict, result.reason, *result.notes, flush=True)
        try:
            plc.write_registers(STATUS, [beat % 65536, *status])
            reply = plc.read_holding_registers(TRIGGER, count=2)
            if reply.isError():
                raise ModbusException(str(reply))
        except (ModbusException, OSError) as error:
            print(f"PLC: {error}", file=sys.stderr)
            # The line may move on while the PLC is out of reach, so start again with the next part.
            status, waiting = WITHDRAWN, None
            plc.close()
            time.sleep(0.5)
            continue
        trigger, part_id = reply.registers
        if not trigger:
            status, waiting = READY, None
        elif status is READY:
            status, waiting = WITHDRAWN, (part_id, time.monotonic() + settle_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--plc", required=True, help="the PLC's address")
    parser.add_argument("--port", type=int, default=502)
    parser.add_argument("--camera", default="0", help="a USB camera's number, or a stream's address")
    parser.add_argument("--record", required=True, help="the file that verdicts are appended to")
    parser.add_argument("--settle", type=float, default=0.2, help="seconds after a trigger: more than the camera's lag")
    parser.add_argument("--accept-review", action="store_true", help="let doubtful parts through; voids the bound")
    options = parser.parse_args()

    plc, frames = ModbusTcpClient(options.plc, port=options.port, timeout=1, retries=0), camera(options.camera)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: frames.stop())
    with Record(options.record) as record:
        inspector = Inspector(options.recipe, record=record)
        inspector.warm_up()
        try:
            serve(plc, frames, inspector, options.settle, options.accept_review)
        finally:
            with suppress(ModbusException, OSError):
                plc.write_registers(STATUS + 1, WITHDRAWN)
            plc.close()


if __name__ == "__main__":
    main()
