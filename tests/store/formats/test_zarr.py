import json
import os
import shutil
import time

import numpy as np
import pytest
import xarray as xr
import zarr

from hpcload import DataError
from hpcload.store.memory.mapped import map_alone
from tests.store.sources.reading import describe, one, same

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.arange(1, 17, dtype="i4").reshape(8, 2)
LAYOUTS = {"2": {"zarr_format": 2}, "3": {}, "sharded": {"shards": (2, 2)}}


def test_zeros_under_the_default_fill_value(tmp_path):
    root = zarr.open_group(tmp_path / "a", zarr_format=2)
    for name, values in {"rain": [0, 2], "time": [0, 1], "sun": [1, 2]}.items():
        root.create_array(name, data=np.float32(values), attributes={"_ARRAY_DIMENSIONS": ["time"]})
    assert one(tmp_path / "a", "time").tolist() == [0, 1]
    assert one(tmp_path / "a", "sun").tolist() == [1, 2]
    with pytest.raises(DataError, match=r"fill value is 0.*missing=0"):
        one(tmp_path / "a", "rain")
    assert one(tmp_path / "a", "rain", missing=0).tolist() == [0, 2]
    same(one(tmp_path / "a", "rain", missing=np.nan), np.float32([np.nan, 2]))


def test_zeros_that_xarray_wrote(tmp_path):
    xr.Dataset({"a": ("k", [0.0, np.nan]), "b": ("k", [0, 1])}).to_zarr(
        tmp_path / "a", zarr_format=2
    )
    same(one(tmp_path / "a", ["a", "b"]), np.array([[0, 0], [np.nan, 1]]))


def test_nested_chunks_that_are_not_declared(tmp_path):
    encoding = {"name": "v2", "separator": "/"}
    zarr.create_array(tmp_path, data=X, chunks=(2, 1), zarr_format=2, chunk_key_encoding=encoding)
    metadata = json.loads((tmp_path / ".zarray").read_text())
    del metadata["dimension_separator"]
    (tmp_path / ".zarray").write_text(json.dumps(metadata))
    same(one(tmp_path), X)


def mapped(path):
    store = map_alone(list(describe({"x": path})[0].values()), 1 << 16)
    time.sleep(0.02)  # file times are coarse
    return store


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("rows", "value"), [(2, 7), (2, 0), (6, 7)], ids=["new", "gone", "come"])
def test_chunks_that_change_under_a_store(tmp_path, layout, rows, value):
    array = zarr.create_array(tmp_path, shape=X.shape, dtype="i4", chunks=(2, 1), **layout)
    array[:6] = X[:6]
    same(one(tmp_path), array[:])
    store = mapped(tmp_path)
    array[rows : rows + 2] = value  # zarr deletes a chunk that has only the fill value
    with pytest.raises(DataError, match="since the store was opened"):
        store.take(np.array([rows]))


def test_a_folder_of_older_chunks_is_put_in_place(tmp_path):
    zarr.create_array(tmp_path / "a", data=X, chunks=(2, 2))
    zarr.create_array(tmp_path / "b", data=-X, chunks=(2, 2))
    store = mapped(tmp_path / "a")
    shutil.rmtree(tmp_path / "a/c")
    os.rename(tmp_path / "b/c", tmp_path / "a/c")
    with pytest.raises(DataError, match="since the store was opened"):
        store.take(np.array([0]))


@pytest.mark.parametrize(
    ("shape", "chunks", "message"),
    [
        ((3 * 10**7, 4), (1, 4), "30,000,000 chunks along"),
        ((2, 10**6, 10**6), (1, 1000, 1000), "gives rows of"),
        ((2, 10**7), (1, 1), "lies in 10,000,000 chunks"),
        ((10**12,), (10**11,), "its chunks have"),
    ],
)
def test_declared_shapes_past_the_limits(tmp_path, shape, chunks, message):
    zarr.create_array(tmp_path, shape=shape, chunks=chunks, dtype="f4")
    with pytest.raises(DataError, match=message):
        describe({"x": tmp_path})
