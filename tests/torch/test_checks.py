"""Ordinary programs that would not give the result of one process are told so, once."""

import contextlib
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD

import hpcload
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same, uneven

pytestmark = pytest.mark.mpi


@contextlib.contextmanager
def told(world, *phrases):
    """Rank 0 gets just one warning with each phrase, and the others none."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    texts = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert len(texts) == (0 if world.rank else len(phrases)), texts
    assert all(phrase in text for phrase, text in zip(phrases, texts, strict=False)), texts


def wrap(world, model, **options):
    return DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), **options)


def train(opt, model, x, steps=1, between=lambda: None):
    for _ in range(steps):
        opt.zero_grad()
        opt.backward(model(x).sum())
        between()
        opt.step()


def test_rates_that_differ(world, several, pair, data):
    opt = wrap(world, model := pair()[0])
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    with told(world, "At update 3 the learning rate is (0.1,) on rank 0", "'0.weight' differs"):
        for step in range(1, 9):
            train(opt, model, data[0])
            plateau.step(step if world.rank else 1 / step)


def test_a_layer_that_changes_its_own_weights(world, several):
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Linear(4, 1))
    model[0].requires_grad_(False)
    with told(world, "After update 1 the parameter '0.weight' differs on rank 1"):
        train(wrap(world, model), model, torch.tensor([world.rank]), 5)


def test_drift_is_looked_for_at_a_save_though_the_optimizer_is_not_saved(world, several, folder):
    opt = wrap(world, model := nn.Linear(2, 1))
    with told(world, "At a save the parameter 'bias'"), hpcload.Run(world, folder, state={}):
        train(opt, model, torch.ones(2), 3)
        model.bias.data += world.rank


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

    with told(world):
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


@pytest.mark.parametrize("bare", [False, True])
def test_a_step_that_goes_round_the_exchange(world, pair, data, bare):
    model = pair()[0]
    inner = (SGD if bare else TwoPass)(model.parameters(), 0.1)
    opt = DistributedOptimizer(world, model, inner)
    with told(world, "SGD.step was called before" if bare else "TwoPass.climb was called before"):
        for _ in range(2):
            model(data[0]).sum().backward()
            inner.step() if bare else opt.climb()


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_before_the_mean(world, several, pair, data, clip):
    opt, other = wrap(world, model := pair()[0]), nn.Linear(1, 1)
    with told(world, "Pass max_norm"):
        for _ in range(3):
            loss = model(data[0]).sum()
            opt.backward(loss) if clip is clip_grad_norm_ else loss.backward()
            clip(model.parameters(), 1.0)
            opt.step()
    other(torch.ones(1)).backward()
    with told(world):
        train(wrap(world, model), model, data[0], 1, lambda: clip(other.parameters(), 0.5))
    assert other.bias.grad <= 0.5


@pytest.mark.parametrize("right", [False, True])
def test_a_schedule_within_a_window(world, pair, data, right):
    opt = wrap(world, model := pair()[0], accumulate=4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
    with told(world, *["runs too fast"] * (not right)):
        for _ in range(9):
            train(opt, model, data[0])
            if not right or not opt.accumulated:
                scheduler.step()
    opt.close()


def test_sync_batch_norm(world, several):
    with told(world, "does not synchronise SyncBatchNorm"):
        wrap(world, nn.SyncBatchNorm(3))


class Functional(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


@pytest.mark.parametrize(
    ("layer", "seed", "reproducible", "warned"),
    [
        (nn.Dropout(), 0, False, True),
        (Functional(2, 2), 0, False, True),
        (nn.Dropout(), 1, False, False),
        (nn.Dropout(), 0, True, False),
        (nn.Dropout(0.0), 0, False, False),
    ],
)
def test_the_same_masks_on_all_ranks(world, several, layer, seed, reproducible, warned):
    torch.manual_seed(seed * world.rank)
    model = nn.Sequential(nn.Linear(2, 2), layer)
    with told(world, *["dropout masks are the same"] * warned):
        train(wrap(world, model, reproducible=reproducible), model, torch.ones(2), 2)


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


@pytest.mark.parametrize("filtered", [False, True])
def test_other_ways_to_clip_too_early(world, pair, data, filtered):
    model, _ = pair()
    opt = DistributedOptimizer(world, model, torch.optim.SGD(model.parameters(), 0.1))
    opt.backward(model(data[0]).sum())
    if filtered:
        nn.utils.clip_grad_norm_([p for p in model.parameters() if p.grad is not None], 1)
    else:
        nn.utils.clip_grads_with_norm_(model.parameters(), 1, torch.ones(()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        opt.step()
    assert ["max_norm" in str(each.message) for each in caught] == [True] * (world.rank == 0)
