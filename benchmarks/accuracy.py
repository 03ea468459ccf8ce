"""The examples, run whole on Fashion-MNIST."""

import contextlib
import io
import re
import runpy
import statistics
import sys
import tempfile

import images
import train_async
import train_federated

import hpcload
from benchmarks.measure import FASHION, Figure

TARGET = 0.86
STEP_SIZES = {True: (0.05,), False: (0.1, 0.2, 0.3)}  # asynchronous or not


def scripts(world: hpcload.World) -> None:
    """The NumPy and PyTorch examples, with their defaults."""
    for name, model in ("numpy", "NumPy MLP"), ("torch", "PyTorch CNN"):
        with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(io.StringIO()) as out:
            sys.argv[1:] = ["--data", FASHION, "--run", world.broadcast(own)]
            runpy.run_path(f"examples/train_{name}.py", run_name="__main__")
        if found := re.search(r"accuracy (\S+) on 10,000 images", out.getvalue()):
            Figure(f"{model}, on 10,000 test images", float(found[1]), "accuracy").tell()
        assert found or world.rank


def asynchronous(world: hpcload.World) -> None:
    """Synchronous training takes the best of several step sizes."""
    data, seconds = images.load(world, FASHION), {}
    for free, rates in STEP_SIZES.items():
        for lr in rates:
            outcomes = [train_async.train(world, data, lr, TARGET, free) for _ in range(5)]
            assert min(each.accuracy for each in outcomes) >= TARGET
            name = "hpcload" if free else f"synchronous, lr {lr}"
            seconds[name] = statistics.median(each.seconds for each in outcomes)
    share = seconds["hpcload"] / min(each for name, each in seconds.items() if name != "hpcload")
    work = f"Asynchronous SGD to {TARGET}, one of 4 ranks slow"
    Figure(work, share, "of the synchronous time", seconds).tell()


def federated(world: hpcload.World) -> None:
    """One client a rank."""
    together, apart = train_federated.train(world, FASHION, 15, str)
    work = f"Federated, {world.size} clients"
    Figure(work, together, "accuracy").tell()
    Figure(f"{work}, above the best client alone", together - max(apart), "accuracy").tell()


with hpcload.init() as world:
    {2: scripts, 4: asynchronous}.get(world.size, federated)(world)
