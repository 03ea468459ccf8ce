"""The loader's order of samples, for those who load them some other way."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from hpcload.comm.supervision import launched_ranks
from hpcload.errors import choice, integer
from hpcload.kernels.permutation import Permutation
from hpcload.loader.order.cursor import Cursor
from hpcload.loader.order.epoch import Batching, Epoch, InOrder, global_size


class Sampler:
    """The batches of indices into `n` samples that `rank` of `size` takes. Needs no MPI.

    It serves as PyTorch's `batch_sampler`. Every rank takes the same number of steps, so a list
    may be empty. Passes and epochs work as in `Loader`. But batches that a DataLoader has
    prefetched count as done, so use `num_workers=0` to resume within an epoch or look at a batch.
    """

    def __init__(
        self,
        n: int,
        rank: int = 0,
        size: int = 1,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._n, size = integer("n", n), integer("size", size, 1)
        total = global_size(size, batch_size, global_batch_size)
        rank = integer("rank", rank, 0, size - 1)
        if batch_size is not None and rank == 0 and (before := launched_ranks(size)) != size:
            warnings.warn(
                f"The job has gone from {before:,} ranks to {size:,}, so this Sampler's global "
                "batch has shrunk. Give it global_batch_size.",
                RuntimeWarning,
                stacklevel=2,
            )
        self._batching = Batching(rank, size, total, None, bool(drop_last))
        self._shuffle = choice("shuffle", shuffle, (True, False))
        self._cursor = self.__participant__ = Cursor(
            seed, length=self._n, fingerprint=None, shuffle=shuffle
        )
        self._cursor.may_run_ahead = True

    def _epoch(self, seed: int, number: int, start: int) -> Epoch:
        order = Permutation(self._n, seed, number) if self._shuffle else InOrder(self._n)
        return Epoch(order, self._batching, start)

    def __len__(self) -> int:
        return -(-self._epoch(0, 0, 0).end // self._batching.total)

    def __iter__(self) -> Iterator[list[int]]:
        holder: set[None] = set()  # lives as long as this generator
        walk = self._cursor.begin(holder)
        epoch = self._epoch(walk.seed, walk.epoch, walk.position)
        for position in range(walk.position, epoch.end, epoch.stride):
            walk.advance(min(position + epoch.stride, epoch.end), epoch.end)
            yield epoch.share(position).tolist()
        walk.finish()

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._cursor.epoch

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epoch numbers still to do, below `n`."""
        return self._cursor.epochs(n)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch yielded, which a DataLoader may have prefetched."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, with any rank count and batch size."""
        self._cursor.check(state)
        self._cursor.restore(state)
