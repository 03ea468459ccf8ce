"""Typed settings that can change while a job runs.

`run.register` declares them, and `LiveChanges` applies each change on all ranks within `run.step`.
Nothing here communicates.
"""

import decimal
import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import ArgumentError, ArgumentTypeError, choice

_TYPES = float, int, bool, str
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "0"), False)


def _whole(text: str) -> int:
    """Read an integer, also as in 1e3, with no rounding."""
    number = decimal.Decimal(text)
    if number.adjusted() > 1000 or number != int(number):
        raise ValueError(text)
    return int(number)


class Change(NamedTuple):
    """A new value of a hyperparameter, in force from `step` on. `source` says who sent it."""

    version: int
    step: int
    name: str
    value: Any
    source: str


class Hyperparameters:
    """The values and their changes, the same on every rank."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.changes: list[Change] = []
        self._types: dict[str, type] = {}

    def register(self, name: str, kind: type, default: Any) -> None:
        """Declare a name. It has the value of its last change, if a checkpoint brought one."""
        if not isinstance(name, str) or not name or "=" in name:
            raise ArgumentError(f"A hyperparameter's name is text without '=', not {name!r}.")
        if name in self._types:
            raise ArgumentError(f"Hyperparameter {name!r} is registered already.")
        value = _typed(name, choice("The type", kind, _TYPES), default)
        for change in self.changes:
            if change.name == name:
                value = _typed(name, kind, change.value)
        self._types[name] = kind
        self.values[name] = value

    def _type(self, name: str) -> type:
        if name not in self._types:
            known = ", ".join(self._types) or "none"
            raise ArgumentError(f"There is no hyperparameter {name!r}. Registered: {known}.")
        return self._types[name]

    def check(self, name: str, value: Any) -> Any:
        """Return `value` in the registered type, or refuse it."""
        return _typed(name, self._type(name), value)

    def parse(self, name: str, text: str) -> Any:
        """Return a value that was typed as text, or refuse it."""
        kind = self._type(name)
        value: Any
        try:
            if kind is bool:
                value = _TRUTH[text.strip().lower()]
            elif kind is int:
                value = _whole(text)
            else:
                value = kind(text)
        except (KeyError, ValueError, ArithmeticError):
            value = text
        return _typed(name, kind, value)

    def apply(self, step: int, name: str, value: Any, source: str) -> Change:
        """Make a checked change."""
        self.values[name] = value
        self.changes.append(Change(len(self.changes) + 1, step, name, value, source))
        return self.changes[-1]


def _is_of(kind: type, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):  # which would pass for a number
        return kind is bool
    abstract = {float: numbers.Real, int: numbers.Integral}.get(kind, kind)
    return isinstance(value, abstract)


def _typed(name: str, kind: type, value: Any) -> Any:
    if not _is_of(kind, value):
        raise ArgumentTypeError(f"Hyperparameter {name!r} is {kind.__name__}, not {value!r}.")
    if kind is float and not math.isfinite(value):
        raise ArgumentError(f"Hyperparameter {name!r} must be finite, not {value!r}.")
    return kind(value)
