import json
import warnings

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hpcload
from hpcload import Loader, Store
from hpcload.loader.orders.block_sizes import Blocks
from hpcload.loader.orders.blocks import BlockOrder

N, CHUNK = 8005, 20


def whole(n, rows, lanes, seed=0, epoch=0):
    return BlockOrder(n, Blocks(rows, lanes), seed, epoch)[np.arange(n)]


@given(st.integers(0, 3000), st.integers(1, 200), st.integers(1, 64), st.integers(0, 2**64 - 1))
def test_each_sample_once_and_one_block_a_lane_at_a_time(n, rows, lanes, seed):
    lanes = max(min(lanes, -(-n // rows)), 1)
    order = BlockOrder(n, Blocks(rows, lanes), seed, 3)
    samples, of = order[np.arange(n)], np.full(n, -1)
    for lane, count in enumerate(order.taken(np.array(n), np.arange(lanes))):
        positions = order.position(np.array(lane), np.arange(count))
        assert order.taken(positions, np.array(lane)).tolist() == list(range(count))
        of[positions] = lane
    assert (of >= 0).all()
    assert sorted(samples) == list(range(n))
    changes = [np.diff(samples[of == lane] // rows, prepend=-1) != 0 for lane in range(lanes)]
    assert sum(each.sum() for each in changes) == -(-n // rows)


def test_stored_states_keep_their_order():
    assert whole(1000, 7, 5, seed=1, epoch=2)[::125].tolist() == [
        825,
        846,
        940,
        684,
        393,
        365,
        463,
        503,
    ]
    assert (whole(1000, 7, 5, epoch=1) != whole(1000, 7, 5)).mean() > 0.95


def test_a_huge_order_needs_no_memory():
    samples = BlockOrder(10**15, Blocks(1000, 64), 0, 0)[10**15 - 1 - np.arange(640)]
    assert len(set(samples)) == 640 and len(set(samples // 1000)) == 64


def test_sorted_classes_are_mixed_in_every_batch():
    labels = (whole(60000, 128, 64) // 6000)[: 234 * 256].reshape(-1, 256)
    assert min(len(set(batch)) for batch in labels) >= 9


@pytest.fixture
def path(world, folder):
    if world.rank == 0:
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("y", data=np.arange(N), chunks=(CHUNK,))
            file.create_dataset("other", data=np.arange(N), chunks=(50,))
    world.barrier()
    return folder / "a.h5"


def batches(world, joined, store, size=100, state=None, **options):
    loader = Loader(world, store, global_batch_size=size, shuffle="blocks", seed=5, **options)
    if state:
        loader.load_state_dict(state)
    return [sorted(batch) for batch in joined(list(loader))]


def expected(size, start=0):
    order = whole(N, CHUNK, 64, seed=5)
    return [sorted(order[at : at + size]) for at in range(start, N, size)]


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["mapped", "sharded"])
def test_the_same_global_batches_anywhere(world, joined, path, placement):
    with Store.open(world, {"y": path}, placement=placement) as store:
        assert batches(world, joined, store) == expected(100)
        assert batches(world, joined, store, 2001, micro_batch_size=7) == expected(2001)


@pytest.mark.mpi
@pytest.mark.parametrize("split", [False, True])
def test_the_job_reads_each_chunk_about_once(world, joined, path, split):
    cache_bytes = 3 * 64 * CHUNK * 8 // world.local_size
    with Store.open(world, {"y": path}, placement="mapped", cache_bytes=cache_bytes) as store:
        data = store.split([0.9, 0.1])[0] if split else store
        loader = Loader(world, data, global_batch_size=100, shuffle="blocks", workers=0)
        before, seen = store.stats(total=True).chunks_read, []
        for batch in loader:
            seen.append(batch)
            world.barrier()
        assert store.stats(total=True).chunks_read - before <= (1.4 if split else 1.2) * N / CHUNK
        assert sorted(np.concatenate(joined(seen))) == sorted(data.column("y"))


@pytest.mark.mpi
def test_a_resume_uses_the_recorded_counts(world, alone, joined, path):
    with Store.open(alone, {"y": path}) as store:
        loader = Loader(alone, store, global_batch_size=30, shuffle="blocks", seed=5)
        next(steps := iter(loader)), next(steps)
        state = json.loads(json.dumps(loader.state_dict()))
    assert state["blocks"] == [CHUNK, 64]
    with Store.open(world, {"y": (path, "other")}, placement="mapped") as store:
        assert batches(world, joined, store, 500, state) == expected(500, 60)
        with pytest.raises(hpcload.ArgumentError, match="lanes must be at most"):
            batches(world, joined, store, 500, state | {"blocks": [CHUNK, 10**9]})


@pytest.mark.mpi
def test_a_shuffle_that_rereads_chunks_warns_once(world, path):
    with Store.open(world, {"y": path}, placement="mapped", cache_bytes=300) as store:
        full = 'shuffle="blocks" reads each once'
        for shuffle, text in (True, full), ("local", full), ("blocks", "cache_bytes"):
            with warnings.catch_warnings(record=True, action="always") as caught:
                next(iter(Loader(world, store, batch_size=4, shuffle=shuffle, workers=0)))
            assert [text in str(each.message) for each in caught] == [True] * (world.rank == 0)
