"""Fashion-MNIST in the formats that hold it in chunks."""

from pathlib import Path

import h5py
import pyarrow as pa
import pyarrow.parquet as pq
import xarray

from benchmarks.fashion import Array


def hdf5(path: Path, x: Array, y: Array, chunk: int, compression: str | None = "gzip") -> Path:
    """Write a file with chunks of `chunk` rows."""
    level = 1 if compression else None
    with h5py.File(path, "w") as file:
        for name, values in {"x": x, "y": y}.items():
            chunks = (chunk, *values.shape[1:])
            options = {"compression": compression, "compression_opts": level}
            file.create_dataset(name, data=values, chunks=chunks, **options)
    return path


def zarr(path: Path, x: Array, y: Array, chunk: int) -> Path:
    """The same in Zarr 3, whose default codec is zstd."""
    data = xarray.Dataset({"x": (("sample", "pixel"), x), "y": ("sample", y)})
    encoding = {"x": {"chunks": (chunk, x.shape[1])}, "y": {"chunks": (chunk,)}}
    data.to_zarr(path, encoding=encoding, consolidated=False)
    return path


def parquet(path: Path, x: Array, y: Array, chunk: int) -> Path:
    """The same with zstd, an image being a binary value."""
    images = pa.FixedSizeBinaryArray.from_buffers(pa.binary(784), len(x), [None, pa.py_buffer(x)])
    table = pa.table({"x": images.cast(pa.binary()), "y": y})
    pq.write_table(table, path, row_group_size=chunk, compression="zstd", use_dictionary=False)
    return path
