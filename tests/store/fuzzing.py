"""A small file of each format, and a program that opens seeded corruptions of them.

It runs in a process of its own, with limits on memory and time, and prints a line for each trial.
"""

import faulthandler
import gzip
import io
import json
import resource
import struct
import sys
import tarfile
import warnings
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import zarr

import hpcload

TRIALS = 40
SECONDS = 60  # for one trial, on a busy machine
MORE_MEMORY = 2 << 30
X = np.arange(48, dtype="i2").reshape(12, 4)
RECORDS = [{"x": k / 4, "name": f"n{k % 3}", "ids": list(range(k % 4))} for k in range(12)]
LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS).encode()
CSV = "".join(["x,name\n", *(f"{k / 4},n{k % 3}\n" for k in range(12))]).encode()


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in "0.txt", "0.cls", "1.txt", "1.cls":
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(name[:1].encode()))


def arrow_stream(file):
    table = pa.Table.from_pylist(RECORDS)
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 5)


def hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=X, chunks=(5, 4), compression="gzip", track_times=False)
        file.create_dataset("y", data=X[:, 0], track_times=False)


def netcdf(path, kind):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("time", None)
        file.createDimension("place", 4)
        variable = file.createVariable("x", "i2", ("time", "place"), fill_value=-1)
        variable[:] = X
        variable.scale_factor = 0.5


def zarr_store(path, version):
    zarr.create_array(path, data=X, chunks=(5, 4), zarr_format=version)


def megatron(path):
    head = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 2, 3)
    path.write_bytes(head + b"".join([np.int32([2, 1]), np.int64([0, 4]), np.int64([0, 1, 2])]))
    path.with_suffix(".bin").write_bytes(np.uint16([1, 2, 3]).tobytes())


TABLE = pa.Table.from_pylist(RECORDS)
PLAIN = {
    "a.npy": saved(lambda file: np.save(file, X)),
    "a-ubyte": struct.pack(">2xBB2I", 8, 2, 3, 2) + bytes(range(6)),
    "a.tar": saved(tar)[:5120],
    "a.csv": CSV,
    "a.jsonl": LINES,
}
# A file's name, and its bytes or what writes it. Corruptions go to any file of a folder.
SAMPLES = {
    **PLAIN,
    **{f"{name}.gz": gzip.compress(data, mtime=0) for name, data in PLAIN.items()},
    "a.tsv": CSV.replace(b",", b"\t"),
    "a.json": json.dumps(RECORDS).encode(),
    "a.npz": saved(lambda file: np.savez(file, x=X)),
    "packed.npz": saved(lambda file: np.savez_compressed(file, x=X)),
    "a.parquet": saved(lambda file: pa.parquet.write_table(TABLE, file, row_group_size=5)),
    "a.feather": saved(lambda file: pa.feather.write_feather(TABLE, file, "uncompressed")),
    "packed.feather": saved(lambda file: pa.feather.write_feather(TABLE, file, "zstd")),
    "a.arrow": saved(arrow_stream),
    "a.idx": megatron,
    "a.h5": hdf5,
    "classic.nc": lambda path: netcdf(path, "NETCDF3_CLASSIC"),
    "a.nc": lambda path: netcdf(path, "NETCDF4"),
    "2.zarr": lambda path: zarr_store(path, 2),
    "3.zarr": lambda path: zarr_store(path, 3),
}


def write_sample(name, folder):
    folder.mkdir()
    if callable(SAMPLES[name]):
        SAMPLES[name](folder / name)
    else:
        (folder / name).write_bytes(SAMPLES[name])
    return folder / name


def corrupt(path, rng):
    """Flip a bit, overwrite a few bytes with extreme ones, or cut the file short."""
    if path.is_dir():
        path = rng.choice(sorted(each for each in path.rglob("*") if each.is_file()))
    data = bytearray(path.read_bytes())
    used = np.flatnonzero(data)  # padding is most of a small tar or HDF5 file
    at = min(rng.choice(used) + rng.integers(3), len(data) - 1)
    way = rng.integers(5)
    if way == 0:
        del data[at:]
    elif way == 1:
        length = len(data[at : at + 4])
        data[at : at + length] = rng.choice([0, 57, 127, 255], length).astype("u1").tobytes()
    else:
        data[at] ^= 1 << rng.integers(8)
    path.write_bytes(data)


def contents(world, path, placement):
    with hpcload.Store.open(world, path, placement=placement) as store:
        rows = store[:]
    return [[row.tobytes() for row in field] for field in rows.values()]


def outcome(world, path, placement, whole):
    try:
        return "same" if contents(world, path, placement) == whole else "other"
    except hpcload.DataError as error:
        return "refused" if path.name in str(error) else f"nameless: {error}"


def main(folder, first):
    warnings.simplefilter("ignore")
    world = hpcload.init()
    wholes = {}
    for name in SAMPLES:
        wholes[name] = contents(world, write_sample(name, folder / f"{first}-{name}"), "auto")
    limit = psutil.Process().memory_info().data + MORE_MEMORY
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    trials = [(name, seed) for name in SAMPLES for seed in range(TRIALS)]
    for number, (name, seed) in list(enumerate(trials))[first:]:
        path = write_sample(name, folder / str(number))
        corrupt(path, np.random.default_rng(seed))
        on_disk = seed % 2 and not name.endswith((".gz", ".npz"))
        print(f"trial {number} {name}", end=" ", flush=True)
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        print(outcome(world, path, "mapped" if on_disk else "auto", wholes[name]), flush=True)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    TRIALS = int(sys.argv[3]) if len(sys.argv) > 3 else TRIALS
    main(Path(sys.argv[1]), int(sys.argv[2]))
