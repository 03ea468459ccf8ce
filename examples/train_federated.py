"""Federated averaging over unequal clients: mpiexec -n 3 python examples/train_federated.py

Each rank is a client with a store of its own, which no other rank can read.
"""

import time
from collections.abc import Callable

import images
import mlp
import numpy as np
from mpi4py import MPI

import hpcload

FAVOURED = 20  # a client draws its own classes this many times as often as the others


def _private(alone: hpcload.World, data: images.Images, client: int, clients: int) -> hpcload.Store:
    """Stand in for a client's own files: an unequal, label-skewed part of the training set."""
    labels, rng = data.train[:]["y"], np.random.default_rng(0)
    odds = np.where(labels[:, None] % clients == np.arange(clients), FAVOURED, 1)
    owner = (rng.exponential(size=odds.shape) / odds).argmin(1)
    kept = rng.random(len(labels)) < (client + 2) / (clients + 1)
    return hpcload.Store.from_arrays(alone, data.train[np.flatnonzero(kept & (owner == client))])


def _epoch(params: mlp.Arrays, loader: hpcload.Loader, lr: float) -> None:
    for batch in loader:
        for name, gradient in mlp.backprop(params, batch)[1].items():
            params[name] -= lr * gradient


def train(
    world: hpcload.World, source: str, rounds: int, say: Callable[[str], object]
) -> tuple[float, list[float]]:
    """Return the test accuracy of the federation, and that of each client alone. Collective."""
    with hpcload.init(MPI.COMM_SELF) as alone:
        data = images.load(alone, source)
        mine = _private(alone, data, world.rank, world.size)
        options = {"normalize": data.normalize}
        loader = hpcload.Loader(alone, mine, batch_size=64, drop_last=True, **options)
        test = hpcload.Loader(alone, data.test, batch_size=512, shuffle=False, **options)
        schedule = hpcload.CosineSchedule(0.05, total_steps=rounds)
        say(f"samples of each client: {world.comm.allgather(len(mine))}")

        params = mlp.create(data.pixels)
        nbytes = 8 * sum(each.size for each in params.values())  # the mean is taken in float64
        for number in range(rounds):
            began = time.perf_counter()
            _epoch(params, loader, schedule(number))
            hpcload.federated_average(world, params, weight=len(mine))
            seconds = time.perf_counter() - began
            together, _ = mlp.accuracy(alone, params, test)
            say(
                f"round {number + 1}: {seconds:.2f} s, {nbytes:,} bytes from each client, "
                f"test accuracy {together:.4f}"
            )

        params = mlp.create(data.pixels)
        for number in range(rounds):
            _epoch(params, loader, schedule(number))
        return together, world.comm.allgather(mlp.accuracy(alone, params, test)[0])


if __name__ == "__main__":
    parser = images.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    with hpcload.init() as world:
        say = print if world.rank == 0 else str
        together, apart = train(world, args.data, args.rounds, say)
        say(f"together {together:.4f}; each client alone {', '.join(f'{a:.4f}' for a in apart)}")
