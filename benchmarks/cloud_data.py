"""What the benchmarks of object storage read. MEGABYTES sets the size of each format's data."""

import functools
import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROW_BYTES = 16 << 10
CHUNK = 64  # rows of a row group or a Zarr chunk: 1 MiB
SHARD = 1024  # rows of a Parquet file or a tar: 16 MiB
ROWS = int(os.environ.get("MEGABYTES", 256)) // 16 * SHARD
BATCH = 64


def _rows() -> tuple[np.ndarray, np.ndarray]:
    """Random bytes, which like encoded media do not compress, and a label."""
    rng = np.random.default_rng(0)
    return rng.integers(0, 256, (ROWS, ROW_BYTES), np.uint8), rng.integers(0, 1000, ROWS)


def parquet(folder: Path) -> None:
    """A row is a binary value. The codec is pyarrow's default, Snappy."""
    x, y = _rows()
    folder.mkdir()
    for start in range(0, ROWS, SHARD):
        rows = slice(start, start + SHARD)
        table = pa.table({"x": [row.tobytes() for row in x[rows]], "y": y[rows]})
        path = folder / f"{start:09}.parquet"
        pq.write_table(table, path, row_group_size=CHUNK, use_dictionary=False)


def tars(folder: Path, joined: int = 1) -> None:
    """Two members a sample, which has the bytes of `joined` rows."""
    x, y = _rows()
    folder.mkdir()
    for start in range(0, ROWS, SHARD):
        with tarfile.open(folder / f"{start:09}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for row in range(start, start + SHARD, joined):
                members = {"x": x[row : row + joined].tobytes(), "cls": b"%d" % y[row]}
                for suffix, data in members.items():
                    member = tarfile.TarInfo(f"{row:09}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def zarr(folder: Path) -> None:
    """Zarr 3 with its default codec, zstd. The labels are one chunk."""
    import xarray

    x, y = _rows()
    data = xarray.Dataset({"x": (("sample", "value"), x), "y": ("sample", y)})
    encoding = {"x": {"chunks": (CHUNK, ROW_BYTES)}, "y": {"chunks": (ROWS,)}}
    data.to_zarr(folder, encoding=encoding, consolidated=False)


# The name of a format's folder, and what writes it.
FORMATS = {
    "Parquet": ("parquet", parquet),
    "Tars of 16 KiB samples": ("tars", tars),
    "Tars of 128 KiB samples": ("large-tars", functools.partial(tars, joined=8)),
    "Zarr": ("data.zarr", zarr),
}


def write(format_name: str) -> Path:
    """Write a format into the job's scratch folder."""
    name, writer = FORMATS[format_name]
    folder = Path(os.environ["SCRATCH"], name)
    writer(folder)
    return folder


def small_members(first: int, count: int) -> bytes:
    """Return a tar of members of one byte, numbered from `first`. tarfile would take too long."""
    member = tarfile.TarInfo("000000000.txt")
    member.size = 1
    header = member.tobuf(tarfile.USTAR_FORMAT)
    blocks = np.tile(np.frombuffer(header + b"x".ljust(512, b"\0"), np.uint8), (count, 1))
    digits = np.arange(first, first + count)[:, None] // 10 ** np.arange(9)[::-1] % 10
    checksums = int(header[148:154], 8) + digits.sum(axis=1, keepdims=True)
    blocks[:, :9] = ord("0") + digits
    blocks[:, 148:154] = ord("0") + checksums // 8 ** np.arange(6)[::-1] % 8
    return blocks.tobytes() + bytes(1024)
