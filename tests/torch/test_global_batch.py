"""BatchNorm and all_gather on real ranks, against plain PyTorch on the whole batch."""

import copy
import io
import re
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD
from torch.utils.checkpoint import checkpoint

import hpcload
from hpcload.comm.world import channel_of
from hpcload.torch import DistributedOptimizer, all_gather
from tests.cluster.launch import ROOT
from tests.torch.helpers import assert_same, uneven

pytestmark = pytest.mark.mpi

PAGE = ROOT / "docs/global-batch.md"


def lopsided(world, rows):
    """Every rank but the first has one row."""
    stop = len(rows) - world.size + 1 + world.rank
    return rows[stop - 1 if world.rank else 0 : stop]


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """Each wrap would collect garbage, which takes longer than these models train."""
    monkeypatch.setattr("hpcload.comm.context.gc", types.SimpleNamespace(collect=int))


def net(norm=nn.BatchNorm1d, **options):
    first = nn.Linear(6, 8), norm(8, **options), nn.ReLU(inplace=True)
    return nn.Sequential(*first, nn.Linear(8, 4), norm(4, **options), nn.Tanh(), nn.Linear(4, 2))


def wrap(world, model, **options):
    return DistributedOptimizer(world, model, SGD(model.parameters(), 0.1), **options)


def plain_loss(model, x):
    return (model(x) - x[:, :2]).square().mean()


def step_alone(model, loss):
    model.zero_grad()
    loss.backward()
    SGD(model.parameters(), 0.1).step()


def train(opt, model, rows, loss=plain_loss):
    opt.zero_grad()
    if len(rows):
        opt.backward(loss(model, rows), len(rows))
    opt.step()


def compare(world, models, x, loss=plain_loss, whole=None, tolerance=1e-5, **options):
    ours, reference = models
    opt = wrap(world, ours, **options)
    for split in uneven, lopsided:
        train(opt, ours, split(world, x), loss)
        step_alone(reference, (whole or loss)(reference, x))
    assert_same(world, ours, reference, tolerance)
    opt.close()


class NormThenAct(nn.BatchNorm1d):
    """Overrides forward, and counts no batches."""

    def forward(self, x):
        running = self.running_mean, self.running_var
        x = nn.functional.batch_norm(x, *running, self.weight, self.bias, self.training, 0.3)
        return x.sin()


def partly_frozen():
    model = net()
    model[1].eval()
    model[4].requires_grad_(False)
    return model


MODELS = {
    "plain": net,
    "cumulative": lambda: net(momentum=None),
    "not affine": lambda: net(affine=False),
    "untracked": lambda: net(track_running_stats=False),
    "untracked in eval mode": lambda: net(track_running_stats=False).eval(),
    "sync": lambda: net(nn.SyncBatchNorm),
    "subclass": lambda: net(NormThenAct),
    "frozen": partly_frozen,
    "on the input": lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_batch_norm_is_that_of_one_process(world, pair, data, name):
    compare(world, pair(MODELS[name]), data[0])


@pytest.mark.parametrize("options", [{"shard": True}, {"algorithm": "torch"}], ids=str)
def test_other_ways_to_sum_gradients(world, pair, data, options):
    compare(world, pair(net), data[0], **options)


def contrast(gather):
    def loss(model, x):
        z = model(x)
        return ((z @ gather(z).T).logsumexp(1) + gather(x[:, 0] > 0).sum() * z[:, 0] / 9).mean()

    return loss


@pytest.mark.parametrize("on_device", [False, True])
def test_all_gather_gives_the_gradient_of_one_process(world, pair, data, on_device, monkeypatch):
    if on_device:  # the way of CUDA tensors, over Gloo
        monkeypatch.setattr("hpcload.torch.global_batch.state._HOST_DEVICES", ())
    losses = contrast(lambda x: all_gather(world, x)), contrast(lambda x: x)
    algorithm = "torch" if on_device else "auto"
    compare(world, pair(net), data[0], *losses, algorithm=algorithm)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64], ids=str)
def test_all_gather_keeps_the_bits_of_any_rows(world, dtype):
    whole = torch.arange(-9000.0, 9000).view(3, 6000).T.to(dtype)
    assert torch.equal(all_gather(world, uneven(world, whole)), whole)
    assert all_gather(world, whole[:0]).shape == (0, 3)
    assert all_gather(world, whole[:1, :0]).shape == (world.size, 0)
    if dtype.is_floating_point or dtype.is_complex:
        mine = uneven(world, whole[:7]).clone().requires_grad_()
        all_gather(world, mine).mul_(2).real.sum().backward()
        assert torch.equal(mine.grad, torch.full_like(mine, 2 * world.size))


def test_all_gather_refuses_on_every_rank(world):
    last = world.rank == world.size - 1
    with pytest.raises(TypeError, match="takes a tensor, not list"):
        all_gather(world, [1] if last else torch.ones(1))
    with pytest.raises(ValueError, match="scalar"):
        all_gather(world, torch.ones(()))
    if world.size > 1:
        with pytest.raises(hpcload.MismatchError, match=r"row shape \(2,\).*row shape \(3,\)"):
            all_gather(world, torch.ones(1, 2 + last))
    loader = hpcload.Loader(world, np.ones((2, 3)), global_batch_size=2, micro_batch_size=2)
    for batch in loader:
        with pytest.raises(ValueError, match="within a micro-batch"):
            for piece in loader.micro_batches(batch):
                all_gather(world, torch.from_numpy(piece))
            world.barrier()


def test_images_in_channels_last_under_autocast(world, pair):
    def build():
        layers = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Tanh()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def loss(model, x):
        with torch.autocast("cpu"):
            out = model(x)
        assert out.dtype == torch.bfloat16
        assert out.is_contiguous(memory_format=torch.channels_last)
        return (out.float() - x[:, :1]).square().mean()

    x = torch.randn(9, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    compare(world, pair(build), x, loss, tolerance=3e-3)


def test_float64_far_from_zero(world, pair, data):
    models = pair(lambda: nn.BatchNorm1d(6).double())
    x = data[0].double() + 1e7
    compare(world, models, x, lambda m, x: m(x).sin().mean(), tolerance=1e-7)


def forces(gather):
    def loss(model, x):
        x = x.clone().requires_grad_()
        z = model(x)
        energy = (z @ gather(z).T).tanh().sum() / 20
        (force,) = torch.autograd.grad(energy, x, create_graph=True)
        return (force - x.detach()).square().mean() + z.square().mean()

    return loss


def test_double_backward(world, pair, data):
    losses = forces(lambda x: all_gather(world, x)), forces(lambda x: x)
    compare(world, pair(lambda: net().double()), data[0].double(), *losses, tolerance=1e-10)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(world, pair, data, reentrant):
    def loss(model, x):
        hidden = checkpoint(model[1:5], model[0](x), use_reentrant=reentrant)
        return (model[5:](hidden) - x[:, :2]).square().mean()

    compare(world, pair(net), data[0], loss)


def test_a_compiled_model(world, pair, data):
    ours, reference = pair(net)
    compiled = torch.compile(ours, backend="eager")
    compare(
        world,
        (ours, reference),
        data[0],
        lambda _, x: plain_loss(compiled, x),
        plain_loss,
    )


def loader_of(world, x, **options):
    return hpcload.Loader(world, x.numpy(), shuffle=False, device="cpu", **options)


@pytest.mark.parametrize("way", ["backward", "scaler", "autograd.grad", "opt.backward"])
def test_the_loaders_rows_weigh_by_default(world, pair, data, way):
    ours, reference = pair(net)
    opt = wrap(world, ours)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")
    x = data[0][:14]
    for rows in loader_of(world, x, global_batch_size=7):
        opt.zero_grad()
        loss = plain_loss(ours, rows)
        if way == "autograd.grad":
            params = list(ours.parameters())
            for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
                param.grad = grad
        elif way == "opt.backward":
            opt.backward(loss)
        else:
            scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
    for rows in x.split(7):
        step_alone(reference, plain_loss(reference, rows))
    assert_same(world, ours, reference)


def test_a_rank_without_rows_runs_ahead_through_a_window(world, pair, data):
    ours, reference = pair(lambda: net(momentum=None))
    opt = wrap(world, ours, accumulate=3)
    x = data[0]
    batches = x[:7], x[7:12], x[12:]
    for batch, split in zip(batches, (uneven, lopsided, uneven), strict=True):
        train(opt, ours, split(world, batch))
    step_alone(reference, sum(plain_loss(reference, each) * len(each) for each in batches) / 23)
    assert_same(world, ours, reference)


def test_a_rank_without_rows_runs_ahead_to_its_next_batch(world):
    x = torch.arange(5.0)
    found = []
    for _ in range(2):
        for rows in loader_of(world, x, global_batch_size=4):
            if len(rows):
                found.append(all_gather(world, rows).tolist())
    world.barrier()
    assert found == ([[0, 1, 2, 3], [4]] if world.rank == 0 else [[0, 1, 2, 3]]) * 2


def test_a_rank_without_rows_answers_from_any_collective(world, pair, data):
    ours, reference = pair(net)
    opt = wrap(world, ours)
    rows = uneven(world, data[0])
    for size in 1, 100_000:
        opt.zero_grad()
        loss = plain_loss(ours, rows) if len(rows) else None
        assert (world.allreduce(np.full(size, len(rows))) == 23).all()
        opt.backward(loss, len(rows))
        assert world.broadcast(world.rank) == 0
        opt.step()
        step_alone(reference, plain_loss(reference, data[0]))
    assert_same(world, ours, reference)


def test_lbfgs(world, pair, data):
    ours, reference = pair(lambda: net().double())
    x = data[0].double()
    rows = uneven(world, x)
    opt = DistributedOptimizer(world, ours, torch.optim.LBFGS(ours.parameters(), max_iter=3))

    def closure():
        opt.zero_grad()
        if len(rows):
            loss = plain_loss(ours, rows)
            opt.backward(loss, len(rows))
            return loss
        return None

    def whole():
        reference.zero_grad()
        loss = plain_loss(reference, x)
        loss.backward()
        return loss

    opt.step(closure)
    torch.optim.LBFGS(reference.parameters(), max_iter=3).step(whole)
    assert_same(world, ours, reference, 1e-8)


def test_a_gan(world, pair, data):
    def run(model, real, noise, step):
        generator, critic = model
        if real is None:
            step(1, None)
            step(0, None)
            return
        fake = generator(noise)
        step(1, (critic(fake.detach()).sigmoid() - critic(real).sigmoid()).mean())
        step(0, -critic(fake).sigmoid().mean())

    def critic():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))

    ours, reference = pair(lambda: nn.ModuleList([net(), critic()]))
    opts = [wrap(world, part) for part in ours]

    def step(k, loss):
        opts[k].zero_grad()
        opts[k].backward(loss, len(real))
        opts[k].step()

    for split in uneven, lopsided:
        noise, real = (split(world, each) for each in data)
        run(ours, real if len(real) else None, noise, step)
        run(reference, data[1], data[0], lambda k, loss: step_alone(reference[k], loss))
    assert_same(world, ours, reference)


@pytest.mark.parametrize("passes", [1, 2])
def test_rows_without_a_loss_still_carry_the_others_gradient(world, several, pair, data, passes):
    ours, reference = pair(net)
    first = DistributedOptimizer(world, ours, SGD(ours[:2].parameters(), 0.1))
    second = DistributedOptimizer(world, ours, SGD(ours[2:].parameters(), 0.1))
    x = data[0]
    labelled = torch.arange(23) <= 23 - world.size

    def loss(model, x, mask):
        errors = sum(model(x * (1 + k)).square().sum(1) for k in range(passes))
        return (errors * mask).sum() / mask.sum()  # NaN where no row has a label

    mask = lopsided(world, labelled)
    first.backward(loss(ours, lopsided(world, x), mask), int(mask.sum()))
    second.backward(None, int(mask.sum()))
    first.step()
    second.step()
    step_alone(reference, loss(reference, x, labelled))
    assert_same(world, ours, reference)


def test_only_one_rank_uses_the_result(world, several, pair, data):
    ours, reference = pair(lambda: nn.ModuleList([net(), nn.BatchNorm1d(2)]))
    opt = wrap(world, ours)
    x = data[0]
    rows = lopsided(world, x)

    def loss():
        z = ours[0](rows)
        extra = ours[1](z).sin().mean() + all_gather(world, z).sin().mean()
        return z.square().mean() + (extra if world.rank == 0 else 0)

    opt.backward(loss(), len(rows))
    opt.step()
    z = reference[0](x)
    first = slice(24 - world.size)
    extra = reference[1](z)[first].sin().mean() + z.sin().mean()
    step_alone(reference, z.square().mean() + extra * len(x[first]) / 23)
    assert_same(world, ours, reference)
    with pytest.raises(hpcload.MismatchError, match=r"Only rank 0 .* backward pass of all_gather"):
        loss().backward()
        world.barrier()


def test_a_weight_that_comes_too_late_is_refused(world, several, pair, data):
    ours, _ = pair(net)
    opt = wrap(world, ours)
    plain_loss(ours, lopsided(world, data[0])).backward()
    with pytest.raises(ValueError, match=r"got the weight \d, but .* with the weight 1"):
        opt.backward(None, 2 + world.rank)


class Experts(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, 2), nn.BatchNorm1d(2))
        self.experts = nn.ModuleList(nn.BatchNorm1d(2) for _ in range(3))
        self.last = nn.BatchNorm1d(2)
        self.order = order

    def forward(self, x):
        hidden = self.first(x).tanh()
        out = torch.zeros_like(hidden)
        for k in self.order:
            chosen = x[:, 5] == k
            if chosen.any():
                out[chosen] = self.experts[k](hidden[chosen]).tanh()
        return self.last(out)


def test_layers_that_only_some_ranks_use(world, pair, data):
    x = data[0].clone()
    x[:, 5] = torch.arange(23) // 8
    compare(world, pair(lambda: Experts([0, 1, 2])), x)
    if world.size > 1:
        model = Experts([2, 1, 0])
        opt = wrap(world, model)
        with pytest.raises(hpcload.MismatchError, match=r"'experts.0' in different orders"):
            train(opt, model, x[:4] if world.rank else x)


def test_a_forward_pass_on_one_rank_alone(world, pair, data):
    ours, reference = pair(lambda: net(momentum=None))
    opt = wrap(world, ours)
    x = data[0][:16]
    sample = data[0][16:]

    def look(model, is_seen, with_grad):
        if is_seen:
            with torch.set_grad_enabled(with_grad):
                model(sample)

    for model, each in (ours, world), (reference, None):
        is_seen = each is None or world.rank == 0
        look(model, is_seen, True)
        for rows in loader_of(world, x, global_batch_size=8) if each else x.split(8):
            look(model, is_seen, False)
            if each:
                train(opt, model, rows)
            else:
                step_alone(model, plain_loss(model, rows))
            look(model, is_seen, True)
    assert hpcload.check_replicas(world, ours) == []
    assert_same(world, ours, reference)
    if world.size > 1:  # with no loader, nothing tells that pass from the others' training
        with pytest.raises(hpcload.MismatchError, match="only one rank's in eval mode"):
            look(ours, world.rank == 0, True)
            train(opt, ours, lopsided(world, x))


def test_a_rank_that_is_leaving_answers(world, several):
    with hpcload.init(world.comm) as inner:
        model = nn.BatchNorm1d(1, momentum=1.0)
        wrap(inner, model)
        if world.rank == 0:
            model(torch.tensor([[1.0], [3.0]]))
    assert model.running_mean.item() == 2


def test_one_value_in_the_global_batch_is_refused(world, data):
    model = net()
    opt = wrap(world, model)
    with pytest.raises(ValueError, match=r"more than (one|1) value"):
        train(opt, model, data[0][: world.rank == 0])


def train_in_micro_batches(world, model, x, **options):
    opt = wrap(world, model, **options)
    loader = loader_of(world, x, global_batch_size=18, micro_batch_size=3)
    for batch in loader:
        opt.zero_grad()
        for piece in loader.micro_batches(batch):
            opt.backward(plain_loss(model, piece), len(piece), last=False)
        opt.step()


@pytest.mark.parametrize("name", ["plain", "cumulative"])
def test_micro_batches_are_normalised_each_by_itself(world, alone, pair, data, name):
    x = data[0][:21]  # the last batch has one micro-batch
    ours, reference = pair(MODELS[name])
    exact, single = copy.deepcopy(reference), copy.deepcopy(reference)
    train_in_micro_batches(world, ours, x)
    for batch in x.split(18):
        losses = [plain_loss(reference, piece) for piece in batch.split(3)]
        step_alone(reference, torch.stack(losses).mean())
    assert_same(world, ours, reference, 1e-4)
    train_in_micro_batches(world, exact, x, reproducible=True)
    train_in_micro_batches(alone, single, x, reproducible=True)
    assert_same(world, exact, single, 0)
    assert_same(world, exact, reference, 1e-4)


def test_micro_batches_move_the_statistics_with_no_step(world, pair, data):
    ours, reference = pair(net)
    wrap(world, ours)
    loader = loader_of(world, data[0], global_batch_size=20, micro_batch_size=5)
    with torch.no_grad():
        for batch in loader:
            for piece in loader.micro_batches(batch):
                ours(piece)
        for piece in data[0].split(5):
            reference(piece)
    world.barrier()
    assert_same(world, ours, reference)


def test_what_cannot_be_that_of_one_process_is_refused(world, several, data):
    class Own(nn.BatchNorm1d):
        def forward(self, x):
            return x - x.mean(0)

    model = net(Own)
    wrap(world, model)
    with pytest.raises(ValueError, match=r"Own does not call torch.nn.functional.batch_norm"):
        model(data[0])
    with pytest.raises(ValueError, match="TorchScript"), warnings.catch_warnings(action="ignore"):
        wrap(world, torch.jit.script(net()))
    with pytest.raises(ValueError, match="batch_norm must be"):
        wrap(world, net(), batch_norm="node")
    with pytest.raises(ValueError, match='batch_norm="local"'):
        wrap(world, net(), batch_norm="local", reproducible=True)
    model = net()
    wrap(world, model, reproducible=True)
    with pytest.raises(ValueError, match="trains only within micro-batches"):
        model(data[0])
    wrap(world, model)
    loader = loader_of(world, data[0][:20], global_batch_size=20, micro_batch_size=2)
    for batch in loader:
        pieces = list(loader.micro_batches(batch))
        with pytest.raises(ValueError, match="not from a list"):
            model(pieces[0])


def test_local_batches_and_the_life_of_a_wrap(world, alone, several, data):
    def is_global(model):
        return bool(
            model(torch.tensor([[0.0], [1.0]]) + world.rank * 9)[0, 0].abs().sub(1).abs() > 0.01
        )

    model = nn.BatchNorm1d(1)
    before = set(vars(model))
    first, second = wrap(world, model), wrap(world, model)
    first.close()
    assert world.allreduce(np.array(is_global(model)), "max")
    second.close()
    assert set(vars(model)) == before
    wrap(world, model)
    wrap(alone, model)
    assert set(vars(model)) == before
    wrap(world, model)
    opt = wrap(world, model, batch_norm="local")
    model.reset_running_stats()
    assert not is_global(model)
    opt.backward(model.weight.sum())
    opt.step()
    assert model.running_mean.item() == pytest.approx(0.1 * (0.5 + 4.5 * (world.size - 1)))


def test_copies_are_plain(world, pair, data):
    ours, reference = pair(net)
    wrap(world, ours)
    file = io.BytesIO()
    torch.save(ours, file)
    assert b"hpcload" not in file.getvalue()
    file.seek(0)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(ours).eval()
    assert torch.equal(scripted(data[0]), copy.deepcopy(reference).eval()(data[0]))
    points = channel_of(world).sync_points
    for each in copy.deepcopy(ours), torch.load(file, weights_only=False):
        assert torch.equal(each(data[0]), copy.deepcopy(reference)(data[0]))
        assert each[1].num_batches_tracked == 1
    ours.eval()(data[0])
    assert channel_of(world).sync_points == points
    assert_same(world, ours, reference, 0)


def test_a_layer_takes_one_sync_point_each_way(world, several, data):
    counts = []
    for way in "local", "global":
        model = net()
        opt = wrap(world, model, batch_norm=way)
        before = channel_of(world).sync_points
        opt.backward(plain_loss(model, data[0]), 1)
        counts.append(channel_of(world).sync_points - before)
        opt.step()
    assert counts == [0, 2 * 2 + 1]


def test_a_resume_on_another_rank_count(world, alone, pair, data, folder):
    _, reference = pair(net)
    for each in world, alone, world:
        if each is world or world.rank == 0:
            model, _ = pair(net)
            opt = wrap(each, model)
            with hpcload.Run(each, folder, state={"m": model, "opt": opt}, progress=False) as run:
                train(opt, model, lopsided(each, data[0]))
                run.step()
        world.barrier()
        step_alone(reference, plain_loss(reference, data[0]))
    assert_same(world, model, reference)


def test_fsdp(world, pair, data):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    hpcload.torch.init_process_group(world)
    try:
        ours = pair(lambda: net(nn.SyncBatchNorm))[1]
        reference = pair(net)[1]
        mesh = init_device_mesh("cpu", (world.size,))
        for part in ours[3], ours:
            fully_shard(part, mesh=mesh)
        opt = wrap(world, ours, algorithm="torch")
        for split in uneven, lopsided:
            rows = split(world, data[0])
            opt.zero_grad()
            opt.backward(plain_loss(ours, rows), len(rows))
            opt.step()
            step_alone(reference, plain_loss(reference, data[0]))
        state = ours.state_dict()
        whole = {k: x.full_tensor() if hasattr(x, "full_tensor") else x for k, x in state.items()}
        torch.testing.assert_close(whole, reference.state_dict())
        opt.close()
    finally:
        dist.destroy_process_group()


def test_the_losses_of_the_manual(world, alone, data):
    code = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.S | re.M)
    recipes = [block for block in code if block.startswith("def ")]
    assert len(recipes) == 4
    x = data[0].double()
    for recipe in recipes:
        models = []
        for each in world, alone:
            names = {"torch": torch, "F": nn.functional, "all_gather": all_gather, "world": each}
            exec(recipe, names)
            loss = names[re.match(r"def (\w+)", recipe)[1]]
            torch.manual_seed(0)
            layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4)
            models.append(nn.Sequential(*layers).double())
            opt = wrap(each, models[-1])
            for split in uneven, lopsided:
                rows = split(each, x)
                batch = {"x": rows, "other": rows.flip(1), "y": rows[:, :4].argmax(1)}
                batch |= {"energy": rows[:, 0], "force": rows.sin()}
                train(opt, models[-1], rows, lambda m, _, f=loss, b=batch: f(m, b))
        assert_same(world, *models, 1e-10)


@pytest.mark.parametrize("way", ["outside", "wrapped too", "eval", "local", "same rows"])
def test_a_teacher_does_not_normalise_its_own_rows_in_silence(world, several, data, way):
    student = net()
    teacher = copy.deepcopy(student).requires_grad_(False).train(way != "eval")
    whole = nn.ModuleList([student, teacher]) if way == "wrapped too" else student
    batch_norm = "local" if way == "local" else "global"
    opt = DistributedOptimizer(world, whole, SGD(student.parameters(), 0.1), batch_norm=batch_norm)
    x = data[0][4 * world.rank : 4 * world.rank + 4]
    for param in teacher.parameters():
        param.fill_(0.5)

    def loss(model, rows):
        return (model(rows) - teacher(data[0][:4] if way == "same rows" else rows)).square().mean()

    if way == "outside":
        with pytest.raises(hpcload.ArgumentError, match=r"BatchNorm1d\(.\) outside the wrapped"):
            train(opt, student, x, loss)
    else:
        for _ in range(3):
            train(opt, student, x, loss)
        assert student[1].num_batches_tracked == 3
    opt.close()
