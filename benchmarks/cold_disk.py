"""Rows of 4 KiB from a file that is not in the page cache, against plain reads.

Only this file is evicted, before each contender's turn. The bytes are those of /proc/self/io.
"""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import hpcload
from benchmarks.measure import OURS, Action, Figure, race

ROW = 4096
ROWS = 1 << 18
BATCH = 32
SHUFFLED_STEPS = 2048  # a quarter of the file
THREADS = 2


def write(path: Path) -> None:
    """Write rows that each fill one page."""
    piece = np.random.default_rng(0).bytes(ROW * 4096)
    with path.open("wb") as file:
        for _ in range(ROWS // 4096):
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())


def disk_bytes() -> int:
    """Return what this process has had read from storage."""
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])


def evict(_: str) -> None:
    """Drop the file's pages, once those that were asked for ahead have come."""
    time.sleep(0.3)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def load(shuffle: bool | str, steps: int, workers: int) -> None:
    """Open the file anew, since pages that are mapped cannot be evicted, and take batches."""
    field = hpcload.Field(path, raw=("uint8", ROW))
    options = {"batch_size": BATCH, "shuffle": shuffle, "workers": workers}
    with (
        hpcload.Store.open(world, {"x": field}, placement="mapped") as store,
        hpcload.Loader(world, store, **options) as loader,
    ):
        assert sum(len(batch["x"]) for batch in itertools.islice(loader, steps)) == steps * BATCH


def read_batch(rows: list[int]) -> int:
    """Read rows into one array, with a call each."""
    batch = np.empty((len(rows), ROW), np.uint8)
    return sum(os.preadv(fd, [out], row * ROW) for out, row in zip(batch, rows, strict=True))


def preads(batches: list[list[int]], threads: int) -> None:
    """Have each thread read whole batches."""
    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(read_batch, batches)) == len(batches) * BATCH * ROW


def stream() -> None:
    """Read the whole file in order, a batch a call."""
    batch = np.empty(BATCH * ROW, np.uint8)
    for start in range(0, ROWS * ROW, len(batch)):
        os.preadv(fd, [batch], start)


def compare(work: str, ours: Action, plain: Action, rows: int) -> None:
    """Tell our time against that of plain reads, and our bytes against those of the rows."""
    seconds = race({OURS: ours, "pread": plain}, 3, evict)
    Figure(work, seconds[OURS] / seconds["pread"], "of pread's time", seconds).tell()
    evict(OURS)
    before = disk_bytes()
    ours()
    ratio = (disk_bytes() - before) / (rows * ROW)
    Figure(f"{work}: read from the disk", ratio, "times the rows' bytes").tell()


with hpcload.init() as world:
    path = Path(os.environ["SCRATCH"]) / "rows.bin"
    write(path)
    fd = os.open(path, os.O_RDONLY)
    count = SHUFFLED_STEPS * BATCH
    shuffled = np.random.default_rng(0).permutation(ROWS)[:count].reshape(-1, BATCH).tolist()
    for workers in 0, THREADS:
        compare(
            f"Shuffled, workers={workers}",
            lambda workers=workers: load(True, SHUFFLED_STEPS, workers),
            lambda workers=workers: preads(shuffled, max(workers, 1)),
            count,
        )
    for name, shuffle in ("In order", False), ("Blocks", "blocks"):
        work = f"{name}, against reading in order"
        compare(work, lambda shuffle=shuffle: load(shuffle, ROWS // BATCH, 0), stream, ROWS)
