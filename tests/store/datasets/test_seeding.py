"""Samples that draw from any generator are the same however they are loaded."""

import functools
import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch

from hpcload import ArgumentError, Gradients, Loader, Store
from hpcload.store.datasets.own_generators import own_generators

pytestmark = pytest.mark.mpi
RNG = np.random.default_rng(0)


class Randomizable:
    R = np.random.RandomState(0)


class Crop(Randomizable):
    def __call__(self):
        return self.R.normal()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


class Noisy:
    def __init__(self, *draws, only=None, n=24):
        self.steps = {"all": [draws]}
        self.only = only
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, k):
        draws = self.steps["all"][0]
        return {"y": [float(draw() if self.only in (None, k) else k) for draw in draws]}


DRAWS = {
    "python": lambda: random.random,
    "numpy": lambda: np.random.normal,
    "torch": lambda: functools.partial(torch.rand, ()),
    "own python": lambda: random.Random(0).random,
    "own numpy": lambda: np.random.Generator(np.random.Philox(0)).random,
    "own torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator()),
    "class": Crop,
    "lazy": Lazy,
    "module": lambda: lambda: RNG.random(),
}


def seed(number=0):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)
    RNG.bit_generator.state = np.random.PCG64(number).state


def program():
    return [random.random(), np.random.normal(), torch.rand(()).item(), RNG.random()]


def two_epochs(loader):
    return (batch for _ in loader.epochs(2) for batch in loader)


def test_every_generator_is_seeded_for_each_sample_on_any_ranks(world, alone, joined):
    def make(where, **options):
        seed(where.rank + len(options))
        data = Noisy(*[draw() for draw in DRAWS.values()], n=9)
        return Loader(where, data, global_batch_size=4, **options)

    expected = [batch["y"].tolist() for batch in two_epochs(make(alone, workers=0))]
    assert len(np.unique(np.concatenate(expected))) == 2 * 9 * len(DRAWS)
    loader = make(world)
    seen = joined(itertools.islice(two_epochs(loader), 2))
    with make(world, processes=1) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert seen + joined(two_epochs(resumed)) == expected
    assert joined(make(world, seed=1)) != expected[:3]


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("only", [None, 21])
@pytest.mark.parametrize("loop_draws", [False, True])
def test_by_default_neither_samples_nor_the_loop_feel_the_other(alone, kind, only, loop_draws):
    def run(draw, **options):
        seed()
        np.random.normal()  # which leaves a second number waiting
        loader = Loader(alone, Noisy(draw, only=only), batch_size=3, shuffle=False, **options)
        samples = []
        own = []
        for batch in two_epochs(loader):
            samples += batch["y"].tolist()
            time.sleep(0.001)
            own += program() if loop_draws else []
        return samples, own + program()

    samples, own = run(DRAWS[kind]())
    assert samples == run(DRAWS[kind](), workers=0)[0] and samples[21] != samples[45]
    assert own == run(lambda: 0, workers=0)[1]


@pytest.mark.parametrize("options", [{"workers": 2}, {"timeout": 60}])
@pytest.mark.parametrize("only", [None, 21])
@pytest.mark.parametrize(("kind", "name"), [("numpy", "NumPy's global"), ("class", r"data.*\.R")])
def test_threads_that_would_race_are_refused(alone, options, only, kind, name):
    loader = Loader(alone, Noisy(DRAWS[kind](), only=only), batch_size=3, shuffle=False, **options)
    with pytest.raises(ArgumentError, match=f"draws from {name}.*processes=n"):
        for _ in loader:
            torch.rand(())


def test_a_data_set_that_draws_nothing_is_loaded_beside_the_step(world):
    class Plain(Noisy):
        def __getitem__(self, k):
            assert threading.current_thread() is not threading.main_thread()
            made[k // world.size].set()
            return k

    made = [threading.Event() for _ in range(9)]
    data = Plain(Crop(), n=9 * world.size)
    loader = Loader(world, data, batch_size=1, shuffle=False, prefetch=1)
    grads = Gradients(world, {"w": np.zeros(1)})
    for step, _ in enumerate(loader.steps(8)):
        assert step == 0 or made[step + 1].wait(30)
        grads.add({"w": np.ones(1)}, weight=1)
        grads.reduce()


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_a_loop_that_draws_is_not_taken_for_the_data_set(alone, options):
    seed()
    expected = [program() for _ in range(20)]
    seed()
    loader = Loader(alone, Noisy(lambda: 0), batch_size=1, **options)
    assert [program() for step, _ in enumerate(loader) if step >= 4] == expected
    assert loader.stats().workers


@pytest.mark.parametrize("loop_draws", [False, True])
def test_the_ranks_own_numbers_hide_no_draw(world, loop_draws):
    def run(**options):
        seed()
        data = Noisy(np.random.normal, only=21)
        loader = Loader(world, data, batch_size=1, shuffle=False, **options)
        seen = []
        grads = Gradients(world, {"w": np.zeros(1)})
        for batch in loader.steps(len(loader)):
            seen += [batch["y"].tolist(), loop_draws and program()]
            time.sleep(0.001)
            grads.add({"w": np.ones(1)}, weight=1)
            grads.reduce()
        return seen + program()

    assert run() == run(workers=0)


def test_transforms_and_collate_are_seeded(world, alone, numbers):
    def shift(row, rng):
        row += random.randrange(99)  # a store's row is the transform's to change
        return row

    def collate(samples):
        return [(int(each["y"]), float(each["x"].sum()), RNG.random()) for each in samples]

    def pieces(where, store):
        options = {"micro_batch_size": 2, "transform": {"x": shift}, "collate": collate}
        loader = Loader(where, store, global_batch_size=6, **options)
        mine = [row for batch in loader for piece in loader.micro_batches(batch) for row in piece]
        return sorted(itertools.chain(*where.comm.allgather(mine)))

    store = numbers(13)
    expected = pieces(alone, Store.from_arrays(alone, store[:]))
    assert pieces(world, store) == expected and len({row[2] for row in expected}) == 13


@pytest.mark.parametrize("only", [None, 22])
def test_a_store_of_a_data_set_is_the_same_on_any_ranks(world, alone, only):
    def twice(where, number):
        seed(number)
        data = Noisy(np.random.normal, RNG.random, only=only)
        return [Store.from_dataset(where, data).column("y").tolist() for _ in range(2)]

    first, second = twice(world, 0)
    assert [first, second] == twice(alone, 0)
    assert first != second and first != twice(world, 1)[0] and len(np.unique(first, axis=0)) == 24


def test_a_long_list_is_searched_whole_only_if_it_holds_generators():
    class Counted(list):
        def __getitem__(self, k):
            raise AssertionError

    parts = [Lazy() for _ in range(1000)]
    assert not own_generators({"data": Counted(parts), "rows": [(1, "a")] * 10**6})
    for each in parts:
        each()
    assert len(own_generators({"data": Counted(parts)})) == 1000
