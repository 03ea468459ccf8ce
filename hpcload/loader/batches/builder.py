"""What the loader's threads need from a way of making batches."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from hpcload.loader.order.epoch import Epoch


class Work(NamedTuple):
    """A batch in the making: `run` fills any range of its rows, and `finish` returns it."""

    rows: int
    run: Callable[[int, int], None]
    finish: Callable[[], Any]
    divisible: bool = True  # whether ranges are worth handing to other threads


class Builder(abc.ABC):
    """Makes the batch of a step."""

    even = False  # whether no batch is larger than the first
    runs_python = False  # of the user's, which may draw from the global generators

    @abc.abstractmethod
    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        """Start on the step at `position` of epoch `number`."""

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make the whole batch on this thread."""
        work = self.begin(epoch, position, seed, number)
        work.run(0, work.rows)
        return work.finish()
