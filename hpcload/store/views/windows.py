"""Samples made of the rows round an anchor, such as two past hours and two to come."""

import datetime
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, amount, choice, integer
from hpcload.kernels.anchors import Anchors
from hpcload.kernels.buffers import Buffers
from hpcload.kernels.gather import gather
from hpcload.store.groups import group_numbers
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Overlap, Rows
from hpcload.store.schema import FieldInfo, Indices, Name, Values, distinct
from hpcload.store.views.overlaps import connected
from hpcload.store.views.view import View

_FARTHEST = 2**40  # offset or stride, so that no sum of them overflows
_WINDOWS_A_BLOCK = 4  # end to end: a block then reads a quarter more rows than it has anchors
_SMALL_BLOCK_BYTES = 1 << 16  # a block shuffle takes this much of data that has no chunks
# Fresh pages cost more than the copy, so a few batches of up to this size are kept for reuse.
_RECYCLED_BYTES = 1 << 26
_RECYCLED = 8
_ANCHOR = (np.array([0]), np.array([0, 1]))  # offsets and bounds that select the anchor alone


class _WindowField(NamedTuple):
    """A field of a window. Its offsets are `Windows._offsets[start:stop]`."""

    source: Name
    start: int
    stop: int
    info: FieldInfo
    buffers: Buffers
    recycled: int  # the largest batch, in windows, that is taken from `buffers`

    def part(self, rows: Indices, count: int) -> Indices:
        """Return this field's share of what `Anchors.rows` gives for `count` windows."""
        return rows[count * self.start : count * self.stop]

    def gather(self, table: NDArray[Any], rows: Indices, count: int) -> NDArray[Any]:
        """Copy the field of `count` windows from `rows` of `table`."""
        if count <= self.recycled:
            return gather(table, rows, self.buffers.take(count))
        return gather(table, rows, self.info.empty(count))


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


def _in_months(value: Any) -> bool:
    timed = isinstance(value, np.ndarray | np.timedelta64) and value.dtype.kind in "mM"
    return timed and np.datetime_data(value.dtype)[0] in ("Y", "M")


def _longest_step(name: Name, times: NDArray[Any], step: Any) -> Any:
    """Return the greatest difference between two times that is no gap."""
    if times.dtype.kind in "mM":
        if isinstance(step, datetime.timedelta):
            step = np.timedelta64(step)
        if not isinstance(step, np.timedelta64) or np.datetime_data(step.dtype)[0] == "generic":
            raise ArgumentTypeError(
                f"{name!r} is {times.dtype}, so step must be like np.timedelta64(6, 'h'), not "
                f"{step!r}."
            )
        if _in_months(step) != _in_months(times):
            fitting = "1, 'M'" if _in_months(times) else "31, 'D'"
            raise ArgumentTypeError(
                f"Months and years have no fixed length, so step={step!r} does not compare with "
                f"{times.dtype}. For monthly times give np.timedelta64({fitting})."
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
    return step + np.fmin(rounding, step / 4, dtype=np.float64)


def _gaps(parent: Rows, time: Name, step: Any, groups: Indices | None, within: Any) -> Indices:
    """Return the rows that follow a gap in time, and refuse times that do not rise."""
    info = parent.schema[choice("time", time, parent.schema)]
    if info.ragged or info.shape or info.dtype.kind not in "iufmM":
        raise ArgumentError(f"time needs one number or date a row, but {time!r} is {info}.")
    times: Any = parent.column(time)
    if times.dtype.kind == "M" and _in_months(times) and not _in_months(step):
        times = times.astype("M8[D]")
    longest = _longest_step(time, times, step)
    order = np.arange(len(times)) if groups is None else groups.argsort(kind="stable")
    wrong = ~(times[order[1:]] > times[order[:-1]])
    if groups is not None:
        wrong &= np.diff(groups[order]) == 0
    if wrong.any():
        first, second = order[wrong.argmax() :][:2]
        if groups is None:
            where = ""
            fix = "Sort the rows, or name their series with within="
        else:
            where = f" within each group of {within!r}"
            fix = "Sort the rows"
        raise DataError(
            f"The times in {time!r} must rise{where}, but row {first:,} has {times[first]} and "
            f"row {second:,} has {times[second]}. {fix}."
        )
    if times.dtype.kind == "i":
        times = times.astype(np.uint64)  # so that no difference overflows
    return 1 + np.flatnonzero(np.diff(times) > longest)


class Windows(View):
    """Windows at every `stride`th anchor, within the unbroken stretches of `parent`'s rows."""

    def __init__(
        self, parent: Rows, fields: Any, time: Name | None, step: Any, within: Any, stride: int
    ) -> None:
        super().__init__(parent)
        parsed = _parse(fields, parent.schema)
        stride = integer("stride", stride, 1, _FARTHEST)
        if (time is None) != (step is None):
            raise ArgumentError(
                "time and step go together: a difference in time above step is a gap. Received "
                f"time={time!r} and step={step!r}."
            )
        self._offsets = np.hstack([offsets for _, offsets in parsed.values()])
        self._bounds = offsets_of([offsets.size for _, offsets in parsed.values()])
        self._fields: dict[Name, _WindowField] = {}
        for k, (name, (source, offsets)) in enumerate(parsed.items()):
            info = parent.schema[source]
            info = info._replace(shape=(*offsets.shape, *info.shape))
            start, stop = self._bounds[k : k + 2].tolist()
            buffers = Buffers(info.shape, info.dtype, _RECYCLED)
            recycled = _RECYCLED_BYTES // max(info.width, 1)
            self._fields[name] = _WindowField(source, start, stop, info, buffers, recycled)
        self.schema = {name: field.info for name, field in self._fields.items()}
        before = max(-int(self._offsets.min()), 0)
        after = max(int(self._offsets.max()), 0)
        bounds = self._stretches(time, step, within)
        counts = (np.diff(bounds) - before - after + stride - 1) // stride
        starts = bounds[:-1][counts > 0] + before  # each stretch's first anchor
        self._firsts = offsets_of(counts[counts > 0])  # each stretch's first window
        self._stride = stride
        self._anchors = Anchors(starts, self._firsts, stride)
        if len(parent) and not len(self):
            warnings.warn(
                f"There is no window: one spans {before + after + 1:,} rows, and the longest "
                f"stretch with no gap, change of group or edge of a subset has "
                f"{np.diff(bounds).max():,}.",
                RuntimeWarning,
                stacklevel=3,
            )
        self._follow_chunks(before + after)
        digest = xxhash.xxh3_64_hexdigest(np.concatenate([starts, self._firsts]).data)
        fields = sorted(
            (str(name), source, offsets.tolist()) for name, (source, offsets) in parsed.items()
        )
        self._name = f"windows {fields} with stride {stride} at anchors {digest}"
        self.parameters = f"{parent.parameters}{self._name};"

    def _follow_chunks(self, reach: int) -> None:
        """Make a block whole chunks of the parent, and so long that its windows share most rows."""
        chunk = self._parent.block_rows
        width = sum(info.width for info in self.schema.values())
        rows = -(-max(_WINDOWS_A_BLOCK * reach, 1) // chunk) * chunk
        if chunk > 1 or rows * width > _SMALL_BLOCK_BYTES:
            self._set_block(rows, rows + reach)

    def _stretches(self, time: Name | None, step: Any, within: Any) -> Indices:
        """Return the bounds of the stretches: at gaps, changes of group and edges of a subset."""
        parent = self._parent
        found = [np.array([0, len(parent)]), parent.edges()]
        groups = None
        if within is not None:
            groups = group_numbers(parent, "within", choice("within", within, parent.schema))
            found.append(1 + np.flatnonzero(np.diff(groups)))
        if time is not None:
            found.append(_gaps(parent, time, step, groups, within))
        return distinct(np.concatenate(found))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __repr__(self) -> str:
        return f"{self._name}, of {self._parent!r}"

    def select(self, indices: Indices) -> Indices:
        return self._anchors.rows(indices, *_ANCHOR)

    def overlap(self) -> Overlap | None:
        reach = int(self._offsets.max() - self._offsets.min())
        below = self._parent.overlap()
        if below is not None and reach:  # a window may link any of the parent's groups
            return below._replace(groups=np.zeros_like)
        if below is not None:
            shift = self._offsets[0]
            return below._replace(groups=lambda rows: below.groups(self.select(rows) + shift))
        if self._stride <= reach:
            return Overlap("the windows overlap", lambda rows: connected(self.select(rows), reach))
        return None

    def edges(self) -> Indices:
        return self._firsts[1:-1]

    def lengths(self, name: Name, indices: Indices | None = None) -> Indices:
        field = self._fields[name]
        if indices is None:
            indices = np.arange(len(self))
        anchors = self.select(indices)
        return self._parent.lengths(field.source, anchors + self._offsets[field.start])

    def sample_name(self, name: Name, index: int) -> str | None:
        field = self._fields[name]
        anchor = self.select(np.array([index]))[0]
        return self._parent.sample_name(field.source, int(anchor + self._offsets[field.start]))

    def expect(self, indices: Indices, names: Sequence[Name] | None = None) -> int:
        rows = self._anchors.rows(indices, self._offsets, self._bounds)
        wanted: dict[Name, list[Indices]] = {}
        if names is None:
            names = list(self._fields)
        for name in names:
            field = self._fields[name]
            wanted.setdefault(field.source, []).append(field.part(rows, len(indices)))
        return sum(
            self._parent.expect(distinct(np.concatenate(parts)), [source])
            for source, parts in wanted.items()
        )

    def take(
        self, indices: Indices, counted: bool = True, names: Sequence[Name] | None = None
    ) -> dict[Name, Values]:
        fields = self._fields
        if names is not None:
            fields = {name: fields[name] for name in names}
        count = len(indices)
        rows = self._anchors.rows(indices, self._offsets, self._bounds)
        tables = self._parent.tables()
        if counted and tables is not None:  # `slots` always counts
            slots = self._parent.slots(rows)
            if slots is not None:
                return {
                    name: field.gather(tables[field.source], field.part(slots, count), count)
                    for name, field in fields.items()
                }
        return self._take_from_parent(fields, rows, count, counted)

    def _take_from_parent(
        self, fields: dict[Name, _WindowField], rows: Indices, count: int, counted: bool
    ) -> dict[Name, Values]:
        """Return `count` windows, whose `rows` are not all in this node's tables."""
        parent = self._parent
        batch: dict[Name, Values] = {}
        for source in dict.fromkeys(field.source for field in fields.values()):
            wanted = {
                name: field.part(rows, count)
                for name, field in fields.items()
                if field.source == source
            }
            if parent.schema[source].ragged:
                for name, own in wanted.items():
                    batch[name] = parent.take(own, counted, [source])[source]
                continue
            # Each row is read once, however many windows have it.
            needed = distinct(np.concatenate([*wanted.values()]))
            table: Any = parent.take(needed, counted, [source])[source]
            for name, own in wanted.items():
                batch[name] = fields[name].gather(table, needed.searchsorted(own), count)
        return {name: batch[name] for name in fields}
