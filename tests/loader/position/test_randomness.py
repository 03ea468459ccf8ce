"""Repeats get numbers of their own, and whatever draws at random resumes."""

import itertools
import json
import random

import numba
import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from hpcload import Loader

pytestmark = pytest.mark.mpi


def draw(row, rng):
    return rng.random()


@pytest.mark.parametrize("step", [draw, numba.njit(draw)], ids=["python", "numba"])
def test_repeats_of_a_sample_are_augmented_differently(world, numbers, joined, step):
    store, options = numbers(9, placement="sharded"), {"global_batch_size": 9}
    (plain,) = joined(Loader(world, store, sampler=[3], transform={"x": step}, **options), "x")
    loader = Loader(world, store, sampler=[3] * 8, transform={"x": step}, **options)
    batches = list(loader)
    assert joined(batches) == [[3] * 8] and set(loader.indices) <= {3}
    (values,) = joined(batches, "x")
    assert len(set(values)) == 8 and plain[0] in values


def seed():
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


class Counting:
    passes = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(12))


SAMPLERS = {
    "own": lambda: WeightedRandomSampler([1] * 12, 12, generator=torch.Generator().manual_seed(1)),
    "global": lambda: RandomSampler(range(12)),
    "counting": Counting,
}


@pytest.mark.parametrize(
    ("kind", "stop"), [*itertools.product(SAMPLERS, [4, 6]), ("own", None), ("global", None)]
)
def test_a_sampler_with_a_state_resumes_the_unbroken_stream(world, joined, kind, stop):
    def make():
        data = [{"y": k} for k in range(12)]
        return Loader(world, data, global_batch_size=4, sampler=SAMPLERS[kind](), workers=0)

    def stream(loader, epochs=3):
        return (batch for _ in loader.epochs(epochs) for batch in loader)

    seed()
    expected = joined(stream(make()))
    seed()
    batches = stream(loader := make(), 3 if stop else 1)
    seen = joined(itertools.islice(batches, stop))
    if kind != "counting":
        loader.peek()
    state = json.loads(json.dumps(loader.state_dict()))
    (loader := make()).load_state_dict(state)
    assert seen + joined(stream(loader)) == expected
