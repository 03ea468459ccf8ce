"""Tell which files a field's paths mean, and which files of a folder are the data."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import registry
from hpcload.store.formats.listing import Folder, expand, is_image, natural, walk
from hpcload.store.formats.samples.folder import image_list, sample_folders
from hpcload.store.formats.source import File, Spread, blame, listed

Warn = Callable[[str], None]

_NOTES = r"/(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*$"
_NEVER_DATA = r"\.(md|crc|ya?ml|py|sh|log)$"
_TEXT = r"\.(txt|jsonl?|[ct]sv)$"
_SPLIT = r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])"


def _describe(task: tuple[str, bool]) -> File | None:
    return registry.describe(*task)


def _is_note(name: str) -> bool:
    if re.search(_NEVER_DATA, name, re.I):
        return True
    return bool(re.search(_NOTES, name, re.I)) and not registry.is_named_as_data(name)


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
    return [p for p, name in inner.items() if "/_" not in name and not _is_note(name)]


def _folder(root: str, raw: bool, spread: Spread, warn: Warn) -> list[File]:
    if (saved := spread(_saved_parts, [root])[0]) is not None:
        return [file for file in spread(_describe, [(path, True) for path in saved]) if file]
    tree = walk(root, spread)
    paths = _candidates(tree)
    if raw:
        return spread(
            registry.describe_raw, [path for path in paths if not path.endswith((".idx", ".json"))]
        )
    named = [registry.is_named_as_data(path) for path in paths]
    images = sum(len(folder.images.sizes) for folder in tree) > sum(named)
    # Lone JSON files and the like are samples or notes, and are not parts.
    tasks = [
        (path, must)
        for path, must in zip(paths, named, strict=True)
        if not images and (must or not path.lower().endswith((".json", ".txt", ".idx")))
    ]
    files = [file for file in spread(_describe, tasks) if file]
    # A table beside many sounds or texts describes them.
    if all(map(registry.is_text, files)) and len(paths) > 10 * len(files):
        files = []
    if not files:
        if not images and not paths:
            raise DataError(f"{root}: it is a folder with no data in it.")
        if not images and all(path.endswith(".bin") for path in paths):
            raise DataError(f"{paths[0]}: {registry.UNKNOWN}")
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
    stores = {folder.path for folder in tree if folder.zarr}
    sizes = {file.format: 0 for file in files}
    for file in files:
        sizes[file.format] += 2**60 if getattr(file, "folder", None) in stores else file.stamp.size
    chosen = max(files, key=lambda file: (not registry.is_text(file), sizes[file.format])).format
    files = [file for file in files if file.format == chosen]
    taken = {getattr(file, "folder", file.path) for file in files}
    if others := [os.path.relpath(path, root) for path, _ in tasks if path not in taken]:
        warn(f"{root}: its {chosen} files are read, and not {listed(others, 5)}.")
    return registry.in_folder_order(files)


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
    described = spread(registry.describe_raw, paths) if matches.raw else spread(_describe, tasks)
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
    registry.index(files, root, spread)
    return files
