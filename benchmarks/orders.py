"""Mixtures, weights and costs in jobs too large to run: one process, which sends no message."""

import time

import numpy as np

import hpcload
from benchmarks.measure import Figure
from hpcload.loader.assignment.balanced import BalancedEpoch
from hpcload.loader.batching import Batching

RANKS, BATCH, STEPS = 64, 8, 100
rng = np.random.default_rng(0)


def mixture() -> None:
    """Time all from `mix` on. The sources are 2,000 views, of 500,000 rows each, of one store."""
    store = hpcload.Store.from_arrays(world, {"x": np.arange(502_000)})
    sources = {str(k): store.subset(slice(k, k + 500_000)) for k in range(2000)}
    weights, state = dict(zip(sources, 10 ** rng.uniform(-6, 0, 2000), strict=True)), None
    for work in "fresh", "resumed with new weights":
        began = time.perf_counter()
        loader = hpcload.Loader(world, hpcload.mix(sources, weights), batch_size=1024)
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        seconds = time.perf_counter() - began
        Figure(f"First batch of 2,000 sources and 10⁹ samples, {work}", seconds, "s").tell()
        state = loader.state_dict() | {"position": 900_000_000}
        weights = dict(zip(sources, rng.permutation([*weights.values()]), strict=True))


def weighted() -> None:
    """Time all from making the loader on."""
    weights, began = rng.random(20_000_000), time.perf_counter()
    next(iter(hpcload.Loader(world, range(len(weights)), batch_size=256, weights=weights)))
    Figure("First batch of 20M weighted samples", time.perf_counter() - began, "s").tell()


def balance(sigma: float) -> None:
    """No assignment has a largest load below the mean, or below the dearest sample."""
    total = RANKS * BATCH
    costs, order = rng.lognormal(0, sigma, STEPS * total), hpcload.Permutation(STEPS * total)
    batchings = [Batching(rank, RANKS, total, None, False) for rank in range(RANKS)]
    epochs = [BalancedEpoch(order, each, 0, 0, costs, None) for each in batchings]
    plain, ours, best = np.empty((3, STEPS))
    for step in range(STEPS):
        batch = costs[order[step * total : (step + 1) * total]]
        mean = batch.sum() / RANKS
        plain[step] = mean / batch.reshape(RANKS, BATCH).sum(1).max()
        ours[step] = mean / max(costs[epoch.share(step * total)].sum() for epoch in epochs)
        best[step] = mean / max(mean, batch.max())
    work = f"Mean load over the largest, sigma {sigma}"
    for name, ratios in ("in blocks", plain), ("by cost", ours), ("bound", best):
        Figure(f"{work}: {name}", ratios.mean(), "").tell()
    Figure(f"{work}: worst step below the bound", 100 * (1 - ours / best).max(), "%").tell()


with hpcload.init() as world:
    mixture()
    weighted()
for sigma in 0.5, 1:
    balance(sigma)
