"""The loader's `skip_bad` option: make a batch without its bad samples.

A batch is first made as any other. Only if that fails are samples tried alone, each with its own
random numbers, so which are bad does not depend on the others that a rank has.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.assignment.thinned import Thinned
from hpcload.loader.batches.builder import Builder, Work, one_sample
from hpcload.loader.batches.faults import BadSample, bad_sample_of, is_failed_read, with_retries

_ROUNDS = 4  # of trying samples alone, for those that fail only now and then
_MOST_EXAMPLES = 1024  # to try, before concluding that the program is at fault and not the data

Make = Callable[[Epoch], Any]


class Short(NamedTuple):
    """A batch without its bad samples. `kept` masks the share's rows, and `bad` has the others."""

    batch: Any
    kept: NDArray[np.bool_]
    bad: list[BadSample]


class _Trial(Thinned):
    """One row of a step, neither padded nor cut into micro-batches."""

    def __init__(self, planned: Epoch, row: int, rows: int) -> None:
        super().__init__(planned, np.arange(rows) == row)
        self.grouped = False

    @property
    def largest_share(self) -> int:
        return 1


def _attempt(make: Make, epoch: Epoch) -> tuple[Any, Exception | None]:
    """Return the batch or else the error, after a few more attempts if a read has failed."""
    try:
        return with_retries(functools.partial(make, epoch)), None
    except Exception as error:
        return None, error


def _try_alone(make: Make, trial: _Trial) -> BadSample | None:
    _, error = _attempt(make, trial)
    if error is None:
        return None
    if is_failed_read(error):
        raise error
    return bad_sample_of(error)  # any other error will come again in the batch, if it matters


class Tolerant(Builder):
    """Wraps a `builder`, and returns a `Short` where that would raise for bad samples.

    `length` is the number of samples in the data.
    """

    def __init__(self, builder: Builder, length: int) -> None:
        self.even = builder.even
        self.pads = builder.pads
        self.generators = builder.generators
        self.ragged = builder.ragged
        self._builder = builder
        self._length = length
        self._example: int | None = None  # the latest good example

    def prepare(self) -> None:
        self._builder.prepare()

    def close(self) -> None:
        self._builder.close()

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        def make(step: Epoch) -> Any:
            return self._builder.build(step, position, seed, number)

        batch, error = _attempt(make, epoch)
        if error is None:
            return batch
        return self._recover(make, epoch, position, error)

    def begin(self, epoch: Epoch, position: int, seed: int, number: int) -> Work:
        errors: list[Exception] = []

        def guarded(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                errors.append(error)
                return None

        def make(step: Epoch) -> Any:
            # Not the builder's own `build`, which would seed generators from this thread.
            return Builder.build(self._builder, step, position, seed, number)

        def finish() -> Any:
            if not errors:
                batch = guarded(work.finish)
                if not errors:
                    return batch
            error: Exception | None = errors[0]
            if is_failed_read(errors[0]):
                batch, error = _attempt(make, epoch)
            errors.clear()
            if error is None:
                return batch
            return self._recover(make, epoch, position, error)

        work = guarded(self._builder.begin, epoch, position, seed, number)
        if work is None:
            return Work(0, lambda start, stop: None, finish, divisible=False)
        return Work(work.rows, functools.partial(guarded, work.run), finish, work.divisible)

    def filler(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        def make(step: Epoch) -> Any:
            return self._builder.build(step, 0, seed, number)

        return self._of_good_example(make, one_sample, epoch.first_sample(position))

    def _recover(self, make: Make, epoch: Epoch, position: int, error: Exception) -> Short:
        """Return a batch that has failed with `error`, without its bad samples, or else raise."""
        samples = epoch.share(position)
        kept = np.ones(len(samples), bool)
        bad = []
        for attempt in range(_ROUNDS):
            named = bad_sample_of(error)
            if named is None:
                break
            suspects = kept
            if attempt == 0:  # most batches have no second bad sample
                suspects = samples == named.sample
            for row in np.flatnonzero(suspects).tolist():
                found = _try_alone(make, _Trial(epoch, row, len(kept)))
                if found is not None:
                    kept[row] = False
                    bad.append(found)
            if not kept.any():
                empty = functools.partial(Thinned, epoch, kept, 0)
                batch = self._of_good_example(make, empty, epoch.first_sample(position))
                return Short(batch, kept, bad)
            batch, again = _attempt(make, Thinned(epoch, kept))
            if again is None:
                return Short(batch, kept, bad)
            error = again
        raise error

    def _examples(self, first: int) -> Iterator[int]:
        if self._example is not None:
            yield self._example
        yield first
        # From all over the data, since bad samples often lie together.
        count = min(self._length, _MOST_EXAMPLES)
        yield from np.random.default_rng(0).choice(self._length, count, replace=False).tolist()

    def _of_good_example(self, make: Make, step_of: Callable[[int], Epoch], first: int) -> Any:
        """Make a batch that needs any one good sample. Bad ones met here are not counted."""
        error = None
        for example in self._examples(first):
            batch, error = _attempt(make, step_of(example))
            if error is None:
                self._example = example
                return batch
            if bad_sample_of(error) is None:
                raise error
        raise DataError(
            f"Every sample that was tried has failed, so skip_bad cannot help. The last: {error}"
        ) from error
