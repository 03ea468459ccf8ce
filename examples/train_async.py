"""Asynchronous SGD beside a slow rank: mpiexec -n 4 python examples/train_async.py

The last rank sleeps until each of its gradients has taken ten times as long. Both ways of training
take 64 samples a rank, each with the step size that suits it, and stop at the same test accuracy.
"""

import time
from typing import NamedTuple

import images
import mlp

import hpcload

BATCH, SLOWDOWN, MOST_SAMPLES = 64, 10, 2_000_000
LOOK_EVERY = 16_384  # samples between two looks at the accuracy


class Outcome(NamedTuple):
    """The accuracy reached, and the seconds of training, without those of testing."""

    accuracy: float
    seconds: float


def _backprop(world: hpcload.World, params: mlp.Arrays, batch: mlp.Arrays) -> mlp.Arrays:
    began = time.perf_counter()
    _, gradient = mlp.backprop(params, batch)
    if world.rank == world.size - 1:
        time.sleep((SLOWDOWN - 1) * (time.perf_counter() - began))
    return gradient


def train(
    world: hpcload.World, data: images.Images, lr: float, target: float, asynchronous: bool
) -> Outcome:
    """Train until the test accuracy reaches `target`. Collective."""
    options = {"normalize": data.normalize}
    loader = hpcload.Loader(world, data.train, batch_size=BATCH, drop_last=True, **options)
    batches = loader.steps(MOST_SAMPLES)  # more than any rank will take
    test = hpcload.Loader(world, data.test, batch_size=512, shuffle=False, **options)
    params, seconds = mlp.create(data.pixels), 0.0
    if asynchronous:
        server = hpcload.ParameterServer(world, params, lr=lr, max_staleness=16)
    else:
        grads = hpcload.Gradients(world, params)

    for samples in range(LOOK_EVERY, MOST_SAMPLES, LOOK_EVERY):
        began = time.perf_counter()
        if asynchronous:
            params, version = server.pull()
            while version * BATCH < samples:
                server.push(_backprop(world, params, next(batches)), version)
                params, version = server.pull()
            world.barrier()  # only to test one and the same model
            params, _ = server.pull()
        else:
            for _ in range(LOOK_EVERY // (BATCH * world.size)):
                grads.add(_backprop(world, params, next(batches)))
                for name, mean in grads.reduce().items():
                    params[name] -= lr * mean
        seconds += time.perf_counter() - began
        accuracy, _ = mlp.accuracy(world, params, test)
        if accuracy >= target:
            break
    if asynchronous:
        server.close()
    return Outcome(accuracy, seconds)


if __name__ == "__main__":
    parser = images.parser(__doc__)
    parser.add_argument("--target", type=float, default=0.86, help="the test accuracy to reach")
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--sync-lr", type=float, default=0.2)
    args = parser.parse_args()
    with hpcload.init() as world:
        data = images.load(world, args.data)
        for name, lr in ("asynchronous", args.lr), ("synchronous", args.sync_lr):
            accuracy, seconds = train(world, data, lr, args.target, name == "asynchronous")
            if world.rank == 0:
                print(f"{name}: test accuracy {accuracy:.4f} after {seconds:.1f} s", flush=True)
