"""Samples made of the rows round an anchor, such as two past hours and two to come."""

import datetime
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, amount, choice, integer
from hpcload.kernels.gather import gather
from hpcload.store.groups import group_numbers
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values
from hpcload.store.views.view import View

_FARTHEST = 2**40  # offset or stride, so that no sum of them overflows
_WINDOWS_A_BLOCK = 4  # end to end: a block then reads a quarter more rows than it has anchors


def _parse(fields: Any, schema: Mapping[Name, FieldInfo]) -> dict[Name, tuple[Name, Indices]]:
    """Return the source and the offsets of each field. One bare offset has no axis."""
    example = '{"past": ("x", [-1, 0]), "next": ("x", 1)}'
    if not isinstance(fields, Mapping) or not fields:
        raise ArgumentTypeError(f"windows takes a dict like {example}, not {fields!r}.")
    parsed = {}
    for name, given in fields.items():
        if not (isinstance(name, Name) and isinstance(given, tuple | list) and len(given) == 2):
            raise ArgumentTypeError(
                f"windows takes a dict like {example}, not {name!r}: {given!r}."
            )
        source = choice(f"The source of {name!r}", given[0], schema)
        offsets = np.asarray(given[1], object)
        if offsets.ndim > 1 or not offsets.size:
            raise ArgumentError(f"{name!r} needs an offset or a list of them, not {given[1]!r}.")
        for offset in offsets.flat:
            integer(f"An offset of {name!r}", offset, -_FARTHEST, _FARTHEST)
        if offsets.ndim and schema[source].ragged:
            raise ArgumentError(
                f"The rows of the ragged field {source!r} cannot be stacked. Give {name!r} one "
                "offset that is not in a list."
            )
        parsed[name] = source, offsets.astype(np.int64)
    return parsed


def _longest_step(name: Name, times: NDArray[Any], step: Any) -> Any:
    """Return the greatest difference between two times that is no gap."""
    if times.dtype.kind in "mM":
        step = np.timedelta64(step) if isinstance(step, datetime.timedelta) else step
        if not isinstance(step, np.timedelta64) or np.datetime_data(step.dtype)[0] == "generic":
            raise ArgumentTypeError(
                f"{name!r} is {times.dtype}, so step must be like np.timedelta64(6, 'h'), not "
                f"{step!r}."
            )
        if not np.can_cast(step.dtype, (times[:0] - times[:0]).dtype, "same_kind"):
            raise ArgumentTypeError(
                f"Months and years have no fixed length, so step={step!r} does not compare with "
                f"{times.dtype}. For monthly dates give np.timedelta64(31, 'D')."
            )
        if not step > np.timedelta64(0):
            raise ArgumentError(f"step must be above 0, not {step!r}.")
        return step
    if isinstance(step, np.timedelta64 | datetime.timedelta):
        raise ArgumentTypeError(f"{name!r} is {times.dtype}, so step is a number, not {step!r}.")
    step = amount("step", step)
    if times.dtype.kind != "f":
        return step
    # Times such as 0.2 and 0.3 are rounded, and that makes no gap.
    rounding = 2 * np.spacing(np.maximum(np.abs(times[1:]), np.abs(times[:-1])))
    return step + np.minimum(rounding, step / 4, dtype=np.float64)


def _gaps(parent: Rows, time: Name, step: Any, groups: Indices | None, within: Any) -> Indices:
    """Return the rows that follow a gap in time, and refuse times that do not rise."""
    info = parent.schema[choice("time", time, parent.schema)]
    if info.ragged or info.shape or info.dtype.kind not in "iufmM":
        raise ArgumentError(f"time needs one number or date a row, but {time!r} is {info}.")
    times: Any = parent.column(time)
    longest = _longest_step(time, times, step)
    order = np.arange(len(times)) if groups is None else groups.argsort(kind="stable")
    wrong = ~(times[order[1:]] > times[order[:-1]])
    if groups is not None:
        wrong &= np.diff(groups[order]) == 0
    if wrong.any():
        first, second = order[wrong.argmax() :][:2]
        where = "" if groups is None else f" within each group of {within!r}"
        fix = "Sort the rows" + (", or name their series with within=" if groups is None else "")
        raise DataError(
            f"The times in {time!r} must rise{where}, but row {first:,} has {times[first]} and "
            f"row {second:,} has {times[second]}. {fix}."
        )
    # Unsigned, a rise fits however large it is.
    rises = np.diff(times.astype(np.uint64) if times.dtype.kind == "i" else times)
    return 1 + np.flatnonzero(rises > longest)


class Windows(View):
    """Every `stride`th anchor of each unbroken stretch of `parent` that has room for `fields`."""

    def __init__(
        self, parent: Rows, fields: Any, time: Name | None, step: Any, within: Any, stride: int
    ) -> None:
        super().__init__(parent)
        self._fields = _parse(fields, parent.schema)
        self._stride = integer("stride", stride, 1, _FARTHEST)
        if (time is None) != (step is None):
            raise ArgumentError(
                "time and step go together: a difference in time above step is a gap. Received "
                f"time={time!r} and step={step!r}."
            )
        self.schema = {
            name: (info := parent.schema[source])._replace(shape=(*offsets.shape, *info.shape))
            for name, (source, offsets) in self._fields.items()
        }
        self._offsets = np.unique(np.hstack([each for _, each in self._fields.values()]))
        self._columns = {k: self._offsets.searchsorted(o) for k, (_, o) in self._fields.items()}
        before, after = max(-int(self._offsets[0]), 0), max(int(self._offsets[-1]), 0)
        bounds = self._stretches(time, step, within)
        counts = (np.diff(bounds) - before - after + self._stride - 1) // self._stride
        self._anchors: Indices = bounds[:-1][counts > 0] + before  # the first of each stretch
        self._firsts = offsets_of(counts[counts > 0])
        if len(parent) and not len(self):
            warnings.warn(
                f"There is no window: one spans {before + after + 1:,} rows, and the longest "
                f"stretch with no gap, change of group or edge of a subset has "
                f"{np.diff(bounds).max():,}.",
                RuntimeWarning,
                stacklevel=3,
            )
        rows = -(-max(_WINDOWS_A_BLOCK * (before + after), 1) // parent.block_rows)
        self._set_block(rows := rows * parent.block_rows, rows + before + after)
        plan = xxhash.xxh3_64_hexdigest(np.concatenate([self._anchors, self._firsts]).data)
        fields = sorted((str(k), source, o.tolist()) for k, (source, o) in self._fields.items())
        self._name = f"windows {fields} with stride {self._stride} at anchors {plan}"
        self.parameters = f"{parent.parameters}{self._name};"

    def _stretches(self, time: Name | None, step: Any, within: Any) -> Indices:
        """Return where the stretches that no window leaves begin, and where the last ends."""
        parent = self._parent
        found = [np.array([0, len(parent)]), parent.edges()]
        groups = None
        if within is not None:
            groups = group_numbers(parent, "within", choice("within", within, parent.schema))
            found.append(1 + np.flatnonzero(np.diff(groups)))
        if time is not None:
            found.append(_gaps(parent, time, step, groups, within))
        return np.unique(np.concatenate(found))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        return f"{self._name}, of {self._parent!r}"

    def select(self, indices: Indices) -> Indices:
        if len(self._anchors) == 1:
            return self._anchors[:1] + indices * self._stride
        stretches = self._firsts.searchsorted(indices, "right") - 1
        return self._anchors[stretches] + (indices - self._firsts[stretches]) * self._stride

    def edges(self) -> Indices:
        return self._firsts[1:-1]

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        source, offset = self._fields[name]
        anchors = self.select(np.arange(len(self)) if indices is None else indices)
        return self._parent.lengths(source, anchors + offset)

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        parent, names = self._parent, list(self.schema) if names is None else names
        rows = self.select(indices)[:, None] + self._offsets
        tables = parent.tables() if counted else None
        if tables is not None and (slots := parent.slots(rows.reshape(-1))) is not None:
            slots = slots.reshape(rows.shape)
            return {k: self._gather(k, tables[self._fields[k][0]], slots) for k in names}
        batch: dict[Name, Values] = {}
        for source in dict.fromkeys(self._fields[name][0] for name in names):
            users = [name for name in names if self._fields[name][0] == source]
            if parent.schema[source].ragged:
                for name in users:
                    wanted = rows.take(self._columns[name], 1)
                    batch[name] = parent.take(wanted, counted, [source])[source]
                continue
            # Each row is read once, however many windows have it.
            needed = np.unique(rows[:, np.hstack([self._columns[name] for name in users])])
            table: Any = parent.take(needed, counted, [source])[source]
            slots = needed.searchsorted(rows)
            batch |= {name: self._gather(name, table, slots) for name in users}
        return {name: batch[name] for name in names}

    def _gather(self, name: Name, table: NDArray[Any], slots: Indices) -> NDArray[Any]:
        """Copy a field, given where in `table` each offset of each window lies."""
        mine = slots.take(self._columns[name], 1).reshape(-1)
        return gather(table, mine, self.schema[name].empty(len(slots)))
