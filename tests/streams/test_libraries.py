"""The quick ways into the global generators do what their own functions do."""

import random

import numpy as np
import pytest
import torch

from hpcload import generators
from hpcload.streams import libraries


def python():
    return random.gauss(), random.random()


def numpy():
    return np.random.standard_normal(), np.random.random()


def pytorch():
    return torch.randn(1).item(), torch.rand(1).item()


def in_place(number):
    return libraries.Libraries().streams()[number]


KINDS = {
    "python": (lambda: in_place(0), python, random.seed),
    "python, portably": (libraries.PythonStream, python, random.seed),
    "numpy": (lambda: in_place(1), numpy, np.random.seed),
    "torch": (lambda: in_place(2), pytorch, torch.manual_seed),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_comes_back_with_the_normal_number_in_store(kind):
    make, draw, seed = KINDS[kind]
    seed(1)
    expected = [draw() for _ in range(6)]
    stream = make()
    seed(1)
    for each in expected:
        for _ in range(2):
            state = stream.get()
            stream.seed(5)
            assert draw() != each
            stream.set(state)
        assert draw() == each


def test_numpys_store_may_be_emptied_with_no_change_of_its_words():
    stream = in_place(1)
    np.random.seed(1)
    expected = np.random.standard_normal(3).tolist()
    np.random.seed(1)
    for each in expected:
        stream.set(stream.get())
        assert np.random.standard_normal() == each


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_seed_is_told_from_any_amount_of_draws(kind):
    make, draw, seed = KINDS[kind]
    stream = make()
    stream.seed(5)
    for count in 0, 1, 1000:
        for _ in range(count):
            draw()
        assert stream.follows(5)
    seed(6)
    assert not stream.follows(5)


def test_numpy_may_be_given_other_bits():
    found = libraries.Libraries()
    before = np.random.get_bit_generator()
    found.streams()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        stream = found.streams()[1]
        state = stream.get()
        expected = numpy()
        assert stream.digest(stream.get(), 0) != stream.digest(state, 0)
        stream.seed(5)
        assert numpy() != expected
        stream.set(state)
        assert numpy() == expected
    finally:
        np.random.set_bit_generator(before)


def test_generators_are_restored_under_another_default_device():
    saved = generators.capture_generators()
    expected = pytorch()
    with torch.device("meta"):
        generators.restore_generators(saved)
    assert pytorch() == expected
