"""Every later release must open the runs in tests/stored, which two ranks saved at step 3."""

import collections
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import hpcload
from hpcload.run.report.page import write_report

STORED = Path(__file__).parents[1] / "stored/version-1"
SECOND = STORED.with_name("version-2")
Best = collections.namedtuple("Best", "weights step")


def objects(world):
    rows = np.arange(20 if world.rank == 0 else 0)
    store = hpcload.Store.from_arrays(world, {"x": rows})
    model = torch.nn.Linear(2, 1)
    return {
        "params": {"w": np.zeros(3, np.float32), "own": np.zeros(1, np.int64)},
        "loader": hpcload.Loader(world, store, global_batch_size=4, seed=7),
        "metrics": hpcload.Metrics(world),
        "server": hpcload.ParameterServer(world, {"w": np.zeros(2)}, lr=1, quorum=9),
        "model": model,
        "opt": torch.optim.SGD(model.parameters(), 0.1, momentum=0.5),
    }


def test_it_reads_without_mpi(tmp_path):
    state = hpcload.load_checkpoint(STORED, best=True)
    assert state["params"]["w"].tolist() == [1, 2, 3]
    assert state["model"]["weight"].tolist() == [[0.5, 0.5]]
    assert write_report(STORED, tmp_path / "page.html")
    assert "<b>loss</b> <span class=note>last 2<" in (tmp_path / "page.html").read_text()


@pytest.mark.mpi
def test_it_resumes(world, folder):
    if world.rank == 0:
        shutil.copytree(STORED, folder, dirs_exist_ok=True)
    state = objects(world)
    if world.size != 2:
        with pytest.raises(hpcload.CheckpointError, match="'params/own' differed"):
            hpcload.Run(world, folder, state=state).__enter__()
        state["server"].close()
        return
    with hpcload.Run(world, folder, state=state, progress=False) as run:
        run.register("lr", float, 1.0)
        assert (run.global_step, run.best_loss, run.hyperparameters["lr"]) == (3, 0.25, 0.5)
        rest = [np.concatenate(world.comm.allgather(batch["x"])) for batch in state["loader"]]
    assert np.array(rest).tolist() == [[1, 7, 10, 11], [13, 16, 0, 18]]
    assert state["params"]["w"].tolist() == [1, 2, 3]
    assert state["params"]["own"] == world.rank
    assert state["metrics"].reduce()["loss"] == hpcload.Summary(1, 0, 2, 6, 6, 6)
    assert state["opt"].param_groups[0]["lr"] == 0.2
    state["server"].close()
    assert state["server"].pull()[0]["w"].tolist() == [-1, -1]
    assert (folder / "metrics.jsonl").read_text().endswith('"metrics": {"note": 7.0}}\n')


def second_objects(world):
    """Version 2 adds pieces, tied tensors, records, JAX's arrays and the optimizers' layout."""
    store = hpcload.Store.from_arrays(world, {"x": np.arange(20 if world.rank == 0 else 0)})
    model = torch.nn.Sequential(*(torch.nn.Linear(50, 30, bias=False) for _ in range(2)))
    model[1].weight = torch.nn.init.zeros_(model[0].weight)
    sgd = torch.optim.SGD(model.parameters(), 1.0, momentum=1.0)
    return {
        "model": model,
        "opt": hpcload.torch.DistributedOptimizer(world, model, sgd, shard=True),
        "loader": hpcload.Loader(world, store, global_batch_size=4, seed=7),
        "best": Best(jax.numpy.zeros(2, "bfloat16"), 0),
        "key": jax.random.key(0),
    }


RAMP = torch.arange(1500.0).view(30, 50)  # the gradient of each of its three steps


def test_version_2_reads_without_mpi():
    state = hpcload.load_checkpoint(SECOND)
    assert state["opt"]["state"][0]["momentum_buffer"].equal(3 * RAMP)
    assert state["model"]["1.weight"].equal(-6 * RAMP)


@pytest.mark.mpi
def test_version_2_resumes(world, folder):
    if world.rank == 0:
        shutil.copytree(SECOND, folder, dirs_exist_ok=True)
    state = second_objects(world)
    with hpcload.Run(world, folder, state=state, progress=False) as run:
        rest = [np.concatenate(world.comm.allgather(batch["x"])) for batch in state["loader"]]
        state["opt"].backward((state["model"][0].weight * RAMP).sum(), weight=1)
        state["opt"].step()
    assert (run.global_step, np.array(rest).tolist()) == (3, [[1, 7, 10, 11], [13, 16, 0, 18]])
    torch.testing.assert_close(state["model"][1].weight.detach(), -10 * RAMP)
    assert (state["best"].weights.tolist(), state["best"].step) == ([1.5, 1.5], 3)
    assert state["key"] == jax.random.key(5)


THIRD = STORED.with_name("version-3")


class Rotating:
    """A sampler that the loop changes."""

    shift = 0

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(np.roll(np.arange(8), self.shift).tolist())


def third_job(world, folder, crash=None):
    """Version 3 adds the reentry, completions, flags, and a loader's marks and sampler."""
    sampler, model = Rotating(), torch.nn.Sequential(torch.nn.Linear(1, 1))
    loader = hpcload.Loader(world, range(8), global_batch_size=4, sampler=sampler)
    torch.nn.init.ones_(model[0].weight)
    torch.nn.init.ones_(model[0].bias)
    trace = collections.deque(maxlen=7)
    with hpcload.Run(
        world, folder, state={"loader": loader, "model": model, "trace": trace}
    ) as run:
        for epoch in loader.epochs(3):
            trace.append(f"top {epoch}")
            for batch in loader:
                if run.global_step == crash:
                    raise InterruptedError
                trace.append(np.concatenate(world.comm.allgather(batch)).tolist())
                run.step()
                if run.global_step == 3:
                    run.save(loss=0.5)
                    model.requires_grad_(False)
            sampler.shift += 1
    return list(trace), model[0].weight.requires_grad, run.best_loss


@pytest.mark.mpi
def test_version_3_resumes(world, folder):
    if world.rank == 0:
        shutil.copytree(THIRD, folder, dirs_exist_ok=True)
    second = [[3, 4, 5, 6], "top 2", [6, 7, 0, 1], [2, 3, 4, 5]]
    trace = [[4, 5, 6, 7], "top 1", [7, 0, 1, 2], *second]
    assert third_job(world, folder) == (trace, False, 0.5)
    assert hpcload.load_checkpoint(THIRD, best=True)["loader"]["batches"] == 3
