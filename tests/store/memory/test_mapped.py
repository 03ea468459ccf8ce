import os
import resource
import shutil
import threading

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import hpcload
from hpcload import DataError, Field, Store
from hpcload.comm.limits import Room
from hpcload.store.formats.samples import tar
from hpcload.store.memory.mapped import map_alone
from hpcload.store.store import rows_of
from tests.store.sources.reading import describe, plain, texts
from tests.store.sources.test_sample_files import shard

N = 600
X = np.arange(N * 16, dtype=np.int32).reshape(N, 16)
LISTS = [[k] * (k % 7) for k in range(N)]


def chunked(folder):
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(10, 16), compression="gzip")
    pq.write_table(pa.table({"ids": LISTS}), folder / "ids.parquet", row_group_size=25)


def fields(folder):
    return {"x": folder / "x.h5", "ids": folder / "ids.parquet"}


def check(rows, indices):
    assert (rows["x"] == X[indices]).all() and plain(rows["ids"]) == [LISTS[k] for k in indices]


@pytest.fixture
def files(world, folder):
    if world.rank == 0:
        chunked(folder)
    world.barrier()
    return fields(folder)


@pytest.mark.mpi
def test_a_node_reads_a_chunk_once(world, files):
    with Store.open(world, files, placement="mapped") as store:
        check(store[:], np.arange(N))
        assert store.stats(total=True).chunks_read == (60 + 24) * world.num_nodes


@pytest.mark.mpi
@pytest.mark.parametrize("cache_bytes", [1, 1500])
def test_ranks_and_threads_overwrite_each_others_chunks(world, files, cache_bytes):
    done = []

    def work(seed):
        for indices in np.random.default_rng([world.rank, seed]).integers(0, 60, (40, 6)):
            check(store[indices], indices)
        done.append(seed)

    with Store.open(world, files, placement="mapped", cache_bytes=cache_bytes) as store:
        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(3)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(done) == 3


@pytest.mark.mpi
@pytest.mark.parametrize(
    "options",
    [{"placement": "mapped"}, {"placement": "sharded", "shards": "random"}, {"compression": "lz4"}],
    ids=str,
)
def test_fields_columns_and_lengths(world, files, options):
    with Store.open(world, files, **options) as store:
        assert store.fields["x"][:] == (np.int32, (16,), False, None) and store.fields["ids"].ragged
        assert (store.column("x") == X).all() and plain(store.column("ids")) == LISTS
        assert store.lengths("ids").tolist() == list(map(len, LISTS))
        assert store.subset([13, 2]).lengths("ids").tolist() == [6, 2]
        with pytest.raises(hpcload.ArgumentError, match="for ragged fields"):
            store.lengths("x")
        with pytest.raises(hpcload.ArgumentError, match="one of 'x', 'ids'"):
            store.column("y")


@pytest.mark.mpi
def test_auto_leaves_ragged_rows_on_disk_unread(world, files, monkeypatch):
    room = Room(1000, 0, "the cgroup's memory limit")
    monkeypatch.setattr("hpcload.store.memory.placement.node_room", lambda _: room)
    monkeypatch.setattr("hpcload.store.sources.spool.Spool.add", None)
    with Store.open(world, files) as store:
        assert store.placement == "mapped"
        check(store[[7, 599]], [7, 599])


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["sharded", "mapped"])
def test_the_ranks_share_the_indexing(world, folder, monkeypatch, placement):
    if world.rank == 0:
        for k in range(6):
            shard(folder / f"{k}.tar", {f"{k}.txt": b"t%d" % k, f"{k}.cls": b"%d" % k})
        (folder / "a.csv").write_text(
            "kind,n\n" + "".join(f"{'ab'[k % 2]},{k}\n" for k in range(6))
        )
    world.barrier()
    indexed = []
    members = tar.members
    monkeypatch.setattr(tar, "members", lambda *a: indexed.append(a) or members(*a))
    monkeypatch.setattr("hpcload.store.sources.files._WORTH_SHARING", 100)
    monkeypatch.setattr("hpcload.store.formats.tables.lines.CHUNK_BYTES", 1)
    given = {"txt": folder / "*.tar", "cls": folder / "*.tar", "n": folder / "a.csv"}
    given["kind"] = Field(folder / "a.csv", categories=True)
    with Store.open(world, given, placement=placement) as store:
        rows = store[:]
        assert rows["cls"].tolist() == rows["n"].tolist() == list(range(6))
        assert texts(rows["txt"])[5] == "t5" and rows["kind"].tolist() == [0, 1] * 3
        assert store.fields["kind"].categories == ("a", "b")
        assert rows_of(store.subset([4])).sample_name("txt", 0) == f"4.txt in {folder}/4.tar"
    counts = world.comm.allgather(len(indexed))
    assert sum(counts) == 6 and max(counts) - min(counts) <= 1
    with Store.open(world, folder / "*.tar") as store:
        assert list(store.fields) == ["txt", "cls"]


def mapped(given, cache_bytes=1 << 16):
    return map_alone(list(describe(given)[0].values()), cache_bytes)


def write(path, values):
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        pq.write_table(pa.table({"x": values}), path, row_group_size=1000)


CHANGES = {
    "renamed": lambda p: (write(new := p.with_stem("new"), -np.arange(4000)), new.rename(p)),
    "rewritten": lambda p: write(p, -np.arange(4000)),
    "truncated": lambda p: os.truncate(p, 200),
    "cut within a page": lambda p: os.truncate(p, p.stat().st_size - 8),
    "deleted": lambda p: p.unlink(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
@pytest.mark.parametrize("when", ["unopened", "open", "a minute later"])
def test_a_file_that_changes(tmp_path, monkeypatch, change, name, when):
    write(path := tmp_path / name, np.arange(4000))
    os.utime(path, (1, 1))
    store = mapped({"x": path})
    if when != "unopened":
        store.take(np.array([0]))
    change(path)
    if when == "a minute later":
        monkeypatch.setattr("hpcload.store.memory.watch.INTERVAL", 0)
    try:
        rows = store.take(np.array([3999, 1]))["x"].tolist()
    except DataError as error:
        assert f"{path} has" in str(error) and "since the store was opened" in str(error)
    else:
        assert when == "open" and rows == [3999, 1]


def test_a_deleted_zarr_array_gives_no_fill_values(tmp_path):
    zarr.create_array(path := tmp_path / "a", data=X, chunks=(10, 16))
    store = mapped({"x": path})
    store.take(np.array([0]))
    shutil.rmtree(path)
    with pytest.raises(DataError, match="has been deleted"):
        store.take(np.array([500]))


@pytest.mark.parametrize("name", ["npy", "parquet"])
def test_more_parts_than_may_be_open_or_mapped(tmp_path, monkeypatch, name):
    for k in range(300):
        write(tmp_path / f"{k}.{name}", np.array([k]))
    monkeypatch.setattr("hpcload.store.memory.maps._most_maps", lambda: 0)
    monkeypatch.setattr("hpcload.store.memory.maps._AT_ONCE", 64)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, before[1]))
    try:
        order = np.random.default_rng(0).permutation(300)
        assert (mapped({"x": tmp_path / "*"}).take(order)["x"] == order).all()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
