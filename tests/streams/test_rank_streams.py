"""With one seed on all ranks, each has its own numbers within a step and the same ones outside."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import hpcload
from hpcload import Loader, Run, Sampler
from hpcload.streams.rank_streams import STREAMS

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("several")]


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def draw(count=1):
    """Take `count` numbers of each generator, and return a list of the first of each."""
    taken = [
        (random.gauss(), np.random.randn(), torch.rand(1, dtype=float).item()) for _ in range(count)
    ]
    return taken[:1]


class Draws:
    """Collects a rank's numbers, within steps and outside them."""

    def __init__(self, world):
        self.world = world
        self.own = []
        self.common = []

    def within(self):
        self.own += draw(1 + 2 * self.world.rank)

    def outside(self):
        self.common += draw()

    def check(self):
        self.outside()
        commons = self.world.comm.allgather(self.common)
        assert all(each == commons[0] for each in commons)
        numbers = np.ravel(sum(self.world.comm.allgather(self.own), self.common))
        assert len(set(numbers)) == len(numbers)


@pytest.fixture
def draws(world):
    STREAMS.__init__()  # forgets the optimizers of other tests
    seed_all()
    return Draws(world)


def optimizer(world, **options):
    model = torch.nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    opt = hpcload.torch.DistributedOptimizer(world, model, inner, **options)
    return model, opt


def loader_of(world, n=9, **options):
    return Loader(world, np.ones((n, 1), "f4"), global_batch_size=4, device="cpu", **options)


def train(model, opt, x, during):
    opt.zero_grad()
    during()
    opt.backward(model(x).mean(), len(x))
    opt.step()


def plain(count):
    """Return what a process without hpcload draws after the same seed and model."""
    seed_all()
    torch.nn.Linear(1, 1)
    return [draw()[0] for _ in range(count)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_common_streams_stand_still_within_steps(world, draws, accumulate):
    model, opt = optimizer(world, accumulate=accumulate)
    loader = loader_of(world)
    for _ in range(2):
        for x in loader:
            train(model, opt, x, draws.within if len(x) else lambda: None)
            draws.outside()
    draws.check()
    assert draws.common == plain(7)


def test_one_rank_draws_what_plain_pytorch_does(alone, draws):
    model, opt = optimizer(alone)
    for x in loader_of(alone):
        train(model, opt, x, draws.outside)
    assert draws.common == plain(3)


def test_numpy_programs_and_loaders_made_for_each_epoch(world, draws):
    grads = hpcload.Gradients(world, {"w": np.zeros(1)})
    for _ in range(3):
        for k, x in enumerate(loader_of(world)):
            draws.within()
            grads.add({"w": np.ones(1)}, len(x))
            if k:
                grads.reduce()
    draws.check()


def test_numbers_depend_on_the_seed_alone(world, draws):
    def first_numbers(seed):
        seed_all(seed)
        model, opt = optimizer(world)
        for x in loader_of(world):
            train(model, opt, x, draws.within)
        return np.array(draws.own[-3:])

    first = first_numbers(0)
    assert (first_numbers(0) == first).all()
    assert (first_numbers(1) != first).all()
    draws.own.clear()
    first_numbers(world.rank)
    numbers = np.ravel(world.comm.allgather(draws.own))
    assert len(set(numbers)) == len(numbers)


def test_a_look_before_the_model_is_no_step(world, draws):
    for _ in range(2):
        dropped = optimizer(world)[1]
        dropped.cycle = dropped
        del dropped
        kept = iter(loader_of(world))
        next(kept)
        draws.outside()
    draws.check()


def test_a_seed_given_after_a_look_holds(world, draws):
    def numbers(looks):
        seed_all(7 + looks)
        model, opt = optimizer(world)
        loader = loader_of(world)
        if looks:
            next(iter(loader))
            draws.within()
        seed_all(1)
        for x in loader:
            train(model, opt, x, draws.within)
        return draws.own[-3:] + draw()

    assert numbers(True) == numbers(False)


@pytest.mark.parametrize("context", [torch.no_grad, contextlib.nullcontext])
def test_evaluations_and_breaks_leave_the_ranks_alike(world, draws, context):
    model, opt = optimizer(world)
    loader = loader_of(world)
    validation = loader_of(world, 5)
    firsts = []
    for _ in range(3):
        for k, x in enumerate(loader):
            train(model, opt, x, draws.within)
            if k:
                break
        draws.outside()
        with context():
            for _ in range(2):
                numbers = [draw(1 + world.rank) for _ in validation]
                firsts += numbers[0]
            next(iter(validation))
        draws.outside()
    draws.check()
    assert len(set(firsts)) == 6


def test_a_look_within_a_step_changes_no_number(world, draws):
    def numbers(look):
        seed_all()
        model, opt = optimizer(world)
        loader = loader_of(world)
        validation = loader_of(world, 5)
        for x in loader.steps(3):
            draws.within()
            with torch.no_grad():
                look(validation)
            train(model, opt, x, draws.within)
        return draws.own[-6:] + draw()

    assert numbers(list) == numbers(lambda each: next(iter(each))) == numbers(len)


def test_two_optimizers_and_several_steps_on_a_batch(world, draws):
    for make in lambda: [optimizer(world), optimizer(world)], lambda: [optimizer(world)] * 3:
        pairs = make()
        for x in loader_of(world):
            for model, opt in pairs:
                train(model, opt, x, draws.within)
            draws.outside()
    draws.check()


def test_a_step_that_nothing_foretold_leaves_the_ranks_alike(world, draws):
    model, opt = optimizer(world)
    for k, x in enumerate(loader_of(world, 13)):
        for _ in range(2):
            if not k:
                draw(1 + world.rank)
            elif len(x):
                draws.within()
            opt.backward(model(x).mean(), len(x))
            opt.step()
            opt.zero_grad()
        draws.outside()
    draws.check()


def test_closures_have_own_numbers_and_optimizers_common_ones(world, draws):
    model, opt = optimizer(world)
    opt.register_step_post_hook(lambda *_: draws.outside())
    for x in loader_of(world):
        opt.step(lambda x=x: (draws.within(), opt.backward(model(x).mean(), len(x))))
    draws.check()


def test_a_step_may_seed_and_fork(world, draws):
    model, opt = optimizer(world)
    for x in loader_of(world, 8):
        with torch.random.fork_rng():
            forked = torch.rand(1)
        assert torch.rand(1) == forked
        ones = torch.ones(64, requires_grad=True)
        dropped = checkpoint(torch.nn.Dropout(), ones, use_reentrant=False)
        dropped.sum().backward()
        assert torch.equal(ones.grad, dropped)
        train(model, opt, x, lambda: seed_all(world.rank))
        draws.outside()
    assert draws.common == plain(2)


class Noise:
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.rand(1, dtype=float).item()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_and_its_workers_draw_their_own(world, draws, workers):
    model, opt = optimizer(world)
    sampler = Sampler(9, world.rank, world.size, global_batch_size=4)
    loader = DataLoader(Noise(), batch_sampler=sampler, num_workers=workers, collate_fn=list)
    samples = []
    for _ in range(2):
        for batch in loader:
            samples += batch
            train(model, opt, torch.ones(len(batch), 1), draws.within)
            draws.outside()
    draws.check()
    assert len(set(np.concatenate(world.comm.allgather(samples)))) == 18


class Stop(Exception):
    pass


def job(world, directory, stop=None, within=False):
    """Return the numbers of each step of a GAN, and those after it."""
    seed_all()
    pairs = [optimizer(world), optimizer(world)]
    loader = loader_of(world)
    state = {"loader": loader, "pairs": pairs}
    numbers = {}
    with (
        contextlib.suppress(Stop),
        Run(world, directory, state=state, save_every=1, progress=False) as run,
    ):
        for x in loader.steps(6):
            found = draw()
            if run.global_step == stop:
                if within:
                    run.save()
                raise Stop
            if within:
                run.save(wait=False)
            for model, opt in pairs:
                train(model, opt, x, lambda found=found: found.extend(draw(1 + world.rank)))
            run.step()
            numbers[run.global_step] = found, draw()
    return numbers


@pytest.mark.parametrize(("stop", "within"), [(1, False), (3, True)])
def test_a_resume_is_exact(world, draws, folder, stop, within):
    unbroken = job(world, folder / "unbroken")
    first = job(world, folder / "broken", stop, within)
    second = job(world, folder / "broken")
    assert first | second == unbroken
    assert 1 not in second


def test_a_resume_on_more_ranks_gives_each_its_own(world, alone, draws, folder):
    if world.rank == 0:
        job(alone, folder, stop=2)
    world.barrier()
    numbers = job(world, folder)
    assert min(numbers) == 3
    for own, common in numbers.values():
        draws.own += own
        draws.common += common
    draws.check()


def test_a_loop_whose_steps_are_not_heard_is_left_alone(world, draws):
    torch.nn.Linear(1, 1)
    for _ in loader_of(world).steps(3):
        draws.outside()
    assert draws.common == plain(3)


def test_training_after_a_broken_evaluation_finds_the_ranks_alike(world, draws):
    model, opt = optimizer(world)
    loader = loader_of(world)
    validation = loader_of(world, 16)
    for _ in range(2):
        for x in loader:
            train(model, opt, x, draws.within)
            draws.outside()
        with torch.no_grad():
            for _ in zip(range(2), validation, strict=False):
                draw(1 + world.rank)
    list(validation)
    draws.check()
