"""The errors that hpcload raises, and the argument checks that raise them."""

import math
import numbers
from collections.abc import Collection
from typing import Any, TypeVar

T = TypeVar("T")


def printable(text: object) -> str:
    """Escape control characters, since names come from users' files and reach a terminal."""
    spelled = str(text)
    if spelled.isprintable():
        return spelled
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in spelled)


class HpcloadError(Exception):
    """The base of every error that hpcload raises."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class ArgumentError(HpcloadError, ValueError):
    """An argument has a value that the call does not take."""


class ArgumentTypeError(HpcloadError, TypeError):
    """An argument has a type that the call does not take."""


class RangeError(ArgumentError, IndexError):
    """An index lies outside the data set."""


class DataError(HpcloadError, ValueError):
    """A file, an array or a sample cannot serve as data."""

    def __str__(self) -> str:
        return printable(super().__str__())  # a name may hold a line break too


class CapacityError(HpcloadError, MemoryError):
    """There is too little memory for what was asked."""


class MismatchError(HpcloadError, ValueError):
    """The ranks did not make the same collective call."""


class NonFiniteError(HpcloadError, FloatingPointError):
    """A gradient holds NaN or infinity."""


class DeadlineError(HpcloadError, TimeoutError):
    """Something took longer than the caller allowed."""


class CheckpointError(HpcloadError):
    """A checkpoint cannot be written, read or restored."""


def integer(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    """Return `value` as an int, or refuse it."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"{name} must be an integer, not {value!r}.")
        value = int(value)
    if value < least:
        raise ArgumentError(f"{name} must be at least {least:,}, not {value:,}.")
    if value > most:
        raise ArgumentError(f"{name} must be at most {most:,}, not {value:,}.")
    return value  # type: ignore[no-any-return]


def real(name: str, value: Any) -> float:
    """Return a number, or an array or tensor that holds just one, as a float."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise ArgumentTypeError(f"{name} must be one real number, not {value!r}.")


def amount(name: str, value: Any, *, zero: bool = False) -> float:
    """Return `value` as a finite float above 0 (from 0 with `zero`), or refuse it."""
    number = float(value) if type(value) in (int, float) else real(name, value)
    if not (0 < number < math.inf or (zero and number == 0)):
        bound = "0 or more" if zero else "above 0"
        raise ArgumentError(f"{name} must be finite and {bound}, not {value!r}.")
    return number


def choice(name: str, value: T, allowed: Collection[Any]) -> T:
    """Return `value` if it is one of `allowed`, or refuse it."""
    for option in allowed:  # `any` would add over a microsecond to an allreduce
        if isinstance(value, type(option)) and value == option:
            return value
    options = ", ".join(map(repr, allowed))
    raise ArgumentError(f"{name} must be one of {options}, not {value!r:.80}.")


def size_text(nbytes: int) -> str:
    """Spell a size both exactly and readably."""
    if nbytes >= 2**30:
        return f"{nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB)"
    return f"{nbytes:,} bytes ({nbytes / 2**20:,.1f} MiB)"
