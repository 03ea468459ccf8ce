import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, Permutation


def test_golden_vectors():
    # Stored loader states depend on these.
    assert Permutation(10)[:].tolist() == [5, 1, 6, 4, 9, 7, 2, 3, 8, 0]
    assert Permutation(60000, 1, 2)[:5].tolist() == [44648, 6742, 47995, 7180, 41354]
    far = Permutation(10**10, 7, 3)[10**9 : 10**9 + 3]
    assert far.tolist() == [6026300255, 8794736759, 7059459876]


@given(st.integers(0, 3000), st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1))
def test_is_a_bijection_with_an_inverse(n, seed, epoch):
    order = Permutation(n, seed, epoch)
    values = order[:]
    assert values.dtype == np.int64 and len(order) == n
    assert sorted(values) == list(range(n))
    assert order.index(values).tolist() == list(range(n))
    assert list(order) == list(pickle.loads(pickle.dumps(order))) == values.tolist()


@pytest.mark.parametrize("vary", ["seed", "epoch"])
def test_all_orders_of_five_come_evenly(vary):
    counts = Counter(tuple(Permutation(5, **{vary: k})) for k in range(24000))
    assert set(counts) == set(itertools.permutations(range(5)))
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 173  # chi², p = 0.001


def test_a_stride_sees_every_residue_and_neighbours_are_unrelated():
    values = Permutation(1 << 16, 3)[:]
    for rank in range(8):
        assert np.ptp(np.bincount(values[rank::8] % 8)) < 200
    assert abs(np.corrcoef(values[:-1], values[1:])[0, 1]) < 0.02


def test_seed_and_epoch_are_not_added():
    assert (Permutation(1000, 1, 0)[:] == Permutation(1000, 0, 1)[:]).sum() < 10


def test_indexing():
    order = Permutation(7)
    assert order[-1] == order[6] and type(order[0]) is int
    assert order[::-2].tolist() == list(order)[::-2]
    assert 0 <= Permutation(2**63 - 1)[2**63 - 2] < 2**63 - 1
    with pytest.raises(IndexError, match="outside"):
        order[7]
    with pytest.raises(TypeError):
        order[1.0]
    with pytest.raises(ArgumentError, match="at least 0"):
        Permutation(-1)
