"""Branches, second restores and other rank counts, on `resume.restore` itself."""

import random

import jax
import numpy as np
import pytest
import torch
from torch import nn

from hpcload import CheckpointError, Run
from hpcload.checkpoint import resume
from hpcload.checkpoint.format import Checkpoint
from hpcload.checkpoint.state import State
from hpcload.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi


def save(world, folder, live, change=lambda: None):
    with Run(world, folder, state=live, progress=False) as run:
        change()
        run.step()
    world.barrier()


def newest(folder):
    return Checkpoint(max(folder.glob("checkpoints/*-step-*")))


def restored(world, folder, live, **options):
    state = State(live)
    state.begin()
    resume.restore(world, newest(folder), state, **options)
    return state


def test_a_branch_takes_the_entries_in_common(world, folder):
    save(world, folder, {"w": np.ones(2), "momentum": np.ones(2), "notes": ["old"]})
    live = {"w": np.zeros(2), "best": {"loss": 9}}
    restored(world, folder, live, branching=True)
    assert repr(live) == repr({"w": np.ones(2), "best": {"loss": 9}})


@pytest.mark.parametrize(
    ("live", "cause"),
    [
        ({"other": [1]}, "none in common"),
        ({"notes": [], "weights": np.zeros(2)}, "'w' is only in start_from and 'weights' only"),
        ({"w": np.zeros(3)}, "'w' is float64 of shape"),
    ],
)
def test_a_branch_that_would_drop_the_weights_is_refused(world, folder, live, cause):
    save(world, folder, {"w": np.ones(2), "notes": ["old"]})
    with pytest.raises(CheckpointError, match=cause):
        restored(world, folder, live, branching=True)


@pytest.mark.parametrize("shard", [False, True])
def test_a_second_restore_takes_back_training_but_for_what_is_kept(world, folder, shard):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 1))
        model[:2].requires_grad_(False)
        inner = torch.optim.Adam(model[2].parameters(), 0.1)
        opt = DistributedOptimizer(world, model, inner, shard=shard)
        return {"model": model, "opt": opt, "losses": []}

    def train(live, thaw=None):
        if thaw is not None:
            layer = live["model"][thaw].requires_grad_(True).eval()
            live["opt"].add_param_group({"params": layer.parameters()})
        live["opt"].zero_grad()
        live["opt"].backward(live["model"](torch.ones(1, 2)).sum())
        live["opt"].step()
        live["losses"].append(len(live["losses"]))

    unbroken = make()
    save(world, folder, unbroken, lambda: train(unbroken, thaw=1))
    draw = random.random()
    live = make()
    losses = live["losses"]
    state = restored(world, folder, live)
    flags = state.flags_digest()
    train(live, thaw=1)
    train(live, thaw=0)
    live["added"] = random.random()
    assert state.flags_digest() != flags
    resume.restore(world, newest(folder), state, kept={("opt", "param_groups", 0, "lr"): 0.5})
    assert (state.flags_digest(), random.random()) == (flags, draw)
    assert live["losses"] is losses and losses == [0] and "added" not in live
    unbroken["opt"].param_groups[0]["lr"] = 0.5
    for each in live, unbroken:
        train(each)
        train(each, thaw=0)
    expected = unbroken["model"].state_dict()
    torch.testing.assert_close(live["model"].state_dict(), expected, rtol=0, atol=0)


def test_a_second_restore_gives_adopted_flags(world, folder):
    save(world, folder, {"model": nn.Linear(1, 1)})
    model = nn.Linear(1, 1)
    state = restored(world, folder, {"model": model})
    model.bias.requires_grad_(False)
    state.adopt_flags()
    model.weight.requires_grad_(False)
    resume.restore(world, newest(folder), state, kept={})
    assert (model.weight.requires_grad, model.bias.requires_grad) == (True, False)


def streams(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return {
        "numpy": np.random.default_rng(seed),
        "legacy": np.random.RandomState(seed),
        "python": random.Random(seed),
        "torch": torch.Generator().manual_seed(seed),
        "keys": [jax.random.key(seed), jax.random.PRNGKey(seed)],
    }


def draws(live):
    found = [each.random() for each in (live["numpy"], live["legacy"], live["python"])]
    found += [random.random(), np.random.random(), torch.rand(1).item()]
    found += [torch.rand(1, generator=live["torch"]).item()]
    return found + [float(jax.random.uniform(key)) for key in live["keys"]]


@pytest.fixture
def fewer(world, several):
    """The world without its last rank, which gets None."""
    from mpi4py import MPI

    import hpcload

    comm = world.comm.Split(MPI.UNDEFINED if world.rank == world.size - 1 else 0)
    if comm == MPI.COMM_NULL:
        yield None
    else:
        with hpcload.init(comm) as smaller:
            yield smaller


@pytest.mark.parametrize("own", [False, True])
def test_new_ranks_get_streams_of_their_own_unless_all_had_the_same(world, fewer, folder, own):
    expected = None
    if fewer:
        live = streams(world.rank * own)
        save(fewer, folder, live, lambda: draws(live))
        expected = draws(live)
    world.barrier()
    live = streams(100 + world.rank * own)
    restored(world, folder, live)
    found = draws(live)
    assert expected in (None, found)
    for values in zip(*world.comm.allgather(found), strict=True):
        assert len(set(values)) == (world.size if own else 1)


def test_fewer_ranks_keep_their_own_streams(world, fewer, folder):
    live = streams(world.rank)
    save(world, folder, live)
    expected = draws(live)
    if fewer:
        live = streams(100)
        restored(fewer, folder, live)
        assert draws(live) == expected


@pytest.mark.parametrize("make", [np.array, int])
def test_other_state_that_differed_is_refused_by_key(world, fewer, folder, make):
    last = world.rank == world.size - 1
    save(world, folder, {"w": np.ones(1), "sums": {"same": 1, "seen": make(int(last))}})
    if fewer:
        live = {"w": np.zeros(1), "sums": {"same": 0, "seen": make(0)}}
        with pytest.raises(CheckpointError, match=r"^'sums/seen' differed .* Metrics"):
            restored(fewer, folder, live)
        assert live["w"] == 0


def test_buffers_of_ddp_are_those_of_the_first_rank(world, fewer, folder):
    model = nn.ModuleDict({"module": nn.BatchNorm1d(1)})
    model["module"].running_mean += 1 + world.rank
    save(world, folder, {"model": model})
    if fewer:
        bare = nn.BatchNorm1d(1)
        restored(fewer, folder, {"model": bare})
        assert bare.running_mean == 1
