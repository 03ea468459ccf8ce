"""Write a field in any format that can hold it. Each writer returns the options of its `Field`."""

import csv
import gzip
import io
import json
import struct
import tarfile

import numpy as np

from hpcload import Field


def npy(path, rows, chunk):
    with open(path, "wb") as file:
        np.save(file, np.asfortranarray(rows) if chunk % 2 else rows)
    return {}


def gzipped(path, rows, chunk):
    npy(path, rows, chunk)
    path.write_bytes(gzip.compress(path.read_bytes()))
    return {}


def raw(path, rows, chunk):
    rows.tofile(path)
    return {"raw": (rows.dtype, rows.shape[1:])}


def _arrays(rows):
    """For formats with named arrays: a ragged field is its values and their offsets."""
    if isinstance(rows, np.ndarray):
        return {"v": rows}, {"key": "v"}
    offsets = np.cumsum([0, *map(len, rows)])
    return {"v": np.concatenate(rows), "at": offsets}, {"key": "v", "offsets": "at"}


def npz(path, rows, chunk):
    arrays, options = _arrays(rows)
    with open(path, "wb") as file:
        np.savez(file, **arrays)
    return options


def hdf5(path, rows, chunk):
    import h5py

    arrays, options = _arrays(rows)
    with h5py.File(path, "w") as file:
        for key, array in arrays.items():
            chunks = {"chunks": (min(chunk, len(array)), *array.shape[1:]), "compression": "gzip"}
            file.create_dataset(key, data=array, **chunks if chunk % 2 and len(array) else {})
    return options


def vlen(path, rows, chunk):
    import h5py

    with h5py.File(path, "w") as file:
        data = file.create_dataset("v", len(rows), h5py.vlen_dtype(rows[0].dtype))
        for k, row in enumerate(rows):
            data[k] = row
    return {"key": "v"}


def netcdf(path, rows, chunk):
    import netCDF4

    with netCDF4.Dataset(
        path, "w", format="NETCDF4" if chunk % 2 else "NETCDF3_64BIT_DATA"
    ) as file:
        axes = [file.createDimension(f"d{k}", size) for k, size in enumerate(rows.shape)]
        file.createVariable("v", rows.dtype, axes[::-1])[:] = rows.T
    return {"key": "v", "along": "d0"}


def zarr(path, rows, chunk):
    import zarr

    (arrays, options), group = _arrays(rows), zarr.open_group(path, zarr_format=2 + chunk % 2)
    for key, array in arrays.items():
        chunks = max(chunk, len(array) // 8), *array.shape[1:]
        group.create_array(key, data=array, chunks=chunks, fill_value=None if chunk % 2 == 0 else 0)
    return options


def _table(rows):
    import pyarrow as pa

    if isinstance(rows, list):
        return pa.table({"v": pa.array(rows, pa.list_(pa.from_numpy_dtype(rows[0].dtype)))})
    flat = pa.array(rows.reshape(-1))
    wide = rows.ndim > 1
    return pa.table({"v": pa.FixedSizeListArray.from_arrays(flat, rows.shape[1]) if wide else flat})


def parquet(path, rows, chunk):
    import pyarrow.parquet

    pyarrow.parquet.write_table(_table(rows), path, row_group_size=chunk)
    return {"key": "v"}


def arrow(path, rows, chunk):
    from pyarrow import ipc

    table, options = _table(rows), ipc.IpcWriteOptions(compression=None if chunk % 3 else "lz4")
    new = ipc.new_file if chunk % 2 else ipc.new_stream
    with new(str(path), table.schema, options=options) as writer:
        writer.write_table(table, chunk)
    return {"key": "v"}


def jsonl(path, rows, chunk):
    values = [row.tobytes().decode() if row.ndim else row.item() for row in rows]
    path.write_text("".join(json.dumps({"v": value}) + "\n" for value in values))
    return {"key": "v"}


def delimited(path, rows, chunk):
    keys = [f"v{k}" for k in range(rows[0].size)]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([["row", *keys]] + [[k, *r.flat] for k, r in enumerate(rows)])
    return {"key": keys if rows.ndim > 1 else "v0", "dtype": rows.dtype}


def tar(path, rows, chunk):
    key = "txt" if isinstance(rows, list) else "cls"
    with tarfile.open(path, "w") as archive:
        for k, row in enumerate(rows):
            data, info = row.tobytes() if row.ndim else b"%d" % row, tarfile.TarInfo(f"{k}.{key}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return {"key": key}


def megatron(path, rows, chunk):
    lengths, bounds = np.int32([len(row) for row in rows]), np.arange(len(rows) + 1)
    code = {"uint8": 1, "int32": 4}[rows[0].dtype.name]
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), len(bounds))
    places = rows[0].itemsize * (np.cumsum(lengths, dtype="i8") - lengths)
    path.with_suffix(".idx").write_bytes(head + b"".join([lengths, places, bounds]))
    path.write_bytes(b"".join(rows))
    return {"key": "tokens"}


def folder(path, rows, chunk):
    path.mkdir()
    for k, row in enumerate(rows):
        (path / f"{k:04}.dat").write_bytes(row.tobytes())
    return {"key": "bytes"}


UNMAPPABLE = gzipped, npz
_SUFFIXES = {delimited: ".csv", megatron: ".bin"}
_ANY = npz, hdf5, zarr, parquet, arrow
_FIXED = *_ANY, npy, gzipped, raw, netcdf, delimited


def writers(rows):
    if isinstance(rows, np.ndarray):
        return _FIXED if rows.ndim > 1 else (*_FIXED, jsonl, tar)
    return *_ANY, vlen, megatron, *((jsonl, tar, folder) if rows[0].dtype == np.uint8 else ())


def write(random, stem, writer, rows):
    """Write up to three parts, and return their `Field`."""
    cuts = sorted({0, len(rows), *random.choices(range(len(rows)), k=random.randrange(3))})
    paths = [stem.with_name(f"{stem.name}-{k}{_SUFFIXES.get(writer, '')}") for k in cuts[:-1]]
    chunk = random.randint(1, 20)
    for path, start, stop in zip(paths, cuts, cuts[1:], strict=False):
        options = writer(path, rows[start:stop], chunk)
    return Field(paths, **options)
