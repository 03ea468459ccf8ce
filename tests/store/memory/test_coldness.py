"""Files that are not in the page cache. Only the test's own file is evicted."""

import os
import resource

import numpy as np
import pytest

from hpcload import Store
from hpcload.comm.limits import Room
from hpcload.store.store import rows_of

ROW = 4096
X = np.arange(8192 * ROW // 4, dtype=np.int32).reshape(8192, -1)


def disk_bytes():
    return 512 * resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def evict(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = disk_bytes()
        file.read(1)
        if disk_bytes() == before:
            pytest.skip("this file system has no disk, or does not count its reads")


@pytest.fixture(params=["mapped", "unmapped"])
def rows(request, alone, tmp_path, monkeypatch):
    if request.param == "unmapped":
        monkeypatch.setattr("hpcload.store.memory.maps.address_space", lambda: Room(0, 0, ""))
    monkeypatch.setattr("hpcload.store.memory.coldness._LATER_TRIAL", 1 << 22)
    np.save(tmp_path / "x.npy", X)
    with Store.open(alone, {"x": tmp_path / "x.npy"}, placement="mapped") as store:
        yield rows_of(store)


def test_cold_rows_cost_their_own_pages_until_the_file_is_warm(rows, tmp_path):
    evict(tmp_path / "x.npy")
    first, second = np.random.default_rng(0).permutation(np.arange(100, 8000))[:64].reshape(2, 32)
    before = disk_bytes()
    assert (rows.take(first)["x"] == X[first]).all()
    assert 0 < disk_bytes() - before <= 3 * 32 * ROW  # a row lies across two pages
    assert rows.ahead_bytes
    assert 32 * ROW <= rows.expect(second) <= 2 * 32 * ROW
    before = disk_bytes()
    assert (rows.take(second)["x"] == X[second]).all()
    assert disk_bytes() == before
    for _ in range(40):
        rows.take(first)
    assert not rows.ahead_bytes


def test_a_file_that_was_warm_can_prove_cold(rows, tmp_path):
    rows.take(np.arange(1000))
    assert not rows.ahead_bytes
    evict(tmp_path / "x.npy")
    rows.take(np.array([6000]))
    assert rows.ahead_bytes


def test_reading_in_order_is_left_to_the_kernel(rows, tmp_path):
    evict(tmp_path / "x.npy")
    for batch in np.arange(4096).reshape(-1, 32):
        rows.take(batch)
    assert not rows.ahead_bytes
