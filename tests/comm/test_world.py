import os
import time

import numpy as np
import pytest

import hpcload
from hpcload.comm import shared
from hpcload.comm.mpi import MPI

pytestmark = pytest.mark.mpi


def test_ranks_and_nodes_are_as_launched(world, layout):
    counts = [int(count) for count in (layout or f"-{world.size}").split("-")[1].split("+")]
    assert (world.size, world.num_nodes) == (sum(counts), len(counts))
    assert world.local_size == counts[world.node]
    assert world.rank == sum(counts[: world.node]) + world.local_rank


def test_broadcast(world):
    root = world.size - 1
    assert world.broadcast({"rank": world.rank}, root) == {"rank": root}
    array = np.full((4, 6), world.rank)[:, ::2]
    assert world.broadcast(array, root) is array and (array == root).all()
    assert world.broadcast(np.arange(3) if world.rank == 0 else None).tolist() == [0, 1, 2]
    with pytest.raises(hpcload.ArgumentError, match="root"):
        world.broadcast(1, world.size)


def test_broadcast_into_another_shape_is_refused(world, several):
    with pytest.raises(hpcload.MismatchError, match=r"\(2,\).*passed .*\(3,\)"):
        world.broadcast(np.zeros(3 if world.rank else 2))


def test_the_users_messages_never_meet_ours(world):
    pending = world.comm.irecv()
    world.allreduce(np.ones(100_000), algorithm="ring")
    assert not pending.Get_status()
    world.barrier()
    world.comm.send("mine", (world.rank + 1) % world.size)
    assert pending.wait() == "mine"


def test_a_second_world_over_some_ranks(world):
    comm = world.comm.Split(world.rank % 2)
    with hpcload.init(comm) as half:
        assert half.allreduce(np.ones(5000))[0] == len(range(world.rank % 2, world.size, 2))
    comm.Free()
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        half.barrier()


def test_more_than_half_carry_a_vote(world):
    for count in range(world.size + 1):
        vote = world.vote(world.rank < count)
        assert (vote.yes, vote.total) == (count, world.size)
        assert vote.accepted == bool(vote) == (count > world.size / 2)


def test_any_rank_can_propose(world):
    last = world.size - 1
    vote = world.vote(lambda lr: lr < 1, key="lr", proposal=0.5 if world.rank == last else None)
    assert vote == hpcload.Vote(True, world.size, world.size, "lr", 0.5, last)


def test_too_much_shared_memory_is_refused_on_every_rank(world):
    with pytest.raises(hpcload.CapacityError, match=r"needs [\d,]+ bytes.*[\d,]+ bytes.* free"):
        world.empty(2**42)


def test_sharing_works_on_a_python_without_memfd_create(world, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    buffer = world.empty(5000)
    buffer[:] = 1
    assert (world.allreduce(buffer) == world.size).all()


def test_sharing_needs_no_proc_and_leaves_nothing(world, monkeypatch):
    monkeypatch.setattr(shared, "_reopen", lambda path, inode: None)
    buffer = world.empty(5000)
    buffer[:] = 1
    assert (world.allreduce(buffer) == world.size).all()
    assert not [name for name in os.listdir("/dev/shm") if name.startswith("hpcload")]


def test_a_rank_that_waits_for_its_node_keeps_messages_moving(world, several, monkeypatch):
    monkeypatch.setattr(world._context.watchdog, "_listen", lambda: None)  # it would, slowly
    buffers, requests = np.zeros((20, 1 << 16)), []
    if world.rank == 0:
        requests = [world.comm.Irecv(buffer, 1) for buffer in buffers]
    elif world.rank == 1:
        time.sleep(0.05)  # until the other nodes' messages wait at rank 0
        for buffer in buffers:
            world.comm.Send(buffer + 1, 0)
    world.barrier()
    MPI.Request.Waitall(requests)
    assert (buffers == (world.rank == 0)).all()
