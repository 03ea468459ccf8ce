"""Data larger than memory or in many files, and the memory that loading takes beside a store."""

import ctypes
import os
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import hpcload
from benchmarks import chunked_data, fashion
from benchmarks.measure import Figure, race

MIB, CAP, TINY_ROWS = 1 << 20, 1 << 30, 10**7


def resident(peak: bool) -> int:
    """Return this process's memory: at its peak, or now, which also resets the peak."""
    if not peak:  # memory that has been freed and kept would hide new use
        pa.default_memory_pool().release_unused()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def loading(world: hpcload.World, folder: Path) -> None:
    """A small load comes first, so that importing the libraries does not count."""
    for rows in 1000, TINY_ROWS:
        np.save(folder / "bytes.npy", np.ones(rows, np.uint8))
        lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype="i4"), np.ones(rows, np.uint8))
        pq.write_table(pa.table({"x": lists}), folder / "lists.parquet")
        del lists
        for name, shards, held in ("bytes.npy", "random", 1), ("lists.parquet", "block", 17):
            before = resident(False)
            hpcload.Store.open(world, folder / name, placement="sharded", shards=shards).close()
            beside = (resident(True) - before - held * rows) / MIB
            if rows == TINY_ROWS:
                Figure(f"Loading 10⁷ rows of {name}", beside, "MiB beside the store").tell()


def many_files(world: hpcload.World, folder: Path) -> None:
    """The same 200,000 rows of 784 bytes, in each number of files."""
    loaders = {}
    for count in 100, 10_000:
        (parts := folder / str(count)).mkdir()
        for k in range(count):
            np.save(parts / f"{k}.npy", np.ones((200_000 // count, 784), np.uint8))
        store = hpcload.Store.open(world, parts, placement="mapped")
        loaders[f"{count:,} files"] = hpcload.Loader(world, store, batch_size=256, workers=0)
    seconds = race({name: lambda each=each: deque(each, 0) for name, each in loaders.items()}, 7)
    ratio = seconds["10,000 files"] / seconds["100 files"]
    Figure("A mapped batch from 10,000 files", ratio, "times as long as from 100", seconds).tell()


def capped(world: hpcload.World, folder: Path) -> None:
    """The parts are links to one file. "auto" is told of the cap, and nothing enforces it."""
    part = chunked_data.parquet(folder / "part", *fashion.arrays(), 1024)
    os.environ["SLURM_MEM_PER_NODE"] = str(CAP // MIB)
    costs = []
    for count, placement in (9, "mapped"), (90, "auto"):
        (parts := folder / f"{count} parts").mkdir()
        for k in range(count):
            os.link(part, parts / f"{k}.parquet")
        resident(False)
        began = time.perf_counter()
        with hpcload.Store.open(world, parts, placement=placement) as store:
            loader = hpcload.Loader(world, store, batch_size=256, shuffle="blocks")
            assert sum(len(batch["y"]) for batch in loader) == count * 60_000
            assert store.placement == "mapped"
        costs.append((time.perf_counter() - began, resident(True)))
        del store, loader
    seconds, nbytes = np.divide(costs[1], costs[0])
    times = {"4 GiB": costs[1][0], "0.4 GiB": costs[0][0]}
    Figure("An epoch of 4 GiB: peak memory", costs[1][1] / MIB, "MiB").tell()
    Figure("Ten times the data on disk: time", seconds, "times", times).tell()
    Figure("Ten times the data on disk: memory", nbytes, "times").tell()


with hpcload.init() as world:
    for part in loading, many_files, capped:
        with tempfile.TemporaryDirectory() as own:
            part(world, Path(own))
