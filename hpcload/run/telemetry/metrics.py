"""Weighted means over ranks, and per-sample values in the data set's order."""

from __future__ import annotations

import dataclasses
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

_STATE_VERSION = 2
_AT_ONCE = 1024
COUNTS = 1 << 30  # weights below this skip the call that checks them: caches are cold after a step


@dataclasses.dataclass(frozen=True)
class Summary:
    """One name's `mean`, `min` and `max` over all ranks, of `count` values with `weight` in all.

    `total` is the exact sum of each value times its weight.
    """

    mean: float
    min: float
    max: float
    count: int
    weight: float
    total: float


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Give each stored summary its total, which version 1 kept apart or not at all."""
    history = []
    all_totals = state.get("totals", [{}] * len(state["history"]))
    for summaries, totals in zip(state["history"], all_totals, strict=True):
        whole = {}
        for name, (mean, least, most, count, weight) in summaries.items():
            whole[name] = [mean, least, most, count, weight, totals.get(name, mean * weight)]
        history.append(whole)
    return {"version": 2, "history": history, "common": state["common"], "mine": state["mine"]}


class _Tally(NamedTuple):
    products: list[float]
    weights: list[float]
    least: float
    most: float
    values: int

    @classmethod
    def of(cls, values: NDArray[np.float64], weights: NDArray[np.float64]) -> _Tally:
        with np.errstate(over="ignore"):
            products = values * weights
        # NumPy's keep NaN whatever the order, and adding 0 drops the sign of a zero.
        least, most = float(values.min()) + 0.0, float(values.max()) + 0.0
        return cls(compact(products.tolist()), compact(weights.tolist()), least, most, len(values))

    def __or__(self, other: _Tally) -> _Tally:
        return _Tally(
            compact(self.products + other.products),
            compact(self.weights + other.weights),
            float(np.minimum(self.least, other.least)),
            float(np.maximum(self.most, other.most)),
            self.values + other.values,
        )

    def summary(self) -> Summary:
        summed, weight = total(self.products), total(self.weights)
        return Summary(summed / weight, self.least, self.most, self.values, weight, summed)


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

    def add(self, name: str, value: Any, weight: Any = 1.0) -> None:
        """Add a value that is the mean over `weight` samples. Weight 0 adds nothing.

        An array adds each of its values, and `weight` may then be an array that broadcasts to it.
        Masked values and weights are left out.
        """
        if type(name) is not str:
            check_name(name)
        if type(value) is not float and (
            getattr(value, "ndim", False) or isinstance(value, list | np.ma.MaskedArray)
        ):
            weight = weight.filled(0) if isinstance(weight, np.ma.MaskedArray) else weight
            self._add_array(name, numbers(value), numbers(weight), np.ma.getmask(value))
            return
        if type(weight) is not int or not 0 < weight < COUNTS:
            weight = amount("weight", weight, zero=True)
        if weight:
            number = value if type(value) is float else real(f"metric {name!r}", value)
            (recent := self._recent[name]).append((number, weight))
            if len(recent) >= _AT_ONCE:
                self._fold()

    def _add_array(
        self, name: str, values: NDArray[Any], weights: NDArray[Any], masked: Any
    ) -> None:
        for what, given in (f"metric {name!r}", values), ("weight", weights):
            if given.dtype.kind not in "biuf":
                raise ArgumentTypeError(f"{what} must hold real numbers, not {given.dtype}.")
        for extreme in weights.min(initial=0), weights.max(initial=0):
            amount("weight", extreme.item(), zero=True)
        try:
            weights = np.broadcast_to(
                weights.item() if weights.size == 1 else weights, values.shape
            )
        except ValueError as error:
            raise ArgumentError(
                f"weight must broadcast to the shape {values.shape} of metric {name!r}, which "
                f"{weights.shape} does not."
            ) from error
        if (kept := (weights > 0) & ~masked).any():
            tally = _Tally.of(values[kept].astype(np.float64), weights[kept].astype(np.float64))
            self._mine[name] = self._mine[name] | tally if name in self._mine else tally

    def _fold(self) -> None:
        tallies = {
            k: _Tally.of(*np.array(pairs, np.float64).T) for k, pairs in self._recent.items()
        }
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
        history = [{k: list(vars(x).values()) for k, x in each.items()} for each in self.history]
        return {"version": _STATE_VERSION, "history": history, "common": common, "mine": mine}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`."""
        if state.get("version") == 1:
            state = _from_version_1(state)
        if state.get("version") != _STATE_VERSION:
            raise ArgumentError(f"This is no Metrics state of version 1 to {_STATE_VERSION}.")
        self._common, self._mine = (
            {name: _Tally(*tally) for name, tally in state[key].items()}
            for key in ("common", "mine")
        )
        self._recent.clear()
        self.history.clear()
        for each in state["history"]:
            self.history.append({name: Summary(*items) for name, items in each.items()})


def _joined(given: Any) -> NDArray[Any]:
    if any(map(np.ma.is_masked, given if isinstance(given, list | tuple) else [given])):
        raise ArgumentError("gather would lose the mask. Fill the values in, with `filled`.")
    if isinstance(given, list | tuple) and given and numbers(given[0]).ndim:
        return np.concatenate([numbers(part) for part in given if len(part)] or [np.empty(0)])
    return np.atleast_1d(numbers(given))
