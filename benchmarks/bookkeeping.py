"""What a Run costs: a step, all its logs beside real training, and the pause of a save."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import hpcload
from benchmarks import fashion, models, peers
from benchmarks.measure import OURS, Figure, race
from hpcload.streams.rank_streams import STREAMS


def bare_step(world: hpcload.World, folder: Path) -> None:
    """The mean includes the writes of the logs, about one a second."""
    with hpcload.Run(world, folder, state={}, progress=False) as run:
        seconds = race({"": lambda: [run.step() for _ in range(200_000)]}, 5)[""]
    Figure("run.step() with nothing due", seconds / 200_000 * 1e6, "µs").tell()


def own_numbers(world: hpcload.World, folder: Path) -> None:
    """Give the generators of Python, NumPy and PyTorch a rank's own streams, and take them back."""

    def steps() -> None:
        for offset in range(20_000):
            STREAMS.before_request(folder)
            STREAMS.begin_batch(folder, (0, offset), 0, world.rank, False)
            STREAMS.before_update()
            STREAMS.after_update()

    seconds = race({"": steps}, 5)[""]
    STREAMS.abandon()
    Figure("A rank's own random numbers, a step", seconds / 20_000 * 1e6, "µs").tell()


def share_of_training(world: hpcload.World, folder: Path) -> None:
    """Time the bookkeeping in place, with the caches as training leaves them.

    The barrier takes up the ranks' skew, which the next exchange would otherwise wait for.
    """
    x, y = (np.split(each, world.size)[world.rank] for each in (peers.X, peers.Y))
    store = hpcload.Store.from_arrays(world, {"x": x, "y": y})
    scales = {"x": (fashion.MEAN, fashion.STD)}
    loader = hpcload.Loader(world, store, batch_size=peers.BATCH, normalize=scales, device="cpu")
    model, adamw = models.build(models.SMALL)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
    metrics, spent = hpcload.Metrics(world), np.zeros(2)
    schedule = hpcload.CosineSchedule(1.0, total_steps=10_000)
    with hpcload.Run(world, folder, state={"loader": loader, "metrics": metrics}) as run:
        run.register("lr", float, 0.001)
        began = time.perf_counter()
        for _ in loader.epochs(12):
            for batch in loader:
                opt.zero_grad()
                loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"])
                opt.backward(loss, weight=(rows := len(batch["y"])))
                opt.step()
                value = loss.item()
                world.comm.Barrier()
                start = time.perf_counter()
                metrics.add("loss", value, rows)
                run.log({"loss": value}, rows)
                adamw.param_groups[0]["lr"] = run.hyperparameters["lr"] * schedule(run.global_step)
                run.step()
                spent[0] += time.perf_counter() - start
            start = time.perf_counter()
            metrics.reduce()
            spent[0] += time.perf_counter() - start
        spent[1] = time.perf_counter() - began - spent[0]
    ours, rest = world.allreduce(spent, "max")
    Figure("Bookkeeping, of the MLP's step", 100 * ours / rest, "%").tell()


def save_pause(world: hpcload.World, folder: Path) -> None:
    """Each contender starts once the disk is quiet."""
    state = {f"w{k}": torch.rand(1 << 22, generator=torch.manual_seed(k)) for k in range(64)}

    def theirs() -> None:
        if world.rank == 0:
            with (folder / "theirs.pt").open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

    with hpcload.Run(world, folder, state={"model": state}, keep=1, progress=False) as run:

        def settle(_: str) -> None:
            run._checkpointer.wait()
            if world.rank == 0:
                (folder / "theirs.pt").unlink(missing_ok=True)
                os.sync()
            for tensor in state.values():
                tensor.add_(1)

        times = race({OURS: lambda: run.save(wait=False), "torch.save": theirs}, 5, settle)
    share = times[OURS] / times["torch.save"]
    Figure("Pause of a 1 GiB save", share, "of torch.save and fsync", times).tell()


with hpcload.init() as world, tempfile.TemporaryDirectory(dir="benchmarks/results") as own:
    for measure in bare_step, own_numbers, share_of_training, save_pause:
        measure(world, Path(world.broadcast(own)) / measure.__name__)
    world.barrier()
