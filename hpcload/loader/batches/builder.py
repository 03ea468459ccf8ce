"""What the loader's threads need from a way of making batches."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.loader.order.epoch import Batching, Epoch
from hpcload.store.datasets.seeding import Generators
from hpcload.store.schema import Name


class Work(NamedTuple):
    """A batch in the making: `run` fills any range of its rows, and `finish` returns it."""

    rows: int
    run: Callable[[int, int], None]
    finish: Callable[[], Any]
    divisible: bool = True  # whether ranges are worth handing to other threads


class Builder(abc.ABC):
    """Makes the batch of a step."""

    even = False  # whether no batch is larger than the first
    may_fail = True  # whether a sample can be bad, which one that is only copied cannot
    pads = False  # whether it does the padding itself
    generators: Generators | None = None  # that the user's code in this process may draw from
    ragged: Sequence[Name] = ()  # the fields that are known to be

    def prepare(self) -> None:  # noqa: B027 - most have nothing to do
        """Get ready for a pass or a peek, on the consumer's thread."""

    def close(self) -> None:  # noqa: B027
        """Let go of what `prepare` has started."""

    @abc.abstractmethod
    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        """Start on the step at `position` of epoch `number`."""

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make the whole batch on this thread."""
        work = self.begin(epoch, position, seed, number)
        work.run(0, work.rows)
        return work.finish()

    def filler(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make a batch of one real sample, for a rank that has none in the step at `position`."""
        return self.build(one_sample(epoch.first_sample(position)), 0, seed, number)


def one_sample(sample: int) -> Epoch:
    """Return an epoch whose only step is of this sample."""
    return Epoch(np.array([sample]), Batching(0, 1, 1, None, False), 0)
