"""The interface of a way of making batches."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching
from hpcload.store.datasets.seeding import Generators
from hpcload.store.schema import Name


class Work(NamedTuple):
    """A batch that has been begun.

    `run(start, stop)` fills some of its rows, and threads may fill disjoint ranges at once. When
    all are filled, one thread calls `finish`, which returns the batch.
    """

    rows: int
    run: Callable[[int, int], None]
    finish: Callable[[], Any]
    divisible: bool = True  # whether ranges are worth handing to other threads


class Builder(abc.ABC):
    """Makes this rank's batch of a step.

    The thread that uses the loader calls `prepare` and `close`. Any thread may call the other
    methods, several at once. Their arguments are the `epoch` that is numbered `number`, the
    `position` of a step in it, and the loader's `seed`. A batch depends on nothing else.
    """

    even = False  # whether no batch is larger than the first
    may_fail = True  # whether a sample can be bad, which one that is only copied cannot
    pads = False  # whether it does the padding itself
    generators: Generators | None = None  # that the user's code in this process may draw from
    ragged: Sequence[Name] = ()  # the fields that are known to come as `Ragged`

    def prepare(self) -> None:  # noqa: B027 - most have nothing to do
        """Get ready for a pass or a peek."""

    def close(self) -> None:  # noqa: B027
        """Release whatever `prepare` has started."""

    @abc.abstractmethod
    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        """Begin a batch that several threads may share."""

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make a whole batch on this thread."""
        work = self.begin(epoch, position, seed, number)
        work.run(0, work.rows)
        return work.finish()

    def filler(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make a batch of one real sample, for a rank that has none in the step."""
        return self.build(one_sample(epoch.first_sample(position)), 0, seed, number)


def one_sample(sample: int) -> Epoch:
    """Return an epoch whose only step has only this sample."""
    batching = Batching(rank=0, size=1, total=1, micro=None, drop_last=False)
    return Epoch(np.array([sample]), batching, 0)
