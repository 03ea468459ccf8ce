"""What the benchmarks of grids read. SCALE multiplies the amount."""

import os
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

SCALE = int(os.environ.get("SCALE", 1))
LEVELS = [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
MONTH = 120  # steps of 6 hours
CHUNKS = 1, 1, 121, 240
VOLUME = 256, 384, 384
CHUNK = 64, 64, 64


def weather(folder: Path, months: int, netcdf: bool = True) -> None:
    """Write 13 levels at 1.5 degrees, a step and a level to a chunk, as Zarr and monthly NetCDF."""
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(MONTH, 13, 121, 240)).cumsum(-1) * 8).round().astype("f4") / 8
    for month in range(months):
        hours = 6 * (MONTH * month + np.arange(MONTH))
        coordinates = {
            "time": np.datetime64("2001-01-01", "ns") + hours.astype("m8[h]"),
            "level": LEVELS,
            "lat": np.linspace(-90, 90, 121),
            "lon": np.arange(240) * 1.5,
        }
        data = xr.Dataset({"t": (list(coordinates), values + month)}, coordinates)
        if netcdf:
            encoding = {"t": {"chunksizes": CHUNKS, "zlib": True, "complevel": 1}}
            data.to_netcdf(folder / f"{month:03}.nc", encoding=encoding)
        options = {"append_dim": "time"} if month else {"encoding": {"t": {"chunks": CHUNKS}}}
        data.to_zarr(folder / "weather.zarr", consolidated=False, **options)


def select(dataset: xr.Dataset) -> xr.Dataset:
    """Return 3 of the 13 levels, over a region."""
    return dataset.sel(level=[250, 500, 850], lat=slice(0, 90), lon=slice(0, 180))


def volumes(folder: Path, count: int) -> list[zarr.Array]:
    """Write volumes of 72 MiB, of 16-bit noise of which zstd saves about half."""
    values = np.random.default_rng(0).integers(0, 200, VOLUME, np.int16)
    paths = [folder / f"volume-{k}.zarr" for k in range(count)]
    return [zarr.create_array(path, data=values, chunks=CHUNK) for path in paths]
