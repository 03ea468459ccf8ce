"""Every save asks all that has a say, wherever it lies."""

import contextlib
import gc
import os
import signal
import threading
import warnings

import numpy as np
import pytest
import torch

import hpcload
from hpcload import Gradients, Loader, Metrics, Run, load_checkpoint

pytestmark = pytest.mark.mpi


def test_nested_metrics_and_loaders_resume_on_one_rank(world, alone, folder):
    def make(world):
        return {"a": [{"metrics": Metrics(world), "loader": Loader(world, range(8), batch_size=1)}]}

    with Run(world, folder, state=(state := make(world)), check_every=1) as run:
        state["a"][0]["metrics"].add("x", 1 + 2 * world.rank)
        list(state["a"][0]["loader"])
        run.step()
        next(iter(state["a"][0]["loader"]))
    assert load_checkpoint(folder)["a"][0]["loader"]["position"] == 0
    world.barrier()
    if world.rank == 0:
        with Run(alone, folder, state=(state := make(alone))) as run:
            assert (state["a"][0]["metrics"].reduce()["x"].mean, run.epoch) == (world.size, 1)


@pytest.mark.parametrize("options", [{}, {"save_every": 1, "keep": 1}])
def test_a_run_that_is_left_within_a_window_resumes_from_a_whole_one(world, folder, options):
    def train(steps):
        model = torch.nn.Linear(1, 1, bias=False)
        model.weight.data.zero_()
        sgd = torch.optim.SGD(model.parameters(), 1)
        opt = hpcload.torch.DistributedOptimizer(world, model, sgd, accumulate=2)
        with Run(world, folder, state={"model": model, "opt": opt}, **options) as run:
            while run.global_step < steps:
                opt.backward(model.weight.sum() * (run.global_step + 1))
                opt.step()
                run.step()
        return model.weight.item()

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert train(3) == load_checkpoint(folder)["model"]["weight"] == -1.5
        assert train(4) == -5
    assert world.rank or "half accumulated" in str(caught[0].message)
    assert not list(folder.glob("checkpoints/*.final"))


def test_a_dropped_optimizer_holds_up_no_stop(world, folder):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGTERM)}
    model = torch.nn.Linear(1, 1)
    with contextlib.ExitStack() as stack, pytest.raises(SystemExit, match="75"):
        stack.callback(lambda: [signal.signal(*each) for each in handlers.items()])
        stack.callback(gc.enable)
        gc.disable()
        with Run(world, folder, state={}) as run:
            sgd = torch.optim.SGD(model.parameters(), 1)
            opt = hpcload.torch.DistributedOptimizer(world, model, sgd, accumulate=2)
            opt.cycle = opt
            opt.backward(model.weight.sum())
            opt.step()
            del opt
            os.kill(os.getpid(), signal.SIGUSR1)
            run.step()
            pytest.fail("it went on")


def test_dropped_optimizers_leave_no_threads_or_hooks(world, nodes):
    model, counts = torch.nn.Linear(1024, 1024), []
    for _ in range(4):
        opt = hpcload.torch.DistributedOptimizer(world, model, torch.optim.SGD(model.parameters()))
        opt.backward(model.weight.sum())
        opt.step()
        counts.append(threading.active_count())
        del opt
    assert counts == counts[:1] * 4
    assert not model.weight._post_accumulate_grad_hooks


def test_gradients_from_before_a_run_are_not_waited_for(world, folder):
    grads = Gradients(world, like := {"w": np.zeros(1)})
    grads.add(like)
    with Run(world, folder, state={}) as run:
        assert run.save().exists()


@pytest.mark.filterwarnings("ignore:.*half accumulated")
def test_the_process_that_left_a_window_open_goes_on_with_it(world, folder):
    grads = Gradients(world, params := {"w": np.zeros(1)})
    for steps in 3, 4:
        with Run(world, folder, state={"params": params}) as run:
            while run.global_step < steps:
                grads.add({"w": np.full(1, run.global_step + 1.0)})
                if run.global_step % 2:
                    params["w"] -= grads.reduce()["w"]
                run.step()
    assert params["w"] == -5
