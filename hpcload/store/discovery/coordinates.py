"""Refuse parts, stacked keys and fields whose dimensions or coordinates disagree.

Users state their intent in two ways. `along=` names the dimension of the samples, and a list of
paths says that the files are to be taken as they lie.

`Finder.match` calls `check_coordinates` last, on every rank. It applies to arrays with a *grid*:
named dimensions and their coordinates, as in NetCDF.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.grids import Axis, Coordinate, Grid, Labels, is_transposed
from hpcload.store.formats.source import Spread, blame

_AS_THEY_LIE = (
    "If that is meant, as for a forecast's inputs and targets, give the paths of each as a list, "
    "as in Field([path])."
)
_ON_ANY_GRID = (
    "If that is meant, give the paths of each as a list, as in Field([path]). A list of several "
    "also needs the name of the samples' dimension in along=."
)
_SAMPLES = re.compile(r"(n|num)?_?(samples?|examples?|batch|trajector(y|ies))", re.I)


class _Array(NamedTuple):
    """One key of a field, with its grid in each part."""

    parts: Parts
    grids: Sequence[Grid]

    @property
    def is_listed(self) -> bool:
        return self.parts.field.listed

    @property
    def has_chosen_rows(self) -> bool:
        return self.parts.field.along != 0

    @property
    def takes_any_grid(self) -> bool:
        """A list of several paths, as from `sorted(glob(...))`, says only how the rows follow."""
        return self.is_listed and (len(self.parts.field.paths) == 1 or self.has_chosen_rows)

    def __str__(self) -> str:
        return f"field {self.parts.name!r} ({self.grids[0]})"


def _read(coordinate: Coordinate) -> Labels:
    with blame(coordinate.path):
        return coordinate.read()


class _Reader:
    """Reads each coordinate once, and shares the work among the ranks."""

    def __init__(self, spread: Spread) -> None:
        self._spread = spread
        self._known: dict[Coordinate, Labels] = {}

    def __call__(self, coordinates: Iterable[Coordinate | None]) -> list[Labels]:
        """Return the labels of all, or of none if any is absent."""
        given = list(coordinates)
        wanted = [each for each in given if each is not None]
        if len(wanted) < len(given):
            return []
        new = [each for each in dict.fromkeys(wanted) if each not in self._known]
        if new:
            self._known.update(zip(new, self._spread(_read, new), strict=True))
        return [self._known[each] for each in wanted]


def _joined(parts: Sequence[Labels]) -> Labels:
    values = np.concatenate([each.values for each in parts])
    return parts[0]._replace(values=values, error=max(each.error for each in parts))


def _difference(ours: Labels, theirs: Labels) -> str | None:
    """Return how two coordinates differ, if they do."""
    if ours.calendar and theirs.calendar and ours.calendar != theirs.calendar:
        return f"the calendar is {ours.calendar!r} in one and {theirs.calendar!r} in the other"
    if ours.units and theirs.units and ours.units != theirs.units:
        return f"the units are {ours.units} in one and {theirs.units} in the other"
    if len(ours.values) != len(theirs.values):
        return f"one has {len(ours.values):,} values and the other {len(theirs.values):,}"
    kinds = {ours.values.dtype.kind, theirs.values.dtype.kind}
    if "U" in kinds:
        differs = ours.values.astype(str) != theirs.values.astype(str)
    elif "f" in kinds:
        differs = ~np.isclose(ours.values, theirs.values, 0, ours.error + theirs.error, True)
    else:
        differs = ours.values != theirs.values
    if not differs.any():
        return None
    first = int(differs.argmax())
    return f"value {first:,} is {ours.spell(first)} in one and {theirs.spell(first)} in the other"


def _vary(parts: Sequence[Labels]) -> bool:
    return any(_difference(parts[0], each) for each in parts[1:])


def _is_count(labels: Labels) -> bool:
    """Tell whether a coordinate only numbers its file's rows, and so names nothing."""
    values = labels.values
    if values.dtype.kind not in "iuf" or labels.units or values[0] not in (0, 1):
        return False
    return bool((np.diff(values) == 1).all())


def _check_rows_are_samples(array: _Array, read: _Reader) -> None:
    """Refuse files that follow each other in another dimension than that of their rows."""
    first = array.grids[0]
    rows = first.axes[0]
    if rows.is_time:
        return
    labels = read(grid.axes[0].main for grid in array.grids)
    is_row_a_file = all(grid.axes[0].length == 1 for grid in array.grids)
    repeats = bool(labels) and not _vary(labels)
    times = {}
    if not is_row_a_file:
        times = {name: [grid.moments.get(name) for grid in array.grids] for name in first.moments}
    for place, axis in enumerate(first.axes):
        if axis.is_time and axis.name:
            times[axis.name] = [grid.axes[place].main for grid in array.grids]
    for name, coordinates in times.items():
        found = read(coordinates)
        are_other_rows = bool(labels) and not repeats
        is_named_as_samples = _SAMPLES.fullmatch(rows.name or "")
        has_no_sign = not (found or are_other_rows or is_named_as_samples)
        if _vary(found) or has_no_sign:
            raise DataError(
                f"{array}: its parts seem to follow each other in time, but their rows run over "
                f"{rows.name!r}. Give Field(..., along={name!r}) for a sample at each time, or "
                f"along={rows.name!r} to join them along that."
            )
    if repeats and not is_row_a_file and not _is_count(labels[0]):
        raise DataError(
            f"{array}: its rows run over {rows.name!r}, which has the same values in every part. "
            f"Name the dimension of the samples in Field(..., along=), even if it is {rows.name!r}."
            " If each file is one sample, give along='file'."
        )


def _check_time_order(array: _Array, read: _Reader) -> None:
    """Refuse series of times that do not continue each other."""
    if not all(grid.axes[0].is_time for grid in array.grids):
        return
    times = read(grid.axes[0].main for grid in array.grids)
    advice = "If that is meant, as for the runs of an ensemble, list the files in Field([...])."
    pairs = list(itertools.pairwise(zip(array.grids, times, strict=False)))
    for (one, ours), (other, theirs) in pairs:
        if ours.calendar != theirs.calendar:
            raise DataError(
                f"field {array.parts.name!r}: the parts differ in their calendar: {one.path} has "
                f"{ours.calendar or None!r}, but {other.path} has {theirs.calendar or None!r}. "
                + advice
            )
    # Only dates order the files, since each simulation has its own clock; and only if they rise.
    if not all(each.calendar and (np.diff(each.values) >= 0).all() for each in times):
        return
    are_events = any((np.diff(each.values) == 0).any() for each in times)
    for (one, ours), (other, theirs) in pairs:
        gap = theirs.values[0] - ours.values[-1]
        error = ours.error + theirs.error
        if gap > error or (are_events and gap >= -error):
            continue
        problem = "overlap in time"
        if theirs.values[-1] < ours.values[0]:
            problem = "are not in order of time"
            advice = "List the files in the order that you want, in Field([...])."
        raise DataError(
            f"field {array.parts.name!r}: its parts {problem}: {one.path} has {ours.spell(0)} to "
            f"{ours.spell(-1)}, and then {other.path} has {theirs.spell(0)} to "
            f"{theirs.spell(-1)}. {advice}"
        )


def _check_parts(array: _Array, read: _Reader) -> None:
    if len(array.grids) == 1:
        return
    if not array.has_chosen_rows:
        _check_rows_are_samples(array, read)
    if not array.is_listed:
        _check_time_order(array, read)


def _check_row_dimensions(one: _Array, other: _Array) -> None:
    ours = one.grids[0]
    theirs = other.grids[0]
    names = ours.names[0], theirs.names[0]
    if None in names or names[0] == names[1] or (one.has_chosen_rows and other.has_chosen_rows):
        return
    crossed = names[0] in theirs.names or names[1] in ours.names
    time_axes = ours.axes[0].is_time + theirs.axes[0].is_time
    # Two files may well have two names for one dimension, but one file does not.
    if crossed or time_axes == 1 or (ours.path == theirs.path and time_axes == 0):
        raise DataError(
            f"the rows of {one} and of {other} run over different dimensions. Name the dimension "
            "of the samples in each, with Field(..., along=). An array that is the same for all "
            "samples, such as a mask, needs a store of its own."
        )


def _compare(
    one: _Array,
    other: _Array,
    ours: Sequence[Axis],
    theirs: Sequence[Axis],
    read: _Reader,
    advice: str,
) -> None:
    """Compare the coordinates of an axis of each array, which is given for one part or more."""
    names = [(name, name) for name in ours[0].coordinates if name in theirs[0].coordinates]
    if ours[0].name != theirs[0].name:
        names.append((ours[0].name or "", theirs[0].name or ""))
    for name, other_name in names:
        left = [axis.coordinates.get(name) for axis in ours]
        right = [axis.coordinates.get(other_name) for axis in theirs]
        if left == right or None in left or None in right:
            continue
        difference = _difference(_joined(read(left)), _joined(read(right)))
        if difference:
            raise DataError(
                f"{one} and {other} differ in their coordinate {name!r}: {difference}. {advice}"
            )


def _check_pair(one: _Array, other: _Array, read: _Reader) -> None:
    _check_row_dimensions(one, other)
    if one.takes_any_grid and other.takes_any_grid:
        return
    ours = one.grids[0]
    theirs = other.grids[0]
    rows = [grid.axes[0] for grid in one.grids]
    other_rows = [grid.axes[0] for grid in other.grids]
    are_alike = rows[0].name == other_rows[0].name or (rows[0].is_time and other_rows[0].is_time)
    if are_alike and not (one.is_listed and other.is_listed):
        _compare(one, other, rows, other_rows, read, _AS_THEY_LIE)
    # A stack has one grid. Two fields may differ in size, as inputs and finer targets do.
    are_stacked = one.parts is other.parts
    for place, axis in enumerate(ours.axes[1:], 1):
        for other_place, other_axis in enumerate(theirs.axes[1:], 1):
            is_same = place == other_place if are_stacked else axis.name == other_axis.name
            if is_same and axis.length == other_axis.length:
                _compare(one, other, [axis], [other_axis], read, _ON_ANY_GRID)
    if is_transposed(ours._replace(axes=ours.axes[1:]), theirs._replace(axes=theirs.axes[1:])):
        raise DataError(
            f"{one} and {other} differ in their order of dimensions. {_ON_ANY_GRID} A list of "
            "keys in one field puts them in one order."
        )
    if ours.codes.keys() == theirs.codes.keys():
        for name, number in ours.codes.items():
            if number != theirs.codes[name]:
                raise DataError(
                    f"{one} and {other} number their categories differently: {name!r} is "
                    f"{number} in one and {theirs.codes[name]} in the other. {_ON_ANY_GRID}"
                )


def _arrays(fields: Sequence[Parts]) -> list[_Array]:
    """Return the arrays that have grids, less those that can differ from no earlier one."""
    found: dict[str, _Array] = {}
    for parts in fields:
        if not parts.sources[0].grids:
            continue
        for grids in zip(*(source.grids for source in parts.sources), strict=False):
            first = grids[0]
            keys = [[each.key for each in axis.coordinates.values()] for axis in first.axes]
            stack = parts.name if len(parts.sources[0].grids) > 1 else None
            reading = parts.field.paths, parts.field.listed, parts.field.along, stack
            alike = reading, first.names, keys, list(first.moments), first.codes
            found.setdefault(repr(alike), _Array(parts, grids))
    return list(found.values())


def check_coordinates(fields: Sequence[Parts], spread: Spread) -> None:
    """Raise `DataError` unless the rows of some fields belong together. Collective."""
    read = _Reader(spread)
    arrays = _arrays([parts for parts in fields if parts.rows])
    for array in arrays:
        _check_parts(array, read)
    for one, other in itertools.combinations(arrays, 2):
        _check_pair(one, other, read)
