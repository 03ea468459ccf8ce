"""Programs that fork, fail or end while a store reads ahead."""

import os
import signal

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zarr

from hpcload import ArgumentError, DataError, Loader, Store
from tests.cloud import data

ROWS = np.random.default_rng(0).integers(0, 256, (512, 4096), np.uint8)

OPEN = """
from hpcload.store.store import rows_of
from tests.cloud import servers

world = hpcload.init()
site = servers.Site()
store = hpcload.Store.open(world, site.upload(sys.argv[1]), placement="mapped", cache_bytes=300_000)
"""
ENDINGS = {
    "stall": """
site.inject("stall", times=None)
rows_of(store).expect(np.arange(len(store)))
time.sleep(0.3)  # for a decoder to get into h5py
""",
    "workers": """
batches = iter(hpcload.Loader(world, store, batch_size=64, workers=2, transform=lambda x, _: x))
next(batches)
""",
}


def in_a_child(function):
    """Return the status with which a forked process ends."""
    pid = os.fork()
    if pid:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(20)
    try:
        function()
        os._exit(0)
    except ArgumentError:
        os._exit(2)
    finally:
        os._exit(1)


@pytest.mark.mpi
def test_a_forked_process_reads_staged_files_and_is_refused_urls(world, folder, http):
    if world.rank == 0:
        data.write_tar(folder / "a.tar", [9000] * 20)
        pq.write_table(data.table(), folder / "a.parquet", row_group_size=9)
    for path in folder / "a.tar", folder / "a.parquet":
        remote = Store.open(world, http.upload(path), placement="mapped")
        staged = Store.open(world, path, placement="mapped", cache_dir=folder / "cache")
        last = Store.open(world, path)[-1:]
        staged[0]  # which leaves a file open

        def read(store, last=last):
            return in_a_child(lambda: data.assert_same(store[-1:], last))

        assert read(remote) == 2
        assert read(staged) == 0


@pytest.mark.mpi
@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_failed_read_is_no_bad_sample(world, folder, s3, name):
    if world.rank == 0:
        np.save(folder / "x.npy", ROWS)
        zarr.create_array(folder / "x.zarr", data=ROWS, chunks=(8, 4096))
    store = Store.open(world, {"x": s3.upload(folder / name)}, placement="mapped")
    loader = Loader(world, store, batch_size=32, transform=lambda sample, _: sample, skip_bad=512)
    s3.inject(403, times=None)
    with loader, pytest.raises(DataError, match="access is refused"):
        list(loader)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_program_ends_while_threads_are_in_a_library(start, tmp_path, http, ending):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, chunks=(8, 4096), fletcher32=True)
    result = start(OPEN + ENDINGS[ending], layout=1, arguments=[str(tmp_path / "a.h5")]).wait(45)
    assert result.ok, result
