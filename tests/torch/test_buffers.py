"""Buffers that differ between ranks are averaged, as a few flat tensors."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import hpcload
from hpcload.torch import DistributedOptimizer

pytestmark = pytest.mark.mpi

ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "torch"])


def holder(world, buffers, **options):
    model = nn.Linear(1, 1)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return model, DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), **options)


def step(model, opt, weight=1, factor=1.0):
    opt.backward(model.weight.sum() * factor, weight)
    opt.step()


@ALGORITHMS
def test_what_changed_is_averaged_and_the_rest_keeps_its_bits(world, algorithm):
    buffers = {
        "mask": torch.tensor([0.1, -torch.inf]),
        "replaced": torch.zeros(2),
        "strided": torch.zeros(2, 3).T,
        "empty": torch.zeros(0),
        "narrow": torch.zeros(3, dtype=torch.bfloat16),
        "large": torch.zeros(300_000),
        "count": torch.tensor(0),
        "seen": torch.tensor([False, False]),
    }
    model, opt = holder(world, buffers, algorithm=algorithm)
    ranks = torch.arange(world.size)
    mean = float((ranks * (ranks + 1)).sum() / (ranks + 1).sum())
    for k in 1, 2:
        model.replaced = model.replaced + world.rank
        for part in model.strided[0], model.narrow, model.large[-1:], model.count:
            part += world.rank
        model.seen[0] = world.rank == world.size - 1
        step(model, opt, world.rank + 1)
        torch.testing.assert_close(model.replaced, torch.full((2,), k * mean))
        torch.testing.assert_close(model.strided.sum(1), torch.tensor([2 * k * mean, 0, 0]))
        assert model.narrow.tolist() == pytest.approx([k * mean] * 3, rel=0.02)
        assert model.large.sum().item() == pytest.approx(k * mean)
        assert model.count == k * (world.size - 1)
    assert model.seen.tolist() == [True, False]
    assert torch.equal(model.mask, torch.tensor([0.1, -torch.inf]))
    assert hpcload.check_replicas(world, model) == []
    opt.close()


def test_a_resized_buffer_reaches_ranks_that_ran_no_pass(world):
    model, opt = holder(world, {"ranges": torch.zeros(0)})
    if world.rank == 0:
        model.ranges.resize_(3).fill_(2)
    step(model, opt, float(world.rank == 0))
    assert model.ranges.tolist() == [2, 2, 2]


def test_nan_is_undone_after_a_skipped_step_and_named_after_another(world, several):
    model, opt = holder(world, {"a": torch.ones(2), "b": torch.ones(2)}, nonfinite="skip")
    model.a += 1
    model.b.copy_(torch.tensor([torch.nan, 5]))
    step(model, opt, factor=torch.nan)
    assert (model.a.tolist(), model.b.tolist()) == ([2, 2], [1, 1])
    model.b[0] = torch.nan if world.rank else 0
    with pytest.raises(hpcload.NonFiniteError, match="buffer 'b' holds NaN"):
        step(model, opt)


@ALGORITHMS
def test_operations_do_not_grow_with_the_buffers(world, several, algorithm):
    counts = []
    for number in 2, 40:
        model, opt = holder(
            world, {f"b{k}": torch.zeros(3) for k in range(number)}, algorithm=algorithm
        )
        for _ in range(3):  # the replicas are compared at updates 1 and 2
            for buffer in model.buffers():
                buffer += world.rank
            with torch.profiler.profile() as profile:
                step(model, opt)
        counts.append(sum(event.cpu_parent is None for event in profile.events()))
        opt.close()
    assert counts[0] == counts[1]
