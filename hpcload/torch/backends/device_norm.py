"""The norm of a sum that is spread over the ranks' devices.

The transports of the device and FSDP backends compute it in `opt.step`, on every rank, to clip the
gradient and to find one that is not finite.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from hpcload.comm.world import World, context_of

_DOT = 1 << 24  # elements at once: BLAS counts in 32 bits


class Norm:
    """The norm of a sum of which this rank counts `parts`, and every element counts once."""

    def __init__(self, world: World, parts: Sequence[torch.Tensor]) -> None:
        self._allreducer = context_of(world).allreducer
        self._parts = [each for part in parts for each in torch.split(part, _DOT)]

    def with_weight(self, weight: float) -> tuple[float, float]:
        """Return the norm, and the total of the ranks' weights. Collective.

        This is the one place where a step has the host wait for the device.
        """
        squares = self._squares(wide=False)
        if squares == math.inf:
            squares = self._squares(wide=True)
        sums = np.array([squares, weight])
        self._allreducer.allreduce(sums, "sum", "auto")
        return math.sqrt(sums[0]), float(sums[1])

    def _squares(self, wide: bool) -> float:
        products = []
        for part in self._parts:
            values = part.double() if wide else part
            products.append(values.dot(values))
        if not products:
            return 0.0
        return torch.stack(products).sum(dtype=torch.float64).item()
