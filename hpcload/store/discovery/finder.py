"""From what `Store.open` is given to the parts of each field. It needs no MPI."""

import collections
import functools
import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from hpcload.errors import DataError
from hpcload.store.discovery.coordinates import check_coordinates
from hpcload.store.discovery.files import Matches, find_files
from hpcload.store.discovery.pairing import doubts
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.field import Field, changed
from hpcload.store.formats.source import Catalog, File, Spread, blame
from hpcload.store.schema import Name

T = TypeVar("T")
U = TypeVar("U")

SAME_ROWS = "Every field needs one row a sample."


def alone(function: Callable[[T], U], items: Sequence[T]) -> list[U]:
    """The `Spread` of one process."""
    return list(map(function, items))


def _catalog(along: int | str, file: File) -> Catalog:
    with blame(file.path):
        return file.catalog_along(along)


class Finder:
    """Lists and indexes each file once, however many fields lie in it.

    Every rank makes the same calls and comes to the same `warnings`. Only `spread` touches files.
    """

    def __init__(self, spread: Spread = alone) -> None:
        self._spread = spread
        self._files: dict[Matches, list[File]] = {}
        self.warnings: list[str] = []

    def _find(self, field: Field) -> list[File]:
        if (matches := Matches(field.paths, field.raw is not None)) not in self._files:
            self._files[matches] = find_files(matches, self._spread, self.warnings.append)
        return self._files[matches]

    def fields(self, whole: Field) -> dict[Name, Field]:
        """Return every field that some files hold."""
        if whole.key is not None:
            return {whole.key if isinstance(whole.key, str) else "data": whole}
        files = self._find(whole)
        if not files[0].keyed:
            return self._by_name(whole, files)
        catalog = functools.partial(_catalog, whole.along)
        keys, left_out, optional = self._spread(catalog, files[:1])[0]
        if whole.missing is None and (whole.dtype is None or whole.dtype.kind != "f"):
            why = "only some rows have it, so it needs missing="
            left_out = {**left_out, **{key: why for key in keys if key in optional}}
            keys = [key for key in keys if key not in optional]
        reasons = "; ".join(f"{key!r}: {why}" for key, why in list(left_out.items())[:10])
        if not keys:
            raise DataError(f"{files[0].path}: it holds nothing to read. {reasons}".strip())
        if left_out:
            self.warnings.append(
                f"{files[0].path}: some keys are left out ({reasons}). Give Store.open a dict to "
                "choose the fields yourself; Field(offsets=) cuts a flat array into rows."
            )
        return {key.replace("*/", ""): changed(whole, key=key) for key in keys}

    def _by_name(self, whole: Field, files: list[File]) -> dict[Name, Field]:
        """Files with no keys are the parts of one field, unless they are like x-0 and y-0."""
        named = collections.defaultdict(list)
        for file in files:
            stem = re.sub(r"(\.\w+)?(\.gz)?$", "", os.path.basename(file.path), count=1)
            named[re.sub(r"[\W_]*(\d+-of-)?\d+$", "", stem) or "data"].append(file)
        if len(named) == 1 or any(map(glob.has_magic, whole.paths)) or len(whole.paths) > 1:
            return {next(iter(named)) if len(named) == 1 else "data": whole}
        fields: dict[Name, Field] = {}
        for name, parts in named.items():
            fields[name] = field = changed(whole, paths=[part.path for part in parts])
            self._files[Matches(field.paths, field.raw is not None)] = parts
        return fields

    def parts(self, name: Name, field: Field) -> Parts:
        """Describe one field."""
        try:
            files = self._find(field)
        except DataError as error:
            path, _, cause = str(error).partition(": ")
            error.args = (f"field {name!r} ({path}): {cause}",)
            raise
        found = Parts(name, field, files, self._spread)
        if remark := found.sources[0].remark:
            self.warnings.append(f"field {name!r} ({found.pattern}): {remark}")
        return found

    def match(self, fields: Mapping[Name, Field]) -> list[Parts]:
        """Describe fields that must have the same samples."""
        first, *rest = found = [self.parts(name, field) for name, field in fields.items()]
        for parts in rest:
            if parts.rows != first.rows:
                raise DataError(
                    f"field {parts.name!r} ({parts.pattern}) has {parts.rows:,} rows but "
                    f"{first.name!r} ({first.pattern}) has {first.rows:,}. {SAME_ROWS}"
                )
        check_coordinates(found, self._spread)
        self.warnings += doubts([(parts, self._find(parts.field)) for parts in found])
        return found
