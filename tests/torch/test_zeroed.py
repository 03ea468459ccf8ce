"""Gradients that are zeroed in place count as they do in one process."""

import itertools

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW

from hpcload import Run
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same

pytestmark = pytest.mark.mpi
USED = "ab", "a", "a", "ac", "b", "a"  # at each step


def build(kind):
    model = nn.ParameterDict({name: torch.ones(3000) for name in "abcd"})
    return model, kind(model.parameters(), 0.1, weight_decay=0.5)


def loss(model, step):
    return sum(model[name].square().mean() for name in USED[step])


@pytest.mark.parametrize(
    ("kind", "first", "options"),
    [
        (SGD, True, {}),
        (AdamW, False, {"accumulate": 2}),
        (AdamW, True, {"shard": True}),
        (SGD, False, {"shard": True, "reproducible": True}),
        (AdamW, True, {"algorithm": "torch"}),
    ],
)
def test_an_unused_parameter_steps_on_zeros_also_after_a_resume(
    world, folder, kind, first, options
):
    reference, plain = build(kind)
    for step in range(len(USED)):
        plain.zero_grad(set_to_none=False)
        loss(reference, step).backward()
        plain.step()
    for end in 2, len(USED):
        model, inner = build(kind)
        opt = DistributedOptimizer(world, model, inner, **options)
        with Run(world, folder, state={"model": model, "opt": opt}, progress=False) as run:
            for step in range(run.global_step, end):
                for _ in range(options.get("accumulate", 1)):
                    if first:
                        opt.zero_grad(set_to_none=False)
                    if world.rank == step % world.size:
                        opt.backward(loss(model, step))
                    opt.step()
                    if not first:
                        opt.zero_grad(set_to_none=False)
                run.step()
        opt.close()
    assert_same(world, model, reference)


@pytest.mark.parametrize(
    ("way", "shard"),
    [*itertools.product(["freeze", "once"], [False, True]), ("clear", False), ("cancel", False)],
)
def test_a_gradient_that_is_set_to_none_is_no_longer_stepped_on(world, way, shard):
    (model, inner), (reference, plain) = build(AdamW), build(AdamW)
    ours = DistributedOptimizer(world, model, inner, shard=shard)
    for each, opt in (model, ours), (reference, plain):
        for step in range(3):
            if step == 1 and way in ("freeze", "clear"):
                each["b"].requires_grad_(way == "clear").grad = None
            each.zero_grad() if step and way == "once" else opt.zero_grad(set_to_none=False)
            if opt is plain or world.rank == step % world.size:
                loss(each, 0 if way == "cancel" else step).backward()
                if step and way == "cancel":
                    each["b"].grad = None
            opt.step()
    ours.close()
    assert_same(world, model, reference)


@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("plain_backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"shard": True}, {"accumulate": 2}])
def test_zeroing_through_the_model_also_after_a_resume(
    world, folder, to_none, plain_backward, options
):
    reference, plain = build(AdamW)
    for step in range(len(USED)):
        reference.zero_grad(to_none)
        loss(reference, step).backward()
        plain.step()
    for end in 2, len(USED):
        model, inner = build(AdamW)
        opt = DistributedOptimizer(world, model, inner, **options)
        backward = torch.Tensor.backward if plain_backward else opt.backward
        with Run(world, folder, state={"model": model, "opt": opt}, progress=False) as run:
            for step in range(run.global_step, end):
                for _ in range(options.get("accumulate", 1)):
                    model.zero_grad(to_none)
                    if world.rank == step % world.size:
                        backward(loss(model, step))
                    opt.step()
                run.step()
        opt.close()
    assert_same(world, model, reference)
