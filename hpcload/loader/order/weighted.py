"""Draws with replacement, each a pure function of the seed, the epoch and its position.

Stored loader states depend on every step here.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.kernels.keyed_random import keys
from hpcload.loader.order.epoch import as_draws
from hpcload.store.schema import Indices

_WEIGHTED = 2**32 + 4  # a purpose that no transform's random numbers have


def running_sums(weights: NDArray[Any]) -> NDArray[np.float64]:
    """Return what `WeightedOrder` takes. The weights are scaled, so that no sum overflows."""
    sums = weights.astype(np.float64)
    sums /= sums.max()
    return np.cumsum(sums, out=sums)


class WeightedOrder:
    """As many draws as there are samples."""

    def __init__(self, sums: NDArray[np.float64], seed: int, epoch: int) -> None:
        self._sums, self._seed, self._epoch = sums, seed, epoch

    def __len__(self) -> int:
        return len(self._sums)

    def __getitem__(self, positions: Indices) -> Indices:
        bits, n = keys(self._seed, self._epoch, _WEIGHTED, positions.reshape(-1)), len(self)
        samples = self._sums.searchsorted((bits >> np.uint64(11)) / 2**53 * self._sums[-1], "right")
        return as_draws(samples.reshape(positions.shape), positions, n)
