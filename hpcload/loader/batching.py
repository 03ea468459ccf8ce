"""How an order is cut into global batches, and a global batch into the ranks' shares."""

from typing import NamedTuple

from hpcload.errors import ArgumentError, integer
from hpcload.kernels.shards import block


class Batching(NamedTuple):
    """The batch sizes of one rank of `size`."""

    rank: int
    size: int
    total: int  # samples in a global batch
    micro: int | None  # samples in a micro-batch
    drop_last: bool

    def share(self, count: int) -> tuple[int, int]:
        """Return where this rank's rows start and stop in a global batch of `count` samples.

        A micro-batch is never divided between ranks.
        """
        unit = self.micro or 1
        first, last = block(divide_up(count, unit), self.size, self.rank)
        return min(first * unit, count), min(last * unit, count)


def divide_up(dividend: int, divisor: int) -> int:
    """Return the quotient, rounded up."""
    return -(-dividend // divisor)


def global_size(size: int, batch_size: int | None, global_batch_size: int | None) -> int:
    """Return the samples in a global batch, from whichever of the two sizes was given."""
    if (batch_size is None) == (global_batch_size is None):
        raise ArgumentError("Give exactly one of batch_size (a rank) and global_batch_size.")
    if batch_size is None:
        return integer("global_batch_size", global_batch_size, 1)
    return size * integer("batch_size", batch_size, 1)
