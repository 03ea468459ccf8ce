import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import torch

from hpcload import load_checkpoint
from hpcload.checkpoint import snapshot
from hpcload.comm.limits import Room
from hpcload.run.checkpointer import Reason
from tests.checkpoint.jobs import job, noise

pytestmark = pytest.mark.mpi
LARGE = 1 << 25  # bytes


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


def leave_free(monkeypatch, nbytes):
    monkeypatch.setattr(snapshot, "node_room", lambda _: Room(nbytes, 0, "a test"))


def test_without_room_it_writes_at_once_and_copies_no_array(world, folder, monkeypatch, traced):
    def make():
        strided = {str(k): noise(5 << 20, k).reshape(1024, -1).T for k in range(7)}
        return strided | {
            "swapped": np.arange(1 << 19, dtype=">i4"),
            "tensor": torch.arange(1 << 21, dtype=torch.int16).view(-1, 64).T,
            "small": np.arange(3, dtype=np.int8),
        }

    if world.node == world.num_nodes - 1:
        leave_free(monkeypatch, 0)
    state = make() | {"own": np.full(1 << 18, world.rank)}
    with job(world, folder, state) as ours:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        path = ours.start(1, reason=Reason.TIMED)
        assert path.exists()
        assert tracemalloc.get_traced_memory()[1] - before < LARGE / 2
    saved = load_checkpoint(path)
    by_the_library = {}
    for part in path.glob("*.safetensors"):
        by_the_library |= safetensors.numpy.load_file(part)
    for name, array in make().items():
        assert np.array_equal(saved[name], array)
        assert np.array_equal(by_the_library[f"state/{name}"], array)


def test_the_room_is_for_all_ranks_of_a_node(world, monkeypatch):
    snapshots = snapshot.Snapshots(world._channel)
    arrays = {"w": np.ones(1 << 10)}
    leave_free(monkeypatch, 2 * world.local_size * arrays["w"].nbytes - 1)
    assert snapshots.take(arrays) is None
    leave_free(monkeypatch, 2 * world.local_size * arrays["w"].nbytes)
    assert snapshots.take(arrays)["w"].all()


def test_a_failed_allocation_on_one_rank_makes_all_write_at_once(world, folder, monkeypatch):
    def fail(*_):
        raise MemoryError

    if world.rank == world.size - 1:
        monkeypatch.setattr(snapshot, "empty_like", fail)
    with job(world, folder, {"own": np.full(9, world.rank + 1)}) as ours:
        assert load_checkpoint(ours.start(1))["own"].tolist() == [1] * 9


@pytest.mark.parametrize(("reason", "kept"), [(Reason.TIMED, False), (Reason.ASKED, True)])
def test_only_a_save_that_was_asked_for_keeps_a_large_block(world, folder, traced, reason, kept):
    with job(world, folder, {"w": noise(LARGE)}) as ours:
        before = tracemalloc.get_traced_memory()[0]
        ours.save(1, reason=reason)
        grown = world.comm.allreduce(tracemalloc.get_traced_memory()[0] - before)
    assert (grown > LARGE / 2) == kept
