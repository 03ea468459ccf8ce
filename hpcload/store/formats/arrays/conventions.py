"""What the attributes of the CF conventions say of an array: packing, nulls, units and times."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.extras import require
from hpcload.store.formats.decoder import Decoder, rounded_to

# NetCDF's default fill values. Bytes have none, as it advises: all their values are in use.
UNWRITTEN = {
    "i2": -32767,
    "u2": 2**16 - 1,
    "i4": -2147483647,
    "u4": 2**32 - 1,
    "i8": -9223372036854775806,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}
ATTRIBUTES = (  # all that are read
    *("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max", "_Unsigned"),
    *("scale_factor", "add_offset", "units", "calendar", "bounds", "coordinates"),
    *("flag_values", "flag_masks", "flag_meanings"),
)
_NANOSECONDS = {
    name: length
    for names, length in {
        "nanosecond ns": 1,
        "microsecond us": 10**3,
        "millisecond msec ms": 10**6,
        "second sec s": 10**9,
        "minute min m": 60 * 10**9,
        "hour hr h": 3600 * 10**9,
        "day d D": 86400 * 10**9,
    }.items()
    for name in names.split()
}
_CALENDARS = {"365_day": "noleap", "366_day": "all_leap"}
_CALENDARS |= dict.fromkeys(["", "gregorian", "proleptic_gregorian"], "standard")
_SPELLINGS = {
    "K": r"[Kk]elvins?|deg(rees?)?[ _]?K",
    "degC": r"[Cc]elsius|°C|deg(rees?)?[ _]?C(elsius)?",
    "m": r"met(er|re)s?",
    "%": r"percent",
    "hPa": r"mb|mbar|millibars?|hectopascals?",
    "degrees": r"deg(rees?)?([ _]?([Nn]orth|[Ee]ast|N|E))?",
}


def as_str(value: Any) -> str:
    """Return a value as text. Bytes are read as UTF-8."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def text(attrs: Mapping[str, Any], name: str) -> str:
    """Return an attribute as text, which is empty if there is none."""
    values = np.ravel(attrs.get(name, ())).tolist()
    return " ".join(map(as_str, values))


def _numbers(attrs: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.ravel(attrs.get(name, ()))
    if values.dtype.kind not in "iuf":
        return np.empty(0)
    return values


def _packed_type(attrs: Mapping[str, Any], stored: np.dtype[Any]) -> np.dtype[Any]:
    """Return what the stored bits are: classic NetCDF has only signed types, and OPeNDAP bytes."""
    kind = {"true": "u", "false": "i"}.get(text(attrs, "_Unsigned").lower())
    if kind is None or stored.kind == "f":
        return stored
    return np.dtype(f"{kind}{stored.itemsize}")


def _same_bits(values: NDArray[Any], dtype: np.dtype[Any]) -> list[Any]:
    """Read integers as `dtype`, whether they were written with a sign or without."""
    bits = 8 * dtype.itemsize
    fits = [-(1 << (bits - 1)) <= value < 1 << bits for value in values.tolist()]
    return [value.astype(dtype) if fit else value for value, fit in zip(values, fits, strict=True)]


def _limits(attrs: Mapping[str, Any], name: str, stored: np.dtype[Any], typed: bool) -> list[Any]:
    """Return the numbers of `valid_range` or the like, if they are on the scale of the values."""
    values = _numbers(attrs, name)
    is_packed = "scale_factor" in attrs or "add_offset" in attrs
    if values.dtype.kind == "f" and is_packed:
        # Some writers give a packed variable's range in unpacked units, which NetCDF ignores.
        if values.dtype == stored:
            return list(values)
        return []
    if stored.kind == "f":
        # xarray keeps the range of the packed integers when it saves the values unpacked.
        if values.dtype.kind != "f" and not is_packed and (values.itemsize <= 2 or not typed):
            return []
        with np.errstate(over="ignore"):
            return list(values.astype(stored))
    packed = _packed_type(attrs, stored)
    if values.dtype.kind != "f" and packed != stored:
        return _same_bits(values, packed)
    return list(values)


def decoder(
    attrs: Mapping[str, Any], stored: np.dtype[Any], unwritten: Any, typed: bool = True
) -> Decoder:
    """Return how to read an array as netCDF4 does.

    `unwritten` fills what was never written. `typed` tells whether attributes keep their dtypes.
    """
    if stored.kind not in "iuf":
        return Decoder()
    packed = _packed_type(attrs, stored)
    given = {}
    for name in {"scale_factor", "add_offset"} & set(attrs):
        value = _numbers(attrs, name)
        if value.size != 1:
            raise DataError(f"its {name} must be one number, not {attrs[name]!r}.")
        given[name] = value[0]
    unpacked = np.result_type(np.float32, packed, *given.values())
    packing = unpacked, given.get("scale_factor", 1), given.get("add_offset", 0)

    fills = []
    for name in "_FillValue", "missing_value":
        values = _numbers(attrs, name)
        if stored.kind == "f":
            with np.errstate(over="ignore"):
                fills += list(values.astype(stored))  # rounded, as the values were
        elif packed != stored and values.dtype.kind != "f":
            fills += _same_bits(values, stored)
        else:
            fills += list(values)
    if packed == stored and unwritten is not None and unwritten == UNWRITTEN.get(stored.str[1:]):
        fills.append(unwritten)
    if stored.kind == "i" and stored.itemsize == 8 and " since " in text(attrs, "units"):
        fills.append(np.int64(-(2**63)))  # how xarray writes NaT
    valid_range = _limits(attrs, "valid_range", stored, typed)
    lows = valid_range[:1] + _limits(attrs, "valid_min", stored, typed)
    highs = valid_range[1:] + _limits(attrs, "valid_max", stored, typed)
    low = next(iter(lows), None)
    high = next(iter(highs), None)
    if low is not None and high is not None and low > high:  # its `_Unsigned` has been lost
        low = high = None
    return Decoder(
        packed=None if packed == stored else packed,
        fills=tuple(dict.fromkeys(each for each in fills if not np.isnan(each))),
        low=low,
        high=high,
        packing=packing if given else None,
    )


def may_have_old_range(steps: Decoder, attrs: Mapping[str, Any], stored: np.dtype[Any]) -> bool:
    """Tell whether floats are limited by integers, which may be from when they were packed."""
    if stored.kind != "f" or steps.packing or (steps.low is None and steps.high is None):
        return False
    names = "valid_range", "valid_min", "valid_max"
    return any(_numbers(attrs, name).dtype.kind in "iu" for name in names)


def check_range(steps: Decoder, first_rows: NDArray[Any]) -> None:
    """Refuse valid limits that make all first values null, unless those are all one value."""
    values = first_rows[np.isfinite(first_rows) & ~np.isin(first_rows, steps.fills)]
    if len(values) and values.min() < values.max() and np.isnan(steps(values)).all():
        raise DataError(
            f"its first values, {values.min()} to {values.max()}, all lie outside its valid limits "
            f"({steps.low}, {steps.high}), which seem to be those of packed data. Remove "
            "valid_range, valid_min and valid_max from its attributes."
        )


def codes(attrs: Mapping[str, Any], enum: Mapping[str, int]) -> dict[str, int]:
    """Return the numbers of an array's categories, from its HDF5 enum or its flags."""
    names = text(attrs, "flag_meanings").split()
    numbers = _numbers(attrs, "flag_values").tolist()
    if enum or len(names) != len(numbers):
        return dict(enum)
    return dict(zip(names, numbers, strict=True))


def meaning(attrs: Mapping[str, Any], enum: Mapping[str, int]) -> dict[str, str]:
    """Return what parts must have in common, for their numbers to mean the same."""
    found = {name: text(attrs, name) for name in ("flag_values", "flag_masks", "flag_meanings")}
    for name, number in enum.items():  # one by one, since a part may lack some
        found[f"enum's number for {name!r}"] = str(number)
        found[f"enum's name for {number}"] = name
    scale = TimeScale.of(attrs)
    if scale:
        found |= {"units": "time since a date", "calendar": scale.family}
    else:
        # One notation for m/s, m s^-1 and m s**-1.
        units = re.sub(r"\*\*|\^", "", text(attrs, "units").strip())
        units = re.sub(r" ?/ ?([A-Za-z]+)(\d?)", lambda m: f" {m[1]}-{m[2] or 1}", units)
        same = (name for name, others in _SPELLINGS.items() if re.fullmatch(others, units))
        found["units"] = next(same, units)
    return {name: repr(value) for name, value in found.items() if value}


class TimeScale(NamedTuple):
    """Such as "days since 2001-01-01", in some calendar."""

    unit: str
    origin: str
    calendar: str

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> "TimeScale | None":
        """Return the scale of an array of times, or None for other arrays."""
        unit, since, origin = text(attrs, "units").strip().partition(" since ")
        if not since:
            return None
        return cls(unit.lower(), origin, text(attrs, "calendar").lower())

    @property
    def family(self) -> str:
        """The calendar, by one name for all that count today's days alike."""
        return _CALENDARS.get(self.calendar, self.calendar)

    def nanoseconds(self) -> tuple[int, int]:
        """Return the length of the unit, and the origin's distance from 1970."""
        unit = _NANOSECONDS.get(self.unit) or _NANOSECONDS.get(self.unit.removesuffix("s"))
        if unit is None:
            raise DataError(
                f"its times are in {self.unit!r} since {self.origin}, a unit of no fixed length, "
                "so they cannot be put on another scale."
            )
        dates = require("cftime", "hdf5").num2date
        calendar = self.calendar or "standard"
        origin = dates(0, f"days since {self.origin}", calendar)
        epoch = dates(0, "days since 1970-1-1", calendar)
        apart = origin - epoch
        return unit, ((apart.days * 86400 + apart.seconds) * 10**6 + apart.microseconds) * 1000

    def to(self, other: "TimeScale") -> tuple[Fraction, Fraction]:
        """Return the factor and the shift that put these times on the scale `other`."""
        if self == other:
            return Fraction(1), Fraction(0)
        unit, origin = self.nanoseconds()
        new_unit, new_origin = other.nanoseconds()
        return Fraction(unit, new_unit), Fraction(origin - new_origin, new_unit)

    def to_datetime(self, dtype: np.dtype[Any]) -> tuple[Fraction, Fraction]:
        """Return the factor and the shift that give counts of a datetime64 unit."""
        if self.family != "standard":
            raise DataError(
                f"its calendar is {self.calendar!r}, whose dates {dtype} cannot hold. Leave out "
                "dtype= to get numbers on one scale."
            )
        unit, count = np.datetime_data(dtype)
        if unit not in _NANOSECONDS or count != 1:
            raise DataError(f'dtype must have a unit from "datetime64[D]" to "[ns]", not {dtype}.')
        return self.to(TimeScale(np.datetime_data(rounded_to(dtype))[0], "1970-01-01", "standard"))
