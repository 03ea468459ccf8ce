import copy
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import hpcload
from hpcload import check_replicas
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same, uneven

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": False}, {"algorithm": "ring"}, {"algorithm": "mpi"}, {"reproducible": True}],
)
def test_uneven_shares_give_the_weights_of_one_process(world, pair, data, options):
    def optimizer(model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.1}]
        return AdamW(groups, 0.01)

    (ours, reference), (x, y) = pair(), data
    opt = DistributedOptimizer(world, ours, optimizer(ours), max_norm=0.3, **options)
    plain = optimizer(reference)
    schedules = [OneCycleLR(each, 0.05, total_steps=9) for each in (opt, plain)]
    for _ in range(5):
        opt.zero_grad()
        for k, rows in enumerate(uneven(world, torch.arange(23)).tensor_split([2])):
            opt.backward(mse_loss(ours(x[rows]), y[rows]), weight=len(rows), last=k == 1)
        opt.step()
        plain.zero_grad()
        mse_loss(reference(x), y).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        plain.step()
        assert opt.norm == pytest.approx(norm.item(), 1e-4)
        for schedule in schedules:
            schedule.step()
    assert_same(world, ours, reference)
    assert check_replicas(world, opt) == []


@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.double().float(),
        lambda model: model.to(memory_format=torch.channels_last),
        nn.Module.share_memory,
    ],
)
def test_gradients_stay_fresh_after_the_model_has_moved_them(world, move):
    model = nn.Conv2d(2, 3, 2, bias=False)
    opt = DistributedOptimizer(world, model, SGD(model.parameters(), 0.1))
    for step in range(1, 4):
        wanted = step * torch.arange(24.0).view(3, 2, 2, 2)
        opt.zero_grad()
        opt.backward((model.weight * wanted).sum())
        opt.step()
        torch.testing.assert_close(model.weight.grad, wanted)
        move(model)


@pytest.mark.parametrize("clear", ["opt", "model", "in place"])
def test_plain_backward_weighs_ranks_equally(world, pair, data, clear):
    (ours, reference), (x, y), n = pair(), data, world.size
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1, 0.9))
    plain = SGD(reference.parameters(), 0.1, 0.9)
    for _ in range(3):
        (ours if clear == "model" else opt).zero_grad(clear != "in place")
        mse_loss(ours(x[world.rank]), y[world.rank]).backward()
        opt.step()
        plain.zero_grad()
        mse_loss(reference(x[:n]), y[:n]).backward()
        plain.step()
    assert_same(world, ours, reference)


def test_accumulation_by_count_with_a_short_last_window(world, pair, data):
    (ours, reference), (x, y), places = pair(), data, []
    opt = DistributedOptimizer(world, ours, AdamW(ours.parameters(), 0.01), accumulate=3)
    for batch in torch.arange(23).split(5):
        rows, before = uneven(world, batch), ours[0].bias.clone()
        opt.zero_grad()
        opt.backward(mse_loss(ours(x[rows]), y[rows]), weight=len(rows))
        opt.step()
        places.append(opt.accumulated)
        assert torch.equal(before, ours[0].bias) == bool(opt.accumulated)
    opt.flush()
    plain = AdamW(reference.parameters(), 0.01)
    for rows in torch.arange(23).split(15):
        plain.zero_grad()
        mse_loss(reference(x[rows]), y[rows]).backward()
        plain.step()
    assert places == [1, 2, 0, 1, 2]
    assert_same(world, ours, reference)


def test_a_second_backward_after_the_last_still_counts(world, pair, data):
    (ours, reference), (x, y) = pair(), data
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    for rows in uneven(world, torch.arange(23)).split(3):
        opt.backward(mse_loss(ours(x[rows]), y[rows]), weight=len(rows))
    opt.step()
    mse_loss(reference(x), y).backward()
    SGD(reference.parameters(), 0.1).step()
    assert_same(world, ours, reference)


def test_optimizer_state_is_broadcast(world, pair, data):
    (ours, _), (x, y) = pair(), data
    inner = AdamW(ours.parameters(), 0.1 * (1 + world.rank))
    if world.rank == 0:
        mse_loss(ours(x), y).backward()
        inner.step()
    opt = DistributedOptimizer(world, ours, inner)
    assert (len(opt.state), opt.param_groups[0]["lr"]) == (4, 0.1)
    assert check_replicas(world, {"model": ours, "opt": opt}) == []


def test_unused_frozen_and_tied_parameters(world):
    names = "all", "some", "none", "frozen"
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(2)) for name in names})
    model["tied"] = model["all"]
    model["frozen"].requires_grad_(False)
    inner = SGD([model[name] for name in names], 1.0, weight_decay=0.5)
    opt = DistributedOptimizer(world, model, inner)
    loss = (model["all"] + model["tied"] * model["frozen"]).sum()
    opt.backward(loss if world.rank else loss + model["some"].sum())
    opt.step()
    assert model["none"].grad is None
    values = [model[name][0].item() for name in names]
    assert values == pytest.approx([-1.5, 0.5 - 1 / world.size, 1, 1])
    model["frozen"].requires_grad_(True)
    opt.zero_grad()
    opt.backward(model["frozen"].sum() * (world.rank == 0) * world.size)
    opt.step()
    assert [model[name][0].item() for name in ("all", "frozen")] == pytest.approx([-1.5, -0.5])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_accumulate_in_float32(world, dtype):
    model = nn.ParameterList([torch.zeros(1, dtype=dtype), torch.zeros(1, dtype=torch.float64)])
    opt = DistributedOptimizer(world, model, SGD(model.parameters(), 1.0))
    count = 512 if dtype == torch.bfloat16 else 4096
    for _ in range(count):
        (model[0] + model[1]).sum().backward()
    opt.step()
    assert [each.item() for each in model] == [-count, -count]
    opt.zero_grad()
    for _ in range(512):
        opt.backward(model[0].sum(), last=False)
    opt.step()
    assert model[0].grad.item() == 1


def test_channels_last_autocast_and_sparse(world, pair):
    def build():
        convolution = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return nn.ModuleList([convolution, nn.Embedding(9, 2, sparse=True)])

    ours, reference = pair(build)
    x = torch.randn(4, 3, 5, 5)
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    for model, each in (ours, opt), (reference, SGD(reference.parameters(), 0.1)):
        with torch.autocast("cpu"):
            loss = model[0](x).float().square().mean() + model[1](torch.tensor([1, 1, 4])).sum()
        loss.backward()
        each.step()
    assert_same(world, ours, reference)
    assert ours[0].weight.grad.is_contiguous(memory_format=torch.channels_last)


def test_nan_raises_on_all_ranks_or_skips(world, pair, data):
    (ours, reference), factor = pair(), torch.nan if world.rank == world.size - 1 else 1
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    opt.backward(ours(data[0]).sum() * factor)
    with pytest.raises(hpcload.NonFiniteError, match=f"rank {world.size - 1} on"):
        opt.step()
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1), nonfinite="skip")
    opt.backward(ours(data[0]).sum() * factor)
    opt.step()
    assert opt.skipped == 1
    assert_same(world, ours, reference, 0)


def test_a_grad_scaler_skips_on_all_ranks(world, pair, data):
    (ours, reference), (x, y), scaler = pair(), data, torch.amp.GradScaler("cpu")
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    for factor in torch.inf if world.rank == 0 else 1, 1:
        opt.zero_grad()
        scaler.scale(mse_loss(ours(x), y) * factor).backward()
        scaler.step(opt)
        scaler.update()
    mse_loss(reference(x), y).backward()
    SGD(reference.parameters(), 0.1).step()
    assert_same(world, ours, reference)


@pytest.mark.parametrize("compression", [None, "bfloat16"])
def test_buckets_of_a_larger_model(world, pair, compression):
    ours, reference = pair(lambda: nn.Sequential(*(nn.Linear(800, 800) for _ in range(3))))
    x = torch.randn(world.size, 800)
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1), compression=compression)
    for model, rows, each in (ours, x[world.rank], opt), (reference, x, None):
        loss = model(rows).square().mean()
        opt.backward(loss) if each else loss.backward()
        (each or SGD(reference.parameters(), 0.1)).step()
    assert_same(world, ours, reference)


def test_the_cosine_schedule_drives_a_scheduler(world, pair):
    ours, _ = pair()
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 1.0))
    scheduler = LambdaLR(opt, hpcload.CosineSchedule(0.1, warmup_steps=2, total_steps=9))
    opt.step()
    scheduler.step()
    assert opt.param_groups[0]["lr"] == 0.05


@pytest.mark.parametrize("clear", ["opt", "model"])
def test_zeroing_in_place_gives_an_empty_share_no_weight(world, pair, data, clear):
    (ours, reference), (x, y) = pair(), data
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    plain, rows = SGD(reference.parameters(), 0.1), uneven(world, torch.arange(23))
    for _ in range(3):
        (ours if clear == "model" else opt).zero_grad(set_to_none=False)
        opt.backward(mse_loss(ours(x[rows]), y[rows]), weight=len(rows))
        opt.step()
        plain.zero_grad()
        mse_loss(reference(x), y).backward()
        plain.step()
    assert_same(world, ours, reference)


def test_two_optimizers_share_one_loss(world, pair, data):
    (ours, reference), (x, y), rows = pair(), data, uneven(world, torch.arange(23))
    first, second = (
        DistributedOptimizer(world, ours[k], SGD(ours[k].parameters(), 0.1)) for k in (0, 2)
    )
    first.backward(mse_loss(ours(x[rows]), y[rows]), len(rows))
    second.backward(None, len(rows))
    first.step()
    second.step()
    mse_loss(reference(x), y).backward()
    SGD(reference.parameters(), 0.1).step()
    assert_same(world, ours, reference)


def test_sparse_adam(world, pair):
    ours, reference = pair(lambda: nn.Embedding(9, 2, sparse=True))
    opt = DistributedOptimizer(world, ours, torch.optim.SparseAdam(ours.parameters(), 0.1))
    plain = torch.optim.SparseAdam(reference.parameters(), 0.1)
    for words in torch.tensor([[1, 1, 4, 5], [2, 4, 4, 8], [0, 1, 2, 3]]):
        opt.backward(ours(mine := uneven(world, words)).square().mean(), len(mine))
        opt.step()
        plain.zero_grad()
        reference(words).square().mean().backward()
        plain.step()
    assert_same(world, ours, reference)


def test_a_grad_scaler_after_a_weighted_backward_is_refused(world, pair, data):
    (ours, reference), scaler = pair(), torch.amp.GradScaler("cpu")
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1))
    opt.backward(scaler.scale(ours(data[0]).sum()), last=False)
    with pytest.raises(ValueError, match="GradScaler cannot see"):
        scaler.step(opt)
    assert_same(world, ours, reference, 0)


def test_a_second_optimizer_counts_the_ranks_that_did_not_use_it(world):
    model = nn.ParameterList([torch.zeros(1)])
    opt = DistributedOptimizer(world, model, SGD(model.parameters(), 1.0))
    if world.rank == 0:
        model[0].sum().backward()
    opt.backward(None, 3)
    opt.step()
    assert model[0].item() == pytest.approx(-1 / world.size)


def test_a_new_layout_after_wrapping_works_and_a_new_dtype_is_refused(world, pair):
    ours, reference = pair(lambda: nn.Conv2d(3, 4, 3))
    opt = DistributedOptimizer(world, ours, SGD(ours.parameters(), 0.1, fused=True))
    ours.to(memory_format=torch.channels_last)
    for model, each in (ours, opt), (reference, SGD(reference.parameters(), 0.1)):
        model.weight.square().sum().backward()
        each.step()
    assert_same(world, ours, reference)
    opt.zero_grad()
    opt.backward(ours.double().weight.sum())
    with pytest.raises(ValueError, match="of 'weight' has changed"):
        opt.step()


def test_attributes_are_the_wrapped_optimizers(world, pair):
    inner = SGD((model := pair()[0]).parameters(), 0.1)
    opt = DistributedOptimizer(world, model, inner)
    opt.param_groups = [{**opt.param_groups[0], "lr": 0.5}]
    assert inner.param_groups[0]["lr"] == 0.5
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(opt)


def test_a_skipped_step_after_a_resume_keeps_the_restored_buffers(world, several, folder):
    for resumed in False, True:
        model = nn.BatchNorm1d(2)
        opt = DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), nonfinite="skip")
        with hpcload.Run(world, folder, state={"opt": opt, "model": model}, progress=False):
            if resumed:
                opt.backward(model(torch.full((3, 2), torch.nan)).sum())
                opt.step()
            else:
                model.running_mean.fill_(7)
    assert model.running_mean.tolist() == [7, 7]


def test_checks_and_preemption_wait_for_the_update(world, data, folder):
    model = nn.BatchNorm1d(6)
    opt = DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), accumulate=3)
    with hpcload.Run(world, folder, state={"model": model}, check_every=1) as run:
        for _ in range(3):
            opt.backward(model(data[0][world.rank :]).sum())
            opt.step()
            run.step()
        opt.step()
        run._preemption.reason = "a test"
        assert not run.preempted()
        opt.flush()
        assert run.preempted()
        run._preemption.reason = run._policy.stopping = ""


def test_models_that_differ_are_refused(world, several):
    model = nn.Linear(2, 1 + world.rank)
    with pytest.raises(hpcload.MismatchError, match="bias"):
        DistributedOptimizer(world, model, SGD(model.parameters(), 1.0))


def test_close_lets_go_of_everything(world, pair, data):
    model, threads = pair()[0], threading.active_count()
    opt = DistributedOptimizer(world, model, torch.optim.SGD(model.parameters()), accumulate=2)
    for _ in range(3):
        opt.backward(model(data[0]).sum())
        opt.step()
    memory, norm = weakref.ref(opt._window.results[0].base), opt.norm
    opt.close()
    opt.close()
    assert threading.active_count() <= threads and memory() is None
    assert (opt.accumulated, opt.norm) == (0, norm) and opt.state_dict()["param_groups"]
    with pytest.raises(hpcload.HpcloadError, match="closed"):
        opt.step()
