"""Programs whose ranks would part ways are refused on every rank, and no others."""

import pytest
import torch
from torch import nn
from torch.optim import SGD

import hpcload
from hpcload import ArgumentError, MismatchError
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same, uneven

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error::RuntimeWarning")]


def wrap(world, model, **options):
    return DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), **options)


def train(opt, model, x, steps=1):
    for _ in range(steps):
        opt.zero_grad()
        opt.backward(model(x).sum())
        opt.step()


def test_rates_that_differ(world, several, pair, data):
    opt = wrap(world, model := pair()[0])
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    with pytest.raises(MismatchError, match=r"At update 3 the learning rate is \(0.1,\) on rank 0"):
        for step in range(1, 9):
            train(opt, model, data[0])
            plateau.step(step if world.rank else 1 / step)
    assert hpcload.check_replicas(world, model) == []


def test_a_layer_that_changes_its_own_weights(world, several):
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Linear(4, 1))
    model[0].requires_grad_(False)
    with pytest.raises(MismatchError, match=r"After update 1 the parameter '0.weight' on rank"):
        train(wrap(world, model), model, torch.tensor([world.rank]), 5)


def test_drift_is_looked_for_at_a_save_though_the_optimizer_is_not_saved(world, several, folder):
    opt = wrap(world, model := nn.Linear(2, 1))
    refused = pytest.raises(MismatchError, match="At a save the parameter 'bias'")
    with refused, hpcload.Run(world, folder, state={}):
        train(opt, model, torch.ones(2), 3)
        model.bias.data += world.rank
    assert not list(folder.glob("*step*"))
    opt.close()


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_scales_stay_equal_after_an_overflow_on_one_rank(world, pair, data, unscale, accumulate):
    (model, before), scaler = pair(), torch.amp.GradScaler("cpu", 1024)
    opt = wrap(world, model, accumulate=accumulate)
    torch.optim.lr_scheduler.StepLR(opt, 1)
    factor = torch.inf if world.rank == world.size - 1 else 1
    scaler.scale(model(data[0]).sum() * factor).backward()
    if unscale:
        scaler.unscale_(opt)
    scaler.step(opt)
    scaler.update()
    opt.flush()
    assert scaler.get_scale() == 512
    assert_same(world, model, before, 0)


class TwoPass(SGD):
    """Steps on the gradient at a point a little uphill."""

    @torch.no_grad()
    def climb(self, sign=1):
        if sign > 0:
            self.moves = [(p, 0.05 * p.grad) for p in self.param_groups[0]["params"]]
        for param, move in self.moves:
            param += sign * move

    def step(self, closure):
        self.climb()
        loss = closure()
        self.climb(-1)
        super().step()
        return loss


@pytest.mark.parametrize(
    "make",
    [
        lambda p: TwoPass(p, 0.1),
        lambda p: torch.optim.LBFGS(p, max_iter=4, line_search_fn="strong_wolfe"),
    ],
    ids=["two-pass", "lbfgs"],
)
def test_a_closure_is_handed_on(world, pair, data, make):
    (ours, reference), (x, y) = (model.double() for model in pair()), (t.double() for t in data)
    opt, plain = (
        DistributedOptimizer(world, ours, make(ours.parameters())),
        make(reference.parameters()),
    )
    rows = uneven(world, torch.arange(len(x)))

    def mine():
        opt.zero_grad()
        if len(rows):
            opt.backward(loss := nn.functional.mse_loss(ours(x[rows]), y[rows]), len(rows))
            return loss
        return None

    def whole():
        plain.zero_grad()
        (loss := nn.functional.mse_loss(reference(x), y)).backward()
        return loss

    for _ in range(3):
        if isinstance(plain, TwoPass):
            mine(), whole()
        assert opt.step(mine).item() == pytest.approx(plain.step(whole).item())
    assert_same(world, ours, reference, 1e-9)


def test_a_step_with_a_closure_is_skipped_whole(world, pair, data):
    model, before = pair()
    opt = DistributedOptimizer(
        world, model, torch.optim.LBFGS(model.parameters()), nonfinite="skip"
    )
    opt.step(lambda: opt.backward(model(data[0]).sum() * (torch.inf if world.rank == 0 else 1)))
    assert opt.skipped == 1
    assert_same(world, model, before, 0)


@pytest.mark.parametrize("way", ["plain", "taken", "closure", "method"])
def test_a_step_that_goes_round_the_exchange(world, several, pair, data, way):
    model = pair()[0]
    inner = (TwoPass if way == "method" else SGD)(model.parameters(), 0.1)
    opt = DistributedOptimizer(world, model, inner)
    opt.backward(model(data[0]).sum())
    opt.step(lambda: None)
    opt.zero_grad()
    loss = model(data[0][world.rank]).sum()
    with pytest.raises(ArgumentError, match=r"(SGD.step|TwoPass.climb) was called on gradients"):
        if way == "closure":
            inner.step(loss.backward)
        elif way == "method":
            if world.rank == 0:
                loss.backward()
                opt.climb()
            world.barrier()
        else:
            if world.rank == 0:
                loss.backward() if way == "plain" else opt.backward(loss)
            inner.step()
    opt.close()


def test_the_wrapped_optimizer_may_step_on_equal_gradients_or_after_the_end(world, pair, data):
    model, reference = pair()
    opt = wrap(world, model)
    plain = SGD(reference.parameters(), 0.1)
    for each, first, second in (model, opt, opt.optimizer), (reference, plain, plain):
        each(data[0]).mean().backward()
        first.step()
        second.step()
    assert_same(world, model, reference)
    opt.close()
    model(data[0][world.rank]).sum().backward()
    opt.optimizer.step()


def test_a_closure_that_cannot_be_handed_on(world, pair):
    model = pair()[0]
    opt = DistributedOptimizer(world, model, TwoPass(model.parameters(), 0.1), accumulate=2)
    with pytest.raises(ArgumentError, match="Accumulate within the closure"):
        opt.step(lambda: None)


def test_reproducible_mode_refuses_the_loss_of_a_closure(world, pair, data):
    model = pair()[0]
    inner = torch.optim.LBFGS(model.parameters())
    opt = DistributedOptimizer(world, model, inner, reproducible=True)

    def closure():
        opt.backward(loss := model(data[0]).sum())
        return loss

    with pytest.raises(ArgumentError, match="LBFGS may decide by the loss"):
        opt.step(closure)


@pytest.mark.parametrize("in_forward", [False, True])
def test_reproducible_mode_refuses_buffers_that_the_forward_pass_changes(world, data, in_forward):
    model = nn.Linear(6, 6)
    model.register_buffer("average", torch.zeros(6))
    if in_forward:
        nn.utils.parametrizations.spectral_norm(model)
    opt = wrap(world, model, reproducible=True)
    loader = hpcload.Loader(world, data[0], global_batch_size=11, micro_batch_size=11, device="cpu")

    def run():
        for batch in loader:
            for part in loader.micro_batches(batch):
                opt.backward(model(part).mean())
            opt.step()
            model.average += model.bias.detach()

    if in_forward:
        with pytest.raises(ArgumentError, match="the forward pass changes the buffer"):
            run()
    else:
        run()
        assert hpcload.check_replicas(world, model) == []


@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("used", [False, True])
def test_a_parameter_that_changes_its_size(alone, reproducible, used):
    model = nn.ParameterList([torch.zeros(1 << 16)])
    adamw = torch.optim.AdamW(model.parameters(), fused=True)
    opt = DistributedOptimizer(alone, model, adamw, reproducible=reproducible)
    if not used:
        opt.backward(model[0].sum())
    model[0].data = model[0].data[:1]
    with pytest.raises(hpcload.ArgumentError, match="shape of '0' has changed"):
        if used:
            opt.backward(model[0].sum())
        opt.step()


class Classic(torch.optim.SGD):
    def step(self, closure):
        loss = closure()
        super().step()
        return loss


@pytest.mark.parametrize("inside", ["nothing", "more", "anew", "plain"])
def test_gradients_from_before_a_closure_count_unless_it_clears_them(world, pair, data, inside):
    (ours, reference), (x, y), all_rows = pair(), data, torch.arange(23)
    clip = None if inside == "plain" else 0.1
    opt = DistributedOptimizer(world, ours, Classic(ours.parameters(), 0.1), max_norm=clip)

    def backward(rows):
        if inside == "plain":
            (nn.functional.mse_loss(ours(x[rows]), y[rows]) * len(rows) / 23).backward()
        elif len(rows := uneven(world, rows)):
            opt.backward(nn.functional.mse_loss(ours(x[rows]), y[rows]), len(rows), last=False)

    def closure():
        if inside == "anew":
            ours.zero_grad()
        if inside != "nothing":
            backward(all_rows if inside == "anew" else all_rows[9:])
        return 1.0, "outputs"

    backward(all_rows if inside == "nothing" else all_rows[:9])
    assert opt.step(closure) == (1.0, "outputs")
    nn.functional.mse_loss(reference(x), y).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), clip or 1e9)
    torch.optim.SGD(reference.parameters(), 0.1).step()
    assert_same(world, ours, reference)
    assert opt.step(lambda: float(world.rank)) == (world.size - 1) / 2
