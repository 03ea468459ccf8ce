import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from hpcload import DataError, Field
from tests.store.sources.reading import describe, one, read, same

pytestmark = pytest.mark.filterwarnings("ignore")
VALUES = np.arange(27.0).reshape(3, 3, 3)
WRITERS = {
    "netcdf4": lambda data, path: data.to_netcdf(path),
    "classic": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT"),
    "zarr": lambda data, path: data.to_zarr(path, zarr_format=2),
}
formats = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def grid(first=0, y=(0.1, 0.2, 0.3)):
    time = np.datetime64("2001-01-01", "ns") + (first + 6 * np.arange(3)).astype("m8[h]")
    return xr.Dataset({"u": (("time", "y", "x"), VALUES)}, {"time": time, "y": np.array(y)})


def pair(folder, a, b, write=WRITERS["netcdf4"]):
    write(a, folder / "a")
    write(b, folder / "b")
    return {"a": (folder / "a", "u"), "b": (folder / "b", "u")}


@formats
def test_fields_at_other_times(tmp_path, write):
    with pytest.raises(DataError, match=r"'time'.*01 00:00:00.*01 06:00:00.*Field\(\[path\]\)"):
        describe(pair(tmp_path, grid(), grid(6), write))
    same(read({name: Field([tmp_path / name], "u") for name in "ab"})["b"], VALUES)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (grid(y=(0.3, 0.2, 0.1)), "coordinate 'y'.*0.1 in one and 0.3"),
        (grid().transpose("time", "x", "y"), "order of dimensions"),
        (grid().transpose("y", "time", "x"), "different dimensions.*along="),
        (grid().isel(time=0), "different dimensions.*mask"),
        (grid().isel(time=0, drop=True).rename(y="lat"), "different dimensions"),
        (grid(6).rename(time="valid_time"), "coordinate 'time'"),
        (grid().convert_calendar("noleap"), "calendar is 'standard' in one and 'noleap'"),
    ],
)
def test_fields_that_disagree(tmp_path, other, message):
    with pytest.raises(DataError, match=message):
        describe(pair(tmp_path, grid(), other))


def test_one_grid_in_other_words(tmp_path):
    other = grid(y=np.float32([0.1, 0.2, 0.3]))
    other.time.encoding = {"units": "days since 1900-01-01", "dtype": "f8"}
    same(read(pair(tmp_path, grid(), other))["b"], VALUES)
    for k in range(3):  # and cut in other places
        grid().isel(time=[k]).to_netcdf(tmp_path / f"c{k}")
    same(read({"a": (tmp_path / "a", "u"), "c": (tmp_path / "c*", "u")})["c"], VALUES)
    grid().isel(y=[0, 2]).to_netcdf(tmp_path / "coarse")
    assert describe({"a": (tmp_path / "a", "u"), "b": (tmp_path / "coarse", "u")})


@formats
@pytest.mark.parametrize("name", ["station", "station_name"])
@pytest.mark.parametrize("ids", [["ab", "c"], [2**30, 2**30 + 1]])
def test_stations_in_another_order(tmp_path, write, name, ids):
    data = xr.Dataset({"u": ("station", [1.0, 2.0])}, {name: ("station", ids)})
    with pytest.raises(DataError, match=f"coordinate '{name}'"):
        describe(pair(tmp_path, data, data.isel(station=[1, 0]), write))


def test_parts_with_other_large_ids_or_a_renamed_axis(tmp_path):
    grid(y=2**30 + np.arange(3)).to_netcdf(tmp_path / "1")
    grid(18, y=2**30 + np.arange(3)[::-1]).rename(y="lat").to_netcdf(tmp_path / "2")
    with pytest.raises(DataError, match="coordinate of a row's axis 0"):
        one(tmp_path / "*", "u")


def test_coordinates_in_a_group_above(tmp_path):
    for name, first in ("a", 0), ("b", 6):
        grid(first).drop_vars("u").to_netcdf(tmp_path / name)
        with netCDF4.Dataset(tmp_path / name, "a") as file:
            file.createGroup("g").createVariable("u", "f4", "time")[:] = 1
    with pytest.raises(DataError, match="coordinate 'time'"):
        describe({name: (tmp_path / name, "g/u") for name in "ab"})


@formats
def test_stacked_keys_are_aligned_by_name(tmp_path, write):
    data = grid().isel(x=[0, 1])
    data["v"] = -data.u.transpose("time", "x", "y")
    data["w"] = 2 * data.u.transpose("x", "y", "time")
    write(data, tmp_path / "a")
    right = data.to_dataarray().transpose("time", "variable", "y", "x").values
    same(one(tmp_path / "a", ["u", "v"]), right[:, :2])
    same(one(tmp_path / "a", ["u", "v", "w"], along="time"), right)
    with pytest.raises(DataError, match=r"different dimensions.*along="):
        one(tmp_path / "a", ["u", "w"])


def test_stacked_keys_on_other_grids(tmp_path):
    data = grid()
    data["v"] = grid(y=(1, 2, 3)).u.rename(y="level")
    data.to_netcdf(tmp_path / "a")
    with pytest.raises(DataError, match="coordinate 'y'"):
        one(tmp_path / "a", ["u", "v"])
    assert one([tmp_path / "a"], ["u", "v"]).shape == (3, 2, 3, 3)


@formats
def test_a_file_a_time_step(tmp_path, write):
    for k in range(3):
        write(grid().isel(time=k), tmp_path / f"{k}.data")
    with pytest.raises(DataError, match="along='time'"):
        one(tmp_path / "*", "u")
    whole = read(Field(tmp_path / "*", along="time"))
    assert sorted(whole) == ["time", "u"] and whole["time"].tolist() == [0, 0.25, 0.5]
    same(whole["u"], VALUES)
    same(one(tmp_path / "*", "time", along="time", dtype="M8[ns]"), grid().time.values)


def test_parts_whose_rows_repeat_a_coordinate(tmp_path):
    for k in range(2):
        grid().isel(time=k, drop=True).to_netcdf(tmp_path / f"levels{k}")
        grid(y=range(3)).isel(time=k, drop=True).to_netcdf(tmp_path / f"counted{k}")
    with pytest.raises(DataError, match=r"same values in every part.*along="):
        one(tmp_path / "levels*", "u")
    assert len(one(tmp_path / "levels*", "u", along="y")) == 6
    assert len(one(tmp_path / "counted*", "u")) == 6


def test_stations_by_year_and_by_region(tmp_path):
    for k in range(2):
        grid(18 * k).transpose("y", ...).to_netcdf(tmp_path / f"year{k}")
        grid(y=3 * k + np.arange(3)).transpose("y", ...).to_netcdf(tmp_path / f"region{k}")
    whole = read(Field(tmp_path / "year*", along="time"))
    same(whole["u"], np.concatenate([VALUES, VALUES]))
    assert len(one(tmp_path / "region*", "u")) == 6


@pytest.mark.parametrize(
    ("first", "message"), [(-18, "not in order"), (12, "overlap"), (0, "overlap")]
)
def test_parts_must_continue_each_other(tmp_path, first, message):
    pair(tmp_path, grid(), grid(first))
    with pytest.raises(DataError, match=rf"{message}.*Field\(\[\.\.\.\]\)"):
        one(tmp_path / "*", "u")
    assert len(one([tmp_path / "a", tmp_path / "b"], "u")) == 6


def test_enums(tmp_path):
    enums = {"a": {"cat": 0, "dog": 1}, "b": {"dog": 0, "cat": 1}, "c": {"cat": 0}}
    with h5py.File(tmp_path / "groups", "w") as groups:
        for number, (name, enum) in enumerate(enums.items()):
            dtype = h5py.enum_dtype(enum, "i1")
            groups.create_dataset(f"{number}/v", data=[0], dtype=dtype)
            with h5py.File(tmp_path / name, "w") as file:
                file.create_dataset("v", data=[0], dtype=dtype)
    assert one(tmp_path / "[ac]").tolist() == [0, 0]
    for path, key in ("[ab]", "v"), ("groups", "*/v"):
        with pytest.raises(DataError, match=r"differ in their enum's .* for"):
            one(tmp_path / path, key)
    with pytest.raises(DataError, match="number their categories differently"):
        describe({name: tmp_path / name for name in "ab"})


def test_a_static_field_is_left_out_even_if_it_is_the_largest(tmp_path):
    for k in range(2):
        data = grid(6 * k).isel(time=[0]).rename_dims(time="record")
        data["corners"] = ("y", "x", "corner"), np.ones((3, 3, 4))
        data.to_netcdf(tmp_path / f"{k}.nc")
    assert len(one(tmp_path / "*", "u")) == 2
    grid().assign(corners=(("y", "x", "corner"), np.ones((3, 3, 4)))).to_netcdf(tmp_path / "a")
    assert sorted(read(tmp_path / "a", warns="'corners': it runs over y")) == ["time", "u"]


def test_steps_that_are_one_row_already(tmp_path):
    for k in range(3):
        grid().isel(time=k, y=[1]).to_netcdf(tmp_path / f"{k}.nc")
    same(one(tmp_path / "*", "u"), VALUES[:, 1])


def test_lists_of_several_files_say_nothing_of_the_grid(tmp_path):
    paths = {name: [tmp_path / f"{name}{k}" for k in range(2)] for name in "abc"}
    for k in range(2):
        grid(18 * k).to_netcdf(paths["a"][k])
        grid(18 * k + 6).to_netcdf(paths["b"][k])
        grid(18 * k, y=(0.3, 0.2, 0.1)).to_netcdf(paths["c"][k])
    assert len(read({name: Field(paths[name], "u") for name in "ab"})["b"]) == 6
    with pytest.raises(DataError, match=r"coordinate 'y'.*along="):
        describe({name: Field(paths[name], "u") for name in "ac"})
    assert len(read({name: Field(paths[name], "u", along="time") for name in "ac"})["c"]) == 6


def test_rows_that_are_called_samples(tmp_path):
    for k in range(2):
        xr.Dataset({"u": (("sample", "time"), VALUES[k])}).to_netcdf(tmp_path / f"{k}.nc")
    same(one(tmp_path), np.concatenate(VALUES[:2]))


@formats
def test_a_sample_a_file_with_no_time(tmp_path, write):
    for k in range(3):
        write(grid().isel(time=k, drop=True), tmp_path / f"day{k}")
    with pytest.raises(DataError, match="along='file'"):
        describe(tmp_path / "day*")
    whole = read(Field(tmp_path / "day*", along="file"))
    assert list(whole) == ["u"]
    same(whole["u"], VALUES)
