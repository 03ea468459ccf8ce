"""A default weight is one process's, or is refused, if the batch in hand is not the latest."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import hpcload
from hpcload import ArgumentError, Loader, Sampler

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]


def one_ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def in_threes(loader):
    batches = iter(loader)
    while taken := list(itertools.islice(batches, 3)):
        yield from taken


def on_a_thread(loader):
    batches = iter(loader)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(len(loader)):
            yield pool.submit(next, batches).result()
        pool.submit(next, batches, None)


def but_the_second(loader):
    return (batch for k, batch in enumerate(loader) if k != 1)


class Fit:
    """Moves a number to the data's mean, by one of the three ways to add a gradient."""

    def __init__(self, world, way, accumulate=1):
        self.way = way
        self.accumulate = accumulate
        self.steps = 0
        self.model = torch.nn.ParameterList([torch.zeros(1, dtype=float)])
        if way == "numpy":
            self.grads = hpcload.Gradients(world, {"w": np.zeros(1)})
        else:
            inner = torch.optim.SGD(self.model.parameters(), lr=0.5)
            self.opt = hpcload.torch.DistributedOptimizer(
                world, self.model, inner, accumulate=accumulate
            )

    def step(self, x, *weight):
        w = self.model[0]
        loss = (w - torch.as_tensor(x)).square().mean() / 2
        self.steps += 1
        if self.way == "numpy":
            self.grads.add({"w": torch.autograd.grad(loss, w)[0].numpy()}, *weight)
            if self.steps % self.accumulate == 0:
                w.data -= 0.5 * self.grads.reduce()["w"].item()
            return
        self.opt.zero_grad()
        if self.way == "plain" and not weight:
            loss.backward()
        else:
            self.opt.backward(loss, *weight)
        self.opt.step()

    def check(self, batches):
        w = 0.0
        for k in range(0, len(batches), self.accumulate):
            w -= 0.5 * (w - np.concatenate(batches[k : k + self.accumulate]).mean())
        assert self.model[0].item() == pytest.approx(w)


def data(world, last, batches=4):
    """Return a loader with 2 rows a rank and then `last` in all, and its global batches."""
    size = 2 * world.size
    x = np.arange((batches - 1) * size + last, dtype=float) ** 2
    loader = Loader(world, x, global_batch_size=size, shuffle=False)
    return loader, np.split(x, range(size, len(x), size))


def refused():
    return pytest.raises(ArgumentError, match="rows of this gradient are not known")


ways = pytest.mark.parametrize("way", ["plain", "backward", "numpy"])
readers = pytest.mark.parametrize("read", [one_ahead, in_threes, list, on_a_thread])


@ways
@readers
@pytest.mark.parametrize(("rows", "accumulate"), [(1, 1), (2, 2)])
def test_even_shares_may_be_read_ahead(world, way, read, rows, accumulate):
    fit = Fit(world, way, accumulate)
    loader, batches = data(world, rows * world.size)
    for _ in range(2):
        for x in read(loader):
            fit.step(x)
    fit.check(batches * 2)


@ways
@readers
def test_uneven_shares_that_are_read_ahead_need_a_weight(world, several, way, read):
    for last in 1, world.size + 1:
        fit = Fit(world, way)
        loader, batches = data(world, last)
        for x in read(loader):
            fit.step(x, len(x))
        fit.check(batches)
        with refused():
            for x in read(data(world, last)[0]):
                fit.step(x)


@ways
def test_a_short_batch_that_is_read_ahead_cannot_be_accumulated(world, several, way):
    fit = Fit(world, way, 3)
    with refused():
        for x in one_ahead(data(world, world.size)[0]):
            fit.step(x)


def test_a_dataloader_may_be_read_ahead_by_hand_too(world, several):
    fit = Fit(world, "plain")
    n = 4 * world.size + 1
    sampler = Sampler(n, world.rank, world.size, global_batch_size=2 * world.size)
    loader = DataLoader(np.arange(n, dtype=float), batch_sampler=sampler, collate_fn=np.array)
    with refused():
        for x in one_ahead(loader):
            fit.step(x)


@ways
def test_a_batch_that_is_passed_over_or_kept_raises_no_doubt(world, way):
    fit = Fit(world, way)
    loader, batches = data(world, 1)
    list(loader)
    for x in but_the_second(loader):
        fit.step(x)
        fit.step(x)
    fit.step([1.0])
    x = next(iter(data(world, world.size + 1, 1)[0]))
    fit.step(x)
    fit.step(x)
    twice = [batches[k] for k in (0, 0, 2, 2, 3, 3)]
    fit.check([*twice, [1.0], *data(world, world.size + 1, 1)[1] * 2])


@ways
@pytest.mark.parametrize("steps", [3, 4])
@pytest.mark.parametrize("is_even", [True, False])
def test_other_data_after_a_break(world, several, way, steps, is_even):
    fit = Fit(world, way)
    loader, batches = data(world, world.size if is_even else 1)
    for k, x in enumerate(loader):
        if k < steps:
            fit.step(x)
        if k == 3:
            break
    with contextlib.nullcontext() if is_even else refused():
        fit.step([float(world.rank)])
        fit.check([*batches[:steps], np.arange(world.size)])
    for _ in loader:  # leaves no pass open for other tests
        pass


@ways
@pytest.mark.parametrize("is_even", [True, False])
def test_a_cycle_of_kept_batches(world, several, way, is_even):
    fit = Fit(world, way)
    loader, batches = data(world, world.size if is_even else 1)
    with contextlib.nullcontext() if is_even else refused():
        for x in itertools.islice(itertools.cycle(loader), 2 * len(batches)):
            fit.step(x)
        fit.check(batches * 2)


@ways
def test_a_new_optimizer_owes_nothing_to_a_loop_that_was_left(world, way):
    first = Fit(world, way)
    loader, _ = data(world, 1)
    for k, x in enumerate(loader):
        first.step(x)
        if k == 3:
            break
    second = Fit(world, way)
    second.step([float(world.rank)])
    second.check([np.arange(world.size)])


@ways
def test_zipped_passes_of_one_batch_that_divide_differently(world, several, way):
    fit = Fit(world, way)
    even, _ = data(world, world.size, 1)
    uneven, _ = data(world, world.size + 1, 1)
    with pytest.raises(ArgumentError, match="Two loaders feed this step"):
        for _ in range(2):
            for x, _ in zip(even, uneven, strict=False):
                fit.step(x)
