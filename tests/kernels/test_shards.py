import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, Shards
from hpcload.kernels.shards import assign_by_locality


def test_blocks_are_balanced():
    assert [Shards(10, 4).count(rank) for rank in range(4)] == [3, 3, 2, 2]
    assert (Shards(100, 4).owner(25), Shards(100, 4).owner(75)) == (1, 3)
    assert Shards(10, 4, "cyclic").indices(1).tolist() == [1, 5, 9]
    assert Shards(10**10, 3).owner(10**10 - 1) == 2


@given(st.integers(0, 300), st.integers(1, 9), st.sampled_from(["block", "cyclic", "random"]))
def test_shards_partition_the_samples(n, size, kind):
    shards = Shards(n, size, kind, seed=n)
    parts = [shards.indices(rank) for rank in range(size)]
    assert sorted(np.concatenate(parts)) == list(range(n))
    for rank, part in enumerate(parts):
        assert len(part) == shards.count(rank) == n // size + (rank < n % size)
        assert (shards.owner(part) == rank).all()


def test_random_shards_are_not_cyclic_ones_relabelled():
    assert Shards(10, 2, "random").indices(0).tolist() == [7, 5, 2, 9, 1]
    mine = Shards(4000, 4, "random").indices(0)
    assert np.bincount(mine % 4).min() > 200
    assert set(mine) != set(Shards(4000, 4, "random", seed=1).indices(0))


def test_bad_arguments():
    with pytest.raises(ArgumentError, match="'block', 'cyclic', 'random'"):
        Shards(4, 2, "striped")
    with pytest.raises(ArgumentError, match="at most 1"):
        Shards(4, 2).indices(2)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.integers(0, 90), st.integers(1, 40))
def test_assigning_keeps_the_batch_and_as_much_as_may_be_at_home(labels, total, piece):
    node_of = np.unique(labels, return_inverse=True)[1].astype(np.int32)
    size, batch = len(node_of), np.arange(total)
    owners = np.random.default_rng(total).integers(size, size=total)
    pieces = [(batch[k : k + piece], owners[k : k + piece]) for k in range(0, total, piece)]
    hands = [assign_by_locality(pieces, total, node_of, node_of[k])[k] for k in range(size)]
    assert sorted(np.concatenate(hands)) == batch.tolist()
    assert [len(hand) for hand in hands] == [Shards(total, size).count(k) for k in range(size)]
    for node in set(node_of):
        taken = np.concatenate([hands[rank] for rank in np.flatnonzero(node_of == node)])
        held = (node_of[owners] == node).sum()
        assert (node_of[owners[taken]] == node).sum() == min(held, len(taken))
