import dask.array as da
import numpy as np
import pytest
import xarray as xr

from hpcload.store.grids import dask_slices

VALUES = np.random.default_rng(0).random((24, 6))
WORK = {
    "selection": lambda x: x.isel(t=slice(1, None), p=[4, 0, 3]),
    "join": lambda x: xr.concat([x, 2 * x], "t").transpose(),
    "anomaly": lambda x: x - x.mean("t"),
    "rolling": lambda x: x.rolling(t=3).sum().shift(t=1).pad(p=1),
    "rechunk": lambda x: x.chunk(t=7).cumsum("t").where(x > 0.5),
    "map_blocks": lambda x: x.map_blocks(np.sqrt),
}


@pytest.mark.parametrize("work", WORK)
def test_it_gives_what_dask_does(work):
    array = WORK[work](xr.DataArray(da.from_array(VALUES, (4, 2)), dims=("t", "p"))).data[2:9]
    assert dask_slices._needed(array) is not None
    np.testing.assert_array_equal(dask_slices.computed(array), array.compute(scheduler="sync"))


def test_only_a_slices_tasks_are_made():
    array = (da.zeros((10**5, 10**5), chunks=100) + 1)[:100, :200]
    assert len(dask_slices._needed(array)) < 10
