"""An xarray selection beside xbatcher and `Store.open`, and patches beside slicing Zarr."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import xarray as xr
import xbatcher
import zarr

import hpcload
from benchmarks import grid_data
from benchmarks.measure import OURS, Figure

FOLDER = Path(os.environ["SCRATCH"])
ZARR = FOLDER / "weather.zarr"
BATCH = 16
CROPS = 1024
ROUNDS = 2
OPENERS = {
    "Zarr": lambda: xr.open_zarr(ZARR, chunks=None, consolidated=False),
    "Zarr with dask": lambda: xr.open_zarr(ZARR, consolidated=False),
    "monthly NetCDF": lambda: xr.open_mfdataset(f"{FOLDER}/*.nc", engine="netcdf4"),
}


def best(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    """Return the least seconds. Each job begins with no cache of its own."""
    seconds = []
    for _ in range(rounds):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def epoch(store: hpcload.Store, windows: bool = True) -> None:
    with store:
        rows = store.windows({"t": ("t", [0, 1, 2])}) if windows else store
        with hpcload.Loader(world, rows, batch_size=BATCH, shuffle="blocks") as loader:
            assert sum(len(batch["t"]) for batch in loader) == len(rows)


class Windows(torch.utils.data.Dataset):
    """xbatcher's windows of 3 steps."""

    def __init__(self, dataset: xr.Dataset) -> None:
        sizes = {**dataset.t.sizes, "time": 3}
        self.batches = xbatcher.BatchGenerator(dataset, sizes, {"time": 2}, preload_batch=False)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, k: int) -> np.ndarray:
        return self.batches[k].t.compute(scheduler="synchronous").values


class Crops(torch.utils.data.Dataset):
    """Random crops, each a slice of a Zarr array."""

    def __init__(self, arrays: list[zarr.Array]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return CROPS

    def __getitem__(self, k: int) -> np.ndarray:
        rng = np.random.default_rng(k)
        array = self.arrays[rng.integers(len(self.arrays))]
        offsets = rng.integers(np.array(array.shape) - 63)
        return array[tuple(slice(at, at + 64) for at in offsets)]


def with_dataloader(dataset: torch.utils.data.Dataset, workers: int) -> None:
    for _ in torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=workers):
        pass


def bytes_read(work: Callable[[], object]) -> int:
    """Return the bytes that this process reads from files."""
    before = psutil.Process().io_counters().read_chars
    work()
    return psutil.Process().io_counters().read_chars - before


def selections() -> None:
    peers = {}
    for name, opener in OPENERS.items():
        windows = Windows(grid_data.select(opener()))
        peers[name] = min(best(partial(with_dataloader, windows, n), 1) for n in (0, 2))
    peers["Zarr"] = peers["Zarr with dask"] = min(peers["Zarr"], peers["Zarr with dask"])
    chunks = [path for k in (4, 7, 10) for path in ZARR.glob(f"t/c/*/{k}/0/0")]
    for name, opener in OPENERS.items():
        selected = grid_data.select(opener())

        def job(selected: xr.Dataset = selected) -> None:
            epoch(hpcload.Store.from_xarray(world, selected, placement="mapped"))

        seconds = {OURS: best(job), "xbatcher": peers[name]}
        Figure(f"Windows from {name}", peers[name] / seconds[OURS], "times as fast", seconds).tell()
        if name.startswith("Zarr"):
            ratio = bytes_read(job) / sum(path.stat().st_size for path in chunks)
            Figure(f"Windows from {name}: bytes read", ratio, "times the touched chunks").tell()


def whole_variables() -> None:
    paths = {"Zarr": ZARR, "Zarr with dask": ZARR, "monthly NetCDF": f"{FOLDER}/*.nc"}
    for name, opener in OPENERS.items():
        variable = opener().t.drop_vars("time")
        makers = {
            "from_xarray": partial(hpcload.Store.from_xarray, world, variable),
            "Store.open": partial(hpcload.Store.open, world, {"t": (paths[name], "t")}),
        }
        seconds = {
            who: best(lambda make=make: epoch(make(placement="mapped"), windows=False))
            for who, make in makers.items()
        }
        ratio = seconds["from_xarray"] / seconds["Store.open"]
        Figure(f"A whole variable of {name}", ratio, "times as long", seconds).tell()


def patches() -> None:
    arrays = grid_data.volumes(FOLDER, 8 * grid_data.SCALE)

    def job() -> None:
        options = {"stride": 1, "cache_bytes": 1 << 28}
        with (
            hpcload.Store.from_patches(world, {"x": arrays}, 64, **options) as store,
            hpcload.Loader(world, store, batch_size=BATCH, shuffle="blocks") as loader,
        ):
            assert sum(len(b["x"]) for b in itertools.islice(loader, CROPS // BATCH)) == CROPS

    seconds = {OURS: best(job), "Zarr": best(partial(with_dataloader, Crops(arrays), 2), 2)}
    Figure("Random 64³ patches", seconds["Zarr"] / seconds[OURS], "times as fast", seconds).tell()


with hpcload.init() as world:
    grid_data.weather(FOLDER, 3 * grid_data.SCALE)
    selections()
    whole_variables()
    patches()
