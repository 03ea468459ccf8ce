"""The formats: how each is recognised, its extensions and its reader. A new one is one line."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.arrays import idx, map_parts, megatron
from hpcload.store.formats.arrays.hdf5 import Hdf5, is_hdf5
from hpcload.store.formats.arrays.netcdf import ClassicNetcdf
from hpcload.store.formats.arrays.npy import Npy, Npz
from hpcload.store.formats.arrays.raw import Raw
from hpcload.store.formats.arrays.zarr import Zarr, local_reader
from hpcload.store.formats.samples.tar import Tar
from hpcload.store.formats.source import File, Spread, blame
from hpcload.store.formats.tables import ipc, line_index, lines
from hpcload.store.formats.tables.delimited import Delimited
from hpcload.store.formats.tables.jsonl import JsonArray, JsonLines
from hpcload.store.formats.tables.parquet import Parquet
from hpcload.store.formats.tables.read_ahead import reading_ahead
from hpcload.store.formats.tables.table import Table, set_partitions

_HEAD_BYTES = 512
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|zstd?)$")


class Head(NamedTuple):
    """A file's first bytes, decompressed if it is `compressed` (by gzip or Zstandard)."""

    path: str
    data: bytes
    compressed: bool


class Format(NamedTuple):
    """A file is of this format if it `matches`, or else if it has an extension of `named`.

    In a folder, a file with one of the `extensions` must be readable. The reader is given the path,
    and if the format is `compressible` (by gzip or Zstandard), also whether the file is compressed.
    """

    reader: Callable[..., File]
    extensions: str
    matches: Callable[[Head], bool] | None = None
    named: str = ""
    compressible: bool = False


def _begins(pattern: bytes) -> Callable[[Head], bool]:
    compiled = re.compile(pattern)
    return lambda head: compiled.match(head.data) is not None


def _is_megatron(head: Head) -> bool:
    if head.path.endswith(".bin") and storage.exists(head.path[:-4] + ".idx"):
        return True
    return head.data.startswith(megatron.MAGIC)


def _megatron(path: str) -> File:
    return megatron.Megatron(re.sub(r"(\.idx|\.bin)?$", ".bin", path, count=1))


def _is_tar(head: Head) -> bool:
    empty = head.data == bytes(_HEAD_BYTES) and ".tar" in head.path[-8:]
    return empty or head.data[257:262] == b"ustar" or _has_tar_checksum(head.data)


def _has_tar_checksum(header: bytes) -> bool:
    """The oldest tars, and GNU's with a label, begin with no magic."""
    written = re.fullmatch(rb" *([0-7]+)[\0 ]+", header[148:156])
    if written is None or len(header) < _HEAD_BYTES:
        return False
    return int(written[1], 8) == sum(header[:148] + b" " * 8 + header[156:])


def _is_hdf5(head: Head) -> bool:
    return head.data.startswith(b"\x89HDF") or (not head.compressed and is_hdf5(head.path))


def _is_idx(head: Head) -> bool:
    data = head.data
    return len(data) > 3 and data[:2] == b"\0\0" and data[2] in idx.DTYPES and data[3] > 0


# The first that fits is taken. A folder is Zarr, and `raw=` is never recognised.
_BINARY = (
    Format(_megatron, "", _is_megatron),
    Format(Npy, "npy", _begins(rb"\x93NUMPY"), compressible=True),
    Format(Tar, "tar tgz", _is_tar, compressible=True),
    Format(Npz, "npz", _begins(rb"PK(\x03\x04|\x05\x06)")),
    Format(Parquet, "parquet pq", _begins(rb"PAR1")),
    Format(ipc.ArrowFile, "arrow feather", _begins(ipc.FILE_MAGIC)),
    Format(ipc.ArrowStream, "arrow", _begins(ipc.STREAM_MAGIC + rb"(?s:..)[\0-\x0f]\0")),
    Format(ClassicNetcdf, "nc", _begins(rb"CDF[\x01\x02\x05]")),
    Format(Hdf5, "h5 hdf5 nc nc4", _is_hdf5),
    Format(idx.Idx, "", _is_idx, compressible=True),
)
_JSON_LINES = Format(
    JsonLines, "jsonl ndjson", _begins(rb'(\xef\xbb\xbf)?\s*\{ *"'), "jsonl ndjson", True
)
_JSON = re.compile(r"\.(jsonl?|ndjson)\.\w+$", re.I)
_TEXT = (
    Format(Delimited, "csv tsv", named="csv tsv tab", compressible=True),
    Format(JsonArray, "", _begins(rb"(\xef\xbb\xbf)?\s*\[\s*\{"), compressible=True),
    _JSON_LINES,
)
_OTHER_FORMATS = {
    rb"BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18": "packed, but not by gzip or Zstandard. Unpack it",
    rb"\x80[\x02-\x05]": "a pickle, which hpcload never loads. Save its arrays as .npy",
    rb"\x0e\x03\x13\x01": "HDF4. Convert it with h4toh5",
    rb"GRIB": "GRIB. Convert it to NetCDF or Zarr",
    rb"MATLAB 5": "a MATLAB file of version 7 or older. Save it with -v7.3, which is HDF5",
    rb"FEA1": "Feather of version 1. Save it again as version 2",
    rb"PARE": "encrypted Parquet. Decrypt it",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"(?i)\s*<(!doctype )?html": (
        "a web page, and not data. Give the address of each file itself, in Field([...])"
    ),
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    rb"\xff\xd8\xff|\x89PNG": (
        "an image. Name a folder of images, or only files that end in .jpg, .png and the like"
    ),
    rb"\xff\xfe|\xfe\xff": "not UTF-8, but UTF-16. Save it as UTF-8, or convert it with iconv",
}
UNKNOWN = (
    "it is not .npy, .npz, IDX, HDF5, NetCDF, Parquet, Arrow, tar or JSON Lines, nor named .csv or "
    '.tsv. Bare values need Field(path, raw="uint16") or the like, and Store.from_dataset takes '
    "all else."
)
_EXTENSIONS = "|".join(each for kind in _BINARY + _TEXT for each in kind.extensions.split())
_DATA = re.compile(rf"\.({_EXTENSIONS})(\.\w+)?$|\.json\.(gz|zstd?)$", re.I)


def is_named_as_data(path: str) -> bool:
    """Tell whether a file has the extension of a format."""
    return _DATA.search(path) is not None


def _head(path: str) -> Head:
    with storage.open_bytes(path) as file:
        data = file.read(_HEAD_BYTES)
    if not storage.is_compressed(data) or _is_megatron(Head(path, data, False)):
        return Head(path, data, False)
    with storage.open_bytes(path, True) as file:
        return Head(path, file.read(_HEAD_BYTES), True)


def _first_fit(formats: Sequence[Format], head: Head) -> Format | None:
    name = _COMPRESSED_SUFFIX.sub("", head.path.lower())
    for kind in formats:
        if kind.matches is not None and kind.matches(head):
            return kind
        if any(name.endswith(f".{extension}") for extension in kind.named.split()):
            return kind
    return None


def _recognise(head: Head) -> Format | str:
    """Return a file's format, or why it has none. Contents count for more than names."""
    kind = _first_fit(_BINARY, head)
    if kind is not None:
        if head.compressed and not kind.compressible:
            return "it must be unpacked first."
        return kind
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head.data):
            return f"it is {what}."
    if not head.data:
        # A compressed file that holds nothing was still finished: a filter has emptied the shard.
        if head.compressed and _JSON.search(head.path):
            return _JSON_LINES
        return "it is empty."
    kind = _first_fit(_TEXT, head)
    if kind is not None:
        return kind
    if head.path.lower().endswith(".json"):
        return "it is one JSON document, but no array of objects. `jq '.data'` takes one out of it."
    return UNKNOWN


def describe(path: str, must: bool = True) -> File | None:
    """Return a file's reader. One of no format is an error if it `must` be read, or else None."""
    with blame(path):
        if storage.is_folder(path):
            return Zarr(path)
        head = _head(path)
        kind = _recognise(head)
        if isinstance(kind, str):
            if must:
                raise DataError(kind)
            return None
        if kind.compressible:
            return kind.reader(path, head.compressed)
        return kind.reader(path)


def describe_raw(path: str) -> File:
    """Return the reader of a file of bare values."""
    with blame(path):
        return Raw(path)


def describe_result(folder: str) -> list[File]:
    """Return the readers of a folder that `map` has finished."""
    return map_parts.parts_of(folder)


def zarr_reader(store: str, array: Any) -> Any:
    """Return a faster reader of an array that zarr has opened in a local store, or None."""
    return local_reader(storage.absolute(store), array)


def location(file: File) -> str:
    """Return the path by which a file was found, which for Zarr is a folder."""
    if isinstance(file, Zarr):
        return file.folder
    return file.path


def is_table(file: File) -> bool:
    """Tell whether a file has columns."""
    return isinstance(file, Table)


def is_text(file: File) -> bool:
    """Tell whether a file is CSV or JSON."""
    return isinstance(file, lines.Lines)


def in_folder_order(files: Sequence[File]) -> Sequence[File]:
    """Return files of one format, given in natural order, as its own library reads a folder."""
    if isinstance(files[0], Parquet):  # pyarrow puts part-10 before part-2
        return sorted(files, key=lambda file: file.path)
    return files


def index(files: Sequence[File], root: str, spread: Spread) -> None:
    """Index the text files, infer their common types, and find Hive partitions. Collective."""
    texts = list(dict.fromkeys(file for file in files if isinstance(file, lines.Lines)))
    for kind in dict.fromkeys(map(type, texts)):
        line_index.index([file for file in texts if type(file) is kind], spread)
    set_partitions([file for file in files if isinstance(file, Table)], root)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Enter this to read all fields in turn, so that a text file is parsed once for them all."""
    with reading_ahead():
        yield
