"""Logged values on their way to the log: each rank's, then their mean for each step."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from hpcload.errors import ArgumentTypeError, amount, real
from hpcload.run.telemetry.exact import compact, quotient, total
from hpcload.run.telemetry.metrics import COUNTS, Summary, check_name

# (step, name) -> terms of the weighted sum and of the weight, in turns. Flat tuples are quick to
# send, and the garbage collector leaves them alone.
Entries = dict[tuple[int, str], tuple[float, ...]]
_LONG = 32


def union(one: Entries, other: Entries) -> Entries:
    """Join two ranks' entries."""
    joined = one | other
    for key in one.keys() & other.keys():
        terms = one[key] + other[key]
        joined[key] = terms if len(terms) <= _LONG else _shortened(terms)
    return joined


def _shortened(terms: tuple[float, ...]) -> tuple[float, ...]:
    pairs = zip_longest(compact([*terms[::2]]), compact([*terms[1::2]]), fillvalue=0.0)
    return tuple(term for pair in pairs for term in pair)


class LogBuffer:
    """A step's line is written once the step is over. Until then rank 0 holds its `open` entries.

    A checkpoint keeps those as `restored`, and a name that is logged again replaces its entry.
    """

    def __init__(self) -> None:
        self._added: list[tuple[int, str, float, float]] = []
        self.open: Entries = {}
        self.restored: Entries = {}
        self.latest: dict[str, float] = {}

    def add(self, step: int, values: Mapping[str, Any], weight: float) -> None:
        """Take this rank's values. The caches are cold after a step, so all else waits."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise ArgumentTypeError(f"Log a dict by name, not a {type(values).__name__}.")
        counted = type(weight) is int and 0 < weight < COUNTS
        if not counted and not (weight := amount("weight", weight, zero=True)):
            return
        checked = []
        for name, value in values.items():
            if type(name) is not str or type(value) is not float:
                check_name(name)
                value = value.mean if isinstance(value, Summary) else real(repr(name), value)
            checked.append((step, name, value, weight))
        self._added += checked

    def take(self) -> Entries:
        """Return this rank's entries since the last call."""
        added, self._added, entries = self._added, [], Entries()
        for step, name, value, weight in added:
            terms = (*entries.get(key := (step, name), ()), value * weight, float(weight))
            entries[key] = terms if len(terms) <= 8 * _LONG else _shortened(terms)
        return entries

    def finished(self, everyones: Entries, before: int) -> dict[int, dict[str, float]]:
        """Take all ranks' entries, and return the means of the steps `before` that one."""
        self.open = union(self.open, everyones)
        steps: dict[int, dict[str, float]] = {}
        for (step, name), terms in sorted((self.restored | self.open).items()):
            if step < before:
                mean = quotient(terms[::2], total(terms[1::2]))
                steps.setdefault(step, {})[name] = self.latest[name] = mean
        self.open = {key: each for key, each in self.open.items() if key[0] >= before}
        self.restored = {key: each for key, each in self.restored.items() if key[0] >= before}
        return steps
