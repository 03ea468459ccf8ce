import ctypes
import time

import pytest

from hpcload.kernels.probe import Probe

IPROBE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 3)


@pytest.mark.parametrize("microseconds", [5, 30])
def test_a_library_whose_idle_probe_is_slow_is_not_taken_for_a_busy_one(microseconds):
    calls = []

    @IPROBE
    def slow(*_):
        calls.append(time.perf_counter())
        while time.perf_counter() - calls[-1] < microseconds * 1e-6:
            pass
        return 0

    probe = Probe(ctypes.cast(slow, ctypes.c_void_p).value, 0, 0, 0)
    assert not probe.wait(0.1)
    calls.clear()
    assert not probe.wait(0.4)
    assert 0 < len(calls) < 3000  # with no sleep it would be over 10,000
