"""Stores under a limit on address space."""

import os
import resource

import numpy as np
import psutil
import pytest

from hpcload import DataError, Store
from hpcload.comm.limits import Room
from tests.store.memory.test_mapped import mapped
from tests.store.sources.reading import read, same
from tests.store.sources.test_sample_files import shard


def test_a_file_larger_than_ulimit_v_stays_on_disk(alone, tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (1 << 21, 1024))[5] = 7
    before = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
    try:
        with Store.open(alone, tmp_path / "x.npy") as store:
            assert store.placement == "mapped" and store[[4, 5]]["x"][:, 0].tolist() == [0, 7]
        with pytest.raises(MemoryError, match="ulimit -v"):
            Store.open(alone, tmp_path / "x.npy", placement="replicated")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_rows_are_the_same_without_mappings(tmp_path, monkeypatch):
    monkeypatch.setattr("hpcload.store.memory.maps.address_space", lambda: Room(0, 0, ""))
    values = np.arange(60).reshape(10, 2, 3)
    np.save(tmp_path / "x-0.npy", values[:4])
    np.save(tmp_path / "x-1.npy", np.asfortranarray(values[4:]))
    same(read({"x": tmp_path / "x-*"})["x"], values)
    assert read(shard(tmp_path / "a.tar", {"a.b": b"", "c.b": b"\1"})) == {"b": [[], [1]]}
    store = mapped({"x": tmp_path / "x-0.npy"})
    store.take(np.array([0]))
    os.truncate(tmp_path / "x-0.npy", 200)
    with pytest.raises(DataError, match="has been truncated"):
        store.take(np.array([3]))
