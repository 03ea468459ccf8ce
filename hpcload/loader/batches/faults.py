"""Classify the errors that arise while a batch is made.

A bad sample fails on every attempt, and `skip_bad` may leave it out. A failed read says nothing
about the sample, and is retried. Any other error is raised.
"""

import gzip
import http.client
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hpcload.errors import DataError, DeadlineError, HpcloadError
from hpcload.loader.transforms.ranges import OtherShapeError
from hpcload.store.rows import Rows
from hpcload.store.samples import failure
from hpcload.store.schema import Name

# A data set may read a store, whose errors are of its files and not of a sample.
_READERS = (
    "hpcload.store.memory.",
    "hpcload.store.formats.",
    "hpcload.store.storage",
    "hpcload.loader.prefetch.processes.rank_rows",
)
# Which of two shapes is the odd one depends on the sample that a rank saw first.
_NOT_OF_A_SAMPLE = MemoryError, ImportError, SystemExit, OtherShapeError
_NO_MEMORY = "out of memory", "can't allocate memory"  # as Pillow and PyTorch say it
_PAUSES = 0.05, 0.25, 1.0  # seconds before each further attempt at a read
_MOST_CHARACTERS = 1000  # of a cause, which may quote a whole sample


class BadSample(NamedTuple):
    """A sample that cannot be decoded or transformed."""

    sample: int
    file: str | None
    cause: str


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ if error.__suppress_context__ else error.__context__


def _modules(error: BaseException) -> list[str]:
    """Name the modules that an error has passed through. The last has raised it."""
    frames = traceback.walk_tb(error.__traceback__)
    return [str(frame.f_globals.get("__name__")) for frame, _ in frames]


def _is_read_error(error: BaseException) -> bool:
    if isinstance(error, http.client.HTTPException):
        return True
    if not isinstance(error, OSError) or isinstance(error, gzip.BadGzipFile):
        return False
    # Pillow has no class of its own for a damaged image. It raises an OSError with no number.
    is_pillows = any(name.startswith("PIL.") for name in _modules(error)[-1:])
    return error.errno is not None or not is_pillows


def _blames_no_sample(error: BaseException) -> bool:
    if isinstance(error, _NOT_OF_A_SAMPLE) or _is_read_error(error):
        return True
    if isinstance(error, HpcloadError) and not isinstance(error, DataError):
        return True
    if isinstance(error, OSError | RuntimeError) and any(x in str(error) for x in _NO_MEMORY):
        return True
    return any(name.startswith(_READERS) for name in _modules(error))


def is_failed_read(error: BaseException) -> bool:
    """Tell whether another attempt may succeed."""
    return hasattr(error, "is_failed_read") or any(map(_is_read_error, _causes(error)))


def with_retries(make: Callable[[], Any]) -> Any:
    """Return the result of `make`, retrying a few times if a read fails."""
    for pause in _PAUSES:
        try:
            return make()
        except Exception as error:
            if isinstance(error, DeadlineError) or not is_failed_read(error):
                raise
        time.sleep(pause)
    return make()


def bad_sample_of(error: BaseException) -> BadSample | None:
    """Return the sample that is to blame for an error of `sample_failure`, if one is."""
    return getattr(error, "bad_sample", None)


def copy_findings(error: BaseException, copy: BaseException) -> None:
    """Record on a `copy` how `error` is classified, since pickling drops causes and tracebacks."""
    vars(copy)["bad_sample"] = bad_sample_of(error)
    if is_failed_read(error):
        vars(copy)["is_failed_read"] = True


def _file_of(data: Any, field: Name | None, index: int) -> str | None:
    """Return the file that holds a sample's `field`, or else any of its fields, if one does."""
    if not isinstance(data, Rows):
        return None
    names = list(data.schema)
    if field is not None and field in data.schema:
        names = [field]
    for name in names:
        file = data.sample_name(name, index)
        if file:
            return file
    return None


def sample_failure(data: Any, field: Name | None, index: int, error: BaseException) -> DataError:
    """Return the error for a sample. It carries a `BadSample` if the sample is to blame."""
    file = _file_of(data, field, int(index))
    text = str(failure(index, error))
    cause = text.removeprefix(f"sample {index} failed: ")[:_MOST_CHARACTERS]
    if file is not None:
        text = f"{file}: {text}"
    if any(map(_blames_no_sample, _causes(error))):
        return DataError(text)
    blamed = DataError(f"{text} (Loader(skip_bad=n) leaves out up to n such samples.)")
    vars(blamed)["bad_sample"] = BadSample(int(index), file, cause)
    return blamed
