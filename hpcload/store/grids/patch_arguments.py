"""What `Store.from_patches` is given, checked, and where each patch lies."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, integer
from hpcload.store.formats.casts import common_dtype
from hpcload.store.formats.source import blame
from hpcload.store.grids import lazy_arrays
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Overlap
from hpcload.store.schema import FieldInfo, Indices, Name
from hpcload.store.sources.inputs import check_fields

ORIGIN = "origin"
_MOST_PATCHES = 2**62
_SCALING = ("slope", "scale_factor", "add_offset", "_Unsigned")  # nibabel's and netCDF4's


class Volume(NamedTuple):
    """One array of a field. Patches are cut from `shape`, and have all of the `leading` axes."""

    number: int
    array: Any
    dtype: np.dtype[Any]  # of the field
    leading: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def point_bytes(self) -> int:
        """The bytes at one position of the last axes."""
        return math.prod(self.leading) * self.dtype.itemsize

    @property
    def dims(self) -> tuple[Any, ...]:
        """The names of the last axes, if xarray has given them any."""
        dims = getattr(self.array, "dims", None)
        if not isinstance(dims, tuple):
            return ()
        return dims[len(self.leading) :]


class Patching:
    """Numbers the patches array after array, each in the C order of their offsets."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], size: tuple[int, ...], stride: tuple[int, ...]
    ) -> None:
        self.size = size
        self.stride = stride
        self.shapes: Indices = np.array(shapes, np.int64)
        self._last = self.shapes - size  # offsets
        self.counts: Indices = -(-self._last // stride) + 1
        each = [math.prod(counts) for counts in self.counts.tolist()]
        self.rows = sum(each)
        if self.rows > _MOST_PATCHES:
            raise ArgumentError(f"That makes {self.rows:,} patches, and the limit is 2**62.")
        self._firsts = offsets_of(each)

    def origins(self, rows: Indices) -> Indices:
        """Return the number of each patch's array, and then its offsets."""
        found = np.empty((len(rows), 1 + len(self.size)), np.int64)
        numbers = self._firsts.searchsorted(rows, "right") - 1
        found[:, 0] = numbers
        rest = rows - self._firsts[numbers]
        for axis in reversed(range(len(self.size))):
            rest, step = np.divmod(rest, self.counts[numbers, axis])
            found[:, 1 + axis] = np.minimum(step * self.stride[axis], self._last[numbers, axis])
        return found

    def _joined_counts(self) -> Indices:
        """Return `counts`, with patches that overlap along an axis counted as one."""
        steps = np.array(self.stride)
        last_step = self._last - (self.counts - 2) * steps  # shorter, if the last was moved inwards
        joined = self.counts - ((self.counts > 1) & (last_step < self.size))
        return np.where(steps < self.size, 1, joined)

    def overlap(self) -> Overlap | None:
        """Do as `Rows.overlap` does."""
        joined = self._joined_counts()
        if (joined == self.counts).all():
            return None

        def groups(rows: Indices) -> Indices:
            origins = self.origins(rows)
            numbers = origins[:, 0]
            labels = np.zeros(len(rows), np.int64)
            for axis, stride in enumerate(self.stride):
                count = joined[numbers, axis]
                step = -(-origins[:, 1 + axis] // stride)
                labels = labels * count + np.minimum(step, count - 1)
            first_labels: Indices = self._firsts[numbers]
            return first_labels + labels

        return Overlap("the patches overlap", groups)


def _arrays(name: Name, given: Any) -> list[Any]:
    if hasattr(given, "shape") or not np.iterable(given):
        arrays = [given]
    elif isinstance(given, Mapping):
        raise ArgumentTypeError(
            f"field {name!r} needs a list of arrays, not a {type(given).__name__}. List its "
            "arrays in the order in which 'origin' is to number them."
        )
    else:
        arrays = list(given)
    if not arrays:
        raise DataError(f"field {name!r} has no arrays.")
    for number, array in enumerate(arrays):
        if not all(hasattr(array, needed) for needed in ("shape", "dtype", "__getitem__")):
            raise ArgumentTypeError(
                f"field {name!r}: array {number:,} needs a shape, a dtype and slicing, but is a "
                f"{type(array).__name__}. Open a file first, and of nibabel's image give dataobj."
            )
    return arrays


def _lengths(what: str, given: Any, axes: int) -> tuple[int, ...]:
    lengths = tuple(given) if np.iterable(given) else (given,) * axes
    if not lengths:
        raise ArgumentError(f"{what} must cover one axis or more.")
    return tuple(integer(what, each, 1) for each in lengths)


def _dtype(array: Any) -> np.dtype[Any]:
    """Return the dtype of an array's slices, which is not its own if it scales them."""
    if isinstance(array.dtype, np.dtype) and not any(hasattr(array, each) for each in _SCALING):
        return FieldInfo.of(array.dtype, ()).dtype
    return FieldInfo.of(lazy_arrays.read(array, (slice(0, 1),) * len(array.shape)).dtype, ()).dtype


def _volumes(name: Name, arrays: list[Any], size: tuple[int, ...]) -> list[Volume]:
    leading = tuple(arrays[0].shape[: -len(size)])
    dtypes: dict[np.dtype[Any], str] = {}
    for number, array in enumerate(arrays):
        shape = tuple(array.shape)
        with blame(f"array {number:,}", name):
            if len(shape) < len(size) or (np.array(shape[-len(size) :]) < size).any():
                raise DataError(
                    f"it has the shape {shape}, which is smaller than a patch of {size} in its "
                    "last axes. Pad it, leave it out, or give a smaller size."
                )
            if shape[: -len(size)] != leading:
                raise DataError(
                    f"it has the shape {shape}, and array 0 has {tuple(arrays[0].shape)}. A "
                    f"field's arrays may differ only in the last {len(size)} axes, which are cut."
                )
            dtypes.setdefault(_dtype(array), f"array {number:,}")
    with blame("its arrays", name):
        dtype = _common(dtypes)
    return [
        Volume(number, array, dtype, leading, tuple(map(int, array.shape[-len(size) :])))
        for number, array in enumerate(arrays)
    ]


def _common(dtypes: dict[np.dtype[Any], str]) -> np.dtype[Any]:
    """Return the dtype that holds all values. `dtypes` names an array of each, for messages."""
    common = common_dtype(list(dtypes.values()), list(dtypes))
    for dtype, array in dtypes.items():
        if dtype.kind in "iu" and common.kind == "f" and dtype.itemsize == 8:
            raise DataError(f"{array} is {dtype}, which {common} would round. Give all one dtype.")
    return common


def _check_partners(fields: Mapping[Name, list[Volume]]) -> None:
    (first, ours), *others = fields.items()
    for name, theirs in others:
        if len(theirs) != len(ours):
            raise DataError(
                f"field {name!r} has {len(theirs):,} arrays, but {first!r} has {len(ours):,}."
            )
        for one, other in zip(ours, theirs, strict=True):
            if one.shape != other.shape:
                said = f"ends in the shape {other.shape}, but that of {first!r} in {one.shape}"
            elif one.dims != other.dims and set(one.dims) == set(other.dims):
                said = f"ends in the dimensions {other.dims}, but that of {first!r} in {one.dims}"
            else:
                continue
            raise DataError(
                f"array {one.number:,} of field {name!r} {said}. Fields are cut alike, so their "
                "last axes must agree."
            )


def checked(given: Any, size: Any, stride: Any) -> tuple[dict[Name, list[Volume]], Patching]:
    """Return each field's arrays, and where the patches lie."""
    check_fields(given)
    if ORIGIN in given:
        raise ArgumentError(f"from_patches adds the field {ORIGIN!r}, so rename yours.")
    arrays = {name: _arrays(name, each) for name, each in given.items()}
    size = _lengths("size", size, min(len(each[0].shape) for each in arrays.values()))
    stride = size if stride is None else _lengths("stride", stride, len(size))
    if len(stride) != len(size):
        raise ArgumentError(f"stride needs a number for each axis of size {size}, not {stride}.")
    fields = {name: _volumes(name, each, size) for name, each in arrays.items()}
    _check_partners(fields)
    return fields, Patching([each.shape for each in next(iter(fields.values()))], size, stride)
