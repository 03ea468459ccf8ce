"""Gradients that stay on their device. Most tests run on the CPU with Gloo, and on any GPU."""

import collections
import gc
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.functional import mse_loss

import hpcload
from hpcload.gradients.options import Options
from hpcload.torch import DistributedOptimizer, compat
from hpcload.torch.backends import device_accumulator
from hpcload.torch.backends.choice import stays_on_gpu
from tests.torch.helpers import assert_same, uneven

pytestmark = pytest.mark.mpi
ON_GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("one GPU", "a GPU each")]
SHARDS = pytest.mark.parametrize("shard", [False, True])


@pytest.fixture(params=["cpu", *ON_GPUS])
def device(request, world):
    if request.param == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "one GPU":
        torch.cuda.set_device(0)
    elif 1 < world.size <= torch.cuda.device_count():
        torch.cuda.set_device(world.rank)
    else:
        pytest.skip("needs several ranks, and as many GPUs")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def wrap(world, device):
    """Wraps with the default algorithm on a GPU, and closes what it has made."""
    made = []

    def wrap(model, optimizer=None, **options):
        options.setdefault("algorithm", "torch" if device.type == "cpu" else "auto")
        optimizer = optimizer or optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
        made.append(DistributedOptimizer(world, model, optimizer, **options))
        return made[-1]

    yield wrap
    for opt in made:
        opt.close()


def shares_a_gpu(world, device):
    return device.type == "cuda" and world.size > 1 and not world.broadcast(device.index, root=1)


class Spy:
    """Stands in for a process group's backend, and lists the lengths of what is summed."""

    def __init__(self, backend):
        self.backend = backend
        self.sent = []

    def __getattr__(self, name):
        def call(*args):
            if name in ("allreduce", "reduce"):
                self.sent.append(args[0].numel())
            return getattr(self.backend, name)(*args)

        return call


@SHARDS
@pytest.mark.parametrize("way", ["default", "last", "accumulate"])
def test_accumulated_gradients_are_sent_once_during_the_last_pass(
    world, device, wrap, pair, data, monkeypatch, way, shard
):
    monkeypatch.setattr("hpcload.gradients.window._WATCHED", 2)
    monkeypatch.setattr(device_accumulator, "BUCKET_BYTES", 64)
    ours, reference = (model.to(device) for model in pair())
    x, y = (each.to(device) for each in data)
    opt = wrap(ours, shard=shard, max_norm=0.3, accumulate=3 if way == "accumulate" else 1)
    assert opt._backend.group.is_nccl == (device.type == "cuda" and not shares_a_gpu(world, device))
    spy = opt._backend.group.backend = Spy(opt._backend.group.backend)
    monkeypatch.setattr(device_accumulator.DeviceAccumulator, "late", None)  # a second copy
    plain = optim.SGD(reference.parameters(), 0.1, 0.9)
    length = sum(param.numel() for param in ours.parameters())
    for step in range(4):
        spy.sent.clear()
        opt.zero_grad()
        for k, rows in enumerate(torch.arange(23)[world.rank :: world.size].tensor_split(3)):
            assert not spy.sent
            opt.backward(mse_loss(ours(x[rows]), y[rows]), len(rows), way != "last" or k == 2)
            if way == "accumulate" and k < 2:
                opt.step()
        assert step < 2 or sum(spy.sent) == length
        opt.step()
        assert sum(spy.sent) == length
        plain.zero_grad()
        mse_loss(reference(x), y).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        plain.step()
    assert_same(world, ours, reference)


@SHARDS
def test_passes_may_vary_in_number_and_ranks_have_none(world, device, wrap, pair, data, shard):
    ours, reference = (model.to(device) for model in pair())
    x, y = (each.to(device) for each in data)
    opt = wrap(ours, shard=shard)
    plain = optim.SGD(reference.parameters(), 0.1, 0.9)
    for passes in 1, 3, 2, 3, 5:
        opt.zero_grad()
        for rows in filter(len, uneven(world, torch.arange(23)).tensor_split(passes)):
            opt.backward(mse_loss(ours(x[rows]), y[rows]), len(rows))
        opt.step()
        plain.zero_grad()
        mse_loss(reference(x), y).backward()
        plain.step()
    assert_same(world, ours, reference)


def test_mixed_dtypes_layouts_and_a_parameter_that_is_used_twice(world, device, wrap):
    def build():
        dtypes = torch.bfloat16, torch.float64, torch.float32, torch.float16
        ones = (torch.ones(2, 3, 2, 2, dtype=dtype, device=device) for dtype in dtypes)
        return nn.ParameterList(ones).to(memory_format=torch.channels_last)

    slope = torch.arange(24.0, device=device).view(2, 3, 2, 2)
    for shard in False, True:
        model = build()
        opt = wrap(model, optim.SGD(model.parameters(), 1.0), shard=shard)
        for last in False, True:
            opt.backward(sum((p * slope).sum() for p in (*model, model[2])), 0.5, last)
        opt.step()
        for k, param in enumerate(model):
            assert torch.allclose(param.float(), 1 - slope * (2 if k == 2 else 1))


def operations(action):
    """Count those that Python starts, and not what they are made of."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        action()
    counts = collections.Counter()
    for event in profile.events():
        outer = event.cpu_parent.name if event.cpu_parent else ""
        if event.name.startswith(("aten::", "c10d::", "gloo:")) and not outer.startswith("aten::"):
            counts[event.name] += 1
    return counts


@SHARDS
def test_operations_grow_with_the_buckets_and_not_with_the_tensors(
    device, wrap, monkeypatch, shard
):
    class Idle(optim.Optimizer):
        def step(self):
            pass

    def count(tensors, length):
        model = nn.ParameterList(torch.ones(length, device=device) for _ in range(tensors))
        opt = wrap(model, Idle(model.parameters(), {}), shard=shard, max_norm=0.1)

        def loss():
            return torch.cat(list(model)).square().sum()

        def step():
            opt.zero_grad()
            opt.backward(loss(), 3)
            opt.backward(loss(), 2)
            opt.step()

        def passes_alone():
            for _ in range(2):
                model.zero_grad()
                loss().backward()

        for _ in range(4):  # until the replicas are compared less often
            step()
        return (operations(step) - operations(passes_alone)).total()

    monkeypatch.setattr(device_accumulator, "BUCKET_BYTES", 1 << 14)
    few = count(24, 256)
    assert abs(count(192, 32) - few) <= 2  # the owners' cuts may fall otherwise
    assert count(192, 256) > few + 2


@pytest.mark.parametrize("options", [{}, {"shard": True}, {"reproducible": True}], ids=str)
def test_a_loader_trains_and_a_run_resumes(world, device, wrap, pair, data, folder, options):
    reference = pair()[1].to(device)
    plain = optim.SGD(reference.parameters(), 0.1, 0.9)
    sizes = {"global_batch_size": 23, "micro_batch_size": 4}
    for steps in 1, 2:
        model = pair()[0].to(device)
        opt = wrap(model, **options, **{"algorithm": "auto"} if "reproducible" in options else {})
        loader = hpcload.Loader(
            world, torch.utils.data.TensorDataset(*data), device=device, **sizes
        )
        state = {"model": model, "opt": opt, "loader": loader}
        with hpcload.Run(world, folder, state=state, progress=False) as run:
            for batch in loader.steps(steps):
                opt.zero_grad()
                for x, y in loader.micro_batches(batch):
                    opt.backward(mse_loss(model(x), y), len(x))
                opt.step()
                run.step()
        plain.zero_grad()
        mse_loss(reference(data[0].to(device)), data[1].to(device)).backward()
        plain.step()
    assert_same(world, model, reference)


@pytest.mark.parametrize("algorithm", ["hierarchical", "torch"])
@SHARDS
def test_a_default_device_is_not_where_sums_and_checkpoints_go(
    world, device, wrap, pair, data, folder, algorithm, shard
):
    """On the CPU "meta" stands in: what is made there by mistake has no values."""
    if shard and device.type == "cuda" and algorithm != "torch":
        pytest.skip("shard=True keeps a GPU's gradients there")
    x, y = (each.to(device) for each in data)
    reference = pair()[1].to(device)
    plain = optim.SGD(reference.parameters(), 0.1, 0.9)
    for _ in range(2):
        model = pair()[0].to(device)
        with torch.device("meta") if device.type == "cpu" else device:
            opt = wrap(model, algorithm=algorithm, shard=shard)
            with hpcload.Run(world, folder, state={"model": model, "opt": opt}, progress=False):
                opt.backward(mse_loss(model(x), y), len(x))
                opt.step()
        plain.zero_grad()
        mse_loss(reference(x), y).backward()
        plain.step()
    assert_same(world, model, reference)


class Average:
    """Keeps what it is given, as moving averages do."""

    def __init__(self, **tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors


def test_an_object_gets_its_tensors_back_where_it_held_them(world, device, folder, monkeypatch):
    """On the CPU, "meta" stands in for the device that they are saved from and restored to."""
    there = torch.device("meta") if device.type == "cpu" else device
    first = Average(held=torch.ones(2, device=device), late=torch.ones(2, device=device))
    with monkeypatch.context() as patch:
        patch.setattr("hpcload.trees.torch_tensors.device_of", lambda x: str(there))
        with hpcload.Run(world, folder, state={"average": first}, progress=False):
            pass

    class RestoredError(Exception):
        pass

    class Shown(Average):
        def load_state_dict(self, tensors):
            super().load_state_dict(tensors)
            raise RestoredError  # since a meta tensor could not be saved again

    for held in there, torch.device("cpu"):
        again = Shown(held=torch.zeros(2, device=held))
        with pytest.raises(hpcload.CheckpointError, match="refuses it"):
            hpcload.Run(world, folder, state={"average": again}, progress=False).__enter__()
        assert {k: x.device for k, x in again.tensors.items()} == {"held": held, "late": there}
    assert hpcload.load_checkpoint(folder)["average"]["late"].is_cpu


def test_auto_keeps_gradients_on_a_gpu_where_the_other_options_allow():
    def param(device, dtype=torch.float32):
        return SimpleNamespace(device=torch.device(device), is_complex=lambda: dtype.is_complex)

    auto = Options(1.0, "auto", False, None, "skip")
    model = [param("cuda:1"), param("cuda:1", torch.bfloat16)]
    assert stays_on_gpu(model, auto)
    for other in {"algorithm": "ring"}, {"reproducible": True}, {"compression": "bfloat16"}:
        assert not stays_on_gpu(model, auto._replace(**other))
    for other in param("cpu"), param("cuda:0"), param("cuda:1", torch.complex64):
        assert not stays_on_gpu([*model, other], auto)


def test_a_group_is_shut_down_once_its_sums_have_landed(world, device, pair, data, monkeypatch):
    ended = []
    shut_down = compat.shut_down
    monkeypatch.setattr(compat, "shut_down", lambda each: ended.append(each) or shut_down(each))
    for way in "close", "drop", "world":
        with hpcload.init() as own:
            model = pair()[1].to(device)
            opt = DistributedOptimizer(own, model, optim.SGD(model.parameters()), algorithm="torch")
            backend = opt._backend.group.backend
            if world.rank == 0:  # whose sums cannot land until the others send theirs
                opt.backward(model(data[0].to(device)).sum())
            if way == "close":
                opt.close()
            elif way == "drop":
                del opt
                gc.collect()
                DistributedOptimizer(own, model, optim.SGD(model.parameters()), algorithm="torch")
            assert (backend in ended) == (way != "world")
        assert ended.count(backend) == 1


def test_the_default_group_ends_with_the_world():
    with hpcload.init() as own:
        hpcload.torch.init_process_group(own)
    assert not dist.is_initialized()


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp_steps_shards_where_they_lie(world, device, wrap, pair, data, monkeypatch, offload):
    if shares_a_gpu(world, device):
        pytest.skip("FSDP on GPUs needs NCCL")
    on_gpu = device.type == "cuda"
    hpcload.torch.init_process_group(world, "nccl" if on_gpu else "gloo")
    try:
        model, reference = (pair()[1].to(device) for _ in range(2))
        x, y = (each.to(device) for each in data)
        mesh = init_device_mesh(device.type, (world.size,))
        policy = {"offload_policy": CPUOffloadPolicy(pin_memory=on_gpu)} if offload else {}
        fully_shard(model, mesh=mesh, **policy)
        opt = wrap(model, optim.SGD(model.parameters(), 0.1, foreach=False))
        rows = uneven(world, torch.arange(23))
        opt.backward(mse_loss(model(x[rows]), y[rows]), len(rows))
        with monkeypatch.context() as patch:
            if offload and not on_gpu:  # stands in for a mesh of GPUs over shards on the host
                patch.setattr(mesh, "_device_type", "meta")
            opt.step()
        mse_loss(reference(x), y).backward()
        optim.SGD(reference.parameters(), 0.1).step()
        with torch.no_grad():
            torch.testing.assert_close(model(x), reference(x))
    finally:
        dist.destroy_process_group()
