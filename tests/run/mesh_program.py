"""Trains one model in several layouts of a device mesh, as `mesh_program.py first|second`.

The first job is killed. The second, on other ranks, finishes its runs and checks them.
"""

import json
import os
import signal
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import hpcload

KINDS = "tensor", "named", "sharded", "fsdp"  # are preempted, and "stages" is killed
ROWS, BATCH, EPOCHS = 23, 5, 2  # so that the shares are uneven
X = np.random.default_rng(0).normal(size=(ROWS, 4))
Y = np.tanh(X[:, ::-1])
torch.set_default_dtype(torch.float64)


def whole_model():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(a=nn.Linear(4, 4), act=nn.Tanh(), b=nn.Linear(4, 4)))


def loader_on(world, **options):
    mine = slice(None) if world.rank == 0 else slice(0)
    store = hpcload.Store.from_arrays(world, {"x": X[mine], "y": Y[mine]})
    return hpcload.Loader(world, store, global_batch_size=BATCH, device="cpu", **options)


def reference(alone):
    model = whole_model()
    opt = torch.optim.AdamW(model.parameters(), 0.05)
    loader = loader_on(alone)
    losses, means = [], []
    for _ in range(EPOCHS):
        total = 0
        for batch in loader:
            opt.zero_grad()
            loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
            loss.backward()
            opt.step()
            losses.append(loss.item())
            total += loss.item() * len(batch["x"])
        means.append(total / ROWS)
    return model.state_dict(), opt.state_dict()["state"], losses, means


class Parallel:
    """This rank's part of the model, and its step."""

    def __init__(self, kind, mesh, data):
        self.kind = kind
        self.mesh = mesh
        self.data = data
        self.stage = mesh.get_local_rank("model")
        model = whole_model()
        if kind == "tensor":
            parallelize_module(
                model, mesh["model"], {"a": ColwiseParallel(), "b": RowwiseParallel()}
            )
        else:
            model = model[2:] if self.stage else model[:2]
        if kind in ("renumbered", "sharded"):
            model = nn.Sequential(*model)
        if kind == "fsdp":
            fully_shard(model, mesh=mesh["data"])
        self.model = model
        self.opt = torch.optim.AdamW(model.parameters(), 0.05)
        if kind in ("stages", "sharded"):
            self.opt = hpcload.torch.DistributedOptimizer(
                data, model, self.opt, shard=kind == "sharded"
            )
        suffix = str(self.stage) if kind == "named" else ""
        self.state = {f"model{suffix}": model, f"opt{suffix}": self.opt}

    def step(self, batch):
        """Return the loss, on the ranks that have it."""
        x = batch["x"]
        scale = len(x) / self.data.allreduce(np.array([len(x)])).item()
        is_wrapped = isinstance(self.opt, hpcload.torch.DistributedOptimizer)
        if is_wrapped:
            scale = 1
        elif self.kind == "fsdp":
            scale *= self.data.size
        self.opt.zero_grad()
        loss = self._passes(x, batch["y"], scale)
        if not is_wrapped and self.kind != "fsdp":
            for param in self.model.parameters():
                grad = param.grad.to_local() if self.kind == "tensor" else param.grad
                dist.all_reduce(grad, group=self.mesh.get_group("data"))
        self.opt.step()
        return loss

    def _passes(self, x, y, scale):
        partner = dist.get_rank() ^ 1
        if self.kind != "tensor" and self.stage == 0:
            out = self.model(x)
            dist.send(out.detach(), partner)
            grad = torch.empty_like(out)
            dist.recv(grad, partner)
            out.backward(grad)
            return None
        if self.kind != "tensor":
            x = torch.empty_like(x)
            dist.recv(x, partner)
            x.requires_grad_()
        loss = nn.functional.mse_loss(self.model(x), y)
        (loss * scale).backward()
        if self.kind != "tensor":
            dist.send(x.grad, partner)
        return loss.item()


def train(world, mesh, data, kind, folder, at_step=lambda step: None, **options):
    parallel = Parallel(kind, mesh, data)
    loader = loader_on(data)
    metrics = {"world": hpcload.Metrics(world), "data": hpcload.Metrics(data)}
    state = {**parallel.state, "loader": loader, "all": metrics["world"], "part": metrics["data"]}
    draws = {}
    torch.manual_seed(world.rank)  # ranks that share a batch must draw alike all the same
    with hpcload.Run(world, folder, state=state, progress=False, check_every=2, **options) as run:
        for _ in loader.epochs(EPOCHS):
            for batch in loader:
                draws[run.global_step] = nn.functional.dropout(torch.ones(64)).tolist()
                loss = parallel.step(batch)
                if loss is not None:
                    run.log({"loss": loss})
                    for each in metrics.values():
                        each.add("loss", loss)
                run.step()
                at_step(run.global_step)
            for each in metrics.values():
                each.reduce()
    return parallel, metrics, draws


def check(world, mesh, data, kind, folder, expected):
    weights, moments, losses, means = expected
    parallel, metrics, draws = train(world, mesh, data, kind, folder)
    assert 0 < min(draws) < len(losses), "it has resumed"
    has_loss = kind == "tensor" or parallel.stage == 1
    for each in [metrics["world"], metrics["data"]][: 1 + has_loss]:
        assert [x["loss"].mean for x in each.history] == pytest.approx(means, rel=1e-5)
        assert [x["loss"].weight for x in each.history] == [ROWS] * EPOCHS
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    assert [json.loads(x)["metrics"]["loss"] for x in lines] == pytest.approx(losses, rel=1e-5)
    saved = hpcload.load_checkpoint(folder)
    parts = [hpcload.load_checkpoint(folder, part=k) for k in range(2)]
    assert saved["loader"]["batches"] == len(losses)
    if kind == "sharded":
        with pytest.raises(hpcload.CheckpointError, match=r"'model/0.weight' differs .* part=k"):
            saved["model"]
        found = {
            f"{n}.{k[2:]}": x
            for n, p in zip("ab", parts, strict=True)
            for k, x in p["model"].items()
        }
    else:
        found = saved["model0"] | saved["model1"] if kind == "named" else saved["model"]
    torch.testing.assert_close(dict(found), dict(weights), rtol=1e-5, atol=1e-6)
    if kind == "tensor":
        states = list(saved["opt"]["state"].values())
    else:
        opts = [x[f"opt{k}" if kind == "named" else "opt"] for k, x in enumerate(parts)]
        states = [each for opt in opts for each in opt["state"].values()]
    torch.testing.assert_close(states, list(moments.values()), rtol=1e-5, atol=1e-6)


def first(world, mesh, data):
    def preempt(step):
        if step == 3 and world.rank == world.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    *_, draws = train(world, mesh, data, "tensor", "unbroken", keep_every=3)
    everyones = world.comm.allgather(draws)
    assert everyones[0] == everyones[1] != everyones[2] == everyones[3]
    [third] = Path("unbroken").glob("checkpoints/*-step-3")
    *_, resumed = train(world, mesh, data, "tensor", "same-ranks", start_from=third)
    assert resumed == {step: draws[step] for step in range(3, len(draws))}
    for kind in KINDS:
        with pytest.raises(SystemExit, match="75"):
            train(world, mesh, data, kind, kind, preempt)
    unlike = {"loader": loader_on(data, seed=world.rank % 2)}
    with pytest.raises(hpcload.ArgumentError, match="the seed of 'loader'"):
        hpcload.Run(world, "unlike", state=unlike).__enter__()

    def kill(step):
        if step == 7 and world.rank == 1:
            print("all as expected", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    train(world, mesh, data, "stages", "killed", kill, save_seconds=1e-6)


def second(world, mesh, data):
    expected = reference(data)
    flat = {"model": whole_model(), "loader": loader_on(world)}
    with pytest.raises(hpcload.CheckpointError, match="Resume on 2 parts"):
        hpcload.Run(world, "flat", state=flat, start_from="killed").__enter__()
    with hpcload.Run(world, "flat", state=flat, start_from="unbroken"):
        torch.testing.assert_close(flat["model"].state_dict(), expected[0])
    for kind in KINDS:
        check(world, mesh, data, kind, kind, expected)
    check(world, mesh, data, "stages", "killed", expected)
    with hpcload.Run(world, "no-loader", state=Parallel("renumbered", mesh, data).state):
        pass
    with pytest.raises(hpcload.CheckpointError, match="cannot be given as one whole"):
        hpcload.load_checkpoint("no-loader")["model"]


def main():
    world = hpcload.init(timeout=120)
    hpcload.torch.init_process_group(world)
    mesh = init_device_mesh("cpu", (world.size // 2, 2), mesh_dim_names=("data", "model"))
    data = world.split(mesh.get_local_rank("model"))
    {"first": first, "second": second}[sys.argv[1]](world, mesh, data)


if __name__ == "__main__":
    main()
