import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload.kernels.adam import adam

LR, BETA1, BETA2, EPS, DECAY, STEP = 0.01, 0.9, 0.999, 1e-8, 0.1, 3
F = np.float32


@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("clip", [1.0, 0.3])
@given(start=st.integers(0, 17), count=st.integers(0, 80))
def test_any_alignment_and_length_has_the_bits_of_float32_arithmetic(clip, decoupled, start, count):
    memory = np.random.default_rng(count).random((4, 100), F)
    memory[1:3, ::5] = [[0], [1e-39]]  # dead units
    expected, steps = memory.copy(), np.full(1, STEP - 1, F)
    param, grad, mean, square = expected[:, start : start + count]
    grad *= F(clip)
    pulled = grad if decoupled else grad + F(DECAY) * param
    mean += F(1 - BETA1) * (pulled - mean)
    mean[abs(mean) < np.finfo(F).tiny] = 0
    square[:] = F(BETA2) * square + F(1 - BETA2) * pulled * pulled
    change = mean / (np.sqrt(square) * F(1 / math.sqrt(1 - BETA2**STEP)) + F(EPS))
    param[:] = F(1 - LR * DECAY * decoupled) * param - F(LR / (1 - BETA1**STEP)) * change

    tensors = *memory[:, start : start + count], steps
    adam([tensors], clip, LR, BETA1, BETA2, EPS, DECAY, decoupled)
    np.testing.assert_array_equal(memory, expected)
    assert steps[0] == STEP
