import os
import time

import h5py
import numpy as np
import pytest

from hpcload import DataError
from hpcload.store.memory.mapped import map_alone
from tests.store.sources.reading import describe


@pytest.mark.parametrize("key", ["x", "virtual", "link"])
def test_a_file_that_is_cut_under_a_store(tmp_path, key):
    with h5py.File(source := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1, 50_001), chunks=(2000,))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        layout = h5py.VirtualLayout((50_000,), "i8")
        layout[:] = h5py.VirtualSource(source, "x", (50_000,))
        file.create_virtual_dataset("virtual", layout)
        file["link"] = h5py.ExternalLink(source, "x")
    found, _ = describe({"x": (source if key == "x" else tmp_path / "b.h5", key)})
    store = map_alone([found["x"]], 1 << 16)
    assert store.take(np.array([0]))["x"].tolist() == [1]
    time.sleep(0.02)  # file times are coarse
    os.truncate(source, source.stat().st_size // 2)
    with pytest.raises(DataError, match=r"a\.h5.*since the store was opened"):
        store.take(np.array([49_000]))


@pytest.mark.parametrize(
    ("shape", "chunks"), [((3 * 10**7, 1024), (1, 1024)), ((10**15,), None), ((10**15, 0), None)]
)
def test_more_chunks_than_the_file_could_hold(tmp_path, shape, chunks):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, "f4", chunks=chunks)
    with pytest.raises(DataError, match="the limit is 16,777,216"):
        describe(tmp_path / "a.h5")
