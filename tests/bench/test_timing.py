import pytest

from grpedge.bench import timing
from grpedge.bench.timing import Latency, interleave, paced


class Clock:
    """Time passes only when a call or a sleep says so."""

    now = 0.0

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "time", Clock())
    return timing.time


def test_percentiles_never_flatter():
    latency = Latency([0.001] * 49 + [0.1])
    assert latency.to_json() == {"p50_ms": 1, "p99_ms": 100, "worst_ms": 100, "calls": 50}


def test_rivals_take_turns_and_the_first_call_of_each_turn_is_left_out(clock):
    order = []

    def call(name, seconds):
        clock.sleep(seconds if order[-1:] == [name] else 1.0)
        order.append(name)

    times = interleave({"a": lambda: call("a", 0.25), "b": lambda: call("b", 0.5)}, seconds=6, rounds=3)
    assert "".join(order) == "aaaaabbb" * 3
    assert (set(times["a"].seconds), set(times["b"].seconds)) == ({0.25}, {0.5})


def test_a_paced_frame_that_waits_behind_a_slow_one_counts_the_wait(clock):
    durations = iter([0.01, 0.25, 0.01, 0.01, 0.01])
    latency = paced(lambda: clock.sleep(next(durations)), rate_hz=10, frames=5)
    assert latency.seconds == pytest.approx([0.01, 0.25, 0.16, 0.07, 0.01])
