import netCDF4
import numpy as np
import pytest
import xarray as xr

from hpcload import DataError
from tests.store.sources.reading import one, same, texts

pytestmark = pytest.mark.filterwarnings("ignore")


def write(path, stored, fill=None, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", len(stored))
        variable = file.createVariable("v", stored.dtype, "time", fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:] = stored
    return path


@pytest.mark.parametrize("unpacked", [False, True])
@pytest.mark.parametrize("copy", ["netcdf", 2, 3])
@pytest.mark.parametrize(
    ("stored", "attrs"),
    [
        (np.int16([100, -1, -25536]), {"_Unsigned": "true", "valid_range": np.int16([0, -6])}),
        (np.int8([100, -1, -100]), {"_Unsigned": "true", "valid_max": np.int8(-6)}),
        (np.int16([14000, -1, 15000]), {"valid_range": np.int16([7500, 30000])}),
    ],
)
def test_a_range_after_xarray_has_copied_it(tmp_path, stored, attrs, copy, unpacked):
    data = xr.load_dataset(write(tmp_path / "a.nc", stored, -1, scale_factor=0.25, **attrs))
    data = data.drop_encoding() if unpacked else data
    if copy == "netcdf":
        data.to_netcdf(tmp_path / "b")
    else:
        data.to_zarr(tmp_path / "b", zarr_format=copy)
    same(one(tmp_path / "b", dtype="f8"), data.v.values.astype("f8"))


def test_floats_with_a_range_of_wide_integers(tmp_path):
    path = write(tmp_path / "a.nc", np.float32([5, -999]), valid_range=[0, 100])
    same(one(path), np.float32([5, np.nan]))
    with pytest.raises(DataError, match="Remove valid_range"):
        one(write(path, np.float32([280, 290]), valid_range=[7500, 65535]))


def test_signed_bytes_in_an_unsigned_type(tmp_path):
    path = write(tmp_path / "a.nc", np.uint8([1, 200]), _Unsigned="false")
    same(one(path), xr.load_dataset(path).v.values)


@pytest.mark.parametrize("options", [{}, {"zlib": True}, {"fill_value": 9}, {"fill_value": False}])
def test_variables_shorter_than_their_unlimited_dimension(tmp_path, options):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", 2)
        file.createVariable("long", "f4", "time")[:] = np.arange(5)
        file.createVariable("time", "f4", "time")[:2] = 1
        file.createVariable("short", "f4", ("time", "x"), **options)[:3] = 1
        file.createVariable("last", "i2", ("x", "time"), **options)[:, :3] = 1
        file.createVariable("empty", "u1", "time")
        file.createVariable("name", str, "time")[0] = "a"
    with netCDF4.Dataset(path) as file:
        for key in "time", "short", "empty":
            same(one(path, key, dtype="f4"), file[key][:].astype("f4").filled(np.nan))
        assert texts(one(path, "name")) == file["name"][:].tolist()
    assert one(path, "last", along="time", missing=-1).tolist() == [[1, 1]] * 3 + [[-1, -1]] * 2
