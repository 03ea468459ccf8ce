"""The first batch and the memory of a job on grids, for some data and for ten times as much.

The arrays are Zarr stores in which no chunk is written, so that their size costs no disk.
"""

import itertools
import os
import time
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
import zarr

import hpcload
from benchmarks import grid_data
from benchmarks.measure import Figure

FOLDER = Path(os.environ["SCRATCH"])
KIND = os.environ["KIND"]
TIMES = int(os.environ["TIMES"])
BATCHES = 400


def opened() -> hpcload.Store:
    if KIND == "patches":
        shape = 1024 * TIMES, 2048, 2048
        volume = zarr.create_array(FOLDER / "v", shape=shape, chunks=grid_data.CHUNK, dtype="i2")
        return hpcload.Store.from_patches(world, {"t": [volume]}, 64, stride=1)
    steps = 5840 * TIMES  # four years
    group = zarr.create_group(FOLDER / "w")
    names = "time", "level", "lat", "lon"
    options = {"chunks": grid_data.CHUNKS, "dtype": "f4", "dimension_names": names}
    group.create_array("t", shape=(steps, 13, 121, 240), **options)
    dataset = xr.open_zarr(FOLDER / "w", chunks={} if "dask" in KIND else None, consolidated=False)
    selected = dataset.assign_coords(time=np.arange(steps)).isel(level=[4, 7, 10])
    return hpcload.Store.from_xarray(world, selected, placement="mapped")


with hpcload.init() as world:
    began = time.perf_counter()
    with opened() as store, hpcload.Loader(world, store, batch_size=4, shuffle="blocks") as loader:
        batches = iter(loader)
        next(batches)
        first = time.perf_counter()
        for _ in itertools.islice(batches, BATCHES):
            pass
        seconds = {f"{BATCHES} more batches": time.perf_counter() - first}
        memory = psutil.Process().memory_info().rss / 2**20
    work = f"{KIND}, {len(store):,} samples"
    Figure(f"{work}: the first batch", first - began, "s", seconds).tell()
    Figure(f"{work}: memory", memory, "MiB").tell()
