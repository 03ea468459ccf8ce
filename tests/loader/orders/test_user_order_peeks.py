"""A peek at a sampler's order leaves the sampler, and all that it draws from, as they were."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler

from hpcload import Loader

pytestmark = pytest.mark.mpi


class InPlace:
    def __init__(self, indices):
        self.indices, self.passes = indices, 0

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        self.passes += 1
        np.random.shuffle(self.indices)
        return iter(np.roll(self.indices, self.passes))


class Wrapping:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 12

    def __iter__(self):
        return itertools.islice(self.inner, 12)


SAMPLERS = {
    "global": lambda: RandomSampler(range(12)),
    "own": lambda: RandomSampler(range(12), generator=torch.Generator().manual_seed(1)),
    "set_epoch": lambda: DistributedSampler(range(12), 1, 0),
    "list": lambda: InPlace(list(range(12))),
    "wrapped": lambda: Wrapping(InPlace(np.arange(12))),
    "endless": lambda: Wrapping(itertools.cycle(range(7))),
}


def make(world, kind):
    torch.manual_seed(0)
    np.random.seed(0)
    return Loader(world, range(12), global_batch_size=4, sampler=SAMPLERS[kind](), workers=0)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_job_with_peeks_is_the_job_without(world, kind):
    def job(peeks):
        loader, seen = make(world, kind), []

        def step(batch):
            if peeks:
                loader.peek()
            state = None if kind == "endless" else loader.state_dict()
            seen.append((batch, float(torch.rand(())), np.random.random(), state))

        step(None)  # as a model is made from the shape of a peek, with random weights
        for _ in loader.epochs(3):
            for batch in loader:
                step(batch.tolist())
        return seen

    assert job(peeks=True) == job(peeks=False)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_peek_is_the_next_batch_if_nothing_draws_between(world, kind):
    loader = make(world, kind)
    expected = loader.peek().tolist()
    for batch in itertools.chain.from_iterable([loader] * 3):
        assert batch.tolist() == expected
        expected = loader.peek().tolist()
