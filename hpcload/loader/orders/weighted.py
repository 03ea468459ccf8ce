"""`weights=`: draws with replacement, each a pure function of the seed, epoch and position.

Stored loader states depend on every step here.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.kernels.keyed_random import keys
from hpcload.loader.batching import Batching
from hpcload.loader.options.per_sample import Weights
from hpcload.loader.orders.order import as_draws
from hpcload.loader.orders.ordering import Ordering, Restored, check_same_order, pin
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.stored import Saved
from hpcload.store.per_node import once_a_node
from hpcload.store.schema import Indices
from hpcload.streams.purposes import Purpose

_MANTISSA_BITS = 53


def _cumulative(weights: NDArray[Any]) -> NDArray[np.float64]:
    sums = weights.astype(np.float64)
    sums /= sums.max()  # so that no sum overflows
    return np.cumsum(sums, out=sums)


class WeightedOrder:
    """As many draws as there are samples, by inverse transform sampling from cumulative `sums`."""

    def __init__(self, sums: NDArray[np.float64], seed: int, epoch: int) -> None:
        self._sums = sums
        self._seed = seed
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._sums)

    def __getitem__(self, positions: Indices) -> Indices:
        bits = keys(self._seed, self._epoch, Purpose.WEIGHTED_DRAW, positions.reshape(-1))
        uniform = (bits >> np.uint64(64 - _MANTISSA_BITS)) / 2**_MANTISSA_BITS
        samples = self._sums.searchsorted(uniform * self._sums[-1], "right")
        return as_draws(samples.reshape(positions.shape), positions, len(self))


class WeightedOrdering(Ordering):
    """A node's ranks share one copy of the cumulative weights."""

    kind = "weights"
    repeats_samples = True

    def __init__(self, channel: Channel, data: Any, weights: Weights) -> None:
        self._channel = channel
        self._full_shuffle = Shuffle(data, True)
        self._name = weights.name
        self._n = len(weights.values)
        self._given = weights.values

    def set_up(self) -> None:
        given = self._given
        del self._given  # so that the user's array can be freed
        [self._sums] = once_a_node(self._channel, "Loader", lambda: [_cumulative(given)])

    def length(self, batching: Batching) -> int:
        return self._n

    def speed_warnings(self, nodes: int) -> list[str]:
        return self._full_shuffle.speed_warnings(nodes)

    def order(self, walk: Pass) -> WeightedOrder:
        pin(walk, self._name)
        return WeightedOrder(self._sums, walk.seed, walk.epoch)

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        if state["position"]:
            check_same_order(state["within"], self._name)
        return Restored(saved, {})
