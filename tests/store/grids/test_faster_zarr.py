import numpy as np
import pytest
import xarray as xr
import zarr

from hpcload.store.grids import lazy_arrays
from hpcload.store.grids.faster_zarr import faster

SELECTIONS = [
    {},
    {"a": [5, 0, 5], "b": slice(2, 99)},
    {"a": 3, "c": [2, 1]},
    {"b": slice(-1, 1, -2)},
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("version", [2, 3])
def test_it_gives_xarrays_values_without_zarr(tmp_path, monkeypatch, version, chunks):
    values = np.random.default_rng(0).integers(0, 99, (7, 8, 3)) / 4
    values[:4] = np.nan
    encoding = {"chunks": (2, 3, 2), "dtype": "i2", "scale_factor": 0.25, "_FillValue": -1}
    xr.Dataset({"v": (list("abc"), values)}).to_zarr(
        tmp_path, zarr_format=version, encoding={"v": encoding}
    )
    lazy = xr.open_zarr(tmp_path, chunks=chunks).v
    for selection in SELECTIONS:
        right = xr.DataArray(values, dims=list("abc")).isel(selection).values
        np.testing.assert_array_equal(lazy_arrays.read(faster(lazy.isel(selection)), ()), right)
    quick = faster(lazy)
    monkeypatch.setattr(zarr.storage.LocalStore, "get", None)
    np.testing.assert_array_equal(lazy_arrays.read(quick, (slice(3, 6),)), values[3:6])
    with pytest.raises(TypeError):  # the user's own array is as it was
        lazy.load()
