"""shard=True and algorithm="torch", against one process."""

import copy
import itertools

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss

import hpcload
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same, uneven

pytestmark = [pytest.mark.mpi, pytest.mark.slow]
SHARD, TORCH = {"shard": True}, {"algorithm": "torch"}
MODES = pytest.mark.parametrize("mode", [SHARD, TORCH, SHARD | TORCH], ids=lambda m: "+".join(m))


@pytest.fixture(autouse=True)
def fine_cuts(monkeypatch):
    monkeypatch.setattr("hpcload.torch.ownership._GRAIN", 7)
    monkeypatch.setattr("hpcload.torch.backends.device_accumulator.BUCKET_BYTES", 64)
    monkeypatch.setattr("hpcload.checkpoint.stored.BLOCK_BYTES", 40)


class Odd(nn.Module):
    """Has tied, frozen, unused, scalar and channels-last parameters."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, (2, 1)).to(memory_format=torch.channels_last)
        self.one, self.two, self.frozen, self.unused = (nn.Linear(6, 6) for _ in range(4))
        self.two.weight, self.scale = self.one.weight, nn.Parameter(torch.tensor(1.0))
        self.out = nn.Linear(6, 2)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        x = self.conv(x.view(-1, 3, 2, 1)).flatten(1)
        return self.out(self.frozen(self.two(self.one(x).tanh()))) * self.scale


class Lamb(optim.Optimizer):
    """Stands for any that we do not know: it needs whole tensors, and keeps a plain number."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["n"], state["m"] = state.get("n", 0) + 1, state.get("m", 0) * 0.9 + p.grad
                p -= group["lr"] * p.norm() * state["m"] / state["m"].norm() / state["n"]


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.1),
    "AdamW": lambda p: optim.AdamW(p, 0.01, amsgrad=True),
    "fused": lambda p: optim.AdamW(p, 0.01, fused=True),
    "RMSprop": lambda p: optim.RMSprop(p, 0.01, centered=True, eps=0.01),
    "Adagrad": lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.1),
    "Adafactor": lambda p: optim.Adafactor(p),
    "Lamb": Lamb,
}


def groups(model):
    params = list(model.parameters())
    return [{"params": params[:3], "lr": 0.02}, {"params": params[3:]}]


def train(world, model, opt, data, steps=3):
    for _ in range(steps):
        opt.zero_grad()
        for part, last in zip(uneven(world, torch.arange(23)).tensor_split(2), (0, 1), strict=True):
            if len(part):
                opt.backward(mse_loss(model(data[0][part]), data[1][part]), len(part), last)
        opt.step()


def train_alone(model, opt, data, steps=3, max_norm=None):
    for _ in range(steps):
        opt.zero_grad()
        mse_loss(model(data[0]), data[1]).backward()
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm(grads).item()
        for grad in grads if max_norm else ():
            grad *= min(max_norm / norm, 1)
        opt.step()
    return norm


@MODES
def test_any_optimizer_gives_the_weights_and_state_of_one_process(world, pair, data, mode):
    for make in OPTIMIZERS.values():
        ours, reference = pair(Odd)
        opt = DistributedOptimizer(world, ours, make(groups(ours)), max_norm=0.2, **mode)
        plain = make(groups(reference))
        schedulers = [optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (opt, plain)]
        for _ in range(2):
            train(world, ours, opt, data, 2)
            norm = train_alone(reference, plain, data, 2, 0.2)
            for each in schedulers:
                each.step()
        assert_same(world, ours, reference)
        assert opt.norm == pytest.approx(norm, 1e-4)
        torch.testing.assert_close(opt.state_dict()["state"], plain.state_dict()["state"])
        opt.close()


@pytest.mark.parametrize("options", [{"algorithm": "ring"}, {"compression": "bfloat16"}], ids=str)
def test_shard_with_the_other_ways_to_sum(world, pair, data, options):
    ours, reference = pair(Odd)
    opt = DistributedOptimizer(world, ours, optim.SGD(ours.parameters(), 0.1), **SHARD, **options)
    train(world, ours, opt, data)
    train_alone(reference, optim.SGD(reference.parameters(), 0.1), data)
    assert_same(world, ours, reference, 1e-2 if "compression" in options else 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64], ids=str)
def test_shard_takes_other_dtypes_and_plain_backward_in_windows(world, dtype):
    results = []
    for shard in False, True:
        torch.manual_seed(world.rank)
        model = nn.Sequential(nn.Linear(6, 9, dtype=dtype), nn.Linear(9, 2, dtype=dtype))
        sgd = optim.SGD(model.parameters(), 0.1, 0.9)
        opt = DistributedOptimizer(world, model, sgd, accumulate=2, shard=shard)
        for _ in range(5):
            opt.zero_grad()
            model(torch.randn(3, 6, dtype=dtype)).abs().mean().backward()
            opt.step()
        opt.flush()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=torch.finfo(dtype).eps, rtol=0)


def test_each_rank_holds_its_share_of_the_state_and_a_node_one_model(world):
    model = nn.Linear(1000, 1, bias=False)
    opt = DistributedOptimizer(world, model, optim.Adam(model.parameters()), shard=True)
    opt.backward(model(torch.ones(1000)).sum())
    opt.step()
    [state] = opt.state.values()
    assert abs(len(state["exp_avg"].flatten()) - 1000 / world.size) < 7 * world.size
    world.barrier()
    if world.local_rank == 0:
        model.weight.data[0, 0] = 5
    world.barrier()
    assert model.weight[0, 0] == 5
    with pytest.raises(hpcload.HpcloadError, match="changed outside"):
        opt.close()
    model.weight.data.fill_(world.rank)
    world.barrier()
    assert model.weight.unique().tolist() == [world.rank]


@pytest.mark.parametrize("name", ["AdamW", "fused", "Lamb"])
def test_the_same_bits_as_on_one_rank(world, alone, monkeypatch, name):
    monkeypatch.setattr("hpcload.torch.ownership._GRAIN", 1024)
    results = []
    for each in world, alone:
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(97, 71), nn.Linear(71, 33)), torch.randn(15, 5, 97)
        inner = OPTIMIZERS[name](model.parameters())
        opt = DistributedOptimizer(each, model, inner, max_norm=0.1, reproducible=True, shard=True)
        for batch in x.split(5):
            for part in batch[each.rank :: each.size]:
                opt.backward(model(part).square().mean(), len(part))
            opt.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


@MODES
def test_unfreezing_and_adding_groups(world, pair, data, mode):
    models, opts = pair(Odd), []
    for model in models:
        first = [p for name, p in model.named_parameters() if not name.startswith("out")]
        opts.append(OPTIMIZERS["Adagrad"](first))
    opts[0] = DistributedOptimizer(world, models[0], opts[0], **mode)
    for late in True, False:
        train(world, models[0], opts[0], data)
        train_alone(models[1], opts[1], data)
        for model, opt in zip(models, opts, strict=True) if late else ():
            model.frozen.requires_grad_(True)
            opt.add_param_group({"params": model.out.parameters()})
            model.zero_grad()
    assert_same(world, *models)


@pytest.mark.parametrize("mode", [{}, SHARD, SHARD | TORCH], ids=lambda m: "+".join(m))
def test_parameters_are_edited_in_one_block(world, pair, data, mode):
    ours, reference = pair(Odd)
    opt = DistributedOptimizer(world, ours, OPTIMIZERS["SGD"](ours.parameters()), **mode)
    plain, early_view = OPTIMIZERS["SGD"](reference.parameters()), ours.out.bias.detach()

    def edit(model, bias, noise):
        for p in model.parameters():
            p.mul_(0.5).add_(noise)
        model.one.weight.data = model.one.weight.clamp(-0.1, 0.1)
        bias += 1

    for _ in range(2):
        with opt.edit_parameters():
            edit(ours, early_view, world.rank)
        with torch.no_grad():
            edit(reference, reference.out.bias, 0)
        train(world, ours, opt, data)
        train_alone(reference, plain, data)
    assert_same(world, ours, reference)
    with pytest.raises(Exception, match="mistake"), opt.edit_parameters():
        assert world.rank < world.size - 1, "a mistake on one rank"
    with opt.edit_parameters(), pytest.raises(ValueError, match="cannot be called within"):
        opt.step()
    assert_same(world, ours, reference)


def test_other_writes_to_shared_parameters_are_caught(world, pair, data, folder):
    model, _ = pair(Odd)
    opt = DistributedOptimizer(world, model, optim.SGD(model.parameters(), 0.1), shard=True)
    with hpcload.Run(world, folder, state={"model": model}, progress=False) as run:
        for name, action in ("out.bias", opt.step), ("frozen.bias", run.save):
            if world.rank == world.size - 1:
                model.get_parameter(name).detach().add_(1)
            with pytest.raises(hpcload.HpcloadError, match=f"'{name}' has been .*edit_parameters"):
                action()
    model.out.bias.data = torch.zeros(2)
    for action in opt.step, opt.close:
        with pytest.raises(hpcload.HpcloadError, match=r"'out\.bias' has been changed"):
            action()


def test_a_dropped_optimizer_leaves_each_rank_its_own_parameters(world, pair):
    model, _ = pair()
    inner = optim.SGD(model.parameters(), 0.1)
    DistributedOptimizer(world, model, inner, shard=True)
    model[0].bias.data.fill_(world.rank)
    world.barrier()
    assert model[0].bias.unique().tolist() == [world.rank]
    with pytest.raises(ValueError, match="cannot step alone"):
        inner.step()


def test_two_optimizers_on_one_model_with_and_without_shard(world, pair, data):
    for shards in itertools.product([False, True], repeat=2):
        ours, reference = pair()
        ours[2].requires_grad_(False)  # so that the first shares it
        first = DistributedOptimizer(world, ours, optim.Muon([ours[0].weight]), shard=shards[0])
        rest = optim.AdamW([ours[0].bias, *ours[2].requires_grad_().parameters()], fused=True)
        second = DistributedOptimizer(world, ours, rest, shard=shards[1])
        weight, *others = reference.parameters()
        plain = optim.Muon([weight]), optim.AdamW(others)
        for _ in range(3):
            ours.zero_grad()
            first.backward(mse_loss(ours(data[0]), data[1]), 23)
            second.backward(None, 23)
            reference.zero_grad()
            mse_loss(reference(data[0]), data[1]).backward()
            for each in first, second, *plain:
                each.step()
        assert_same(world, ours, reference)


def test_what_cannot_be_sharded_is_refused_by_name(world, several, pair, data):
    class Summing(Lamb):
        swap = Lamb.step

        def step(self, closure=None):
            group = self.param_groups[0]
            group["d"] = float(sum(p.grad.abs().sum() for p in group["params"]))

    def wrap(model, inner, **options):
        return DistributedOptimizer(world, model, inner, **(SHARD | options))

    model, _ = pair()
    with pytest.raises(ValueError, match="LBFGS needs all"):
        wrap(model, optim.LBFGS(model.parameters()))
    with pytest.raises(ValueError, match=r"Averaged\.eval forms"):
        wrap(model, type("Averaged", (Lamb,), {"eval": print})(model.parameters()))
    with pytest.raises(ValueError, match="max_grad_norm"):
        wrap(model, Lamb([{"params": model.parameters(), "max_grad_norm": 1.0}]))
    for other in {"reproducible": True}, {"compression": "bfloat16"}:
        with pytest.raises(ValueError, match='not algorithm="torch"'):
            wrap(model, Lamb(model.parameters()), **TORCH, **other)
    opt = wrap(model, inner := Summing(model.parameters()))
    with pytest.raises(ValueError, match="swap would see"), opt.edit_parameters():
        opt.swap()
    with pytest.raises(ValueError, match="may call its closure"):
        opt.step(lambda: None)
    with pytest.raises(ValueError, match="Summing's 'd' differs"):
        train(world, model, opt, data)
    with pytest.raises(ValueError, match="has been sharded"):
        wrap(model, inner)
    model = copy.deepcopy(model)
    model[2].bias = nn.Parameter(model[0].bias.data[:2])
    with pytest.raises(ValueError, match="two parameters in the same memory"):
        wrap(model, Lamb(model.parameters()))


@MODES
def test_a_gradient_that_is_not_finite_is_named_or_skipped(world, pair, data, mode):
    for nonfinite in "raise", "skip":
        ours, reference = pair()
        sgd = optim.SGD(ours.parameters(), 0.1)
        opt = DistributedOptimizer(world, ours, sgd, nonfinite=nonfinite, **mode)
        opt.backward(ours[0].bias.sum() * (torch.nan if world.rank == world.size - 1 else 1))
        if nonfinite == "skip":
            opt.step()
            assert opt.skipped == 1
        else:
            with pytest.raises(hpcload.NonFiniteError, match=f"'0.bias' .* rank {world.size - 1}"):
                opt.step()
        train(world, ours, opt, data)
        train_alone(reference, optim.SGD(reference.parameters(), 0.1), data)
        assert_same(world, ours, reference)


@pytest.mark.parametrize("shard", [False, True])
def test_adding_or_clearing_after_the_buckets_have_left(world, pair, data, shard):
    ours, reference = pair()
    opt = DistributedOptimizer(world, ours, optim.SGD(ours.parameters(), 0.1), shard=shard, **TORCH)
    for dropped in False, True, False:
        opt.zero_grad()
        if dropped:
            opt.backward(ours(data[0]).sum(), 5)
            opt.zero_grad()
        for part in filter(
            len, torch.arange(23).tensor_split(world.size + 1)[world.rank :: world.size]
        ):
            opt.backward(mse_loss(ours(data[0][part]), data[1][part]), len(part), not dropped)
        opt.step()
    train_alone(reference, optim.SGD(reference.parameters(), 0.1), data)
    assert_same(world, ours, reference)
    if world.size > 1:
        opt.backward(ours(data[0]).sum())
        if world.rank:
            opt.zero_grad()
        with pytest.raises(ValueError, match="Some ranks cleared"):
            opt.step()


def test_buffers_are_averaged_on_the_device_and_the_host_waits_once(world, data, monkeypatch):
    results, rows = [], uneven(world, data[0])
    for mode in {}, TORCH:
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2))
        model.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
        opt = DistributedOptimizer(world, model, optim.SGD(model.parameters(), 0.1), **mode)
        for _ in range(3):  # the replicas are compared at updates 1 and 2
            with torch.profiler.profile() as profile:
                if len(rows):
                    opt.backward(model(rows).square().mean(), len(rows))
                opt.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results)
    waits = "aten::item", "aten::equal", "aten::nonzero"
    assert [event.name for event in profile.events() if event.name in waits] == ["aten::item"]


@pytest.mark.parametrize("name", ["fused", "Adagrad", "Adafactor", "Lamb"])
def test_a_resume_switches_shard_and_the_rank_count(world, alone, pair, data, folder, name):
    _, reference = pair(Odd)
    plain = OPTIMIZERS[name](groups(reference))
    for each, mode in (
        (world, SHARD),
        (alone, {}),
        (world, SHARD | TORCH),
        (world, {}),
        (world, SHARD),
    ):
        if each is world or world.rank == 0:
            model, _ = pair(Odd)
            inner = OPTIMIZERS[name](groups(model))
            opt = DistributedOptimizer(each, model, inner, **mode)
            state = {"model": model, "opt": opt if mode == SHARD else inner}
            with hpcload.Run(each, folder, state=state, check_every=1, progress=False) as run:
                train(each, model, opt, data, 2)
                run.step()
        world.barrier()
        train_alone(reference, plain, data, 2)
        saved = hpcload.load_checkpoint(folder)
        torch.testing.assert_close(saved["model"], reference.state_dict(), atol=1e-4, rtol=0)
        wanted = plain.state_dict()["state"]
        torch.testing.assert_close(saved["opt"]["state"], wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["trained", "frozen"])
@pytest.mark.parametrize("way", ["data", "numpy", "one element"])
def test_a_write_that_moves_no_version_counter_is_refused(world, name, way):
    model = nn.ParameterDict({"trained": torch.ones(5000), "frozen": torch.ones(5000)})
    model["frozen"].requires_grad_(False)
    opt = DistributedOptimizer(world, model, optim.SGD([model["trained"]], 0.1), shard=True)
    with pytest.raises(hpcload.HpcloadError, match=f"'{name}' has been changed outside"):
        for step in range(9):
            opt.backward(model["trained"].sum())
            opt.step()
            if step >= 2 and way == "data":
                model[name].data.mul_(0.5)
            elif step >= 2:
                model[name].detach().numpy()[slice(None) if way == "numpy" else 1] *= 0.5
    assert step == 3 or way == "one element"
    opt.close()
