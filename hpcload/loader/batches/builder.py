"""What the loader's threads need from a way of making batches."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hpcload.errors import DataError
from hpcload.loader.order.epoch import Epoch
from hpcload.store.datasets.seeding import Generators
from hpcload.store.rows import Rows
from hpcload.store.samples import failure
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


def sample_failure(data: Any, field: Name | None, index: int, error: BaseException) -> DataError:
    """Return the error for a sample, with the file behind `field`, or any field, if it has one."""
    told = failure(index, error)
    names = () if not isinstance(data, Rows) else [field] if field in data.schema else data.schema
    file = next(filter(None, (data.sample_name(name, int(index)) for name in names)), None)
    return told if file is None else DataError(f"{file}: {told}")
