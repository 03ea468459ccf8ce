"""Logged values on their way to the log: each rank's, then their mean for each step."""

from collections.abc import Mapping
from typing import Any

from hpcload.errors import ArgumentTypeError, amount, real
from hpcload.run.exact import compact, total
from hpcload.run.metrics import Summary, check_name

# (step, name) -> the terms of the weighted sum, and those of the weight
Entries = dict[tuple[int, str], tuple[list[float], list[float]]]


def union(one: Entries, other: Entries) -> Entries:
    """Join two ranks' entries."""
    joined = one | other
    for key in one.keys() & other.keys():
        (products, weights), (more, their) = one[key], other[key]
        joined[key] = compact(products + more), compact(weights + their)
    return joined


class Journal:
    """A step's line is written once the step is over. Until then rank 0 holds its `open` entries.

    A checkpoint keeps those as `restored`, and a name that is logged again replaces its entry.
    """

    def __init__(self) -> None:
        self.mine: Entries = {}
        self.open: Entries = {}
        self.restored: Entries = {}
        self.latest: dict[str, float] = {}

    def add(self, step: int, values: Mapping[str, Any], weight: float) -> None:
        """Take this rank's values."""
        if type(values) is not dict and not isinstance(values, Mapping):
            raise ArgumentTypeError(f"Log a dict by name, not a {type(values).__name__}.")
        if not (weight := amount("weight", weight, zero=True)):
            return
        numbers = []
        for name, value in values.items():
            check_name(name)
            if type(value) is not float:
                value = value.mean if isinstance(value, Summary) else real(repr(name), value)
            numbers.append((name, value))
        for name, value in numbers:
            products, weights = self.mine.setdefault((step, name), ([], []))
            products.append(value * weight)
            weights.append(weight)

    def finished(self, everyones: Entries, before: int) -> dict[int, dict[str, float]]:
        """Take all ranks' entries, and return the means of the steps `before` that one."""
        self.open = union(self.open, everyones)
        steps: dict[int, dict[str, float]] = {}
        for (step, name), (products, weights) in sorted((self.restored | self.open).items()):
            if step < before:
                steps.setdefault(step, {})[name] = self.latest[name] = _mean(products, weights)
        self.open = {key: each for key, each in self.open.items() if key[0] >= before}
        self.restored = {key: each for key, each in self.restored.items() if key[0] >= before}
        return steps


def _mean(products: list[float], weights: list[float]) -> float:
    return total(products) / total(weights)
