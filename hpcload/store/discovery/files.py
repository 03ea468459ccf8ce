"""Tell a file's format, and which files of a folder are the data."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.arrays import idx, megatron
from hpcload.store.formats.arrays.hdf5 import Hdf5, is_hdf5
from hpcload.store.formats.arrays.netcdf import ClassicNetcdf
from hpcload.store.formats.arrays.npy import Npy, Npz
from hpcload.store.formats.arrays.raw import Raw
from hpcload.store.formats.arrays.zarr import Zarr
from hpcload.store.formats.listing import Folder, expand, is_image, natural, walk
from hpcload.store.formats.samples.folder import image_list, sample_folders
from hpcload.store.formats.samples.tar import Tar
from hpcload.store.formats.source import File, Spread, blame, listed
from hpcload.store.formats.tables import ipc, lines
from hpcload.store.formats.tables.delimited import Delimited
from hpcload.store.formats.tables.jsonl import JsonLines
from hpcload.store.formats.tables.parquet import Parquet
from hpcload.store.formats.tables.table import Table, set_partitions
from hpcload.store.storage import open_bytes

Warn = Callable[[str], None]

_OTHER_FORMATS = {
    rb"\x28\xb5\x2f\xfd|BZh\d1AY|\xfd7zXZ|\x04\x22\x4d\x18": "packed, but not by gzip. Unpack it",
    rb"\x80[\x02-\x05]": "a pickle, which hpcload never loads. Save its arrays as .npy",
    rb"\x0e\x03\x13\x01": "HDF4. Convert it with h4toh5",
    rb"GRIB": "GRIB. Convert it to NetCDF or Zarr",
    rb"MATLAB 5": "a MATLAB file of version 7 or older. Save it with -v7.3, which is HDF5",
    rb"FEA1": "Feather of version 1. Save it again as version 2",
    rb"PARE": "encrypted Parquet. Decrypt it",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    rb"version https://git-lfs": "a Git LFS pointer, and not the data. Run `git lfs pull`",
    rb"\xff\xd8\xff|\x89PNG": (
        "an image. Name a folder of images, or only files that end in .jpg, .png and the like"
    ),
    rb"\xff\xfe|\xfe\xff": "not UTF-8, but UTF-16. Save it as UTF-8, or convert it with iconv",
}
_UNKNOWN = (
    "it is not .npy, .npz, IDX, HDF5, NetCDF, Parquet, Arrow, tar or JSON Lines, nor named .csv or "
    '.tsv. Bare values need Field(path, raw="uint16") or the like, and Store.from_dataset takes '
    "all else."
)
# In a folder, a file so named must be read, and one of the second kind never is.
_DATA = r"\.(parquet|pq|arrow|feather|np[yz]|h5|hdf5|nc4?|tar|tgz|jsonl|ndjson|[ct]sv)(\.\w+)?$"
_NOTES = (
    rf"/(?![^/]*{_DATA})(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*$"
    r"|\.(md|crc|ya?ml|py|sh|log)$"
)
_TEXT = r"\.(txt|jsonl?|[ct]sv)$"
_SPLIT = r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])"


def _reader(path: str) -> Callable[[], File] | str:
    """Return how to describe a file, or why it cannot be. Contents count for more than names."""
    if storage.is_folder(path):
        return lambda: Zarr(path)
    with storage.open_bytes(path) as file:
        head = file.read(512)
    if path.endswith(".bin") and storage.exists(path[:-4] + ".idx"):
        return lambda: megatron.Megatron(path)
    if head.startswith(megatron.MAGIC):
        return lambda: megatron.Megatron(path.removesuffix(".idx") + ".bin")
    if zipped := head.startswith(b"\x1f\x8b\x08"):
        with open_bytes(path, zipped) as stream:
            head = stream.read(512)
    if head.startswith(b"\x93NUMPY"):
        return lambda: Npy(path, zipped)
    if head[257:262] == b"ustar" or (head == bytes(512) and ".tar" in path[-8:]):
        return lambda: Tar(path, zipped)
    seekers: dict[bytes, Callable[[str], File]] = {
        rb"PK(\x03\x04|\x05\x06)": Npz,
        rb"PAR1": Parquet,
        ipc.FILE_MAGIC: ipc.ArrowFile,
        ipc.STREAM_MAGIC + rb"(?s:..)[\0-\x0f]\0": ipc.ArrowStream,
        rb"CDF[\x01\x02\x05]": ClassicNetcdf,
        rb"\x89HDF": Hdf5,
    }
    for magic, kind in seekers.items():
        if re.match(magic, head):
            return "it must be unpacked from gzip first." if zipped else lambda: kind(path)  # noqa: B023
    if not zipped and is_hdf5(path):
        return lambda: Hdf5(path)
    if len(head) > 3 and head[:2] == b"\0\0" and head[2] in idx.DTYPES and head[3]:
        return lambda: idx.Idx(path, zipped)
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head):
            return f"it is {what}."
    if not head:
        return "it is empty."
    if re.search(r"\.(csv|tsv|tab)(\.gz)?$", path, re.I):
        return lambda: Delimited(path, zipped)
    if re.search(r"\.(jsonl|ndjson)(\.gz)?$", path, re.I) or re.match(
        rb'(\xef\xbb\xbf)?\s*\{ *"', head
    ):
        return lambda: JsonLines(path, zipped)
    if path.lower().endswith(".json"):
        return "it is one JSON document, not an object a line. `jq -c '.[]'` converts a list."
    return _UNKNOWN


def _describe(task: tuple[str, bool]) -> File | None:
    path, must = task
    with blame(path):
        if not isinstance(reader := _reader(path), str):
            return reader()
        if must:
            raise DataError(reader)
    return None


def _describe_raw(path: str) -> File:
    with blame(path):
        return Raw(path)


def _saved_parts(folder: str) -> list[str] | None:
    """Return the files of a folder that Hugging Face's `save_to_disk` wrote."""
    with blame(folder):
        if storage.is_file(path := os.path.join(folder, "dataset_dict.json")):
            with storage.open_bytes(path) as file:
                splits = [os.path.join(folder, name) for name in json.load(file)["splits"]]
            raise DataError(f"it holds several splits. Open one of {listed(splits)}.")
        if not all(storage.is_file(f"{folder}/{name}.json") for name in ("state", "dataset_info")):
            return None
        with storage.open_bytes(os.path.join(folder, "state.json")) as file:
            return [
                os.path.join(folder, part["filename"]) for part in json.load(file)["_data_files"]
            ]


def _candidates(tree: list[Folder]) -> list[str]:
    """Return the files that may be parts. As in pyarrow, a leading underscore hides a name."""
    paths = [f.path for f in tree if f.zarr] + [p for f in tree for p in f.others.paths(f.path)]
    inner = {path: path[len(tree[0].path.rstrip("/")) :] for path in sorted(paths, key=natural)}
    return [
        p for p, name in inner.items() if "/_" not in name and not re.search(_NOTES, name, re.I)
    ]


def _folder(root: str, raw: bool, spread: Spread, warn: Warn) -> list[File]:
    if (saved := spread(_saved_parts, [root])[0]) is not None:
        return [file for file in spread(_describe, [(path, True) for path in saved]) if file]
    tree = walk(root, spread)
    paths = _candidates(tree)
    if raw:
        return spread(
            _describe_raw, [path for path in paths if not path.endswith((".idx", ".json"))]
        )
    named = [bool(re.search(_DATA, path, re.I)) for path in paths]
    images = sum(len(folder.images.sizes) for folder in tree) > sum(named)
    # Lone JSON files and the like are samples or notes, and are not parts.
    tasks = [
        (path, must)
        for path, must in zip(paths, named, strict=True)
        if not images and (must or not path.lower().endswith((".json", ".txt", ".idx")))
    ]
    files = [file for file in spread(_describe, tasks) if file]
    # A table beside many sounds or texts describes them.
    if all(isinstance(file, lines.Lines) for file in files) and len(paths) > 10 * len(files):
        files = []
    if not files:
        if not images and not paths:
            raise DataError(f"{root}: it is a folder with no data in it.")
        if not images and all(path.endswith(".bin") for path in paths):
            raise DataError(f"{paths[0]}: {_UNKNOWN}")
        samples, loose = sample_folders(tree, images)
        if loose:
            warn(f"{root}: {loose:,} files lie in no class's folder, and are left out.")
        # Text beside samples describes them. Anything else may be what was meant.
        kept = {p for f in samples if not images for p in f.entries.paths(f.path)}
        if others := [
            os.path.relpath(path, root)
            for path, must in zip(paths, named, strict=True)
            if (must or not images) and path not in kept and not re.search(_TEXT, path, re.I)
        ]:
            read = "images" if images else "files of the commonest extension"
            warn(f"{root}: its {read} are read, and not {listed(others, 5)}.")
        return [*samples]
    sizes = {file.format: 0 for file in files}
    for file in files:
        sizes[file.format] += 2**60 if isinstance(file, Zarr) else file.stamp.size
    chosen = max(sizes, key=lambda kind: (kind not in ("CSV", "JSON Lines"), sizes[kind]))
    files = [file for file in files if file.format == chosen]
    taken = {getattr(file, "folder", file.path) for file in files}
    if others := [os.path.relpath(path, root) for path, _ in tasks if path not in taken]:
        warn(f"{root}: its {chosen} files are read, and not {listed(others, 5)}.")
    # pyarrow puts part-10 before part-2, and a folder gives the rows that it gives.
    return sorted(files, key=lambda file: file.path) if chosen == "Parquet" else files


def _warn_of_splits(root: str, files: list[File], warn: Warn) -> None:
    """A download often has its training and test data in one folder."""
    splits: dict[str, str] = {}
    for file in files:
        name = os.path.relpath(file.path, root)
        # The names of files with no keys tell their fields, and so keep the splits apart.
        if found := re.search(_SPLIT, (name if file.keyed else os.path.dirname(name)).lower()):
            splits.setdefault(found[1], name)
    if "train" in splits and len(splits) > 1:
        warn(
            f"{root}: it seems to hold several splits, such as {listed([*splits.values()])}, and "
            "all are read as one. Name the folder of one, or a glob of its files."
        )


class Matches(NamedTuple):
    """What `find_files` is asked for."""

    patterns: Sequence[str]
    raw: bool


def find_files(matches: Matches, spread: Spread, warn: Warn) -> list[File]:
    """Describe the parts that some paths, globs and folders mean, in order. Collective."""
    expanded = spread(expand, matches.patterns)
    for pattern, (_, found) in zip(matches.patterns, expanded, strict=True):
        if not found:
            braces = re.search(r"\{.*(,|\.\.).*\}", pattern)
            advice = " Braces are not expanded: write a glob, or a list in Field([...])."
            raise DataError(f"{pattern}: no such file.{advice if braces else ''}")
    root = os.path.commonpath(list({root for root, _ in expanded}))
    paths = [path for _, found in expanded for path, is_folder in found if not is_folder]
    no_folders = len(paths) == sum(len(found) for _, found in expanded)
    if no_folders and not matches.raw and all(map(is_image, paths)):
        return [image_list(root, paths, spread)]
    pairs = {path[:-4] + ".idx" for path in paths if path.endswith(".bin")}
    paths = [path for path in paths if path not in pairs]
    tasks = [(path, True) for path in paths]
    described = spread(_describe_raw, paths) if matches.raw else spread(_describe, tasks)
    plain = dict(zip(paths, described, strict=True))
    files: list[File] = []
    for _, found in expanded:
        for path, is_folder in found:
            if is_folder and not any(other.startswith(f"{path}/") for other in plain):
                files += (inside := _folder(path, matches.raw, spread, warn))
                _warn_of_splits(path, inside, warn)
            elif (file := plain.get(path)) is not None:
                files.append(file)
    if not files:
        raise DataError(f"{matches.patterns[0]}: it holds no data files.")
    for kind in Delimited, JsonLines:
        if texts := [file for file in files if isinstance(file, kind)]:
            lines.index(list(dict.fromkeys(texts)), spread)
    set_partitions([file for file in files if isinstance(file, Table)], root)
    return files
