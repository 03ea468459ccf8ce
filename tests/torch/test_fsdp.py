"""FSDP2: the exact weighted mean around it, and checkpoints of its shards."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss

import hpcload
from hpcload.torch import DistributedOptimizer
from tests.torch.helpers import uneven

pytestmark = [pytest.mark.mpi, pytest.mark.slow]


@pytest.fixture
def sharded(world, pair):
    """Makes rank 0's model, sharded over a mesh of that shape."""

    def sharded(*shape):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        model = pair()[1]
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    hpcload.torch.init_process_group(world, "gloo")
    yield sharded
    dist.destroy_process_group()


def train(world, model, opt, data):
    rows = uneven(world, torch.arange(23))
    for part in rows.tensor_split(2):  # a rank with no rows runs the model too
        opt.zero_grad()
        opt.backward(mse_loss(model(data[0][part]), data[1][part]), len(part))
        opt.step()


def train_alone(model, opt, data):
    opt.zero_grad()
    mse_loss(model(data[0]), data[1]).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    opt.step()
    return norm.item()


def test_it_trains_as_one_process_and_resumes_however_it_is_sharded(
    world, alone, sharded, pair, data, folder
):
    reference, size = pair()[1], world.size
    plain = optim.AdamW(reference.parameters(), 0.01)
    for mesh in (size,), "shard", (size // 2, 2) if size == 4 else (size, 1), "alone", (size,):
        each = alone if mesh == "alone" else world
        norm = train_alone(reference, plain, data)
        if each is world or world.rank == 0:
            model = pair()[1] if isinstance(mesh, str) else sharded(*mesh)
            options = {"max_norm": 0.1, "accumulate": 2, "algorithm": "torch"}
            adamw = optim.AdamW(model.parameters(), 0.01)
            opt = DistributedOptimizer(each, model, adamw, shard=mesh == "shard", **options)
            state = {"model": model, "opt": opt}
            with hpcload.Run(each, folder, state=state, check_every=1, progress=False) as run:
                train(each, model, opt, data)
                run.step()
            assert opt.norm == pytest.approx(norm, 1e-4)
        world.barrier()
        saved = hpcload.load_checkpoint(folder)
        torch.testing.assert_close(saved["model"], reference.state_dict())
        torch.testing.assert_close(saved["opt"]["state"], plain.state_dict()["state"])


def test_an_object_of_the_programs_own_gets_its_shards_back(world, sharded, pair, data, folder):
    class Training:
        def __init__(self):
            self.model = sharded(world.size)
            self.opt = optim.SGD(self.model.parameters(), 0.1, 0.9)

        def state_dict(self):
            both = get_state_dict(self.model, self.opt)
            return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))

        def load_state_dict(self, state):
            set_state_dict(self.model, self.opt, **state)

    reference = pair()[1]
    plain = optim.SGD(reference.parameters(), 0.1, 0.9)
    for _ in range(2):
        with hpcload.Run(world, folder, state={"all": (ours := Training())}, progress=False):
            for model, opt in (ours.model, ours.opt), (reference, plain):
                opt.zero_grad()
                mse_loss(model(data[0]), data[1]).backward()
                opt.step()
    saved = hpcload.load_checkpoint(folder)["all"]["model_state_dict"]
    torch.testing.assert_close(dict(saved), dict(reference.state_dict()))


def test_what_would_be_wrong_is_refused(world, sharded, pair):
    model = sharded(world.size)
    for options in {"reproducible": True}, {"algorithm": "torch", "shard": True}:
        with pytest.raises(ValueError, match="exchanged twice"):
            DistributedOptimizer(world, model, optim.SGD(model.parameters()), **options)
    model = nn.Sequential(model, nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"'1\.bias' is not sharded as the others"):
        DistributedOptimizer(world, model, optim.SGD(model.parameters()), algorithm="torch")


def test_replicas_of_the_shards_start_alike_and_edits_stay(world, sharded, pair, data):
    model, reference = pair()
    fully_shard(model, mesh=init_device_mesh("cpu", (world.size, 1), mesh_dim_names=("a", "b")))
    opt = DistributedOptimizer(world, model, optim.SGD(model.parameters()), algorithm="torch")
    with torch.no_grad():
        torch.testing.assert_close(model(data[0]), reference(data[0]))
    with opt.edit_parameters():
        model[2].bias.fill_(world.rank + 5)
    assert model.state_dict()["2.bias"].full_tensor().tolist() == [5, 5]


class Heads(nn.Module):
    """Has a head for each rank, and one that none uses."""

    def __init__(self, count):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(count + 1))

    def forward(self, x, task, run_all=False):
        if run_all:
            return [head(x) for head in self.heads][task].square().mean()
        return self.heads[task](x).square().mean()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_each_rank_may_use_its_own_head(world, sharded, pair, data, set_to_none):
    model, reference = (pair(lambda: Heads(world.size))[1] for _ in range(2))
    fully_shard(model, mesh=init_device_mesh("cpu", (world.size,)))
    plain, inner = (
        optim.SGD(each.parameters(), 0.1, 0.9, weight_decay=0.1) for each in (reference, model)
    )
    opt = DistributedOptimizer(world, model, inner, algorithm="torch")
    x = data[0]
    for tasks in range(world.size), [0] * world.size, range(world.size):
        opt.zero_grad(set_to_none)
        opt.backward(model(x[world.rank :], -1), 0, last=False)  # which makes no head used
        opt.backward(model(x[world.rank :], tasks[world.rank]), 1 + world.rank)
        opt.step()
        plain.zero_grad(set_to_none)
        losses = (reference(x[k:], task) * (1 + k) for k, task in enumerate(tasks))
        (sum(losses) / sum(range(world.size + 1))).backward()
        plain.step()
    whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
    torch.testing.assert_close(whole, dict(reference.state_dict()))


@pytest.mark.parametrize(("run_all", "cause"), [(False, "forward"), (True, "backward")])
def test_heads_that_are_sharded_apart_are_refused(world, several, sharded, data, run_all, cause):
    model = Heads(world.size)
    mesh = init_device_mesh("cpu", (world.size,))
    for each in *model.heads, model:
        fully_shard(each, mesh=mesh)
    opt = DistributedOptimizer(world, model, optim.SGD(model.parameters()), algorithm="torch")
    with pytest.raises(ValueError, match=f"{cause} pass .*'heads.0' while .*holds all heads"):
        opt.backward(model(data[0], world.rank, run_all), 1)
        opt.step()
