import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW
from torch.optim.lr_scheduler import ConstantLR, OneCycleLR

from hpcload import Run, check_replicas
from hpcload.torch import DistributedOptimizer, fused
from tests.torch.helpers import assert_same, uneven

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::UserWarning")]
FIRST, LAST = torch.contiguous_format, torch.channels_last


@pytest.fixture
def stepped(monkeypatch):
    """How many tensors our kernel has stepped, call by call."""
    counts, kernel = [], fused.adam

    def counting(tensors, *rest):
        counts.append(len(tensors))
        kernel(tensors, *rest)

    monkeypatch.setattr(fused, "adam", counting)
    return counts


class Both:
    """A model on all ranks, and the same in one process with PyTorch's own step."""

    def __init__(self, world, models, x, make, max_norm=0.1, **options):
        self.world, (self.ours, self.reference), self.x, self.max_norm = world, models, x, max_norm
        self.plain = make(self.reference)
        self.opt = DistributedOptimizer(
            world, self.ours, make(self.ours), max_norm=max_norm, **options
        )

    def run(self, steps=3, part=lambda model: model):
        for _ in range(steps):
            x = self.x[uneven(self.world, torch.arange(len(self.x)))]
            self.opt.zero_grad()
            self.opt.backward(part(self.ours)(x).square().mean(), len(x))
            self.opt.step()
            self.plain.zero_grad()
            part(self.reference)(self.x).square().mean().backward()
            nn.utils.clip_grad_norm_(self.reference.parameters(), self.max_norm or torch.inf)
            self.plain.step()
        assert_same(self.world, self.ours, self.reference)
        for get in lambda o: o.state_dict(), lambda o: [p.grad for p in params(o)]:
            torch.testing.assert_close(get(self.opt), get(self.plain), atol=1e-5, rtol=0)
        assert check_replicas(self.world, self.opt) == []


def params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def adamw(model, **options):
    return AdamW(model.parameters(), 0.01, fused=True, **options)


@pytest.mark.parametrize("max_norm", [None, 0.1])
@pytest.mark.parametrize("kind", [Adam, AdamW])
def test_it_steps_as_pytorch_does(world, pair, data, stepped, kind, max_norm):
    def make(model):
        other = {"lr": torch.tensor(0.02), "betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0}
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), **other}]
        return kind(groups, 0.01, weight_decay=0.3, fused=True)

    Both(world, pair(), data[0], make, max_norm).run(5)
    assert stepped == [2] * 8  # PyTorch makes the state, in the first step


@pytest.mark.parametrize("inner", [False, True])
def test_a_scheduler_on_either_optimizer(world, pair, data, stepped, inner):
    both = Both(world, pair(), data[0], adamw)
    twins = both.opt.optimizer if inner else both.opt, both.plain
    schedules = [OneCycleLR(each, 0.05, total_steps=9) for each in twins]
    for _ in range(3):
        both.run(1)
        for schedule in schedules:
            schedule.step()
    assert stepped == [4, 4]


@pytest.mark.parametrize("option", ["amsgrad", "maximize"])
def test_variants_are_left_to_pytorch_and_still_clipped(world, pair, data, stepped, option):
    Both(world, pair(), data[0], lambda model: adamw(model, **{option: True})).run()
    assert stepped == []


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_replaced_on_one_rank_is_called_and_changes_no_bit(
    world, pair, data, stepped, scheduled
):
    both, calls = Both(world, pair(), data[0], adamw), []
    inner = both.opt.optimizer
    for each in (inner, both.plain) if scheduled else ():
        ConstantLR(each, factor=1)
    if world.rank == 0:
        step = inner.step
        inner.step = functools.wraps(step)(lambda: calls.append(step()))
    both.run()
    assert (len(calls), stepped) == (3 if world.rank == 0 else 0, [])


def test_a_parameter_listed_twice_is_clipped_once(world, pair, data):
    def make(model):
        with pytest.warns(UserWarning, match="duplicate parameters"):
            return AdamW([*model.parameters(), model[0].weight], 0.01, fused=True)

    Both(world, pair(), data[0], make).run()


def test_a_hook_on_one_rank_sees_the_clipped_gradient_and_changes_no_bit(world, pair, data):
    both, norms = Both(world, pair(), data[0], adamw), []
    if world.rank == 0:
        both.opt.register_step_pre_hook(
            lambda opt, *_: norms.append(torch.cat([p.grad.ravel() for p in params(opt)]).norm())
        )
    both.run()
    assert norms == [pytest.approx(0.1)] * (3 if world.rank == 0 else 0)


def test_ranks_with_unlike_thread_counts_stay_equal(world, pair, data, stepped):
    torch.set_num_threads(2 if world.rank == 0 else 1)
    try:
        both = Both(world, pair(), data[0], adamw)
    finally:
        torch.set_num_threads(1)
    both.run()
    assert stepped == []


def test_unused_and_added_parameters_count_their_own_steps(world, pair, data, stepped):
    both = Both(world, pair(), data[0], lambda model: adamw(model[0]))
    both.run(2, lambda model: model[0])
    both.opt.add_param_group({"params": both.ours[2].parameters()})
    both.plain.add_param_group({"params": both.reference[2].parameters()})
    both.run(1, lambda model: model[0])
    both.run(2)
    assert stepped == [2, 2, 0, 2, 2]


@pytest.mark.parametrize("formats", [(LAST, LAST), (LAST, FIRST), (FIRST, LAST)], ids=str)
@pytest.mark.parametrize("wrapped", [True, False])
def test_memory_formats_across_a_resume(world, pair, folder, stepped, wrapped, formats):
    def start(form):
        models = pair(lambda: nn.Conv2d(3, 5, 3).to(memory_format=form))
        both = Both(world, models, x, adamw)
        state = {"model": both.ours, "opt": both.opt if wrapped else both.opt.optimizer}
        return both, Run(world, folder, state=state, progress=False)

    x = torch.randn(7, 3, 4, 4, generator=torch.manual_seed(1))
    first, run = start(formats[0])
    with run:
        first.run(2)
    second, run = start(formats[1])
    second.reference, second.plain = first.reference, first.plain
    with run:
        second.run(2)
    assert stepped == [2, 2, 2]


@pytest.mark.parametrize("when", ["before wrapping", "after wrapping", "converted"])
def test_a_contiguous_state_meets_a_channels_last_model(world, pair, when):
    def make(model):
        optimizer = adamw(model)
        if when == "before wrapping":
            optimizer.load_state_dict(saved)
        return optimizer

    x = torch.randn(7, 3, 4, 4, generator=torch.manual_seed(1))
    both = Both(world, pair(lambda: nn.Conv2d(3, 5, 3)), x, adamw)
    both.run(2)
    saved = copy.deepcopy(both.opt.state_dict())
    both.ours.to(memory_format=LAST)
    if when != "converted":
        both.opt = DistributedOptimizer(world, both.ours, make(both.ours), max_norm=both.max_norm)
    if when == "after wrapping":
        both.opt.load_state_dict(saved)
    both.run(2)


def test_a_loaded_state_takes_the_place_of_the_old(world, pair, data, stepped):
    both = Both(world, pair(), data[0], adamw)
    both.run(1)
    saved = copy.deepcopy(both.opt.state_dict())
    both.run(1)
    for optimizer in both.opt, both.plain:
        optimizer.load_state_dict(copy.deepcopy(saved))
    both.run(2)
    assert stepped == [4, 4, 4]


def test_a_clip_factor_below_the_range_of_float32(world):
    model = nn.Linear(4, 1, bias=False)
    opt = DistributedOptimizer(world, model, adamw(model), max_norm=1e-9)
    for _ in range(2):
        opt.zero_grad()
        opt.backward(model(torch.full((4,), 1e37)).sum())
        opt.step()
        assert model.weight.grad.tolist() == [[pytest.approx(5e-10, abs=0, rel=1e-6)] * 4]


def test_reproducible_mode(world, pair, data, stepped):
    Both(world, pair(), data[0], adamw, reproducible=True).run()
    assert stepped == [4, 4]


def test_an_unknown_pytorch_takes_its_own_step(world, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git")
    monkeypatch.setattr("hpcload.torch.fused.adam", None)
    ours, theirs = (torch.nn.Linear(2, 1) for _ in range(2))
    opt = DistributedOptimizer(world, ours, torch.optim.AdamW(ours.parameters(), fused=True))
    theirs.load_state_dict(ours.state_dict())
    for model, each in (ours, opt), (theirs, torch.optim.AdamW(theirs.parameters(), fused=True)):
        for _ in range(3):
            each.zero_grad()
            model(torch.ones(2)).backward()
            each.step()
    assert torch.equal(ours.weight, theirs.weight)
