import functools

import numpy as np
import pytest

from hpcload.kernels.combine import Op, combine


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("count", [7, 16, 1001, 270_011])  # the last is walked at several places
def test_a_mean_is_a_true_division_of_the_sum_in_rank_order(count, size, dtype):
    memory = np.random.default_rng(size).normal(size=(size, count + 2)).astype(dtype)
    rows, expected = memory[:, 1:-1], memory.copy()
    total, apart = functools.reduce(np.add, rows), np.empty((1, count), dtype)
    expected[:, 1:-1] = total / size
    combine(rows, apart, Op.SUM)
    combine(rows, rows, Op.SUM, size)
    assert apart.tobytes() == total.tobytes()
    assert memory.tobytes() == expected.tobytes()
