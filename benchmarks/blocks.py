"""What a block shuffle reads, and on one rank what it does to training on sorted data."""

import tempfile
from pathlib import Path

import images
import mlp
import numpy as np

import hpcload
from benchmarks import chunked_data, fashion
from benchmarks.measure import FASHION, Figure

CHUNK, BATCH, EPOCHS, SEEDS = 128, 256, 5, 3
CACHE = 12 << 20  # a node's: about a quarter of the data


def chunks_read(world: hpcload.World, path: Path) -> None:
    """The count includes the reads by which the loader knows its data."""
    options = {"placement": "mapped", "cache_bytes": CACHE // world.local_size}
    for size in BATCH, 100:
        with hpcload.Store.open(world, path, **options) as store:
            for _ in hpcload.Loader(world, store, global_batch_size=size, shuffle="blocks"):
                world.barrier()  # as a step's gradients would
            ratio = store.stats(total=True).chunks_read / (2 * -(-len(store) // CHUNK))
        work = f"Chunks read, nodes: {world.num_nodes}, ranks: {world.size}, batches of {size}"
        Figure(work, ratio, "times the chunks").tell()


def train(world: hpcload.World, data: hpcload.Store, test: hpcload.Store, **order: object) -> float:
    """Return the test accuracy after Adam with a falling rate."""
    scale = {"x": (fashion.MEAN, fashion.STD)}
    loader = hpcload.Loader(world, data, batch_size=BATCH, normalize=scale, **order)
    params, steps = mlp.create(784), EPOCHS * len(loader)
    state = mlp.moments(params)
    for step, batch in enumerate((batch for _ in range(EPOCHS) for batch in loader), 1):
        mlp.adam(params, state, mlp.backprop(params, batch)[1], 2e-3 * (1 - step / steps), step)
    return mlp.accuracy(
        world, params, hpcload.Loader(world, test, batch_size=1000, normalize=scale)
    )[0]


def quality(world: hpcload.World, path: Path) -> None:
    """The order is the same in memory, where a full shuffle costs nothing."""
    data, test = hpcload.Store.open(world, path), images.load(world, FASHION).test
    full, blocks = (
        np.mean([train(world, data, test, shuffle=shuffle, seed=seed) for seed in range(SEEDS)])
        for shuffle in (True, "blocks")
    )
    Figure("Sorted by class, full shuffle", full, "accuracy").tell()
    Figure("Sorted by class, block shuffle", blocks, "accuracy").tell()
    loader = hpcload.Loader(world, data, batch_size=BATCH, shuffle="blocks")
    classes = np.mean([len(set(batch["y"])) for batch in loader])
    Figure(f"Sorted by class, a batch of {BATCH}", classes, "classes").tell()


with hpcload.init() as world, tempfile.TemporaryDirectory() as own:
    path = Path(world.broadcast(own), "sorted.h5")
    if world.rank == 0:
        x, y = fashion.arrays()
        order = y.argsort(kind="stable")
        chunked_data.hdf5(path, x[order], y[order], CHUNK, None)
    world.barrier()
    (quality if world.size == 1 else chunks_read)(world, path)
    world.barrier()
