"""A checkpoint on disk: a folder of safetensors parts and a manifest. Needs no MPI."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import xxhash

from hpcload.checkpoint.folders import CONFIRMED, MANIFEST, folder_of, reading
from hpcload.checkpoint.migrations import VERSION, migrate_manifest
from hpcload.checkpoint.stored import BLOCK_BYTES, DTYPES, SafetensorsFile, Source, Stored
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import Bytes, bits, mutable_kind
from hpcload.trees.pieces import Box, Shape

STATE = "state/"  # begins the name of each of the user's entries
GROUP = 64  # ranks whose small states share a file
_HELD_OPEN = 256  # files, well within the usual limit


class DamageError(CheckpointError):
    """A checkpoint's file is missing, truncated or altered."""


def part_name(rank: int) -> str:
    """Return the name of the file that `rank` writes."""
    return f"part-{rank}.safetensors"


def sync(path: Path) -> None:
    """Force a file's contents, or a folder's entries, to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def checksum_of(path: Path) -> str:
    """Hash a file's contents."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class Raw(NamedTuple):
    """An array's bytes in C order, in host memory."""

    dtype: str
    shape: Shape
    nbytes: int
    data: Bytes

    def blocks(self) -> Iterator[Bytes]:
        """Yield the bytes."""
        yield self.data


class InPlace(NamedTuple):
    """An array that is written without a snapshot. It may be strided or on a device."""

    dtype: str
    shape: Shape
    nbytes: int
    array: Any

    def blocks(self) -> Iterator[Bytes]:
        """Yield the bytes in C order, copying one block at a time."""
        count = BLOCK_BYTES // self.array.itemsize
        for start in range(0, math.prod(self.shape), count):
            block = mutable_kind(self.array).elements(self.array, start, start + count)
            if not getattr(self.array.dtype, "isnative", True):
                block = bits(block.view(self.array.dtype))
            yield block


def _write_in_blocks(path: Path, arrays: Mapping[str, Raw | InPlace], own: str) -> None:
    """Write what `safetensors` would, which needs all arrays whole in host memory at once."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    # The widest elements come first, so that all are aligned.
    names = sorted(arrays, key=lambda k: -arrays[k].nbytes // max(math.prod(arrays[k].shape), 1))
    header: dict[str, Any] = {"__metadata__": {"own": own}}
    start = 0
    for name in names:
        dtype, shape, nbytes, _ = arrays[name]
        offsets = [start, start + nbytes]
        header[name] = {"dtype": codes[dtype], "shape": list(shape), "data_offsets": offsets}
        start += nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.writelines(block.data for block in arrays[name].blocks())


def write_part(path: Path, arrays: Mapping[str, Raw | InPlace], own: dict[int, Any]) -> str:
    """Write arrays, and what differs on some ranks. Return the checksum."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=x.dtype, shape=list(x.shape), data_ptr=x.data.ctypes.data, data_len=x.nbytes
        )
        for name, x in arrays.items()
        if isinstance(x, Raw)
    }
    if len(specs) == len(arrays):
        safetensors.serialize_file(specs, path, metadata={"own": json.dumps(own)})
    else:
        _write_in_blocks(path, arrays, json.dumps(own))
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # hash while fsync waits for the disk
        checksum = pool.submit(checksum_of, path)
        sync(path)
    return checksum.result()


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest).encode())


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    """Write the manifest, with the format's version and a checksum of its own."""
    manifest = {"version": VERSION, **contents}
    (folder / MANIFEST).write_text(
        json.dumps({**manifest, "checksum": _manifest_checksum(manifest)})
    )
    sync(folder / MANIFEST)
    sync(folder)


def confirm(folder: Path) -> None:
    """Make a checkpoint one to resume from, as it is."""
    (folder / CONFIRMED).touch()
    sync(folder)


def _read_manifest(path: Path) -> dict[str, Any]:
    with reading(path):
        try:
            manifest: dict[str, Any] = json.loads(path.read_bytes())
            if manifest.pop("checksum") == _manifest_checksum(manifest):
                return manifest
        except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
            pass
    raise DamageError(f"{path} is missing, truncated or altered.")


class _NamedFile(SafetensorsFile):
    """A part whose read errors give its `name`, though it may be read through another `path`."""

    def __init__(self, path: Path, name: Path) -> None:
        super().__init__(path)
        self._name = name

    def __getitem__(self, key: str) -> Any:
        with reading(self._name):
            return super().__getitem__(key)

    def read(self, key: str, start: int, out: Bytes) -> None:
        with reading(self._name):
            super().read(key, start, out)


class Checkpoint:
    """A checkpoint or a completion whose manifest is intact.

    Raises `DamageError` if it is not, and `CheckpointError` if it cannot be read or is too new.
    """

    def __init__(self, path: Path) -> None:
        manifest = _read_manifest(path / MANIFEST)
        if manifest["version"] not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {manifest['version']!r}, and this hpcload reads "
                f"up to version {VERSION}. Upgrade hpcload."
            )
        self.path = path
        self.folder = folder_of(path)
        self.manifest = migrate_manifest(manifest, path.name)
        with reading(path / CONFIRMED):
            self.resumable: bool = self.manifest["resumable"] or (path / CONFIRMED).exists()
        self._open: dict[str, Path] = {}

    def _file(self, part: str) -> Path:
        return self._open.get(part, self.path / part)

    @property
    def groups(self) -> list[list[int]]:
        """The ranks of each part of the world that saved it, in the order of their colors."""
        return self.manifest.get("groups") or [list(range(self.manifest["ranks"]))]

    @property
    def stages(self) -> list[int]:
        """One rank of each part, or else of each model that the ranks had."""
        return self.manifest.get("stages") or [0]

    def _owner(self, rank: int) -> int:
        """Return the rank whose file holds what differs in `rank`'s state."""
        if part_name(rank) in self.manifest["parts"]:
            return rank
        return rank - rank % GROUP

    def _place(self, key: str, rank: int) -> str:
        """Return the file of a stored array that was `rank`'s to write."""
        place: str = self.manifest["places"].get(key, part_name(rank))
        return place

    def parts_of_first_rank(self) -> set[str]:
        """Return the files that hold rank 0's state, with sharded arrays whole."""
        parts = {self._place(name, home) for name, home in self.manifest["homes"].items()}
        for name, sharded in self.manifest["sharded"].items():
            for home, offset, _ in sharded["pieces"]:
                parts.add(self._place(piece_name(name, offset), home))
        return parts

    @contextlib.contextmanager
    def held_open(self, parts: Iterable[str]) -> Iterator[None]:
        """Read `parts` through open files, which outlast a live run's pruning."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._open.clear)
            for part in itertools.islice(parts, _HELD_OPEN):
                with contextlib.suppress(OSError):  # `verify` says what is wrong
                    file = stack.enter_context((self.path / part).open("rb"))
                    self._open[part] = Path(f"/proc/self/fd/{file.fileno()}")
            yield

    def verify(self, parts: Iterable[str]) -> None:
        """Check files against their checksums."""
        for part in parts:
            path = self._file(part)
            with reading(self.path / part):
                intact = path.exists() and checksum_of(path) == self.manifest["parts"][part]
            if not intact:
                raise DamageError(f"{self.path / part} is missing, truncated or altered.")

    def reader(self, rank: int = 0) -> tuple[dict[str, Any], Callable[[str, str], Stored]]:
        """Return `rank`'s entries in their JSON form, and a function that finds their arrays.

        The entries are rank 0's, with the changes that `rank` has recorded in its file's metadata.
        """
        part = functools.cache(lambda file: _NamedFile(self._file(file), self.path / file))
        trees = dict(self.manifest["trees"])
        homes = self.manifest["homes"]
        changes = {}
        if rank and part_name(self._owner(rank)) in self.manifest["parts"]:
            metadata = part(part_name(self._owner(rank)))["__metadata__"]
            changes = json.loads(metadata["own"]).get(str(rank), {})
        trees.update(changes.get("trees", {}))
        for key in changes.get("absent", ()):
            del trees[key]
        own = dict.fromkeys(changes.get("arrays", ()), rank)
        if changes.get("borrowed"):
            first = next(ranks[0] for ranks in self.groups if rank in ranks)
            own.update(dict.fromkeys(changes["borrowed"], first))

        def load(name: str, kind: str) -> Stored:
            name = changes.get("sharded", {}).get(name, name)
            found = self.manifest["sharded"].get(name)
            if found and name not in own:
                sources = []
                for home, offset, shape in found["pieces"]:
                    key = piece_name(name, offset)
                    box = Box(tuple(offset), tuple(shape))
                    sources.append(Source(box, part(self._place(key, home)), key))
                stored = Stored(name, kind, found["dtype"], tuple(found["shape"]), sources)
                stored.in_pieces = True
                return stored
            if name in own:
                home = self._owner(own[name])
                key = own_name(own[name], name)
            else:
                home = homes[name]
                key = name
            file = part(self._place(key, home))
            shape = tuple(file[key]["shape"])
            whole = Source(Box((0,) * len(shape), shape), file, key)
            return Stored(key, kind, DTYPES[file[key]["dtype"]], shape, [whole])

        return trees, load


def own_name(rank: int, name: str) -> str:
    """Return the stored name of an array that differs from rank 0's."""
    return f"own/{rank}/{name}"


def piece_name(name: str, offset: Iterable[int]) -> str:
    """Return the stored name of a piece of a sharded array."""
    return f"piece/{','.join(map(str, offset))}/{name}"
