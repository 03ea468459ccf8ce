"""The layout of a folder that `map` has written, and the manifest that says it is whole.

hpcload-map.json            written last
label/values-00000.npy      a part's rows of a fixed field
tokens/values-00000.npy     those of a ragged one, end to end
tokens/offsets-00000.npy    where each begins among the values, and where the last ends
"""

import dataclasses
import json
import os
import re
from typing import Any, Self

import numpy as np
import xxhash
from numpy.lib import format as npy_format

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.coding import Coding
from hpcload.store.schema import FieldInfo, Name

VERSION = 1
MANIFEST = "hpcload-map.json"
UNFINISHED = ".unfinished-map"  # a folder of what a resume needs
OFFSETS = FieldInfo(np.dtype("<i8"), ())
PART_FILE = re.compile(r"(values|offsets)-\d{5,}\.npy")
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")


def field_folder(name: Name) -> str:
    """Return a name for a field's folder that any file system takes, and tells from the others."""
    if isinstance(name, str) and _PLAIN_NAME.fullmatch(name):
        return name
    safe = re.sub(r"[^A-Za-z0-9]", "_", str(name))[:64]
    return f"{safe}-{xxhash.xxh32_hexdigest(ascii(name).encode())}"


def part_path(folder: str, name: Name, kind: str, number: int) -> str:
    """Return the file of a part's "values" or "offsets"."""
    return os.path.join(folder, field_folder(name), f"{kind}-{number:05}.npy")


def npy_header(form: FieldInfo, count: int) -> bytes:
    """Return the .npy header of `count` values. Its length does not depend on `count`."""
    descr = npy_format.dtype_to_descr(form.dtype)
    text = ascii({"descr": descr, "fortran_order": False, "shape": (count, *form.shape)})
    longest = len(text) - len(str(count)) + 20
    size = (12 + longest + 64) // 64 * 64 - 12
    return npy_format.magic(2, 0) + size.to_bytes(4, "little") + f"{text:{size - 1}}\n".encode()


def form_to_json(form: FieldInfo) -> dict[str, Any]:
    """Return a form as plain values."""
    return {
        "dtype": npy_format.dtype_to_descr(form.dtype),
        "shape": list(form.shape),
        "ragged": form.ragged,
        "categories": form.categories,
    }


def _descr(given: Any) -> Any:
    """Restore the tuples of a dtype's description, which JSON has turned into lists."""
    if isinstance(given, str):
        return given
    return [(name, _descr(dtype), *map(tuple, shape)) for name, dtype, *shape in given]


def form_from_json(given: dict[str, Any]) -> FieldInfo:
    """Undo `form_to_json`."""
    dtype = npy_format.descr_to_dtype(_descr(given["dtype"]))
    form = FieldInfo.of(dtype, given["shape"], given["ragged"])
    if given["categories"] is None:
        return form
    return form._replace(categories=tuple(given["categories"]))


@dataclasses.dataclass
class Tally:
    """Counts of what `map` has written for the first `batches` of the stretch `number`.

    A stretch that gave no rows has no files.
    """

    number: int
    batches: int = 0
    source_rows: int = 0
    source_hash: int = 0  # of those batches, as the function was given them
    rows: int = 0
    first_rows: int = 0  # that the first batch gave
    values: dict[str, int] = dataclasses.field(default_factory=dict)  # by field folder


@dataclasses.dataclass
class Recipe:
    """How a result was made. `origin` is a hash of the source's, if it has one."""

    batch_size: int
    origin: str | None
    function: dict[str, Any]


@dataclasses.dataclass
class Manifest:
    """A whole result. It has a tally for each stretch of the source, in order."""

    forms: dict[Name, FieldInfo]
    parts: list[Tally]
    coding: Coding
    recipe: Recipe

    def to_json(self) -> dict[str, Any]:
        """Return what the file holds."""
        fields = [
            {"name": name, "folder": field_folder(name), **form_to_json(form)}
            for name, form in self.forms.items()
        ]
        return {
            "version": VERSION,
            "rows": sum(part.rows for part in self.parts),
            "fields": fields,
            "parts": [vars(part) for part in self.parts],
            "coding": self.coding.to_json(),
            "recipe": vars(self.recipe),
        }

    @classmethod
    def read(cls, folder: str) -> Self:
        """Return the manifest of a whole result."""
        path = os.path.join(folder, MANIFEST)
        given = read_json(path)
        try:
            return cls(
                {field["name"]: form_from_json(field) for field in given["fields"]},
                [Tally(**part) for part in given["parts"]],
                Coding.from_json(given["coding"]),
                Recipe(**given["recipe"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"{path} is damaged: {type(error).__name__}: {error}.") from error


def read_json(path: str) -> dict[str, Any]:
    """Return one of a result's JSON files, if it is of a version that we know."""
    try:
        with storage.open_bytes(path) as file:
            given: dict[str, Any] = json.load(file)
        version = given["version"]
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged: {type(error).__name__}: {error}.") from error
    if version != VERSION:
        raise DataError(
            f"{path} has version {version}, and this hpcload reads version {VERSION}. Upgrade it."
        )
    return given


def is_whole(folder: str) -> bool:
    """Tell whether `map` has finished a result in this folder."""
    return storage.is_file(os.path.join(folder, MANIFEST))


def is_begun(folder: str) -> bool:
    """Tell whether `map` has begun on a folder. It may have finished too."""
    return storage.is_folder(os.path.join(folder, UNFINISHED))
