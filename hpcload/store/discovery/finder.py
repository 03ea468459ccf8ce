"""From what `Store.open` is given to the parts of each field. It needs no MPI.

`store.sources` makes a `Finder` on every rank as a store opens, with a spread that does the
communicating. `by_name` gives the fields, and `match` describes them and checks that their rows
line up.
"""

import collections
import functools
import glob
import re
from collections.abc import Mapping, Sequence

import numpy as np

from hpcload.errors import DataError
from hpcload.store.discovery import classes
from hpcload.store.discovery.coordinates import check_coordinates
from hpcload.store.discovery.exports import check_splits
from hpcload.store.discovery.files import Found, Matches, find_files, indexed
from hpcload.store.discovery.groups import Group
from hpcload.store.discovery.pairing import pair
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.field import Field, changed
from hpcload.store.formats.listing import class_folders
from hpcload.store.formats.samples.folder import SampleFolder
from hpcload.store.formats.series import paths_of, pick
from hpcload.store.formats.source import Catalog, File, Spread, alone, blame
from hpcload.store.schema import Indices, Name

SAME_ROWS = "Every field needs one row a sample."
_EXTENSION = re.compile(r"(\.\w+)?(\.gz|\.zstd?)?$")
_PART_NUMBER = re.compile(r"[\W_]*(\d+-of-)?\d+$")


def _matches(field: Field) -> Matches:
    return Matches(field.paths, field.raw is not None)


def _by_stem(files: Sequence[File]) -> dict[str, Indices]:
    """Return the numbers of some files by their names, without the parts' numbers."""
    named = collections.defaultdict(list)
    for number, path in enumerate(paths_of(files)):
        stem = _EXTENSION.sub("", path.rpartition("/")[2], count=1)
        named[_PART_NUMBER.sub("", stem) or "data"].append(number)
    return {name: np.array(numbers) for name, numbers in named.items()}


def _is_one_path(field: Field) -> bool:
    return len(field.paths) == 1 and not glob.has_magic(field.paths[0])


def _catalog(along: int | str, file: File) -> Catalog:
    with blame(file.path):
        return file.catalog_along(along)


class Finder:
    """Lists and indexes each file once, however many fields lie in it.

    Every rank makes the same calls, on its main thread, and comes to the same `warnings` and the
    same errors. Only the tasks of `spread` touch files.
    """

    def __init__(self, spread: Spread = alone) -> None:
        self._spread = spread
        self._files: dict[Matches, Found] = {}
        self._stems: dict[Matches, dict[str, Indices]] = {}
        self.warnings: list[str] = []

    def listed(self, field: Field) -> Found:
        """Return a field's files, without indexing text files."""
        matches = _matches(field)
        if matches not in self._files:
            self._files[matches] = find_files(matches, self._spread)
        return self._files[matches]

    def assume(self, field: Field, found: Found) -> None:
        """Use these files for a field's paths from now on, in place of listing them."""
        self._files[_matches(field)] = found

    def _find(self, field: Field) -> Found:
        """Return a field's files, indexed."""
        found = indexed(self.listed(field), self._spread)
        self.assume(field, found)
        return found

    def _named(self, field: Field) -> dict[str, Indices]:
        matches = _matches(field)
        if matches not in self._stems:
            self._stems[matches] = _by_stem(self._find(field).files)
        return self._stems[matches]

    def by_name(self, given: Field | Mapping[Name, Field]) -> Mapping[Name, Field]:
        """Return the fields that the argument of `Store.open` stands for."""
        if isinstance(given, Field):
            return self.fields(given)
        return given

    def fields(self, whole: Field) -> dict[Name, Field]:
        """Return every field that some files hold."""
        if isinstance(whole.key, str):
            return {whole.key: whole}
        if whole.key is not None:  # a list of keys
            return {"data": whole}
        files = self._find(whole).files
        if not files[0].keyed:
            return self._by_file_name(whole)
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
        return {files[0].field_name(key): changed(whole, key=key) for key in keys}

    def _by_file_name(self, whole: Field) -> dict[Name, Field]:
        """Files with no keys are the parts of one field, unless they are like x-0 and y-0."""
        named = self._named(whole)
        if len(named) == 1:
            return {next(iter(named)): whole}
        if not _is_one_path(whole):
            return {"data": whole}
        return {name: self._only(whole, numbers) for name, numbers in named.items()}

    def _only(self, whole: Field, numbers: Indices) -> Field:
        """Return a field of some of a folder's files."""
        files = pick(self._find(whole).files, numbers)
        field = changed(whole, paths=list(paths_of(files)))
        self._files[_matches(field)] = Found(files, listed=False)
        return field

    def _narrowed(self, name: Name, field: Field) -> Field:
        """Of a folder of files with no keys, a field means those that have its name, or all."""
        files = self._find(field).files
        if files[0].keyed or len(files) == 1 or not _is_one_path(field):
            return field
        named = self._named(field)
        if len(named) > 1 and isinstance(name, str) and name in named:
            return self._only(field, named[name])
        check_splits(field.paths[0], named, classes=False)
        return field

    def _training_classes(self, parts: Parts, twins: list[str]) -> tuple[str, ...]:
        if isinstance(self._find(parts.field).files[0], SampleFolder):
            return self._spread(class_folders, twins[:1])[0]
        field = changed(parts.field, paths=twins)
        try:
            theirs = Parts(parts.name, field, self._find(field).files, self._spread)
        except DataError:  # so it is not the same kind of data
            return ()
        return theirs.form.categories or ()

    def _numbered_as_in_training(self, parts: Parts) -> Parts:
        """Renumber classes as in the training split, since one that is absent shifts the others."""
        field = parts.field
        files = self._find(field).files
        ours = parts.form.categories
        by_occurrence = field.categories is True or isinstance(files[0], SampleFolder)
        if not ours or not by_occurrence or isinstance(field.categories, tuple):
            return parts
        path = files[0].root if isinstance(files[0], SampleFolder) else field.paths[0]
        [twins] = self._spread(classes.training_twins, [path])
        if not twins:
            return parts
        theirs = self._training_classes(parts, twins)
        with blame(parts.pattern, parts.name):
            numbering = classes.one_numbering(ours, theirs, twins[0])
        if numbering == ours:
            return parts
        return Parts(parts.name, changed(field, categories=numbering), files, self._spread)

    def parts(self, name: Name, field: Field) -> Parts:
        """Describe one field."""
        try:
            field = self._narrowed(name, field)
        except DataError as error:
            path, _, cause = str(error).partition(": ")
            error.args = (f"field {name!r} ({path}): {cause}",)
            raise
        found = Parts(name, field, self._find(field).files, self._spread)
        found = self._numbered_as_in_training(found)
        remark = found.sources[0].remark
        if remark:
            self.warnings.append(f"field {name!r} ({found.pattern}): {remark}")
        return found

    def _paired(self, found: list[Parts]) -> list[Parts]:
        """Return the fields with their files in the order that makes their rows match."""
        groups: dict[Matches, Group] = {}
        for parts in found:
            groups.setdefault(_matches(parts.field), Group(parts, self._find(parts.field)))
        if len(groups) == 1:
            return found
        [orders] = self._spread(pair, [list(groups.values())])
        arranged = {
            matches: group.arranged(order)
            for (matches, group), order in zip(groups.items(), orders, strict=True)
            if order is not None
        }
        for k, parts in enumerate(found):
            files = arranged.get(_matches(parts.field))
            if files is not None:
                found[k] = Parts(parts.name, parts.field, files, self._spread)
        return found

    def match(self, fields: Mapping[Name, Field]) -> list[Parts]:
        """Describe fields that must have the same samples."""
        found = self._paired([self.parts(name, field) for name, field in fields.items()])
        first, *rest = found
        for parts in rest:
            if parts.rows != first.rows:
                raise DataError(
                    f"field {parts.name!r} ({parts.pattern}) has {parts.rows:,} rows but "
                    f"{first.name!r} ({first.pattern}) has {first.rows:,}. {SAME_ROWS}"
                )
        check_coordinates(found, self._spread)
        return found
