"""A block-shuffled epoch from disk, beside the format's own library reading in order."""

import os
import tempfile
from collections import deque
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import zarr

import hpcload
from benchmarks import chunked_data, fashion
from benchmarks.measure import OURS, Figure, race

CHUNKS, COPIES, BATCH = (256, 2048), 3, 256


def cores() -> int:
    """Return how many this process may use."""
    return len(os.sched_getaffinity(0))


def arrays_in_order(root: h5py.File | zarr.Group, step: int) -> None:
    """Read both arrays."""
    x, y = root["x"], root["y"]
    deque(((x[at : at + step], y[at : at + step]) for at in range(0, x.shape[0], step)), 0)


IN_ORDER = {
    "gzip HDF5": lambda path, step: arrays_in_order(h5py.File(path), step),
    "zstd Zarr": lambda path, step: arrays_in_order(zarr.open_group(path, mode="r"), step),
    "zstd Parquet": lambda path, step: deque(
        pq.ParquetFile(path).iter_batches(step, use_threads=cores() > 1), 0
    ),
}


def compare(world: hpcload.World, kind: str, path: Path, chunk: int) -> None:
    """Each of our epochs has a new store, so nothing is in its cache."""
    stores: list[hpcload.Store] = []

    def reopen(name: str) -> None:
        if name == OURS:
            stores[:] = [hpcload.Store.open(world, path, placement="mapped")]

    def ours() -> None:
        deque(hpcload.Loader(world, stores[0], batch_size=BATCH, shuffle="blocks"), 0)

    library = {
        f"in order, {step} rows a read": lambda step=step: IN_ORDER[kind](path, step)
        for step in (chunk, 16 * chunk)
    }
    seconds = race({OURS: ours, **library}, 3, reopen)
    ratio = seconds[OURS] / min(seconds[name] for name in library)
    work = f"A block-shuffled epoch of {kind}, chunks of {chunk:,} rows, cores: {cores()}"
    Figure(work, ratio, "times as long as in order", seconds).tell()


if os.environ.get("ONE_CORE"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
with hpcload.init() as world, tempfile.TemporaryDirectory() as folder:
    x, y = (np.concatenate([each] * COPIES) for each in fashion.arrays())
    writers = chunked_data.hdf5, chunked_data.zarr, chunked_data.parquet
    for kind, write in zip(IN_ORDER, writers, strict=True):
        for chunk in CHUNKS:
            compare(world, kind, write(Path(folder, f"{kind} {chunk}"), x, y, chunk), chunk)
