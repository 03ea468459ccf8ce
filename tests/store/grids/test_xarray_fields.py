import collections

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from hpcload import ArgumentError, DataError, Loader, MismatchError, Store
from hpcload.store.grids import xarray_fields

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::UserWarning")]
HOURS = np.timedelta64(6, "h")


@pytest.fixture(autouse=True)
def _small_reads(monkeypatch):
    monkeypatch.setattr(xarray_fields, "_LEAST_READ", 1)


def weather(steps=30):
    rng = np.random.default_rng(0)
    variables = {
        "t": (("time", "level", "member", "x"), rng.random((steps, 4, 3, 6), np.float32)),
        "sun": (("x", "time"), rng.random((6, steps))),
        "land": ("x", rng.random(6) < 0.5),
    }
    times = np.datetime64("2001-01-01", "ns") + HOURS * np.arange(steps)
    coordinates = {"time": times, "level": [200, 500, 700, 850], "member": ["a", "bb", "c"]}
    return xr.Dataset(variables, coordinates)


def saved(world, folder, members=3):
    if world.rank == 0:
        weather().to_zarr(folder / "a.zarr", encoding={"t": {"chunks": (4, 1, members, 6)}})
        for k in range(2):
            weather().isel(time=slice(15 * k, 15 * k + 15)).to_netcdf(folder / f"{k}.nc")
    world.barrier()


def selected(dataset):
    return dataset.sel(level=[850, 500]).isel(time=slice(3, None), x=slice(1, 5))


OPENERS = {
    "zarr": lambda folder: xr.open_zarr(folder / "a.zarr", chunks=None),
    "zarr with dask": lambda folder: xr.open_zarr(folder / "a.zarr"),
    "netcdf with dask": lambda folder: xr.open_mfdataset(f"{folder}/*.nc", data_vars="minimal"),
    "memory": lambda folder: weather(),
}


@pytest.mark.parametrize("opener", OPENERS)
def test_an_ensemble_in_every_placement(world, folder, opener):
    saved(world, folder, members=2)
    dataset = selected(OPENERS[opener](folder))
    right = selected(weather())
    t = right.t.transpose("member", "time", ...).values
    for placement, shards in ("mapped", "block"), ("replicated", "block"), ("sharded", "random"):
        options = {"along": ("member", "time"), "placement": placement, "shards": shards}
        with Store.from_xarray(world, dataset, **options) as store:
            rows = store[:]
            assert set(rows) == {"t", "sun", "land", "time", "member"}
            np.testing.assert_array_equal(rows["t"], t.reshape(81, 2, 4), strict=True)
            np.testing.assert_array_equal(rows["sun"], np.tile(right.sun.T, (3, 1)))
            np.testing.assert_array_equal(rows["land"], np.tile(right.land, (81, 1)))
            np.testing.assert_array_equal(rows["time"], np.tile(right.time, 3))
            assert [row.tobytes() for row in rows["member"]][26:28] == [b"a", b"bb"]
            fields = {"pair": ("t", [0, 1]), "land": ("land", 0)}
            windows = store.windows(fields, within="member", time="time", step=HOURS)
            pairs = np.stack([t[:, :-1], t[:, 1:]], 2).reshape(78, 2, 2, 4)
            loader = Loader(world, windows, global_batch_size=7, shuffle="blocks", workers=2)
            seen = []
            for batch in loader:
                np.testing.assert_array_equal(batch["pair"], pairs[loader.indices])
                seen += loader.indices.tolist()
            assert sorted(k for each in world.comm.allgather(seen) for k in each) == [*range(78)]


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("along", ["time", ("member", "time")])
def test_a_node_reads_each_touched_chunk_once(world, folder, chunks, along):
    saved(world, folder)
    reads = []

    class Counted(zarr.storage.LocalStore):
        async def get(self, key, *arguments, **options):
            reads.append((world.node, key))
            return await super().get(key, *arguments, **options)

    dataset = selected(xr.open_zarr(Counted(folder / "a.zarr"), chunks=chunks))[["t"]]
    store = Store.from_xarray(world, dataset, along=along, placement="mapped")
    reads.clear()
    for _ in Loader(world, store, global_batch_size=8, shuffle="blocks"):
        pass
    counts = collections.Counter(each for some in world.comm.allgather(reads) for each in some)
    assert set(counts.values()) == {1}
    assert {key for _, key in counts} == {f"t/c/{k}/{z}/0/0" for k in range(8) for z in (1, 3)}


def test_other_calendars_stacks_and_bare_arrays(world):
    days = xr.date_range("2000-02-27", periods=4, calendar="noleap", use_cftime=True)
    array = xr.DataArray(np.arange(8.0).reshape(2, 4), {"time": days}, ("run", "time"))
    store = Store.from_xarray(world, array, along=("run", "time"))
    windows = store.windows({"x": ("data", [0, 1])}, within="run", time="time", step=4 * HOURS)
    assert windows.column("x")[:, 0].tolist() == [0, 1, 2, 4, 5, 6]
    stacked = Store.from_xarray(world, array.stack(sample=("time", "run")), along="sample")
    assert set(stacked.fields) == {"data", "time", "run"}
    assert stacked.column("data").tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    assert len(Store.from_xarray(world, weather().isel(time=slice(0)))) == 0
    with pytest.raises(ArgumentError, match=r"'step', but the dimensions are .*'run'"):
        Store.from_xarray(world, array, along="step")


@pytest.mark.parametrize(
    ("values", "right"),
    [
        (pd.array([1, None, 3], "Int64"), [1, np.nan, 3]),
        (pd.array([1, 2, 3], "Int64"), [1, 2, 3]),
        (pd.array([True, None, False]), np.float32([1, np.nan, 0])),
        (pd.Categorical([1, None, 3]), [1, np.nan, 3]),
        (
            pd.date_range("2001", periods=1, tz="CET", unit="s"),
            np.array(["2000-12-31T23"], "M8[s]"),
        ),
    ],
)
def test_dtypes_of_pandas(world, values, right):
    store = Store.from_xarray(world, xr.Dataset({"v": ("time", values)}))
    np.testing.assert_array_equal(store.column("v"), right, strict=True)


def test_values_that_the_declared_dtype_would_cut_are_refused(world):
    counts = xr.DataArray(np.arange(4), dims="time").chunk(2)
    halves = counts.copy(data=counts.data.map_blocks(lambda x: x / 2, dtype=int))
    with pytest.raises(DataError, match="computed as float64"):
        Store.from_xarray(world, halves)


def test_time_bounds_of_other_calendars(world):
    days = xr.date_range("1970-01-02", periods=2, calendar="360_day", use_cftime=True)
    bounds = xr.DataArray(np.stack([days, days], 1), dims=("time", "side"))
    for chunked in bounds, bounds.chunk(time=1):
        store = Store.from_xarray(world, chunked.shift(time=-1), placement="mapped")
        np.testing.assert_array_equal(store.column("data")[:, 0], np.array([2, "NaT"], "m8[D]"))
    assert len(Store.from_xarray(world, bounds[:0])) == 0


def test_a_region_with_no_cells(world, folder):
    saved(world, folder)
    dataset = OPENERS["zarr"](folder).isel(x=slice(4, 2))
    assert Store.from_xarray(world, dataset, placement="mapped")[:]["t"].shape == (30, 4, 3, 0)


def test_other_regions_of_a_curvilinear_grid_are_refused(world, several):
    latitudes = ("y", "x"), np.arange(18.0).reshape(2, 9)
    rain = xr.DataArray(np.zeros((3, 2, 9)), {"lat": latitudes}, ("time", "y", "x"))
    with pytest.raises(MismatchError, match="coordinate 'lat'"):
        Store.from_xarray(world, rain.isel(x=[world.rank]))


def test_moments_and_map(world, folder):
    store = Store.from_xarray(world, weather(), placement="mapped")
    np.testing.assert_allclose(store.moments("sun")[0], weather().sun.mean())
    made = store.map(lambda rows: {"sea": rows["sun"] * ~rows["land"]}, to=folder / "made")
    np.testing.assert_array_equal(made.column("sea"), (weather().sun * ~weather().land).T)


def test_ranks_with_different_selections_are_refused(world, several):
    for dataset in weather().isel(level=[world.rank]), weather().isel(x=[world.rank]):
        with pytest.raises(MismatchError, match=r"coordinate 'level'|other values"):
            Store.from_xarray(world, dataset)


def test_a_state_is_of_one_selection(world):
    ones = xr.ones_like(weather().t)
    first, second = (
        Loader(world, Store.from_xarray(world, ones.sel(level=level)), batch_size=2)
        for level in (500, 850)
    )
    with pytest.raises(ArgumentError, match="data"):
        second.load_state_dict(first.state_dict())
