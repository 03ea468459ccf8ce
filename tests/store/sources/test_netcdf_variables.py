import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as nps

from hpcload import DataError, Field
from tests.store.sources.reading import describe, one, read, same, texts

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
SST = 270 + np.arange(7 * 3 * 2, dtype=np.float32).reshape(7, 3, 2) / 4
SST[2, 1] = np.nan
WRITERS = {
    "netcdf4": lambda data, path: data.to_netcdf(path),
    "classic": lambda data, path: data.to_netcdf(path, format="NETCDF3_CLASSIC"),
    "records": lambda data, path: data.to_netcdf(
        path, format="NETCDF3_64BIT", unlimited_dims="time"
    ),
    "zarr2": lambda data, path: data.to_zarr(path, zarr_format=2),
    "zarr3": lambda data, path: data.to_zarr(path, zarr_format=3),
}
formats = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def weather(start="2001-01-01", units="K", lat=(10.0, 20.0, 30.0)):
    time = np.datetime64(start, "ns") + np.arange(7) * np.timedelta64(1, "D")
    sst = ("time", "lat", "lon"), SST, {"units": units}
    return xr.Dataset({"sst": sst, "wind": (sst[0], -SST)}, {"time": time, "lat": list(lat)})


@formats
def test_what_xarray_writes(tmp_path, write):
    data, path = weather(), tmp_path / "a"
    data.sst.encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 270.0, "_FillValue": -9}
    data.wind.encoding = {"_FillValue": -1e30}
    write(data, path)
    whole = read(path)
    assert sorted(whole) == ["sst", "time", "wind"]
    same(whole["sst"], SST.astype("f8"))
    same(whole["wind"], -SST)
    same(one(path, "sst", dtype="f4", missing=-1), np.nan_to_num(SST, nan=-1))
    same(one(path, "wind", along="lat"), -SST.swapaxes(0, 1))
    same(one(path, ["sst", "wind"], dtype="f4"), np.stack([SST, -SST], 1))
    same(one(path, "time", dtype="datetime64[s]"), data.time.values.astype("M8[s]"))
    with pytest.raises(DataError, match=r"no dimension 'level'.*'time', 'lat', 'lon'"):
        one(path, "sst", along="level")


@formats
def test_times_are_on_one_scale(tmp_path, write):
    for year in 2001, 2002:
        write(weather(f"{year}-01-01").isel(time=[0, 1]), tmp_path / f"{year}.data")
    numbers = one(tmp_path / "*", "time")
    assert numbers.tolist() == [0, 1, 365, 366] and numbers.dtype.kind == "i"
    assert one(tmp_path / "*", ["time"]).tolist() == [[0], [1], [365], [366]]
    dates = np.array(["2001-01-01", "2001-01-02", "2002-01-01", "2002-01-02"], "M8[s]")
    same(one(tmp_path / "*", "time", dtype="datetime64[s]"), dates)


def variable(path, values, dims=None, name="x", kind="NETCDF4", **attrs):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        dims = dims or [f"d{k}" for k in range(values.ndim)]
        for dim, length in zip(dims, values.shape, strict=True):
            file.createDimension(dim, length)
        file.createVariable(name, values.dtype, dims)[:] = values
        file[name].setncatts(attrs)
    return path


def test_units_of_time_and_calendars(tmp_path):
    days = {"units": "days since 2001-01-01", "calendar": "360_day"}
    variable(tmp_path / "1.nc", np.int32([0, 1]), **days)
    variable(tmp_path / "2.nc", np.int32([0, 12]), **days | {"units": "hours since 2002-01-01"})
    assert one(tmp_path / "*").tolist() == [0, 1, 360, 360.5]
    with pytest.raises(DataError, match="360_day"):
        one(tmp_path / "*", dtype="M8[s]")
    variable(tmp_path / "3.nc", np.int32([0]), units=days["units"])
    with pytest.raises(DataError, match="differ in their calendar"):
        one(tmp_path / "*")


@pytest.mark.parametrize("write", [WRITERS[k] for k in ("netcdf4", "classic", "zarr3")])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (weather(units="degC"), "units.*'K'.*'degC'"),
        (weather(lat=(30.0, 20.0, 10.0)), "coordinate 'lat'.*10.0 to 30.0.*30.0 to 10.0"),
        (weather().transpose("time", "lon", "lat"), "order of dimensions"),
        (weather(units="kelvin"), None),
    ],
)
def test_parts_must_mean_the_same(tmp_path, write, other, message):
    write(weather("2000-01-01"), tmp_path / "1")
    write(other, tmp_path / "2")
    if message is None:
        assert len(one(tmp_path / "*", "sst")) == 14
        return
    with pytest.raises(DataError, match=message):
        one(tmp_path / "*", "sst")


def test_parts_whose_time_is_not_first(tmp_path):
    for year in 2001, 2002:
        weather(f"{year}-01-01").transpose("lat", "time", "lon").to_netcdf(tmp_path / f"{year}.nc")
    with pytest.raises(DataError, match="along='time'"):
        one(tmp_path / "*", "sst")
    assert len(one(tmp_path / "*", "sst", along="lat")) == 6
    same(one(tmp_path / "*", "sst", along="time"), np.concatenate([SST, SST]))


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
def test_as_netcdf4_reads_them(tmp_path, kind):
    path = variable(tmp_path / "a.nc", np.int16([-2, 3]), kind=kind, _Unsigned="True")
    same(one(path), np.uint16([65534, 3]))
    same(one(variable(path, SST[0], ["a", "x"], kind=kind), "x"), SST[0])
    same(one(variable(path, SST[0], ["x", "b"], kind=kind), "x", along="b"), SST[0].T)
    variable(path, np.int32([1, 2, 3]), kind=kind, missing_value=np.int32(2))
    same(one(path, missing=-1), np.int32([1, -1, 3]))
    same(one(path, dtype="f4"), np.float32([1, np.nan, 3]))
    with pytest.raises(DataError, match=r"nulls.*missing="):
        one(path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(DataError, match="truncated"):
        one(path, missing=0)


@settings(max_examples=25)
@given(
    nps.arrays(
        st.sampled_from(["u1", ">i4", "<f2", ">f8", "?", "c8"]), nps.array_shapes(max_side=6)
    ),
    st.data(),
)
def test_any_array_along_any_axis(tmp_path_factory, array, data):
    folder, axis = tmp_path_factory.mktemp("any"), data.draw(st.integers(0, array.ndim - 1))
    chunks = tuple(data.draw(st.integers(1, length)) for length in array.shape)
    with h5py.File(folder / "a.h5", "w") as file:
        file["plain"] = array
        file.create_dataset("chunked", data=array, chunks=chunks, compression="gzip")
    shards = tuple(2 * length for length in chunks)
    zarr.create_array(folder / "a.zarr", data=array, chunks=chunks, shards=shards)
    np.save(folder / "c.npy", array)
    np.save(folder / "f.npy", np.asfortranarray(array))
    expected = np.moveaxis(array, axis, 0).astype(array.dtype.newbyteorder("="))
    for name, *key in ["a.h5", "plain"], ["a.h5", "chunked"], ["a.zarr"], ["c.npy"], ["f.npy"]:
        same(one(folder / name, *key, along=axis), expected)


@pytest.mark.parametrize("version", [2, 3])
def test_text_in_zarr(tmp_path, version):
    names = ["é", "", "abc"]
    data = xr.Dataset({"fixed": ("k", np.array(names)), "free": ("k", np.array(names, object))})
    data.to_zarr(tmp_path / "a", zarr_format=version)
    assert [texts(rows) for rows in read(tmp_path / "a").values()] == [names, names]


def test_gzip_chunks_that_were_never_written_or_are_damaged(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("x", (7, 2), "i2", chunks=(2, 2), compression=1, fillvalue=5)
        data[2:5] = 1
        expected, at = data[:], data.id.get_chunk_info(0).byte_offset
    same(one(path), expected)
    path.write_bytes(path.read_bytes()[: at + 3] + b"?" + path.read_bytes()[at + 4 :])
    with pytest.raises(DataError, match=r"a.h5.*cannot be read"):
        one(path)


def test_one_group_a_sample(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for k in range(12):
            group = file.create_group(f"sample_{k}")
            group.update(image=np.full((2, 3), k), points=np.ones((k, 2)), label=k, name=f"n{k}")
    whole = read(tmp_path / "a.h5")
    assert whole["label"].tolist() == whole["image"][:, 1, 2].tolist() == list(range(12))
    assert list(map(len, whole["points"])) == list(range(12)) and texts(whole["name"])[11] == "n11"
    with pytest.raises(DataError, match="no '/sample_0/mask'"):
        one(tmp_path / "a.h5", "*/mask")


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("offsets", [[0, 2, 2, 5], [0, 2, 2]])
def test_values_with_offsets(tmp_path, chunks, offsets):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("values", data=np.arange(5), chunks=chunks)
        file.update(offsets=offsets, bad=[0, 3, 2])
    assert one(path, "values", offsets="offsets") == [[0, 1], [], [2, 3, 4]]
    with pytest.raises(DataError, match="offsets must rise"):
        one(path, "values", offsets="bad")


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_is_open_in_h5py(tmp_path, mode):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=SST, chunks=(2, 3, 2))
        same(one(path), SST)
    with h5py.File(path, mode):
        same(one(path), SST)
    with describe({"x": path})[0]["x"].sources[0].open(), h5py.File(path, mode) as file:
        same(file["x"][:], SST)


def test_arrays_of_other_lengths_are_left_out_with_a_word(tmp_path):
    np.savez(tmp_path / "a.npz", x=SST, y=np.arange(7), x_test=SST[:2])
    assert list(read(tmp_path / "a.npz", warns="'x_test': it runs over 2 rows")) == ["x", "y"]
    with pytest.raises(DataError, match=r"value 270.25, which dtype=int32 cannot hold"):
        read({"x": Field(tmp_path / "a.npz", dtype="i4")})


@pytest.mark.parametrize("unit", ["D", "h", "s", "ms"])
@pytest.mark.parametrize("stored", ["f8", "i8"])
def test_a_time_keeps_its_day_in_a_coarser_unit(tmp_path, unit, stored):
    times = np.array(["1969-12-31T18", "2001-01-01T12", "2001-01-02T12:40", "NaT"], "M8[s]")
    units = f"{'days' if stored == 'f8' else 'minutes'} since 2001-01-01"
    encoding = {"t": {"dtype": stored, "units": units}}
    xr.Dataset({"t": ("sample", times)}).to_netcdf(tmp_path / "a.nc", encoding=encoding)
    same(one(tmp_path / "a.nc", dtype=f"M8[{unit}]", missing="NaT"), times.astype(f"M8[{unit}]"))
