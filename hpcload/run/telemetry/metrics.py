"""Weighted means over ranks, and per-sample values in the data set's order."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, ArgumentTypeError, amount, integer, real
from hpcload.gate import JobWide
from hpcload.run.telemetry.exact import compact, total
from hpcload.trees.arrays import numbers

_STATE_VERSION = 1
_AT_ONCE = 1024
COUNTS = 1 << 30  # weights below this skip the call that checks them: caches are cold after a step


class Summary(NamedTuple):
    """One name's values over all ranks. `count` is how many, and `weight` their total weight."""

    mean: float
    min: float
    max: float
    count: int  # type: ignore[assignment]
    weight: float


class _Tally(NamedTuple):
    products: list[float]
    weights: list[float]
    least: float
    most: float
    values: int

    def __or__(self, other: _Tally) -> _Tally:
        return _Tally(
            compact(self.products + other.products),
            compact(self.weights + other.weights),
            float(np.minimum(self.least, other.least)),
            float(np.maximum(self.most, other.most)),
            self.values + other.values,
        )

    def summary(self) -> Summary:
        weight = total(self.weights)
        return Summary(total(self.products) / weight, self.least, self.most, self.values, weight)


def _union(one: dict[str, _Tally], other: dict[str, _Tally]) -> dict[str, _Tally]:
    return one | {name: one[name] | each if name in one else each for name, each in other.items()}


def check_name(name: Any) -> None:
    """Refuse a metric's name that is no text."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A metric's name must be a str, not {name!r}.")


class Metrics:
    """Named values, summed exactly, so that neither order nor rank count changes a bit.

    `history` holds the results of the last so many `reduce` calls.
    """

    def __init__(self, world: World, *, history: int = 1000) -> None:
        self._channel = channel_of(world)
        self.history: deque[dict[str, Summary]] = deque(maxlen=integer("history", history))
        self._recent = defaultdict[str, list[tuple[float, float]]](list)
        self._mine: dict[str, _Tally] = {}
        self._common: dict[str, _Tally] = {}  # merged for a checkpoint, but not yet reduced

    def add(self, name: str, value: Any, weight: float = 1.0) -> None:
        """Add a value that is the mean over `weight` samples. Weight 0 adds nothing."""
        if type(name) is not str:
            check_name(name)
        if type(weight) is not int or not 0 < weight < COUNTS:
            weight = amount("weight", weight, zero=True)
        if weight:
            number = value if type(value) is float else real(f"metric {name!r}", value)
            (recent := self._recent[name]).append((number, weight))
            if len(recent) >= _AT_ONCE:
                self._fold()

    def _fold(self) -> None:
        tallies = {}
        for name, pairs in self._recent.items():
            values, weights = ([*map(float, each)] for each in zip(*pairs, strict=True))
            products = [value * weight for value, weight in pairs]
            # NumPy's keep NaN whatever the order, and adding 0 drops the sign of a zero.
            least, most = float(np.min(values)) + 0.0, float(np.max(values)) + 0.0
            tallies[name] = _Tally(compact(products), compact(weights), least, most, len(pairs))
        self._mine = _union(self._mine, tallies)
        self._recent.clear()

    def _settle(self, what: str) -> None:
        """Make the adds so far common to all ranks. Collective."""
        self._fold()
        self._common = _union(self._common, self._channel.merge(what, self._mine, _union))
        self._mine = {}

    @property
    def __participant__(self) -> JobWide:
        return JobWide(lambda: self._settle("saving Metrics"))

    def reduce(self) -> dict[str, Summary]:
        """Summarise all ranks' adds since the last call. Any rank may lack a name. Collective."""
        self._settle("metrics.reduce")
        summaries = {name: self._common[name].summary() for name in sorted(self._common)}
        self._common = {}
        self.history.append(summaries)
        return dict(summaries)

    def gather(self, values: Any, indices: Any) -> NDArray[Any]:
        """Return all ranks' per-sample values, in the order of their indices. Collective.

        Both are arrays, or lists with an array for each batch: see `Loader.indices`.
        """
        what = "metrics.gather"
        with self._channel.together(what):
            rows, places = _joined(values), _joined(indices)
            if len(rows) != len(places) or places.ndim != 1:
                raise ArgumentError(f"There are {len(rows):,} values for {places.size:,} indices.")
        parts = [part for part in self._channel.gather(what, (rows, places)) if len(part[1])]
        if len(shapes := {part[0].shape[1:] for part in parts}) > 1:
            raise shared_by_all(ArgumentError(f"The ranks' values differ in shape: {shapes}."))
        if not parts:
            return rows
        rows, places = (np.concatenate(each) for each in zip(*parts, strict=True))
        unique, order, counts = np.unique(places, return_index=True, return_counts=True)
        if len(unique) < len(places):
            raise shared_by_all(ArgumentError(f"Sample {unique[counts.argmax()]} came twice."))
        return rows[order]

    def state_dict(self) -> dict[str, Any]:
        """Return the history and the open sums. `Run` first makes those common to all ranks."""
        self._fold()
        common, mine = ({k: list(t) for k, t in d.items()} for d in (self._common, self._mine))
        history = [{k: list(summary) for k, summary in each.items()} for each in self.history]
        return {"version": _STATE_VERSION, "history": history, "common": common, "mine": mine}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`."""
        if state.get("version") != _STATE_VERSION:
            raise ArgumentError(f"This is no Metrics state of version {_STATE_VERSION}.")
        self._common, self._mine = (
            {name: _Tally(*tally) for name, tally in state[key].items()}
            for key in ("common", "mine")
        )
        self._recent.clear()
        self.history.clear()
        self.history.extend({k: Summary(*s) for k, s in each.items()} for each in state["history"])


def _joined(given: Any) -> NDArray[Any]:
    if isinstance(given, list | tuple) and given and numbers(given[0]).ndim:
        return np.concatenate([numbers(part) for part in given if len(part)] or [np.empty(0)])
    return np.atleast_1d(numbers(given))
