import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, Gradients, Loader, Permutation, Store
from hpcload.loader.assignment.balanced import BalancedEpoch
from hpcload.loader.batching import Batching

LENGTHS = np.random.default_rng(0).lognormal(3, 1, 203).astype(np.int64)


def simulated(costs, size, total, budget=None, micro=None):
    order = Permutation(len(costs))
    batchings = [Batching(rank, size, total, micro, False) for rank in range(size)]
    return [BalancedEpoch(order, each, 0, 0, costs, budget) for each in batchings]


def test_64_ranks_are_within_3_percent_of_the_best():
    costs = np.random.default_rng(0).lognormal(0, 0.8, 5120)
    epochs = simulated(costs, 64, 512)
    for position in range(0, 5120, 512):
        shares = [costs[epoch.share(position)] for epoch in epochs]
        loads = [share.sum() for share in shares]
        assert max(loads) <= 1.03 * max(np.mean(loads), *map(max, shares))


def test_samples_that_cost_nothing_are_shared_out_too():
    assert [len(epoch.share(0)) for epoch in simulated(np.zeros(12), 4, 12)] == [3] * 4


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=40),
    st.integers(2, 6),
    st.sampled_from([(40, None), (100, 3), (None, 4)]),
)
def test_micro_batches_do_not_depend_on_the_ranks(costs, size, limits):
    costs, (budget, most) = np.array(costs), limits

    def pieces(size):
        shares = [(e, e.share(0)) for e in simulated(costs, size, len(costs), *limits)]
        return {
            m[2:]: s[m[0] : m[1]].tolist() for e, s in shares for m in e.micro_batches(0, len(s))
        }

    found = pieces(1)
    assert pieces(size) == found
    assert sorted(k for piece in found.values() for k in piece) == list(range(len(costs)))
    for piece in found.values():
        assert len(piece) <= (most or len(costs))
        assert len(piece) == 1 or len(piece) * costs[piece].max() <= (budget or np.inf)


def documents(world, **options):
    y = np.array_split(np.arange(len(LENGTHS)), world.size)[world.rank]
    return Store.from_arrays(
        world, {"y": y, "t": [np.full(LENGTHS[k], k / 7) for k in y]}, **options
    )


@pytest.mark.mpi
@pytest.mark.parametrize("cost", ["t", LENGTHS])
def test_the_global_batches_are_unchanged(world, joined, cost):
    with documents(world, placement="sharded") as store:
        batches = list(Loader(world, store, global_batch_size=40, cost=cost))
    steps = joined(batches)
    assert [*map(sorted, steps)] == [
        sorted(Permutation(203)[k : k + 40]) for k in range(0, 203, 40)
    ]
    for batch, step in zip(batches[:-1], steps, strict=False):
        best = max(LENGTHS[step].max(), LENGTHS[step].sum() / world.size)
        assert len(batch["t"].values) <= 1.03 * best


@pytest.mark.mpi
@pytest.mark.filterwarnings("error")
def test_reproducible_mode_holds(world, alone):
    def means(world):
        with documents(world, placement="sharded") as store:
            loader = Loader(world, store, global_batch_size=40, cost="t", micro_batch_cost=150)
            grads = Gradients(world, {"w": np.zeros(1, np.float32)}, reproducible=True)
            for batch in loader:
                for part in loader.micro_batches(batch):
                    padded = part["t"].padded(dtype=np.float32)
                    assert padded.size <= 150 or len(padded) == 1
                    grads.add({"w": padded.sum()[None]}, weight=len(padded))
                yield grads.reduce()["w"].tobytes()

    assert list(means(world)) == list(means(alone))


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{"micro_batch_cost": 150}, {"micro_batch_size": 3}, {}])
def test_a_peeked_batch_has_the_micro_batches_that_it_will_have(world, options):
    def pieces(batch):
        return [part["y"].tolist() for part in loader.micro_batches(batch)]

    with documents(world) as store:
        loader = Loader(world, store, global_batch_size=101, cost="t", **options)
        expected = pieces(dict(loader.peek()))
        for batch in loader:
            coming = pieces(loader.peek())
            assert pieces(batch) == expected
            expected = coming


def test_what_is_refused(alone):
    store = documents(alone)
    for data, options, text in [
        (store, {"cost": "y"}, "names a ragged field"),
        (store, {"cost": "z"}, "cost must be one of"),
        (store, {"cost": -LENGTHS}, "not negative"),
        (store, {"micro_batch_cost": 9}, "needs cost="),
        (store, {"cost": "t", "micro_batch_cost": 0}, "above 0"),
        (store, {"cost": "t", "shuffle": "local"}, "local"),
        (range(2), {"cost": [1, 2], "pad": True}, "pad=True"),
        (range(2), {"cost": "t"}, "only a Store"),
        (store, {"sampler": [[0, 1], [2]]}, "cost="),
        (store, {"sampler": [[0, 1], [2, 3]]}, "cost="),
    ]:
        with pytest.raises(ArgumentError, match=text):
            iter(Loader(alone, data, batch_size=4, **options))
