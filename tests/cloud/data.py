"""Small data sets in every format, and ways to compare stores."""

import gzip
import io
import json
import struct
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import xarray as xr
import zarr

from hpcload import Field, Ragged

N = 120
X = np.random.default_rng(0).random((N, 6, 50), np.float32)
Y = np.arange(N) % 7
TEXT = [f"row {k} " * (k % 5) + "é" for k in range(N)]


def table(rows=slice(None)):
    tokens = [list(range(k % 9)) for k in range(N)]
    return pa.table({"x": X[rows, 0, 0], "y": Y[rows], "text": TEXT[rows], "ids": tokens[rows]})


def write_tar(path, sizes, first=0, **options):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", **options) as archive:
        for k, size in enumerate(sizes, first):
            contents = {"jpg": np.random.default_rng(k).bytes(size), "cls": b"%d" % (k % 7)}
            for extension, data in contents.items():
                member = tarfile.TarInfo(f"{k:05}.{extension}")
                member.size = len(data)
                member.mtime = 1.5  # which gives pax headers, as WebDataset's writer does
                archive.addfile(member, io.BytesIO(data))


def _write_megatron(folder):
    lengths = np.arange(N, dtype=np.int32) % 11 + 1
    np.arange(lengths.sum(), dtype=np.uint16).tofile(folder / "corpus.bin")
    places = 2 * (np.cumsum(lengths, dtype=np.int64) - lengths)
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, N, N + 1)
    index = lengths.tobytes() + places.tobytes() + np.arange(N + 1).tobytes()
    (folder / "corpus.idx").write_bytes(head + index)


def _write_tables(folder):
    for k in range(3):
        part = folder / "parquet" / f"year={2000 + k}"
        part.mkdir(parents=True)
        pq.write_table(table(slice(40 * k, 40 * k + 40)), part / "a #1.parquet", row_group_size=9)
    pyarrow.feather.write_feather(table(), folder / "lz4.feather", chunksize=25)
    for name, new in ("plain.arrow", pa.ipc.new_file), ("stream.arrow", pa.ipc.new_stream):
        coded = table().append_column("kind", pa.array(list("ab" * 60)).dictionary_encode())
        with new(folder / name, coded.schema) as writer:
            writer.write_table(coded, 25)
    lines = "".join(json.dumps(row) + "\n" for row in table().to_pylist()).encode()
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines))
    table().drop_columns("ids").to_pandas().to_csv(folder / "a.csv", index=False)


def _write_arrays(folder):
    np.save(folder / "x.npy", X)
    np.savez_compressed(folder / "a.npz", x=X, y=Y)
    with h5py.File(folder / "a.h5", "w") as file:
        file["y"] = Y
        file.create_dataset("x", data=X, chunks=(8, 3, 50), compression="gzip")
        file["text"] = TEXT
    with h5py.File(folder / "groups.h5", "w") as file:
        for k in range(9):
            file[f"g{k}/x"] = X[: k + 1]
    variables = {"x": (("time", "lat", "lon"), X), "y": ("time", Y.astype(np.int16))}
    dataset = xr.Dataset(variables, {"time": np.arange(N), "lat": np.arange(6.0)})
    dataset.to_netcdf(folder / "classic.nc", format="NETCDF3_64BIT", unlimited_dims="time")
    dataset.to_netcdf(folder / "four.nc")
    for version in 2, 3:
        encoding = {"x": {"chunks": (8, 3, 50)}}
        dataset.to_zarr(folder / f"v{version}.zarr", zarr_format=version, encoding=encoding)
    sparse = np.where(np.arange(N)[:, None, None] < 16, 0, X)
    zarr.create_array(folder / "sparse.zarr", data=sparse, chunks=(8, 6, 50))
    zarr.create_array(folder / "shards.zarr", data=X, chunks=(8, 6, 50), shards=(32, 6, 50))


def write_all(folder):
    """Write every format. `SPECS` says how to open each."""
    _write_tables(folder)
    _write_arrays(folder)
    _write_megatron(folder)
    write_tar(folder / "s-0.tar", [40_000] * 80)
    write_tar(folder / "s-1.tar", range(40), first=80)
    write_tar(folder / "packed.tar.gz", [100] * 9)
    for k in range(12):
        path = folder / "photos" / f"class {k % 3}" / f"{k}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes([k]) * 1000 * k)


# Each is given the root, which ends in a slash.
NAMED = {
    "npy": lambda root: root + "x.npy",
    "npy along": lambda root: Field(root + "x.npy", along=1),
    "npz": lambda root: root + "a.npz",
    "parquet": lambda root: root + "parquet/year=2001/a #1.parquet".replace("#", _hash(root)),
    "feather": lambda root: root + "lz4.feather",
    "arrow": lambda root: root + "plain.arrow",
    "arrow stream": lambda root: root + "stream.arrow",
    "jsonl": lambda root: root + "a.jsonl",
    "jsonl.gz": lambda root: root + "a.jsonl.gz",
    "csv": lambda root: root + "a.csv",
    "hdf5": lambda root: root + "a.h5",
    "hdf5 groups": lambda root: {"x": (root + "groups.h5", "*/x")},
    "netcdf": lambda root: root + "classic.nc",
    "netcdf along": lambda root: Field(root + "classic.nc", "x", along="lat"),
    "netcdf 4": lambda root: root + "four.nc",
    "zarr 2": lambda root: root + "v2.zarr",
    "zarr 3": lambda root: {"x": (root + "v3.zarr/", "x"), "y": (root + "a.h5", "y")},
    "sparse zarr": lambda root: root + "sparse.zarr",
    "zarr shards": lambda root: root + "shards.zarr",
    "megatron": lambda root: root + "corpus",
    "tars": lambda root: Field([root + "s-0.tar", root + "s-1.tar"]),
    "tar.gz": lambda root: root + "packed.tar.gz",
    "images": lambda root: Field([f"{root}photos/class 1/{k}.jpg" for k in (1, 7, 4)]),
}
LISTED = {
    "partitions": lambda root: root + "parquet/",
    "deep glob": lambda root: root + "parq*/**/*.parquet",
    "glob": lambda root: root + "s-?.tar",
    "classes": lambda root: root + "photos",
}
SPECS = NAMED | LISTED
IN_MEMORY_ONLY = ("npz", "jsonl.gz", "tar.gz")


def _hash(root):
    return "%23" if root.startswith("http") else "#"


def assert_same(ours, theirs):
    """Compare two batches."""
    assert ours.keys() == theirs.keys()
    for name, rows in ours.items():
        other = theirs[name]
        if isinstance(rows, Ragged):
            np.testing.assert_array_equal(rows.offsets, other.offsets)
            rows = rows.values
            other = other.values
        np.testing.assert_array_equal(rows, other, strict=True)


def body_bytes(requests):
    return sum(each.bytes for each in requests if each.method == "GET" and not each.query)
