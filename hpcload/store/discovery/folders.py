"""Tell which files of a folder are its data. It is an error to leave out what could be samples.

`files.py` calls `folder_files` on every rank, for each folder among a field's paths.
"""

import collections
import json
import os
import re
from collections.abc import Sequence

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.discovery.exports import check_not_logged, check_shards
from hpcload.store.discovery.names import family
from hpcload.store.discovery.results import check_not_within_result, result_parts, without_results
from hpcload.store.formats import registry
from hpcload.store.formats.listing import Folder, is_other_image, is_sample, natural, walk
from hpcload.store.formats.samples.folder import sample_folders
from hpcload.store.formats.series import make_all, models, pick
from hpcload.store.formats.source import File, Spread, blame, listed

_NOTES = re.compile(r"/(readme|licen[cs]e|thumbs\.db|desktop\.ini)[^/]*$", re.I)
_NEVER_DATA = re.compile(r"\.(md|crc|ya?ml|py|sh|log|ipynb|md5|sha\d+)$", re.I)
_TEXT = re.compile(r"\.(txt|jsonl?|[ct]sv|xml|html?|pdf|lab|textgrid|srt|vtt)$", re.I)
_SPARK_PART = re.compile(r"/part-\d{5}[^/]*$")
_DESCRIBES = re.compile(
    r"meta|label|class|annot|index|manifest|stat(s|istics)|summary|info|schema|submission", re.I
)


def _is_note(name: str) -> bool:
    if _NEVER_DATA.search(name):
        return True
    return bool(_NOTES.search(name)) and not registry.is_named_as_data(name)


def _bare(path: str) -> str:
    """Return a path up to the first dot of its name."""
    folder, name = os.path.split(path)
    return os.path.join(folder, name.partition(".")[0])


def _saved_parts(folder: str) -> list[str] | None:
    """Return the files of a folder that Hugging Face's `save_to_disk` wrote."""
    with blame(folder):
        splits_path = os.path.join(folder, "dataset_dict.json")
        if storage.is_file(splits_path):
            with storage.open_bytes(splits_path) as file:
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
    paths = [folder.path for folder in tree if folder.zarr]
    paths += [path for folder in tree for path in folder.others.paths(folder.path)]
    skipped = len(tree[0].path.rstrip("/"))
    paths = [path for path in paths if "/_" not in path[skipped:] and not _is_note(path[skipped:])]
    return sorted(paths, key=lambda path: natural(path[skipped:]))


def _check_finished(root: Folder) -> None:
    if os.path.join(root.path, "_temporary") not in root.folders:
        return
    if os.path.join(root.path, "_SUCCESS") not in root.others.paths(root.path):
        raise DataError(
            f"{root.path}: it has _temporary and no _SUCCESS, so the job that writes it has not "
            "finished. To read the parts that are there, give a glob of them."
        )


def _refuse_others(root: str, read: str, others: Sequence[str]) -> None:
    if others:
        names = listed([os.path.relpath(path, root) for path in others[:6]], 5)
        raise DataError(
            f"{root}: it holds {read}, and also {names}, which could be samples too. Give a glob "
            "of the files that you mean, or begin the names of the others with a dot."
        )


def _samples(tree: list[Folder], paths: list[str], images: bool) -> Sequence[File]:
    """Return the parts of a folder with a file a sample. Text files beside those are ignored."""
    root = tree[0].path
    if not images and not paths:
        raise DataError(f"{root}: it is a folder with no data in it.")
    if not images and all(path.endswith(".bin") for path in paths):
        raise DataError(f"{paths[0]}: {registry.UNKNOWN}")
    samples = sample_folders(tree, images)
    others = [path for path in paths if not _TEXT.search(path)]
    if images:
        read = "images"
        others = [p for p in others if registry.is_named_as_data(p) or is_other_image(p)]
    else:
        kept = {path for folder in samples for path in folder.paths()}
        read = f"files such as {os.path.relpath(min(kept), root)!r}"
        others = [path for path in others if path not in kept]
    folders = {folder.path for folder in tree if not folder.zarr}
    others = [path for path in others if not _is_beside_samples(path, folders)]
    _refuse_others(root, read, others)
    return samples


def _is_beside_samples(path: str, folders: set[str]) -> bool:
    """Tell whether a file is the archive that a folder came from, or a table of labels."""
    if not registry.is_named_as_data(path):
        return False
    return _bare(path) in folders or bool(_DESCRIBES.match(os.path.basename(path)))


def _main_format(files: Sequence[File], stores: set[str]) -> str:
    """Return the format that has the most bytes. Text counts only where there is nothing else."""
    sizes = collections.Counter[tuple[bool, bool, str]]()
    for file in files:
        is_store = registry.location(file) in stores  # whose size is not known
        sizes[not registry.is_text(file), is_store, file.format] += file.stamp.size
    return max(sizes, key=lambda kind: (kind[:2], sizes[kind]))[2]


def _could_be_parts(first: File, parts: list[str], others: dict[str, File | None]) -> list[str]:
    """Return those of the other files that do not merely describe the parts."""
    stems = set(map(_bare, parts))
    families = set(map(family, parts))
    found = []
    for path, file in others.items():
        numbered_alike = family(path) in families and _bare(path) not in stems
        if file is None:
            is_part = numbered_alike
        elif not registry.is_table(file):
            is_part = True
        elif registry.is_table(first):
            is_part = numbered_alike or not _DESCRIBES.search(os.path.basename(path))
        else:  # such as the table that img2dataset writes beside each tar
            describes = _bare(path) in stems or _DESCRIBES.search(os.path.basename(path))
            is_part = numbered_alike or not (describes or registry.is_text(file))
        if is_part:
            found.append(path)
    return found


def _describe_if_data(path: str) -> File | None:
    return registry.describe(path, must=registry.is_named_as_data(path))


def _may_be_part(path: str) -> bool:
    """Tell whether a file may be a part. A .json, .txt or .idx file is a sample or a note."""
    if _SPARK_PART.search(path):
        return True
    return registry.is_named_as_data(path) or not path.lower().endswith((".json", ".txt", ".idx"))


def _is_empty_partition(path: str) -> bool:
    """Spark writes a partition without rows as a text file of no bytes."""
    return (
        bool(_SPARK_PART.search(path))
        and path.endswith((".csv", ".json"))
        and not storage.size_of(path)
    )


def _without_empty_partitions(root: Folder, paths: list[str], spread: Spread) -> list[str]:
    if os.path.join(root.path, "_SUCCESS") not in root.others.paths(root.path):
        return paths  # so an empty file may be one that was never written
    empty = spread(_is_empty_partition, paths)
    return [path for path, is_empty in zip(paths, empty, strict=True) if not is_empty]


def _readable(paths: list[str], spread: Spread) -> Sequence[File]:
    """Return the files that have a format, unless they are tables about the rest."""
    files = make_all(_describe_if_data, list(filter(_may_be_part, paths)), spread)
    if None in models(files):
        files = pick(files, [k for k, file in enumerate(files) if file is not None])
    if all(map(registry.is_text, models(files))):
        media = sum(is_sample(path) and not _TEXT.search(path) for path in paths)
        if len(paths) > 10 * len(files) or media > len(files):
            return []
    return files


def folder_files(root: str, raw: bool, spread: Spread) -> Sequence[File]:
    """Describe the parts that a folder holds, in order. Collective."""
    [result] = spread(result_parts, [root])
    if result is not None:
        return result
    saved = spread(_saved_parts, [root])[0]
    if saved is not None:
        return make_all(registry.describe, saved, spread)
    tree = without_results(walk(root, spread), spread)
    _check_finished(tree[0])
    paths = _without_empty_partitions(tree[0], _candidates(tree), spread)
    check_not_logged(paths, spread)
    check_not_within_result(root, paths, spread)
    if raw:
        paths = [path for path in paths if not path.endswith((".idx", ".json"))]
        check_shards(root, paths, spread)
        return make_all(registry.describe_raw, paths, spread)
    stores = {folder.path for folder in tree if folder.zarr}
    images = sum(len(folder.images.sizes) for folder in tree)
    if images > sum(map(registry.is_named_as_data, paths)) + len(stores):
        return _samples(tree, paths, images=True)
    files = _readable(paths, spread)
    if not files:
        return _samples(tree, paths, images=False)
    chosen = files[0].format
    parts = files
    if any(file.format != chosen for file in models(files)):
        chosen = _main_format(files, stores)
        parts = pick(files, [k for k, file in enumerate(files) if file.format == chosen])
    if len(parts) < len(paths):
        others: dict[str, File | None] = dict.fromkeys(paths)
        for file in files:
            others[registry.location(file)] = file
        paths = [path for path, file in others.items() if file and file.format == chosen]
        for path in paths:
            del others[path]
        _refuse_others(root, f"{chosen} files", _could_be_parts(parts[0], paths, others))
    if images > 1 and images >= len(parts):  # fewer are plots of the data
        pictures = [path for folder in tree for path in folder.images.paths(folder.path)]
        _refuse_others(root, f"{chosen} files", pictures)
    check_shards(root, paths, spread)
    return registry.in_folder_order(parts)
