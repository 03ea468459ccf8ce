"""The time to open wide tables, many parts and a tar of many members."""

import os
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import hpcload
from benchmarks.measure import OURS, Figure, race

PARTS = 100_000
MEMBERS = 1_000_000


def table(rows: int, columns: int) -> pa.Table:
    """Return random numbers with six digits."""
    values = np.random.default_rng(0).random((columns, rows)).round(6)
    return pa.table({f"c{k}": column for k, column in enumerate(values)})


def wide_csv(path: Path) -> None:
    """All columns as one field, beside pyarrow's reader."""
    data = table(500, 5000)
    pa.csv.write_csv(data, path)
    fields = {"x": (path, data.column_names)}
    contenders = {
        OURS: lambda: hpcload.Store.open(world, fields).close(),
        "pyarrow": lambda: pa.csv.read_csv(path),
    }
    seconds = race(contenders, 3)
    ratio = seconds[OURS] / seconds["pyarrow"]
    Figure("A CSV of 5,000 columns", ratio, "of pyarrow's time", seconds).tell()


def wide_parquet(folder: Path) -> None:
    """A field for each column. Time in proportion would give 4."""
    for columns in 100, 400:
        pa.parquet.write_table(table(2000, columns), folder / f"{columns}.pq", row_group_size=500)
    contenders = {
        name: lambda name=name: hpcload.Store.open(world, folder / f"{name}.pq").close()
        for name in ("100", "400")
    }
    seconds = race(contenders, 3)
    ratio = seconds["400"] / seconds["100"]
    Figure("400 Parquet columns against 100", ratio, "times as long", seconds).tell()


def open_once(work: str, path: Path, samples: int) -> None:
    """Time one opening, with the rows left on disk."""
    began = time.perf_counter()
    with hpcload.Store.open(world, path, placement="mapped") as store:
        Figure(work, time.perf_counter() - began, "s").tell()
        assert len(store) == samples


def many_parts(folder: Path) -> None:
    """Parts of two rows each."""
    folder.mkdir()
    np.save(folder / "x-0.npy", np.ones((2, 4), np.float32))
    data = (folder / "x-0.npy").read_bytes()
    for k in range(PARTS):
        (folder / f"x-{k}.npy").write_bytes(data)
    open_once(f"{PARTS:,} .npy parts", folder, 2 * PARTS)


def many_members(path: Path) -> None:
    """Members of one byte each."""
    with path.open("wb") as file:
        for k in range(MEMBERS):
            member = tarfile.TarInfo(f"{k:07}.txt")
            member.size = 1
            file.write(member.tobuf(tarfile.USTAR_FORMAT) + b"x".ljust(512, b"\0"))
        file.write(bytes(1024))
    open_once(f"A tar of {MEMBERS:,} members", path, MEMBERS)


with hpcload.init() as world:
    scratch = Path(os.environ["SCRATCH"])
    wide_csv(scratch / "wide.csv")
    wide_parquet(scratch)
    many_parts(scratch / "parts")
    many_members(scratch / "many.tar")
