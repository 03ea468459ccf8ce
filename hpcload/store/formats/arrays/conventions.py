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

# What was never written. Bytes are left out, as NetCDF advises: all their values are in use.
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
}


def text(attrs: Mapping[str, Any], name: str) -> str:
    """Return an attribute as text, which is empty if there is none."""
    values = np.ravel(attrs.get(name, ())).tolist()
    return " ".join(v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)


def _numbers(attrs: Mapping[str, Any], name: str) -> NDArray[Any]:
    values = np.ravel(attrs.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


def decoder(attrs: Mapping[str, Any], stored: np.dtype[Any], unwritten: Any) -> Decoder:
    """Return how to read an array as netCDF4 does. `unwritten` fills what was never written."""
    if stored.kind not in "iuf":
        return Decoder()
    unsigned = stored.kind == "i" and text(attrs, "_Unsigned").lower() == "true"
    packed = np.dtype(f"u{stored.itemsize}") if unsigned else stored
    given = {}
    for name in {"scale_factor", "add_offset"} & set(attrs):
        if (value := _numbers(attrs, name)).size != 1:
            raise DataError(f"its {name} must be one number, not {attrs[name]!r}.")
        given[name] = value[0]
    unpacked = np.result_type(np.float32, packed, *given.values())
    packing = unpacked, given.get("scale_factor", 1), given.get("add_offset", 0)

    def rounded(name: str) -> NDArray[Any]:  # as the values were
        with np.errstate(over="ignore"):
            values = _numbers(attrs, name)
            return values.astype(stored) if stored.kind == "f" else values

    def limits(name: str) -> list[Any]:
        values = _numbers(attrs, name) if given else rounded(name)
        if values.dtype == stored:
            return list(values.view(packed))
        # Some writers give a packed variable's range in unpacked units, which NetCDF ignores.
        return [] if given and values.dtype.kind == "f" else list(values)

    fills = [*rounded("_FillValue"), *rounded("missing_value")]
    if not unsigned and unwritten is not None and unwritten == UNWRITTEN.get(stored.str[1:]):
        fills.append(unwritten)
    if stored.kind == "i" and stored.itemsize == 8 and " since " in text(attrs, "units"):
        fills.append(np.int64(-(2**63)))  # how xarray writes NaT
    both = limits("valid_range")
    return Decoder(
        packed if unsigned else None,
        tuple(dict.fromkeys(each for each in fills if not np.isnan(each))),
        [*both[:1], *limits("valid_min"), None][0],
        [*both[1:], *limits("valid_max"), None][0],
        packing if given else None,
    )


def meaning(attrs: Mapping[str, Any]) -> dict[str, str]:
    """Return what parts must have in common, for their numbers to mean the same."""
    found = {name: text(attrs, name) for name in ("flag_values", "flag_masks", "flag_meanings")}
    if scale := TimeScale.of(attrs):
        found |= {"units": "time since a date", "calendar": scale.family}
    else:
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
        return cls(unit.lower(), origin, text(attrs, "calendar").lower()) if since else None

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
        dates, calendar = require("cftime", "hdf5").num2date, self.calendar or "standard"
        origin, epoch = (
            dates(0, f"days since {day}", calendar) for day in (self.origin, "1970-1-1")
        )
        apart = origin - epoch
        return unit, ((apart.days * 86400 + apart.seconds) * 10**6 + apart.microseconds) * 1000

    def to(self, other: "TimeScale") -> tuple[Fraction, Fraction]:
        """Return the factor and the shift that put these times on the scale `other`."""
        if self == other:
            return Fraction(1), Fraction(0)
        (unit, origin), (new_unit, new_origin) = self.nanoseconds(), other.nanoseconds()
        return Fraction(unit, new_unit), Fraction(origin - new_origin, new_unit)

    def to_datetime(self, dtype: np.dtype[Any]) -> tuple[Fraction, Fraction]:
        """Return the same for NumPy's times."""
        if self.family != "standard":
            raise DataError(
                f"its calendar is {self.calendar!r}, whose dates {dtype} cannot hold. Leave out "
                "dtype= to get numbers on one scale."
            )
        unit, count = np.datetime_data(dtype)
        if unit not in _NANOSECONDS or count != 1:
            raise DataError(f'dtype must have a unit from "datetime64[D]" to "[ns]", not {dtype}.')
        return self.to(TimeScale(np.datetime_data(rounded_to(dtype))[0], "1970-01-01", "standard"))
