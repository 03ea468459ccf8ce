"""Buffers the values of `run.log` until `Monitor.flush` averages them over the ranks."""

import math
import sys
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from hpcload.errors import ArgumentTypeError, amount, real
from hpcload.run.telemetry.exact import compact, product, quotient, total
from hpcload.run.telemetry.metrics import MAX_UNCHECKED_WEIGHT, NO_ROWS, Summary, check_name
from hpcload.steps import Updates

# (step, name) -> alternating terms of the weighted sum and of the weight. Flat tuples are quick to
# send, and the garbage collector leaves them alone.
Entries = dict[tuple[int, str], tuple[float, ...]]
_MAX_TERMS = 32


def union(one: Entries, other: Entries) -> Entries:
    """Join two ranks' entries."""
    joined = one | other
    for key in one.keys() & other.keys():
        terms = one[key] + other[key]
        joined[key] = _shortened(terms, _MAX_TERMS)
    return joined


def _shortened(terms: tuple[float, ...], limit: int) -> tuple[float, ...]:
    """Return `terms`, or fewer with the same two sums if there are more than `limit`."""
    if len(terms) <= limit:
        return terms
    sums = compact(list(terms[::2]))
    weights = compact(list(terms[1::2]))
    pairs = zip_longest(sums, weights, fillvalue=0.0)
    return tuple(term for pair in pairs for term in pair)


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _snapshot(name: str, value: Any) -> Any:
    """Return a float, or else a copy of a tensor, since reading that would wait for its device."""
    if _is_tensor(value) and value.numel() == 1 and not value.is_complex():
        return value.detach().clone()
    return real(name, value)


class LogBuffer:
    """A step's line is written once the step is over. Until then rank 0 holds its `open` entries.

    A checkpoint keeps those as `restored`, and a name that is logged again replaces its entry.
    """

    def __init__(self) -> None:
        self._added: list[tuple[int, str, Any, Any]] = []  # with floats or tensors
        self.open: Entries = {}
        self.restored: Entries = {}
        self.latest: dict[str, float] = {}

    def add(self, step: int, values: Mapping[str, Any], weight: Any, updates: Updates) -> None:
        """Buffer this rank's values. It runs at every step, so the arithmetic waits for `take`."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise ArgumentTypeError(f"Log a dict by name, not a {type(values).__name__}.")
        if weight is None:
            share = updates.share()
            if share is None:
                weight = 1
            elif share.rows:  # for an empty share it stays None
                weight = share.rows
        elif _is_tensor(weight) and not weight.is_cpu:
            weight = _snapshot("weight", weight)
        elif type(weight) is not int or not 0 < weight < MAX_UNCHECKED_WEIGHT:
            weight = amount("weight", weight, zero=True)
            if not weight:
                return
        checked = []
        for name, value in values.items():
            if type(name) is not str or type(value) is not float:
                check_name(name)
                if isinstance(value, Summary):
                    value = value.mean
                else:
                    value = _snapshot(repr(name), value)
            checked.append((step, name, value, weight))
        self._added += checked

    def take(self) -> Entries:
        """Return this rank's entries since the last call. This waits for the tensors' device."""
        added = self._added
        self._added = []
        entries = Entries()
        for step, name, value, weight in added:
            number = float(value)
            if weight is not None:
                key = step, name
                count = amount("weight", weight, zero=True)
            else:  # an empty share, whose mean is NaN
                key = step, name + NO_ROWS
                count = float(not math.isnan(number))
            if not count:
                continue
            high, low = product(number, count)
            terms = (*entries.get(key, ()), high, count)
            if low:
                terms = (*terms, low, 0.0)
            entries[key] = _shortened(terms, 8 * _MAX_TERMS)
        return entries

    def finished(self, everyones: Entries, before: int) -> dict[int, dict[str, float]]:
        """Add all ranks' entries, then remove and return the means of the steps below `before`."""
        self.open = union(self.open, everyones)
        steps: dict[int, dict[str, float]] = {}
        entries = self.restored | self.open
        for (step, key), terms in sorted(entries.items()):
            name = key.removesuffix(NO_ROWS)
            # A value from an empty share counts only if no rank with rows has logged that name.
            if step < before and (name == key or (step, name) not in entries):
                mean = quotient(terms[::2], total(terms[1::2]))
                steps.setdefault(step, {})[name] = mean
                self.latest[name] = mean
        self.open = {key: each for key, each in self.open.items() if key[0] >= before}
        self.restored = {key: each for key, each in self.restored.items() if key[0] >= before}
        return steps
