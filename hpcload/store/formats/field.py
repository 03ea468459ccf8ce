"""Where a field lies in the user's files, and how to read it."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, integer
from hpcload.store.schema import Name
from hpcload.store.storage import urls

Path = str | os.PathLike[str]
_DEFAULTS = {"along": 0}
_SAME_NAME = (
    "{} is given with different queries or users. Those may be secret, so they cannot tell files "
    "apart. Give one address for each file."
)


class Field:
    """One field of `Store.open`, with options for reading it.

    - `paths` is a path, a glob or a folder, or a list of them. Each may be a URL.
    - `key` names the array or column. "image.bytes" reaches into a struct, "*/image" takes one
      HDF5 group a sample, and a list of keys gives one matrix.
    - `dtype` converts while reading, and refuses values that it cannot hold.
    - `missing` is what a null becomes. Floats default to NaN; other nulls are refused without it.
    - `along` is the axis that runs over samples, by number or by the dimension's name.
      "file" makes each HDF5, NetCDF or Zarr file one sample.
    - `offsets` is the key of the offsets that cut a flat array into ragged rows.
    - `raw` is the dtype of a file that has no header.
    - `categories` is True or a list of names: text becomes codes, numbered once for all parts.
    """

    def __init__(
        self,
        paths: Path | Sequence[Path],
        key: str | Sequence[str] | None = None,
        *,
        dtype: DTypeLike | None = None,
        missing: Any = None,
        along: int | str = 0,
        offsets: str | None = None,
        raw: DTypeLike | None = None,
        categories: bool | Sequence[str] | None = None,
    ) -> None:
        # The order of the attributes is part of the origin that results of `map` store.
        several: Any = paths if isinstance(paths, list | tuple) else [paths]
        if not several or not all(isinstance(path, str | os.PathLike) for path in several):
            raise ArgumentTypeError(
                f"paths must be a path, a glob, a folder or a list of them, not {_shown(paths)}. "
                "Arrays in memory go to Store.from_arrays."
            )
        self.paths, self._secrets = _parsed(several)
        if isinstance(key, str) and "://" in key and urls.looks_like_url(key):
            raise ArgumentError("A URL is given as a key. Several paths go in Field([...]).")
        self.key = key if isinstance(key, str | None) else _names("key", key, "a name")
        self.dtype = _dtype("dtype", dtype)
        self.raw = _dtype("raw", raw)
        if self.dtype is not None and self.dtype.kind not in "biufcmM" and not as_text(self):
            raise ArgumentError(f"dtype must be of numbers or times, or str, not {self.dtype}.")
        if not (missing is None or np.isscalar(missing) or _is_empty_list(missing)):
            raise ArgumentTypeError(f"missing must be one value or [], not {missing!r:.80}.")
        self.missing = missing
        self.along = along if isinstance(along, str) else integer("along", along, -64, 63)
        if not isinstance(offsets, str | None):
            raise ArgumentTypeError(f"offsets must be a key in the file, not {offsets!r:.80}.")
        self.offsets = offsets
        self.listed = several is paths  # by a list, the user vouches for the files and their order
        self.categories: bool | tuple[str, ...] | None = None
        if categories is True:
            self.categories = True
        elif categories is not None and categories is not False:
            self.categories = _names("categories", categories, "True")

    def __repr__(self) -> str:
        shown = [repr(self.paths[0])]
        if self.listed or len(self.paths) > 1:
            shown = [repr(list(self.paths))]
        if self.key is not None:
            shown.append(repr(self.key))
        for option, value in options_of(self).items():
            if option in ("key", "listed") or _is_default(option, value):
                continue
            if isinstance(value, np.dtype):
                value = str(value)
            shown.append(f"{option}={value!r}")
        return f"Field({', '.join(shown)})"


def _is_default(option: str, value: Any) -> bool:
    return value is None or (option in _DEFAULTS and value == _DEFAULTS[option])


def _shown(value: Any) -> str:
    return urls.without_secrets(repr(value))[:80]


def _parsed(given: Sequence[Path]) -> tuple[tuple[str, ...], dict[str, urls.Secret]]:
    """Return the names of some paths or URLs, and the secrets that were in them."""
    paths = []
    secrets: dict[str, urls.Secret] = {}
    for each in given:
        path, secret = urls.parse(os.fspath(each))
        paths.append(path)
        if secret is not None and secrets.setdefault(path, secret) != secret:
            raise ArgumentError(_SAME_NAME.format(path))
    schemes = {urls.split(path)[0][:4] if urls.is_url(path) else "" for path in paths}
    if len(schemes) > 1:  # by four letters, so that http and https are one
        raise ArgumentError(
            "The paths of one field must all be local, or all be URLs of one scheme. Open each "
            "kind as a store of its own, and join those with hpcload.mix."
        )
    return tuple(paths), secrets


def secrets_of(fields: Iterable[Field]) -> dict[str, urls.Secret]:
    """Return the passwords and queries that were in some fields' URLs."""
    secrets: dict[str, urls.Secret] = {}
    for field in fields:
        for path, secret in field._secrets.items():  # noqa: SLF001 - kept from users' sight
            if secrets.setdefault(path, secret) != secret:
                raise ArgumentError(_SAME_NAME.format(path))
    return secrets


def options_of(field: Field) -> dict[str, Any]:
    """Return a field's attributes, without its paths and their secrets."""
    return {name: value for name, value in vars(field).items() if name not in ("paths", "_secrets")}


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _names(what: str, given: Any, other: str) -> tuple[str, ...]:
    names: tuple[Any, ...] = ()
    if np.iterable(given) and not isinstance(given, str | set):
        names = tuple(given)
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"{what} must be {other} or a list of names, not {given!r:.80}.")
    if len(set(names)) < len(names):
        raise ArgumentError(f"{what} must hold each name once, not {given!r:.200}.")
    return tuple(map(str, names))


def _dtype(what: str, given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{what} must be a NumPy dtype, not {given!r}.") from error
    return dtype


def as_field(name: Name, spec: Any) -> Field:
    """Return what a value in the dict of `Store.open` stands for."""
    if isinstance(spec, Field):
        return spec
    path = spec
    key = None
    if isinstance(spec, tuple | list) and len(spec) == 2:
        path, key = spec
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"field {name!r} must be a path, a glob, (path or glob, key) or a Field, not a "
            f"{type(spec).__name__}. Several paths go in Field([...]), and arrays in memory to "
            "Store.from_arrays."
        )
    if not isinstance(key, str | list | tuple | None):
        raise ArgumentTypeError(
            f"field {name!r}: in (path, key) the key must be the name of an array or column, not "
            f"{_shown(key)}. Several paths go in Field([...])."
        )
    return Field(path, key)


def as_text(field: Field) -> bool:
    """Tell whether `dtype` is str, which keeps a CSV cell such as "007" from becoming a number."""
    return field.dtype is not None and field.dtype == np.dtype(str)


def conversion(field: Field) -> np.dtype[Any] | None:
    """Return the dtype that values are converted to, if any."""
    if as_text(field):
        return None
    return field.dtype


def changed(field: Field, **options: Any) -> Field:
    """Return a copy of `field` with other options."""
    given: dict[str, Any] = options_of(field) | {"paths": field.paths} | options
    listed = given.pop("listed")
    copy = Field(**given)
    copy.listed = listed
    return copy


def refuse(field: Field, what: str, *options: str) -> None:
    """Refuse those of `options` that were given, since `what` has no use for them."""
    for option in options:
        value = getattr(field, option)
        if not _is_default(option, value):
            raise DataError(f"{option}={value!r} does not apply to {what}, so leave it out.")
