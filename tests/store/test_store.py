import json
import time

import numpy as np
import pytest

import hpcload
from hpcload import Store
from hpcload.comm.limits import Room

pytestmark = pytest.mark.mpi
N = 101
X = np.arange(N, dtype=np.float32)[:, None].repeat(64, 1)
SERIES = [np.full((k % 5, 2), k, np.int16) for k in range(N)]


def make(world, **options):
    # Unequal shares, and none on rank 1.
    ends = [0, N] if world.size == 1 else [0, *[30, 30, 45][: world.size - 1], N]
    mine = slice(ends[world.rank], ends[world.rank + 1])
    fields = {"x": X[mine], "y": np.arange(N)[mine], "series": SERIES[mine]}
    return Store.from_arrays(world, fields, **options)


def check(store, indices):
    rows = store[indices]
    np.testing.assert_array_equal(rows["x"], X[indices], strict=True)
    assert rows["y"].tolist() == np.arange(N)[indices].tolist()
    assert [row.tolist() for row in rows["series"]] == [SERIES[k].tolist() for k in indices]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lz4"},
        {"placement": "sharded"},
        {"placement": "sharded", "shards": "cyclic", "compression": "zstd"},
        {"placement": "sharded", "shards": "random", "cache_bytes": 9000},
    ],
    ids=str,
)
def test_any_rows_in_the_order_asked(world, options):
    with make(world, **options) as store:
        assert len(store) == N and store[7]["y"] == 7
        for count in 0, 1, 300, 300:
            check(store, np.random.default_rng(world.rank).integers(-N, N, count))
        with pytest.raises(IndexError, match="outside the 101"):
            store[[N]]
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        store[[0]]


def test_subsets_and_splits(world):
    with make(world, placement="sharded") as store:
        train, test = store.split([0.8, 0.2], seed=1)
        assert (len(train), len(test)) == (81, 20)
        assert sorted([*train[:]["y"], *test[:]["y"]]) == list(range(N))
        assert store.subset(slice(10, 50, 2)).subset([3, 0])[:]["y"].tolist() == [16, 10]
        with pytest.raises(hpcload.ArgumentError, match="add up to 1"):
            store.split([0.5, 0.4])


def test_from_dataset_decodes_each_sample_once(world):
    calls = []

    class Samples:
        def __len__(self):
            return N

        def __getitem__(self, k):
            calls.append(k)
            return {"x": X[k], "y": k, "series": SERIES[k]}

    with Store.from_dataset(world, Samples(), placement="sharded") as store:
        check(store, np.arange(N))
    assert sorted(np.concatenate(world.comm.allgather(calls))) == list(range(N))


def test_from_dataset_holds_records_as_json_text(world):
    chats = [[]] * 6 + [[{"city": "Oslo"}], [{"minutes": 3, "id": 2**64 + 1}, "é"]]
    with Store.from_dataset(world, [{"chat": chat, "ids": [1]} for chat in chats]) as store:
        texts = [row.tobytes().decode() for row in store[:]["chat"]]
        assert texts == [json.dumps(chat, ensure_ascii=False) for chat in chats]
        assert store[:]["ids"].tolist() == [[1]] * 8
    with pytest.raises(hpcload.DataError, match="field 'chat' has dicts or lists of text in some"):
        Store.from_dataset(world, [{"chat": "hi"}, {"chat": ["hi"]}])
    with pytest.raises(hpcload.DataError, match=r"field 'audio'.*ndarray within a record"):
        Store.from_dataset(world, [{"audio": {"array": np.zeros(2)}}])


def test_bad_rows_on_one_rank_raise_on_all(world):
    with pytest.raises(hpcload.DataError, match="sample 8 failed"):
        Store.from_dataset(world, [(k,) for k in range(8)] + [(object(),)])
    with pytest.raises(hpcload.DataError, match="rows"):
        Store.from_arrays(world, {"x": X, "y": X[: N - (world.rank == 0)]})


def test_statistics_are_counted(world, nodes):
    mine = np.zeros((10, 64), np.float32)
    with Store.from_arrays(world, {"x": mine}, placement="sharded", cache_bytes=1 << 20) as store:
        store[:], store[:]
        stats, near = store.stats(), 10 * world.local_size
        far = len(store) - near
        assert (stats.local_samples, stats.remote_samples) == (2 * near, 2 * far)
        assert (stats.transfers, stats.bytes_moved, stats.cache_hit_rate) == (1, 256 * far, 0.5)
        assert stats.mean_latency > 0 and stats.collective_calls > 0
        assert store.stats(total=True).transfers == world.size


def test_the_cache_drops_the_least_recently_used(world, nodes):
    mine = np.zeros((10, 1000), np.uint8)
    with Store.from_arrays(world, {"x": mine}, placement="sharded", cache_bytes=3000) as store:
        a, b, c = range(3) if world.node else range(-3, 0)
        hits = [(store[[k]], store.stats().cache_hits)[1] for k in (a, b, a, c, a, b)]
        assert hits == [0, 0, 1, 1, 2, 2]


def test_compression_saves_traffic(world, nodes):
    mine = np.zeros((10, 5000), np.uint8)
    with Store.from_arrays(world, {"x": mine}, placement="sharded", compression="lz4") as store:
        assert not store[:]["x"].any()
        assert store.stats().bytes_moved < 200 * store.stats().remote_samples


def test_rows_come_while_their_owner_stays_outside_mpi(world, nodes, folder):
    with make(world, placement="sharded") as store:
        if world.rank == 0:
            check(store, np.arange(N))
            (folder / "read").touch()
        while not (folder / "read").exists():
            time.sleep(0.01)


def test_auto_takes_the_first_placement_that_fits(world, folder, monkeypatch):
    if world.rank == 0:
        np.save(folder / "x.npy", X)
        np.savez(folder / "x.npz", X)
    world.barrier()

    def placement(share, name="x.npy"):
        room = Room(int(share * X.nbytes), 0, "the cgroup's memory limit")
        monkeypatch.setattr("hpcload.store.memory.placement.node_room", lambda _: room)
        with Store.open(world, {"x": folder / name}) as store:
            np.testing.assert_array_equal(store[:]["x"], X)
            return store.placement

    assert placement(2) == "replicated"
    assert placement(0.9) == ("sharded" if world.num_nodes > 1 else "mapped")
    assert placement(0.1) == "mapped"
    with pytest.raises(hpcload.CapacityError, match=r"needs 25,856 bytes.*cgroup.*2,585 bytes"):
        placement(0.1, "x.npz")
