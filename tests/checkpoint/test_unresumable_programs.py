"""A program that would not resume is stopped in its first job, and a right one never is."""

import collections
import copy

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD

from hpcload import CheckpointError, Gradients, Run, load_checkpoint
from hpcload.torch import DistributedOptimizer, compat

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::RuntimeWarning")]


def loop(world, folder, state, body, steps=10, **options):
    with Run(world, folder, state=state, progress=False, **options) as run:
        while run.global_step < steps:
            body(run.global_step)
            run.step()


class Holder:
    """Saves the objects that it is given."""

    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return {name: each.state_dict() for name, each in self.held.items()}

    def load_state_dict(self, state):
        for name, each in self.held.items():
            each.load_state_dict(state[name])


def descend(model, opt):
    opt.zero_grad()
    model(torch.ones(1, 2)).sum().backward()
    opt.step()


def linear():
    torch.manual_seed(0)
    return nn.Linear(2, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.update(ema=copy.deepcopy(s["model"])), "'ema' .* added during the Run"),
        (lambda s: s["a"].update(rng=np.random.default_rng()), "'a/rng' .* added during"),
        (lambda s: s.update(model=nn.Linear(3, 1)), r"'weight' was float32 of shape \(1, 2\)"),
        (lambda s: s.update(model=nn.Conv1d(2, 1, 1)), "class was Linear, and is Conv1d"),
        (lambda s: s.update(model=None), "class was Linear, and is NoneType"),
        (lambda s: s["model"].add_module("head", nn.Linear(1, 1)), "'head.weight' was absent"),
        (lambda s: s["a"].update(odd=object()), "'state/a/odd' is a object"),
        (lambda s: s["a"].update(d=collections.defaultdict(lambda: 1)), "'a/d' .* factory"),
        (lambda s: s["a"].update(r=collections.namedtuple("R", "x")(1)), "could not find"),
        (lambda s: s.update({3: 1}), "not named by a string"),
    ],
)
def test_what_a_rerun_could_not_restore_is_refused_on_all_ranks(world, folder, change, cause):
    state = {"model": linear(), "a": {}}
    with pytest.raises(CheckpointError, match=cause):
        loop(world, folder, state, lambda _: world.rank == 0 and change(state), steps=1)


def test_a_model_may_be_replaced_by_its_like(world, folder):
    state = {"model": linear(), "lazy": nn.LazyLinear(1)}
    state["lazy"](torch.ones(1, 2))
    loop(world, folder, state, lambda _: state.update(model=nn.Linear(2, 1, bias=True)), steps=1)
    assert world.rank or load_checkpoint(folder)["model"]["bias"] == state["model"].bias


@pytest.mark.parametrize(
    ("wrapped", "kept", "cause", "step"),
    [
        (True, "model", "is not in its state", 0),
        (True, "opt", "trains a parameter", 0),
        (False, "model", "is not in its state", 1),
        (False, "opt", "trains a parameter", 1),
    ],
)
def test_half_of_what_trains_is_not_enough(world, folder, wrapped, kept, cause, step):
    model = linear()
    opt = SGD(model.parameters(), 0.1, momentum=0.5)
    if wrapped:
        opt = DistributedOptimizer(world, model, opt)
    steps = []

    def body(step):
        descend(model, opt)
        steps.append(step)

    with pytest.raises(CheckpointError, match=cause):
        loop(world, folder, {kept: {"model": model, "opt": opt}[kept]}, body)
    assert steps[-1] == step


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_an_optimizer_counts_wherever_it_is_saved(world, folder, inner, nested):
    def go(name, steps):
        model = nn.Sequential(linear(), nn.Linear(1, 1))
        opt = DistributedOptimizer(world, model, SGD(model.parameters(), 0.1, momentum=0.5))
        state = {"model": model, "opt": opt.optimizer if inner else opt}

        def body(step):
            if step == 1:
                model[0].requires_grad_(False)
            descend(model, opt)

        loop(world, folder / name, {"all": Holder(**state)} if nested else state, body, steps)
        return model.state_dict()

    go("cut", 2)
    torch.testing.assert_close(go("cut", 4), go("whole", 4), rtol=0, atol=0)


def test_optimizers_with_nothing_to_lose_are_not_refused(world, folder):
    model = linear()
    stateless = SGD(model.parameters(), 0.1)

    def body(_):
        descend(model, stateless)
        descend(model, SGD(model.parameters(), 0.1, momentum=0.5))  # as for a local round
        probe = linear()
        descend(probe, DistributedOptimizer(world, probe, torch.optim.Adam(probe.parameters())))
        assert not compat.begin_step(stateless)  # so the fused step stays on its fast path

    loop(world, folder, {"model": model}, body, steps=3, save_every=1)
    assert load_checkpoint(folder)["model"]["bias"] == model.bias


def test_a_group_of_parameters_that_came_late_is_refused(world, folder):
    model = linear()
    state = {"model": model, "opt": SGD(model.parameters())}

    def body(_):
        state["scale"] = nn.Parameter(torch.ones(1))
        state["opt"].add_param_group({"params": [state["scale"]]})

    with pytest.raises(CheckpointError, match="'opt' has been given a parameter"):
        loop(world, folder, state, body, steps=1)


@pytest.mark.parametrize("trains_in_eval", [False, True])
def test_modes_are_those_of_the_last_step_and_not_of_an_evaluation(world, folder, trains_in_eval):
    for resumed in False, True:
        model = nn.Sequential(linear(), nn.Dropout())
        opt = SGD(model.parameters())
        with Run(world, folder, state={"model": model, "opt": opt}, progress=False) as run:
            if not resumed:
                (model if trains_in_eval else model[1]).eval()
                descend(model, opt)
                run.step()
                model.eval()
    assert [each.training for each in model.modules()] == [not trains_in_eval] * 2 + [False]


@pytest.mark.parametrize("library", [np, jnp], ids=["numpy", "jax"])
@pytest.mark.parametrize("momentum", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_weights_that_are_rebound_outside_the_state(world, folder, library, momentum, resumed):
    if resumed:
        loop(world, folder, {k: {"w": library.zeros(2)} for k in ("params", "m")}, id, steps=1)
    state = {"params": {"w": library.zeros(2)}, "m": {"w": library.zeros(2)}}
    local = dict(state["params"])
    grads = Gradients(world, local)

    def body(_):
        grads.add({"w": library.ones(2)})
        local["w"] = local["w"] - grads.reduce()["w"]
        if momentum:
            state["m"] = {"w": state["m"]["w"] + 1}

    with pytest.raises(CheckpointError, match=r"state\['params'\] has kept the same arrays"):
        loop(world, folder, state, body)
    assert local["w"][0] == (-8 if momentum else -3)


def test_weights_that_are_trained_in_place_outside_the_state(world, folder):
    params = {"w": np.ones(2)}
    grads = Gradients(world, params)

    def body(_):
        grads.add({"w": np.full(2, 3.0)})
        params["w"] -= grads.reduce()["w"]

    with pytest.raises(CheckpointError, match="'w' of a Gradients is trained within the Run"):
        loop(world, folder, {"m": {"w": np.zeros(2)}}, body)


def test_rates_of_zero_frozen_arrays_and_statistics_are_not_refused(world, folder):
    for steps in 9, 20:
        flat = np.ones(4)
        params = {"w": flat[:2], "frozen": flat[2:]}
        grads = Gradients(world, params)
        buffer = {"s": np.zeros(2)}
        statistics = Gradients(world, buffer)

        def body(step, params=params, grads=grads, buffer=buffer, statistics=statistics):
            grads.add({"w": np.ones(2), "frozen": np.ones(2)})
            params["w"] -= (step in (2, 3)) * grads.reduce()["w"]
            buffer["s"] += 1
            statistics.add(buffer)
            statistics.reduce()

        state = {"flat": flat, "reference": {"w": np.ones(2)}}
        loop(world, folder, state, body, steps, save_every=1)
    assert flat.tolist() == [-1, -1, 1, 1]


def test_many_means_within_one_step_are_not_taken_for_updates(world, folder):
    state = {"params": {"w": jnp.ones(2)}}
    grads = Gradients(world, state["params"])

    def body(step):
        for _ in range(9 * (step == 2)):
            grads.add(state["params"])
            grads.reduce()

    loop(world, folder, state, body, save_every=1)
    assert load_checkpoint(folder)["params"]["w"].tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["plain", "wrapped", "inner"])
def test_a_scheduler_must_be_in_the_state(world, folder, kind):
    model = linear()
    opt = inner = SGD(model.parameters(), 0.1)
    if kind != "plain":
        opt = DistributedOptimizer(world, model, inner)
    schedule = torch.optim.lr_scheduler.StepLR(inner if kind == "inner" else opt, 2)

    def body(_):
        descend(model, opt)
        schedule.step()

    state = {"model": model, "opt": opt}
    with pytest.raises(CheckpointError, match="scheduler that is not in the Run's state"):
        loop(world, folder / "without", state, body)
    loop(world, folder / "with", {**state, "held": Holder(schedule=schedule)}, body)
    assert schedule.last_epoch == 11


@pytest.mark.parametrize("kind", ["own", "common", "still zero"])
def test_a_sum_that_one_rank_has_saved_is_not_counted_on_each(world, alone, several, folder, kind):
    def job(world, steps):
        state = {"sums": {"seen": 0}}

        def body(step):
            if step >= 2 or kind != "still zero":
                state["sums"]["seen"] += 1 if kind == "common" else 1 + world.rank

        loop(world, folder, state, body, steps)
        return state["sums"]["seen"]

    if world.rank == 0:
        job(alone, 2)
    world.barrier()
    if kind != "own":
        assert job(world, 4) == (4 if kind == "common" else 2 + 2 * world.rank)
        return
    with pytest.raises(CheckpointError, match=r"'sums/seen' differs .* Resume on 1"):
        job(world, 4)
    assert world.rank or job(alone, 4) == 4
