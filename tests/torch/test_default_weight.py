"""With no weight given, the update is what one process gets from the same lines."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import SGD
from torch.utils.data import DataLoader

import hpcload
from hpcload import ArgumentError, Loader
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("error")]
SIZE = 11  # batches of 11, 11 and 1 rows: uneven shares, then empty ones


def error(model, x):
    """NaN if there are no rows, and so is its gradient."""
    return model(x).square().sum() / len(x) * (1 if len(x) else model(x.new_ones(6)).sum())


def usual(model, opt, batches):
    for x in batches:
        opt.zero_grad()
        error(model, x).backward()
        opt.step()


def two_losses(model, opt, batches):
    for x in batches:
        model.zero_grad(set_to_none=False)
        if len(x):
            error(model, x).backward()
            model(x).mean().backward()
        opt.step()


def by_hand(model, opt, batches):
    for k, x in enumerate(batches):
        (error(model, x) / 3).backward()
        if k == 2:
            opt.step()
            opt.zero_grad()


def after_the_loop(model, opt, batches):
    opt.zero_grad()
    for x in batches:
        if len(x):
            error(model, x).backward()
    opt.step()


def discarded(model, opt, batches):
    for x in batches:
        model.zero_grad()
        error(model, x).backward()
        opt.step()
        model(x).sum().backward()  # as a generator's loss leaves in a discriminator
        clip_grad_norm_(model.parameters(), 0.1)
    model.zero_grad()


def linear_edits(model, opt, batches):
    for x in batches:
        opt.zero_grad()
        error(model, x).backward()
        first, second, third, fourth = model.parameters()
        first.grad.data[0] = 0
        first.grad /= 2
        second.grad.add_(second.detach(), alpha=0.1)
        third.grad = third.grad * 0.5
        assert f"{fourth.grad[0]:.2f}" == f"{fourth.grad[0].item():.2f}"
        model.to("cpu")
        assert type(pickle.loads(pickle.dumps(fourth.grad))) is torch.Tensor
        assert type(copy.deepcopy(fourth.grad)) is torch.Tensor
        opt.step()


def assigned(model, opt, batches):
    params = list(model.parameters())
    for x in batches:
        torch.autograd.grad(model(torch.ones(6)), params, torch.eye(2), is_grads_batched=True)
        for param, grad in zip(params, torch.autograd.grad(error(model, x), params), strict=True):
            param.grad = grad
            param.grad /= 2
        opt.step()


def scaled(model, opt, batches):
    scaler = torch.amp.GradScaler("cpu", 1024)
    for k, x in enumerate(batches):
        opt.zero_grad()
        scaler.scale(error(model, x)).backward()
        if k:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert scaler.get_scale() == 1024


def closure(model, opt, batches):
    for x in batches:
        opt.zero_grad()
        opt.step(lambda x=x: error(model, x).backward())


PROGRAMS = [usual, two_losses, by_hand, after_the_loop, discarded, linear_edits, assigned, scaled]
PROGRAMS += [closure]


def load(world, rows, **options):
    return Loader(world, rows, global_batch_size=SIZE, shuffle=False, device="cpu", **options)


def wrap(world, model, **options):
    return DistributedOptimizer(world, model, SGD(model.parameters(), 0.1, 0.9), **options)


def compare(world, pair, rows, program, batches, **options):
    model, reference = pair()
    opt = wrap(world, model, **options)
    plain = SGD(reference.parameters(), 0.1, 0.9)
    for _ in range(2):
        program(model, opt, batches)
        program(reference, plain, rows.split(SIZE))
    opt.close()
    assert_same(world, model, reference)


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("options", [{}, {"shard": True}, {"algorithm": "torch"}], ids=str)
def test_plain_backward(world, pair, data, program, options):
    compare(world, pair, data[0], program, load(world, data[0]), **options)


@pytest.mark.parametrize("program", [usual, by_hand])
def test_under_a_data_loader(world, pair, data, program):
    sampler = hpcload.Sampler(
        len(data[0]), world.rank, world.size, global_batch_size=SIZE, shuffle=False
    )

    def collate(rows):
        return torch.stack(rows) if rows else data[0][:0]

    batches = DataLoader(data[0], batch_sampler=sampler, collate_fn=collate)
    compare(world, pair, data[0], program, batches)


@pytest.mark.parametrize("program", [usual, by_hand, after_the_loop])
def test_fsdp(world, pair, data, program):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    model, reference = pair()
    model.load_state_dict(reference.state_dict())
    hpcload.torch.init_process_group(world, "gloo")
    try:
        mesh = dist.device_mesh.init_device_mesh("cpu", (world.size,))
        fsdp.fully_shard(model[0], mesh=mesh)
        fsdp.fully_shard(model, mesh=mesh)
        opt = wrap(world, model, algorithm="torch")
        plain = SGD(reference.parameters(), 0.1, 0.9)
        for each, stepper, batches in (
            (model, opt, load(world, data[0])),
            (reference, plain, data[0].split(SIZE)),
        ):
            for _ in range(2):
                for k, x in enumerate(batches):
                    each(x).square().mean().backward()
                    if program is usual or (program is by_hand and k == 2):
                        stepper.step()
                        stepper.zero_grad()
                if program is after_the_loop:
                    stepper.step()
                    each.zero_grad()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.full_tensor(), theirs)
        opt.backward(model(data[0]).mean())
        clip_grad_norm_(model.parameters(), 1.0)
        with pytest.raises(ArgumentError, match="max_norm="):
            opt.step()
        opt.close()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("way", ["plain", "weighted", "twice", "micro", "padded"])
def test_a_window_is_the_mean_over_its_rows(world, pair, data, way):
    model, reference = pair()
    opt = wrap(world, model, accumulate=3, reproducible=way == "micro")
    options = {"micro": {"micro_batch_size": 4}, "padded": {"pad": True}}.get(way, {})
    loader = load(world, [{"x": row} for row in data[0].numpy()], **options)
    for batch in loader:
        x = batch["x"][batch["valid"]] if way == "padded" else batch["x"]
        if way == "micro":
            for part in loader.micro_batches(batch):
                opt.backward(error(model, part["x"]))
        elif way == "plain":
            error(model, x).backward()
        else:
            for _ in range(1 + (way == "twice")):
                opt.backward(error(model, x))
        opt.step()
    error(reference, data[0]).backward()
    SGD(reference.parameters(), 0.1).step()
    assert_same(world, model, reference)


def test_two_optimizers_of_one_model_weight_it_once(world, pair, data):
    def program(model, opt, batches):
        other = wrap(world, model) if isinstance(opt, DistributedOptimizer) else None
        by_hand(model, opt, batches)
        if other:
            other.close()

    compare(world, pair, data[0], program, load(world, data[0]))


@pytest.mark.parametrize(
    ("way", "cause"),
    [("plain", "Call opt.backward"), ("listed", "within that loop"), ("samples", "times for")],
)
def test_weights_that_cannot_be_known(world, several, pair, data, way, cause):
    opt = wrap(world, model := pair()[0])
    loader = load(world, data[0], micro_batch_size=None if way == "samples" else 2)
    batch = next(iter(loader))
    if way == "plain":
        for part in loader.micro_batches(batch):
            (error(model, part) * len(part) / len(batch)).backward()
    else:
        for part in batch.split(1) if way == "samples" else list(loader.micro_batches(batch)):
            opt.backward(error(model, part), last=False)
    with pytest.raises(ArgumentError, match=cause):
        opt.step()


def by_norm_by_hand(params):
    norm = sum(p.grad.data.norm().item() ** 2 for p in params) ** 0.5
    for p in params:
        p.grad.data.mul_(1 / (1 + norm))


CLIPS = {
    "norm": lambda params: clip_grad_norm_(params, 0.01),
    "foreach": lambda params: clip_grad_norm_(params, 0.01, foreach=True),
    "value": lambda params: clip_grad_value_(params, 0.01),
    "data": lambda params: params[0].grad.data.clamp_(-0.01, 0.01),
    "replaced": lambda params: setattr(params[0], "grad", params[0].grad.sign()),
    "by hand": by_norm_by_hand,
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("way", ["plain", "weighted", "unscaled"])
def test_clipping_before_the_mean_is_refused_on_all_ranks(world, pair, data, clip, way):
    model, reference = pair()
    opt = wrap(world, model)
    plain = SGD(reference.parameters(), 0.1, 0.9)

    def step(each, stepper, clips):
        scaler = torch.amp.GradScaler("cpu", 4, enabled=way == "unscaled")
        stepper.zero_grad()
        loss = scaler.scale(error(each, data[0]))
        stepper.backward(loss) if way == "weighted" and stepper is opt else loss.backward()
        scaler.unscale_(stepper)
        if clips and world.rank == 0:
            CLIPS[clip](list(each.parameters()))
        scaler.step(stepper)

    for _ in range(3):
        step(model, opt, False)
        step(reference, plain, False)
    if world.size == 1 and way != "weighted":
        step(model, opt, True)
        step(reference, plain, True)
    else:
        with pytest.raises(ArgumentError, match="max_norm="):
            step(model, opt, True)
    assert_same(world, model, reference)


def test_clipping_what_autograd_grad_has_returned_is_refused(world, several, pair, data):
    opt = wrap(world, model := pair()[0])
    params = list(model.parameters())
    for param, grad in zip(params, torch.autograd.grad(error(model, data[0]), params), strict=True):
        param.grad = grad
    clip_grad_norm_(params, 0.01)
    with pytest.raises(ArgumentError, match="max_norm="):
        opt.step()


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_clipping_in_a_backward_hook_is_refused(world, several, pair, data, is_late, in_place):
    def clip(grad):
        if not in_place:
            return torch.clamp(grad, -0.01, 0.01)
        grad.data.clamp_(-0.01, 0.01)
        return None

    model = pair()[0]
    if not is_late:
        model[0].weight.register_hook(clip)
    opt = wrap(world, model)
    if is_late:
        model[0].weight.register_hook(clip)
    with pytest.raises(ArgumentError, match="backward hook clips"):
        usual(model, opt, load(world, data[0]))


def test_backward_hooks_may_mask_and_log(world, pair, data):
    def program(model, opt, batches):
        seen = []
        weight = model[0].weight
        with (
            weight.register_hook(lambda grad: seen.append(grad.clamp(-1, 1))),
            weight.register_hook(lambda grad: grad * (weight > 0)),
        ):
            usual(model, opt, batches)
        assert len(seen) == 3

    compare(world, pair, data[0], program, load(world, data[0]))


def test_clipping_in_a_hook_of_the_step(world, pair, data):
    def program(model, opt, batches):
        with opt.register_step_pre_hook(lambda *_: clip_grad_value_(model.parameters(), 0.01)):
            usual(model, opt, batches)

    compare(world, pair, data[0], program, load(world, data[0]))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_line_search_over_uneven_batches(world, several, pair, data, weighted):
    model, reference = (each.double() for each in pair())
    rows = data[0].double()
    loader = load(world, rows)
    options = {"max_iter": 2, "line_search_fn": "strong_wolfe"}
    opt = DistributedOptimizer(world, model, torch.optim.LBFGS(model.parameters(), **options))
    plain = torch.optim.LBFGS(reference.parameters(), **options)

    def mine():
        opt.zero_grad()
        batches = []
        for x in loader:
            batches.append(x.clone())
            opt.backward(error(model, x)) if weighted else error(model, x).backward()
        return error(model, torch.cat(batches)).detach()

    def whole():
        plain.zero_grad()
        loss = error(reference, rows)
        loss.backward()
        return loss

    if weighted:
        opt.step(mine)
        plain.step(whole)
    else:
        with pytest.raises(ArgumentError, match="line search needs"):
            opt.step(mine)
    assert_same(world, model, reference)


def test_half_precision_by_hand(world, data):
    model = nn.Linear(6, 1, bias=False, dtype=torch.bfloat16)
    nn.init.zeros_(model.weight)
    opt = DistributedOptimizer(world, model, SGD(model.parameters(), 1.0))
    for x in load(world, data[0]):
        model(x.bfloat16()).mean().backward()
    opt.step()
    expected = -sum(x.mean(0) for x in data[0].split(SIZE))
    torch.testing.assert_close(model.weight[0].float(), expected, atol=0.02, rtol=0.01)


def test_the_compiler_may_look_at_gradients(world, pair, data):
    model, reference = pair()
    opt = wrap(world, model)
    compiled = torch.compile(model, backend="eager", dynamic=False)
    for x in data[0].split(12):
        opt.backward(error(compiled, x), len(x))
    opt.step()
    error(reference, data[0]).backward()
    SGD(reference.parameters(), 0.1).step()
    assert_same(world, model, reference)


def test_a_sharded_step_keeps_no_gradient_to_add_to(world, several, pair, data):
    model, _ = pair()
    opt = wrap(world, model, shard=True)
    with pytest.raises(ArgumentError, match=r"Call opt\.zero_grad"):
        for _ in range(2):
            model(data[0]).mean().backward()
            opt.step()
    opt.close()


def test_a_term_added_by_hand_is_refused_if_a_rank_has_no_last_rows(world, several, pair, data):
    model, _ = pair()
    opt = wrap(world, model)
    for x in hpcload.Loader(world, data[0][: world.size + 1], global_batch_size=world.size):
        model(torch.as_tensor(x)).mean().backward()
    for param in model.parameters():
        param.grad.add_(param.data, alpha=0.1)
    with pytest.raises(ArgumentError, match="Add it to the loss"):
        opt.step()
