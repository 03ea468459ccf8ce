import json
import math
import weakref

import numpy as np
import pytest
import torch

import hpcload
from hpcload import ArgumentError, ArgumentTypeError, Run

pytestmark = pytest.mark.mpi


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("after_the_step", [False, True])
def test_no_step_is_repeated_or_lost(world, folder, after_the_step):
    def go(stop, crash):
        with Run(world, folder, state={}, save_every=4) as run:
            if after_the_step and run.global_step:
                run.log({"x": run.global_step})
            while run.global_step < stop:
                if not after_the_step:
                    run.log({"x": run.global_step})
                run.step()
                if after_the_step:
                    run.log({"x": run.global_step})
            run.advise_batch_size(1)  # writes the lines past the checkpoint
            if crash:
                raise KeyError

    with pytest.raises(KeyError):
        go(7, True)
    go(9, False)
    go(11, False)
    world.barrier()
    found = [(line["step"], line["metrics"]["x"]) for line in lines(folder / "metrics.jsonl")]
    assert found == [(k + after_the_step,) * 2 for k in range(11)]


def test_a_value_that_all_ranks_log_is_written_and_shown_as_it_is(world, folder, capsys):
    values = [0.39494878027534985, 0.1, 0.7]  # the sum of three of each is rounded
    with Run(world, folder, state={}) as run:
        for value in values:
            run.step()
            run.log({"score": value})
        run.log({"last": 0.7}), run.log({"last": 0.7}), run.log({"last": 0.7})
    world.barrier()
    found = [line["metrics"] for line in lines(folder / "metrics.jsonl")]
    assert [each["score"] for each in found] == values and found[-1]["last"] == 0.7
    assert world.rank or capsys.readouterr().err.endswith("score 0.7, last 0.7\n")


def test_a_line_holds_the_weighted_mean_as_strict_json(world, folder):
    with Run(world, folder, state={}, tensorboard=True, trace=True) as run:
        for value, weight in [(1.0, 10), (2.0, 100)][world.rank :: world.size]:
            run.log({"loss": value, "odd": math.nan}, weight)
        run.step()
        run.save()
        assert b"loss" in next((folder / "tensorboard").iterdir()).read_bytes()
    world.barrier()
    assert lines(folder / "metrics.jsonl") == [
        {"version": 1, "step": 0, "metrics": {"loss": 210 / 110, "odd": "nan"}}
    ]
    spans = [each for each in json.loads((folder / "trace.json").read_text()) if each["ph"] == "X"]
    assert {span["pid"] for span in spans} == set(range(world.size))
    assert {"computing", "waiting", "saving"} <= {span["cat"] for span in spans}


def test_hyperparameters_change_on_all_ranks_at_one_step_and_survive(world, folder):
    last = world.size - 1
    with Run(world, folder, state={}) as run:
        run.register("lr", float, 0.1)
        run.register("depth", int, 2)
        if world.rank == last:
            with pytest.raises(ArgumentError, match=r"no hyperparameter 'rl'\. Registered: lr"):
                run.set("rl", 1.0)
            for value in 1.5, True, "3":
                with pytest.raises(ArgumentTypeError, match="is int"):
                    run.set("depth", value)
            run.set("lr", 1)
        assert run.hyperparameters["lr"] == 0.1
        run.step()
        assert run.hyperparameters == {"lr": 1.0, "depth": 2}
        if world.rank == 0:
            run.set("depth", 3)
        run.step()
    with Run(world, folder, state={}) as run:
        run.register("lr", float, 0.1)
        assert run.hyperparameters["lr"] == 1
        assert run.changes() == [(1, 1, "lr", 1, f"rank {last}"), (2, 2, "depth", 3, "rank 0")]
        assert run.changes(since=1) == run.changes()[1:]
    assert [each["event"] for each in lines(folder / "events.jsonl")].count("change") == 2


def test_throughput_counts_only_the_loader_in_the_state(world, folder):
    train, test = (hpcload.Loader(world, range(n), global_batch_size=4) for n in (10, 99))
    with hpcload.Run(world, folder, state={"loader": train}, progress=False) as run:
        for _ in train:
            list(test)
            run.step()
    world.barrier()
    events = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    assert sum(event.get("samples", 0) for event in events) == 10


def test_a_value_with_no_weight_is_the_mean_over_the_ranks_rows(world, folder):
    data = np.arange(11.0) ** 2
    loader = hpcload.Loader(world, data, global_batch_size=5, micro_batch_size=3, shuffle=False)
    with Run(world, folder, state={"loader": loader}, progress=False) as run:
        for batch in loader:
            run.log({"batch": batch.mean() if len(batch) else math.nan, "rate": 0.1})
            for part in loader.micro_batches(batch):
                run.log({"parts": part.mean()})
            if world.rank == world.size - 1:
                run.log({"alone": 7.0})
            run.step()
        run.log({"outside": world.rank})
    world.barrier()
    *steps, last = (line["metrics"] for line in lines(folder / "metrics.jsonl"))
    for found, batch in zip(steps, np.split(data, [5, 10]), strict=True):
        mean = pytest.approx(batch.mean())
        assert found == {"batch": mean, "parts": mean, "rate": 0.1, "alone": 7}
    assert last == {"outside": (world.size - 1) / 2}


def test_a_tensor_is_logged_unread_and_without_its_graph(world, folder):
    class OnlyCopies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function.__name__ in ("numel", "is_complex", "detach", "clone")
            return function(*args, **(kwargs or {}))

    with Run(world, folder, state={}, progress=False) as run:
        leaf = torch.ones(2, requires_grad=True)
        loss = leaf.sum()
        with OnlyCopies():
            run.log({"loss": loss})
        loss.detach().zero_()
        graph = weakref.ref(leaf)
        del leaf, loss
        assert graph() is None
        with pytest.raises(ArgumentTypeError, match="one real number"):
            run.log({"loss": torch.ones(2)})
    world.barrier()
    assert lines(folder / "metrics.jsonl")[0]["metrics"] == {"loss": 2}
