"""`Metrics`: weighted means over ranks, and per-sample values in the data set's order.

An `add` only appends to a list. The lists are folded into exact sums (`_Tally`), which the ranks
merge at `reduce` and before a checkpoint.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError, ArgumentTypeError, amount, integer, real
from hpcload.gate import JobWide
from hpcload.run.telemetry import gathering, parts
from hpcload.run.telemetry.exact import compact, total
from hpcload.steps import Share, Updates
from hpcload.trees.arrays import numbers

Floats = NDArray[np.float64]
_STATE_VERSION = 2
_FOLD_AFTER = 1024  # values of one name
NO_ROWS = "\0"  # suffix of a metric's name, for values from a rank that had no rows
# Positive int weights below this skip `amount`: a call is slow while the caches are cold.
MAX_UNCHECKED_WEIGHT = 1 << 30


@dataclasses.dataclass(frozen=True)
class Summary:
    """One name's `mean`, `min` and `max` over all ranks, of `count` values with `weight` in all.

    `total` is the exact sum of each value times the weight that it was given, or else 1.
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
    """One metric's running sums. Each list holds floats whose exact sum is the quantity."""

    products: list[float]
    weights: list[float]
    least: float
    most: float
    values: int
    totals: list[float]  # the products, but with 1 for a weight that was not given

    @classmethod
    def of(cls, values: Floats, weights: Floats, given: Floats | None = None) -> _Tally:
        with np.errstate(over="ignore"):
            products = compact((values * weights).tolist())
            totals = products
            if given is not None:
                totals = compact((values * given).tolist())
        # NumPy's min and max propagate NaN in any order, and adding 0 turns -0.0 into 0.0.
        least = float(values.min()) + 0.0
        most = float(values.max()) + 0.0
        return cls(products, compact(weights.tolist()), least, most, len(values), totals)

    def __or__(self, other: _Tally) -> _Tally:
        return _Tally(
            compact(self.products + other.products),
            compact(self.weights + other.weights),
            float(np.minimum(self.least, other.least)),
            float(np.maximum(self.most, other.most)),
            self.values + other.values,
            compact(self.totals + other.totals),
        )

    def summary(self) -> Summary:
        weight = total(self.weights)
        mean = total(self.products) / weight
        return Summary(mean, self.least, self.most, self.values, weight, total(self.totals))


def _stored_tally(items: list[Any]) -> _Tally:
    """Rebuild a tally from a state dict. Older ones lack `totals`, which equal the products."""
    if len(items) == len(_Tally._fields):
        return _Tally(*items)
    return _Tally._make([*items, items[0]])


def _summaries(tallies: dict[str, _Tally]) -> dict[str, Summary]:
    """Summarise the tallies, by name.

    Values from ranks without rows always count in `total`. They count in the other fields only if
    no rank with rows has added that name.
    """
    found = {name: each for name, each in tallies.items() if not name.endswith(NO_ROWS)}
    for key in tallies.keys() - found.keys():
        name = key.removesuffix(NO_ROWS)
        if name in found:
            found[name] = found[name]._replace(totals=found[name].totals + tallies[key].totals)
        else:
            found[name] = tallies[key]
    return {name: found[name].summary() for name in sorted(found)}


def _union(one: dict[str, _Tally], other: dict[str, _Tally]) -> dict[str, _Tally]:
    joined = one | other
    for name in one.keys() & other.keys():
        joined[name] = one[name] | other[name]
    return joined


# Keyed by a part's `split` colors, or () for the whole world.
_ByPart = dict[tuple[int, ...], dict[str, _Tally]]


def _union_by_part(one: _ByPart, other: _ByPart) -> _ByPart:
    return {key: _union(one.get(key, {}), other.get(key, {})) for key in one | other}


def _count_once(by_part: _ByPart) -> dict[str, _Tally]:
    """Merge the parts' tallies. Parts share their samples, so a name counts from only the first.

    Raises `ArgumentError` if the parts disagree on a name.
    """
    unshared = by_part.pop((), {})
    shared: dict[str, _Tally] = {}
    for colors in sorted(by_part):
        for name, tally in by_part[colors].items():
            first = shared.setdefault(name, tally).summary()
            other = tally.summary()
            plain = name.removesuffix(NO_ROWS)
            parts.require_same(plain, (first.mean, first.weight), (other.mean, other.weight))
    return _union(unshared, shared)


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
        self._context = self._source = context_of(world)
        self._colors: dict[str, tuple[int, ...]] = {}  # for each name, the part whose loader fed it
        self._updates = self._context.attribute(Updates)
        # Delivered before this object was made, so it weights nothing.
        self._stale_share = self._updates.newest_share()
        self._share: Share | None = None
        # Unweighted values, which divide the rows of `_share`.
        self._on_share = defaultdict[str, list[float]](list)
        # (value, weight, weight as given), not yet folded.
        self._recent = defaultdict[str, list[tuple[float, float, float]]](list)
        self._mine: dict[str, _Tally] = {}  # this rank's sums
        self._common: dict[str, _Tally] = {}  # merged for a checkpoint, but not yet reduced

    def add(self, name: str, value: Any, weight: Any = None) -> None:
        """Add a value that is the mean over `weight` samples. Weight 0 adds nothing.

        With no weight, a number is the mean over this rank's rows of the current batch, if there is
        one. An array adds each of its values, and `weight` may then be an array that broadcasts to
        it. Masked values and weights are left out.
        """
        if type(name) is not str:
            check_name(name)
        if self._context.parts:
            self._note_source(name)
        if type(value) is not float and (
            getattr(value, "ndim", False) or isinstance(value, list | np.ma.MaskedArray)
        ):
            if weight is None:
                weight = 1.0
            elif isinstance(weight, np.ma.MaskedArray):
                weight = weight.filled(0)
            self._add_array(name, numbers(value), numbers(weight), np.ma.getmask(value))
            return
        if weight is not None and (
            type(weight) is not int or not 0 < weight < MAX_UNCHECKED_WEIGHT
        ):
            weight = amount("weight", weight, zero=True)
        if weight == 0:
            return
        number = value
        if type(value) is not float:
            number = real(f"metric {name!r}", value)
        if weight is None:
            self._add_on_share(name, number)
        else:
            self._add_number(name, number, weight, weight)

    def _note_source(self, name: str) -> None:
        self._source = parts.feeding(self._context, self._source)
        self._updates = self._source.attribute(Updates)
        self._colors[name] = self._source.colors_within(self._context)

    def _add_number(self, name: str, number: float, weight: float, given: float) -> None:
        recent = self._recent[name]
        recent.append((number, weight, given))
        if len(recent) >= _FOLD_AFTER:
            self._fold_recent()

    def _add_on_share(self, name: str, number: float) -> None:
        share = self._updates.newest_share()
        if share is self._stale_share:
            share = None
        if share is not self._share:
            self._weigh_by_share()
            self._share = share
        if share is None:
            self._add_number(name, number, 1, 1)
            return
        held = self._on_share[name]
        held.append(number)
        if len(held) == max(share.rows, _FOLD_AFTER):  # any more would weigh 1 each too
            self._weigh_by_share()

    def _weigh_by_share(self) -> None:
        """Divide a share's rows among a name's numbers, of which there may be one a sample."""
        rows = 0
        if self._share is not None:
            rows = self._share.rows
        for name, held in self._on_share.items():
            weight = max(rows / len(held), 1)
            for number in held:
                if rows:
                    self._add_number(name, number, weight, 1)
                elif not math.isnan(number):
                    self._add_number(name + NO_ROWS, number, 1, 1)
        self._on_share.clear()

    def _add_array(
        self, name: str, values: NDArray[Any], weights: NDArray[Any], masked: Any
    ) -> None:
        for what, given in (f"metric {name!r}", values), ("weight", weights):
            if given.dtype.kind not in "biuf":
                raise ArgumentTypeError(f"{what} must hold real numbers, not {given.dtype}.")
        for extreme in weights.min(initial=0), weights.max(initial=0):
            amount("weight", extreme.item(), zero=True)
        try:
            if weights.size == 1:
                weights = weights.reshape(())
            weights = np.broadcast_to(weights, values.shape)
        except ValueError as error:
            raise ArgumentError(
                f"weight must broadcast to the shape {values.shape} of metric {name!r}, which "
                f"{weights.shape} does not."
            ) from error
        kept = (weights > 0) & ~masked
        if kept.any():
            tally = _Tally.of(values[kept].astype(np.float64), weights[kept].astype(np.float64))
            if name in self._mine:
                tally = self._mine[name] | tally
            self._mine[name] = tally

    def _fold(self) -> None:
        self._weigh_by_share()
        self._fold_recent()

    def _fold_recent(self) -> None:
        tallies = {}
        for name, adds in self._recent.items():
            values, weights, given = np.array(adds, np.float64).T
            tallies[name] = _Tally.of(values, weights, given)
        self._mine = _union(self._mine, tallies)
        self._recent.clear()

    def _merge_ranks(self, what: str) -> None:
        """Merge all ranks' adds so far into `_common`. Collective."""
        self._fold()
        mine: _ByPart = {}
        for name, tally in self._mine.items():
            colors = self._colors.get(name.removesuffix(NO_ROWS), ())
            mine.setdefault(colors, {})[name] = tally
        everyones = self._channel.merge(what, mine, _union_by_part)
        self._mine = {}
        self._colors = {}
        self._common = _union(self._common, _count_once(everyones))

    @property
    def __participant__(self) -> JobWide:
        return JobWide(lambda: self._merge_ranks("saving Metrics"))

    def reduce(self) -> dict[str, Summary]:
        """Summarise all ranks' adds since the last call. Any rank may lack a name. Collective."""
        self._merge_ranks("metrics.reduce")
        summaries = _summaries(self._common)
        self._common = {}
        self.history.append(summaries)
        return dict(summaries)

    def gather(self, values: Any, indices: Any) -> Any:
        """Return all ranks' per-sample values, in the order of their indices. Collective.

        Both are arrays, or lists with an array for each batch: see `Loader.indices`. Rows
        of unlike lengths give a `Ragged`, and text or other shapes an array of objects.
        """
        return gathering.gather(self._channel, values, indices)

    def state_dict(self) -> dict[str, Any]:
        """Return the history and the open sums. `Run` first makes those common to all ranks."""
        self._fold()
        common = {name: list(tally) for name, tally in self._common.items()}
        mine = {name: list(tally) for name, tally in self._mine.items()}
        history = []
        for summaries in self.history:
            history.append({name: list(vars(each).values()) for name, each in summaries.items()})
        return {"version": _STATE_VERSION, "history": history, "common": common, "mine": mine}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`."""
        if state.get("version") == 1:
            state = _from_version_1(state)
        if state.get("version") != _STATE_VERSION:
            raise ArgumentError(f"This is no Metrics state of version 1 to {_STATE_VERSION}.")
        self._common = {name: _stored_tally(items) for name, items in state["common"].items()}
        self._mine = {name: _stored_tally(items) for name, items in state["mine"].items()}
        self._recent.clear()
        self._on_share.clear()
        self.history.clear()
        for each in state["history"]:
            self.history.append({name: Summary(*items) for name, items in each.items()})
