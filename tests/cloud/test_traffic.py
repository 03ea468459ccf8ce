"""What a job asks of a server: each listing, footer and byte about once, and ahead of need."""

import collections
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from hpcload import Loader, Store
from tests.cloud import data

pytestmark = pytest.mark.mpi
ROWS = np.random.default_rng(0).integers(0, 256, (4096, 4096), np.uint8)


def write(kind, folder):
    folder.mkdir()
    if kind == "zarr":
        zarr.create_array(folder, data=ROWS, chunks=(8, 4096))
    for k, rows in enumerate(np.split(ROWS, 4)):
        if kind == "parquet":
            table = pa.table({"x": [row.tobytes() for row in rows], "y": rows[:, 0]})
            options = {"use_dictionary": False, "write_statistics": False}
            pq.write_table(table, folder / f"{k}.parquet", row_group_size=8, **options)
        elif kind == "tar":
            data.write_tar(folder / f"{k}.tar", [100_000] * 100, first=100 * k)


def uploaded(world, folder, s3, kind):
    if world.rank == 0:
        write(kind, folder / kind)
    url = s3.upload(folder / kind)
    return url, sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["parquet", "tar", "zarr"])
def test_an_epoch_reads_each_byte_about_once(world, folder, s3, kind):
    url, size = uploaded(world, folder, s3, kind)
    with Store.open(world, url, placement="mapped") as store:
        loader = Loader(world, store, global_batch_size=64, shuffle="blocks")
        for _ in loader.epochs(1):  # or it would read on into the next
            assert sum(1 for _ in loader) == len(loader)
    requests = s3.requests()
    assert size * 0.9 < data.body_bytes(requests) < size * (1.15 if world.num_nodes == 1 else 2)
    listings = collections.Counter(each.query for each in requests if "list-type" in each.query)
    assert max(listings.values()) == 1
    if kind == "parquet":
        end = (folder / kind / "0.parquet").stat().st_size - 1
        footers = [
            r for r in requests if "0.parquet" in r.path and str(r.range).endswith(f"-{end}")
        ]
        assert len(footers) == 1


def test_a_listing_goes_through_all_pages(world, folder, s3):
    if world.rank == 0:
        for k in range(1010):
            (folder / f"{k:04}.txt").write_bytes(b"%d" % k)
    store = Store.open(world, s3.upload(folder, "many"), placement="mapped")
    assert len(store) == 1010
    assert store[1009]["bytes"].tobytes() == b"1009"


def test_later_steps_are_read_while_the_loop_waits(world, folder, s3):
    url, size = uploaded(world, folder, s3, "tar")
    with Store.open(world, url, placement="mapped") as store:
        loader = Loader(world, store, global_batch_size=8, shuffle="blocks", workers=0)
        loader.skip(25)
        s3.reset()
        next(iter(loader))
        deadline = time.monotonic() + 60
        while data.body_bytes(s3.requests()) < size * 0.7:  # more than this epoch has left
            assert time.monotonic() < deadline


@pytest.mark.parametrize("kind", ["parquet", "tar", "zarr"])
def test_a_second_job_reads_from_cache_dir(world, folder, s3, kind):
    url, _ = uploaded(world, folder, s3, kind)
    batches = []
    for seed in 0, 0, 1:
        s3.reset()
        with Store.open(world, url, placement="mapped", cache_dir=folder / "cache") as store:
            loader = Loader(world, store, global_batch_size=64, shuffle="blocks", seed=seed)
            for _ in loader.epochs(1):  # or a request for the next could arrive in the next job
                batches.append(list(loader))
        assert (data.body_bytes(s3.requests()) == 0) == (len(batches) > 1)
    for pair in zip(batches[0], batches[1], strict=True):
        data.assert_same(*pair)
