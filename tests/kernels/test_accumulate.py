import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpcload.kernels.accumulate import accumulate


@given(st.integers(0, 17), st.integers(1, 400), st.sampled_from("fd"), st.booleans(), st.data())
def test_any_alignment_and_length_with_or_without_the_caches(start, count, dtype, uncached, data):
    memory, values = np.full(500, 7, dtype), np.arange(count, dtype=dtype)
    total, expected = memory[start : start + count], memory.copy()
    expected[start : start + count] = values / 2
    assert accumulate(total, values, 0, 0.5, uncached)
    np.testing.assert_array_equal(memory, expected)
    values[data.draw(st.integers(0, count - 1))] = data.draw(st.sampled_from([np.nan, -np.inf]))
    assert not accumulate(total, values, 0, 0.5, uncached)
