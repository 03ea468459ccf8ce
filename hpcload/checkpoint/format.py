"""A checkpoint on disk: a folder of safetensors parts and a manifest. Needs no MPI."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import xxhash

from hpcload.checkpoint import encoding
from hpcload.checkpoint.migrations import VERSION, migrate_manifest
from hpcload.checkpoint.stored import DTYPES, Part, Source, Stored
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import Bytes
from hpcload.trees.pieces import Box, Shape

FOLDER, MANIFEST = "checkpoints", "manifest.json"
FINAL = ".final"  # ends the name of a last state that a run cannot go on from
STATE = "state/"  # begins the name of each of the user's entries
GROUP = 64  # ranks whose small states share a file
_HELD_OPEN = 256  # files, well within the usual limit
_NAME = re.compile(r"(\d+)-step-(\d+)(\.final)?")


class DamageError(CheckpointError):
    """A checkpoint's file is missing, truncated or altered."""


def name_of(serial: int, step: int, resumable: bool) -> str:
    """Return a folder's name. The serial number lets a step be saved twice."""
    return f"{serial:06d}-step-{step}" + ("" if resumable else FINAL)


def numbers_of(path: Path) -> tuple[int, int]:
    """Return the serial number and the step of a checkpoint."""
    found = _NAME.search(path.name)
    assert found is not None
    return int(found[1]), int(found[2])


def newest_first(directory: Path) -> list[Path]:
    """Return the published checkpoints of a run."""
    paths = [path for path in (directory / FOLDER).glob("*") if _NAME.fullmatch(path.name)]
    return sorted(paths, key=numbers_of, reverse=True)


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


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class Raw(NamedTuple):
    """An array's bytes in C order, in host memory."""

    dtype: str
    shape: Shape
    data: Bytes


def write_part(path: Path, arrays: Mapping[str, Raw], own: dict[int, Any]) -> str:
    """Write arrays, and what differs on some ranks. Return the checksum."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype, shape=list(shape), data_ptr=data.ctypes.data, data_len=data.nbytes
        )
        for name, (dtype, shape, data) in arrays.items()
    }
    safetensors.serialize_file(specs, path, metadata={"own": json.dumps(own)})
    path.chmod(path.parent.stat().st_mode & 0o666)  # it makes files private, whatever the umask
    with concurrent.futures.ThreadPoolExecutor(1) as beside:  # the disk needs no processor
        checksum = beside.submit(_checksum, path)
        sync(path)
    return checksum.result()


def _sealed(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest).encode())


def write_manifest(folder: Path, contents: dict[str, Any]) -> None:
    """Write the manifest, with the format's version and a checksum of its own."""
    manifest = {"version": VERSION, **contents}
    (folder / MANIFEST).write_text(json.dumps({**manifest, "checksum": _sealed(manifest)}))
    sync(folder / MANIFEST)
    sync(folder)


class Checkpoint:
    """A checkpoint whose manifest is intact."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            intact = manifest.pop("checksum") == _sealed(manifest)
        except (FileNotFoundError, ValueError, KeyError, AttributeError, TypeError):
            intact = False
        if not intact:
            raise DamageError(f"{path / MANIFEST} is missing, truncated or altered.")
        if manifest["version"] not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {manifest['version']!r}, and this hpcload reads "
                f"up to version {VERSION}. Upgrade hpcload."
            )
        self.manifest = migrate_manifest(manifest, path.name)
        self._open: dict[str, Path] = {}

    def _file(self, part: str) -> Path:
        return self._open.get(part, self.path / part)

    @contextlib.contextmanager
    def held_open(self, parts: Iterable[str]) -> Iterator[None]:
        """Read `parts` through open files, which outlast a live run's pruning."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._open.clear)
            for part in itertools.islice(parts, _HELD_OPEN):
                with contextlib.suppress(FileNotFoundError):  # `verify` says so
                    file = stack.enter_context((self.path / part).open("rb"))
                    self._open[part] = Path(f"/proc/self/fd/{file.fileno()}")
            yield

    def verify(self, parts: Iterable[str]) -> None:
        """Check files against their checksums."""
        for part in parts:
            path = self._file(part)
            if not path.exists() or _checksum(path) != self.manifest["parts"][part]:
                raise DamageError(f"{self.path / part} is missing, truncated or altered.")

    def reader(self, rank: int = 0) -> tuple[dict[str, Any], Callable[[str, str], Stored]]:
        """Return each entry in its JSON form, as `rank` had it, and what finds its arrays."""
        part = functools.cache(lambda k: Part(self._file(part_name(k))))
        trees, homes = dict(self.manifest["trees"]), self.manifest["homes"]
        own: set[str] = set()
        owner = rank if part_name(rank) in self.manifest["parts"] else rank - rank % GROUP
        if rank and part_name(owner) in self.manifest["parts"]:
            changes = json.loads(part(owner)["__metadata__"]["own"]).get(str(rank), {})
            trees.update(changes.get("trees", {}))
            own = set(changes.get("arrays", ()))

        def load(name: str, kind: str) -> Stored:
            if name not in own and (found := self.manifest["sharded"].get(name)):
                sources = [
                    Source(Box(tuple(offset), tuple(shape)), part(k), piece_name(name, offset))
                    for k, offset, shape in found["pieces"]
                ]
                stored = Stored(name, kind, found["dtype"], tuple(found["shape"]), sources)
                stored.in_pieces = True
                return stored
            home, key = (owner, own_name(rank, name)) if name in own else (homes[name], name)
            dtype, shape = DTYPES[part(home)[key]["dtype"]], tuple(part(home)[key]["shape"])
            whole = Source(Box((0,) * len(shape), shape), part(home), key)
            return Stored(key, kind, dtype, shape, [whole])

        return trees, load


def own_name(rank: int, name: str) -> str:
    """Return the stored name of an array that differs from rank 0's."""
    return f"own/{rank}/{name}"


def piece_name(name: str, offset: Iterable[int]) -> str:
    """Return the stored name of a piece of a sharded array."""
    return f"piece/{','.join(map(str, offset))}/{name}"


def load_checkpoint(path: str | os.PathLike[str], *, best: bool = False) -> dict[str, Any]:
    """Return rank 0's `state` from a run's newest checkpoint, or its `best`. Needs no MPI.

    `path` is a run's directory, or one checkpoint's. Objects come as their state dicts.
    """
    given, damaged = Path(path), list[Path]()

    def candidates() -> list[Path]:
        found = [given] if (given / MANIFEST).exists() else newest_first(given)
        return [each for each in found if each not in damaged]

    while listed := candidates():
        try:
            return _load(listed[0], best)
        except (DamageError, OSError) as error:
            if candidates()[:1] != listed[:1]:  # a live run has saved, and pruned what we read
                continue
            if len(listed) == 1 or not isinstance(error, DamageError):
                raise
            damaged.append(listed[0])
            warnings.warn(f"{error} Trying the checkpoint before.", RuntimeWarning, stacklevel=2)
    raise CheckpointError(f"There is no checkpoint in {given}.")


def _load(path: Path, best: bool) -> dict[str, Any]:
    checkpoint = Checkpoint(path)
    if best:
        if (name := checkpoint.manifest["best"]) is None:
            raise CheckpointError(f"The run of {path} has no best checkpoint: see run.save(loss).")
        checkpoint = Checkpoint(path.with_name(name))
    manifest = checkpoint.manifest
    homes = [home for each in manifest["sharded"].values() for home, *_ in each["pieces"]]
    parts = {part_name(k) for k in (*manifest["homes"].values(), *homes)}
    with checkpoint.held_open(parts):
        checkpoint.verify(parts)
        trees, load = checkpoint.reader()
        users = {k.removeprefix(STATE): tree for k, tree in trees.items() if k.startswith(STATE)}
        return {name: encoding.decode(tree, load) for name, tree in users.items()}
