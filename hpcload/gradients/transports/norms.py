"""The norm of a mean, and its clipping."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel
from hpcload.comm.shared import allocate_rows
from hpcload.kernels.accumulate import blend, spread

_ONE = np.ones(1)
_RESCALE = 2.0**600


def norm_of(values: NDArray[Any], squares: float | None = None) -> float:
    """Return the L2 norm of a flat array, even where its squares leave the range of float64."""
    if squares is None:
        squares = blend(values[None], _ONE, None)
    if values.itemsize == 4 or 1e-280 < squares < math.inf:
        return math.sqrt(squares)
    scale = _RESCALE
    if not squares < 1:
        scale = 1 / _RESCALE
    return math.sqrt(blend(values[None], _ONE * scale, None)) / scale


def clip_in_place(means: Iterable[NDArray[Any]], factor: float) -> None:
    """Multiply flat arrays by `factor`."""
    if factor != 1:
        for mean in means:
            spread(mean, factor, mean[None])


class NodeNorms:
    """The norms of `count` parts, each of which one rank of the node writes. Collective to make."""

    def __init__(self, channel: Channel, what: str, count: int) -> None:
        self._mailboxes = channel.mailboxes
        self.parts = allocate_rows(channel, 8 * count, what).view(np.float64)[0, :count]

    def whole(self) -> float:
        """Wait for the node's ranks, and return the norm of all parts."""
        self._mailboxes.barrier()
        return math.hypot(*self.parts.tolist())
