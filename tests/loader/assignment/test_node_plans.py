import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import Loader, Permutation, Shards, Store, mix
from hpcload.loader.assignment.balanced import BalancedEpoch
from hpcload.loader.assignment.locality import LocalityEpoch
from hpcload.loader.assignment.node_plans import Node
from hpcload.loader.batching import Batching

N, NODE_OF, RANKS = 2000, np.array([0, 1, 1, 0, 1], np.int32), [1, 2, 4]
COSTS = np.random.default_rng(0).lognormal(0, 2, N)


def epoch(kind, rank, memory=None, seed=0, total=23, start=0):
    node = None if memory is None else Node(RANKS, memory, str(seed))
    order, batching = Permutation(N, seed), Batching(rank, 5, total, None, False)
    if kind == "locality":
        return LocalityEpoch(order, batching, start, Shards(N, 5).owner, NODE_OF, 0, node)
    return BalancedEpoch(order, batching, start, 0, COSTS, 9 if kind == "budget" else None, node)


@pytest.fixture
def assigned(monkeypatch):
    """The positions of the steps that this process has assigned."""
    positions = []
    for kind in LocalityEpoch, BalancedEpoch:

        def noted(self, position, ranks, assign=kind._assign):
            positions.append(position)
            return assign(self, position, ranks)

        monkeypatch.setattr(kind, "_assign", noted)
    return positions


@pytest.mark.parametrize("kind", ["locality", "cost", "budget"])
@pytest.mark.parametrize("start", [0, 50])
def test_ranks_in_step_take_even_turns(kind, start, assigned):
    memory, turns = np.zeros((3, 9999), np.int64), collections.Counter()
    epochs = {rank: epoch(kind, rank, memory, start=start) for rank in RANKS}
    for position in range(start, N, 23):
        for rank, each in epochs.items():
            before = len(assigned)
            each.micro_batches(position, len(each.share(position)))
            turns[rank] += sum(later > position for later in assigned[before:])
    assert sorted(assigned) == list(range(start, N, 23))
    assert sum(turns.values()) == len(assigned) - 9
    assert max(turns.values()) - min(turns.values()) <= 1


@given(
    st.sampled_from(["locality", "cost", "budget"]),
    st.sampled_from([0, 30, 400]),
    st.lists(
        st.tuples(
            st.sampled_from(RANKS),
            st.integers(0, 1),
            st.sampled_from([3, 23, 46]),
            st.sampled_from([0, 1, 2, 9, 10, 43]),
            st.none() | st.tuples(st.integers(0, 60), st.integers(-9, 9)),
        ),
        max_size=20,
    ),
)
def test_other_passes_and_torn_entries_change_no_share(kind, words, calls):
    memory = np.zeros((3, words), np.int64)
    for rank, seed, total, step, tear in calls:
        if tear and words:
            memory[:, tear[0] % words] = tear[1]
        ours, plain = (epoch(kind, rank, each, seed, total) for each in (memory, None))
        share = plain.share(position := step * total).tolist()
        assert ours.share(position).tolist() == share
        assert ours.micro_batches(position, len(share)) == plain.micro_batches(position, len(share))


@pytest.mark.mpi
@pytest.mark.parametrize("cost", [None, np.arange(600) % 7])
def test_a_loader_never_takes_the_plans_of_another_order(world, joined, cost):
    y = np.array_split(np.arange(600), world.size)[world.rank]
    with Store.from_arrays(world, {"y": y}, placement="sharded") as store:
        halves = {"a": store.subset(slice(200)), "b": store.subset(slice(200, None))}
        data = mix(halves, {"a": 2, "b": 1}, samples=240)
        loader = Loader(world, data, global_batch_size=12, cost=cost)
        state, seen = loader.state_dict(), []
        places = [each | {"taken": 5} for each in state["mixture"]["sources"]]
        moved = state | {"mixture": state["mixture"] | {"sources": places}}
        for each in state, moved, state | {"seed": 1}, state | {"epoch": 1}:
            fresh = Loader(world, data, global_batch_size=12, cost=cost)
            for one in loader, fresh:
                one.load_state_dict(each)
            if world.rank == 0:
                loader.peek()
            seen.append(joined(fresh))
            assert joined(loader) == seen[-1]
        assert seen[0] != seen[1] and seen[0] != seen[2]


@pytest.mark.mpi
def test_a_node_assigns_each_later_step_once(world, assigned):
    steps = 40
    for _ in Loader(world, range(8 * steps), global_batch_size=8, cost=np.ones(8 * steps)):
        world.barrier()
    later = np.array([sum(position >= 8 * 9 for position in assigned)])
    world.allreduce(later, "sum")
    assert later[0] == (steps - 9) * world.num_nodes
