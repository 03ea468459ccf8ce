"""The one way to storage: no other module of a store opens, lists or stats a path or a URL.

A URL, or any file of a store with `cache_dir`, is *supplied*: its bytes come through the `Mount`
that the caller has entered with `mounted`. A read of one goes through these layers:

    supplied_files   file objects, for readers and libraries
    supply           the process's prefetch buffer, which merges ranges
    fetcher          the node's `disk_cache`, or else the source
    requests         HTTP by obstore, with retries

A *stamp* is a file's size, time and inode. A *mark* is the last two in one number, or an object's
ETag as a hash. Any thread may call these functions, and none is collective.

Further terms:

object       a file at a URL
version      a path with the size and the mark that it had when it was listed
extent       a byte range of a version
expect       to announce extents that will be read, so that they are prefetched
news, learn  the listings and headers that one rank has fetched while a store opens, and their
             merging into every rank's cache

Read `versions.py` and `mount.py` first, and then the layers from the top.
"""

import contextlib
import glob
import io
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar, cast
from urllib.parse import unquote

from hpcload.errors import DataError
from hpcload.store import progress
from hpcload.store.storage import decompression, urls
from hpcload.store.storage.decompression import is_compressed as is_compressed
from hpcload.store.storage.decompression import skip_to as skip_to
from hpcload.store.storage.disk_cache import name_of
from hpcload.store.storage.kinds import FOLDER_SIZE as FOLDER_SIZE
from hpcload.store.storage.kinds import PathKind as PathKind
from hpcload.store.storage.kinds import kind_of as kind_of
from hpcload.store.storage.listings import NO_LISTING, Entry
from hpcload.store.storage.mount import Mount as Mount
from hpcload.store.storage.mount import current
from hpcload.store.storage.mount import each_mounted as each_mounted
from hpcload.store.storage.mount import mounted as mounted
from hpcload.store.storage.requests import AccessError
from hpcload.store.storage.supplied_files import RangedFile, StreamedFile
from hpcload.store.storage.urls import is_url as is_url
from hpcload.store.storage.versions import Extent as Extent
from hpcload.store.storage.versions import Stamp as Stamp
from hpcload.store.storage.versions import Version as Version
from hpcload.store.storage.versions import local_mark, local_stamp

T = TypeVar("T")

_COMPRESSED_BUFFER = 1 << 16
_SETTLED = 2 * 10**9  # nanoseconds after which a further change would show in a folder's time


def mount() -> Mount:
    """Return the mount that this thread has entered."""
    found = current.get()
    assert found is not None, "Supplied files are read within `mounted`."
    return found


def is_supplied(path: str) -> bool:
    """Tell whether a file's bytes come through a mount, and not from a descriptor."""
    found = current.get()
    return found is not None and found.supplies(path)


def absolute(path: str) -> str:
    """Return the canonical form of a path or a URL."""
    if is_url(path):
        return urls.normal(path)
    return os.path.abspath(path)


def join(folder: str, name: str) -> str:
    """Return the path of a file whose `name` was found in other data."""
    if urls.is_web(folder):
        name = name.replace("%", "%25")
    return os.path.join(folder, name)


def decoded(path: str) -> str:
    """Return a path with the names that a local copy would have. It is not for opening."""
    if urls.is_web(path):
        return unquote(path)
    return path


def name_below(folder: str, path: str) -> str:
    """Return the rest of a path, `decoded`."""
    return decoded(path).removeprefix(decoded(folder)).lstrip("/")


def common_folder(paths: Iterable[str]) -> str:
    """Return the deepest folder that holds all of some absolute paths."""
    unique = list(set(paths))
    if not any(map(is_url, unique)):
        return os.path.commonpath(unique)
    steps = os.path.commonprefix([path.split("/") for path in unique])  # noqa: RUF071
    return "/".join(steps) + "/" * (len(steps) < 3)


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that hold a path, from the nearest to the root or the bucket."""
    while True:
        above = urls.parent(path) if is_url(path) else os.path.dirname(path)
        if not above or above == path:
            return
        yield above
        path = above


def stamp_of(file: str | int) -> Stamp:
    """Return the present stamp of a file or a descriptor, or the listed one of an object."""
    if isinstance(file, int) or not is_url(file):
        return local_stamp(os.stat(file))
    stamp = mount().listings.stamp(urls.normal(file))
    if stamp is None:
        raise FileNotFoundError(f"there is no object {file}")
    return stamp


def version_of(path: str, stamp: Stamp) -> Version:
    """Return the version that has a stamp."""
    if is_url(path):
        return Version(path, stamp.size, stamp.inode)
    return Version(path, stamp.size, local_mark(stamp))


def whole(path: str) -> Extent:
    """Return all of a file as it is now, or of an object as it was listed."""
    version = version_of(path, stamp_of(path))
    return Extent(version, 0, version.size)


def expect(extents: Iterable[Extent]) -> None:
    """Start to prefetch supplied bytes that are about to be read."""
    mount().supply.expect(extents)


def expect_heads(paths: Iterable[str]) -> None:
    """Begin to fetch the first page of each object. Local files are left alone."""
    if current.get() is not None:
        stamps = ((path, mount().listings.stamp(path)) for path in paths if is_url(path))
        expect(Extent(version_of(path, stamp), 0, 1) for path, stamp in stamps if stamp)


def open_ranges(path: str) -> IO[bytes]:
    """Open a file for a library's random access. A supplied one is read with no read-ahead."""
    if not is_supplied(path):
        return open(path, "rb")
    return cast(IO[bytes], RangedFile(whole(path).version, mount().supply, mount().headers))


def _open_raw(path: str) -> Any:
    if is_supplied(path):
        return StreamedFile(whole(path).version, mount().supply)
    return io.FileIO(path)


def open_bytes(path: str, compressed: bool = False) -> IO[bytes]:
    """Open a file that is mostly read in order. If it is `compressed`, reads are decompressed."""
    if compressed:
        return decompression.decompressed(
            decompression.CompressedFile(_open_raw(path), _COMPRESSED_BUFFER)
        )
    if is_supplied(path):
        return cast(IO[bytes], _open_raw(path))
    return open(path, "rb")


@contextlib.contextmanager
def open_zip(path: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip archive. Move within its members by `skip_to`."""
    with decompression.CompressedFile(_open_raw(path)) as file, zipfile.ZipFile(file) as archive:
        yield archive


def is_same_file(path: str, other: str) -> bool:
    """Tell whether two names are of one file. Both must exist."""
    return not is_url(other) and os.path.samefile(path, other)


def open_unbuffered(path: str) -> IO[bytes]:
    """Open a local file for the sake of its descriptor."""
    return open(path, "rb", buffering=0)


def local_path(path: str) -> str:
    """Return the name to give a library that opens files by itself."""
    assert not is_url(path)
    return path


def size_of(path: str) -> int:
    """Return a file's bytes."""
    return stamp_of(path).size


def exists(path: str) -> bool:
    """Tell whether there is a file or a folder."""
    if is_url(path):
        return is_file(path) or is_folder(path)
    return os.path.exists(path)


def is_file(path: str) -> bool:
    """Tell whether there is a file, following links."""
    if is_url(path):
        return not path.endswith("/") and mount().listings.is_file(urls.normal(path))
    return os.path.isfile(path)


def is_folder(path: str) -> bool:
    """Tell whether there is a folder, following links."""
    if is_url(path):
        return mount().listings.is_folder(urls.normal(path))
    return os.path.isdir(path)


def check_allowed(path: str) -> None:
    """Raise if what seems absent is an object to which access is refused."""
    if is_url(path):
        mount().listings.stamp(urls.normal(path))


def check_reachable(path: str) -> None:
    """Raise if what seems absent is a URL that is refused, or that cannot be listed."""
    if not is_url(path):
        return
    if urls.is_web(path) and path.endswith("/"):
        raise DataError(f"{path}: {NO_LISTING}")
    if urls.is_web(path):
        check_allowed(path)
    elif not glob.has_magic(path):
        check_allowed(path)
        mount().listings.listing(urls.normal(path))


def can_list(folder: str) -> bool:
    """Tell whether `entries` works there."""
    return not urls.is_web(folder)


def resolved(path: str) -> str:
    """Return a path without links."""
    if is_url(path):
        return path
    return os.path.realpath(path)


def entries(folder: str) -> Iterator[os.DirEntry[str] | Entry]:
    """Yield what lies directly in a folder, in no order."""
    if is_url(folder):
        yield from mount().listings.entries(urls.normal(folder))
        return
    with os.scandir(folder) as found:
        for entry in found:
            progress.beat()
            yield entry


def list_ahead(folder: str) -> None:
    """List a prefix now, so that questions about its objects need no requests."""
    if is_url(folder) and "" in mount().listings.listing(urls.normal(folder)).folders:
        raise DataError("it has keys that begin with a slash, which cannot be read. Give a prefix.")


def pin_tree(folder: str, count: int, names: Iterable[str]) -> None:
    """Note the versions of all objects below a prefix, which are among `count` possible `names`."""
    if is_url(folder):
        mount().listings.list_tree(urls.normal(folder), count, names)


def matches(pattern: str) -> list[str]:
    """Return the paths that a glob matches, in no order. `**` is any depth."""
    if is_url(pattern):
        return mount().listings.matches(pattern)
    found = []
    for path in glob.iglob(pattern, recursive=True):
        progress.beat()
        found.append(path)
    return found


def visible_matches(pattern: str) -> list[str]:
    """Do as `matches` does, but return nothing where listing is impossible or forbidden."""
    if not can_list(pattern):
        return []
    try:
        return matches(pattern)
    except AccessError:
        return []


def touched(file: str | int) -> int:
    """Return when a local file or its status last changed, in ns. No program can set this."""
    return os.stat(file).st_ctime_ns


def entry_touched(path: str) -> int:
    """Return the same as `touched`, or when the link was made if that is later."""
    return max(touched(path), os.lstat(path).st_ctime_ns)


def fresh_stamp(path: str) -> Stamp:
    """Return a local stamp that no cache has served: NFS asks its server when a file is opened."""
    with open_unbuffered(path) as file:
        return stamp_of(file.fileno())


def folder_stamp(path: str) -> Stamp:
    """Return a stamp of a folder's identity, which files that come and go in it do not change."""
    if is_url(path):
        return Stamp(FOLDER_SIZE, 0, 0)
    return Stamp(FOLDER_SIZE, 0, stamp_of(path).inode)


def size_and_mark(file: str | int) -> tuple[int, int]:
    """Return a stamp in two numbers, for where there are millions of files."""
    progress.beat()
    if isinstance(file, str) and is_url(file):
        return whole(file).version[1:]
    stamp = stamp_of(file)
    return stamp.size, local_mark(stamp)


def _index_name(what: str, path: str, stamp: Stamp | None) -> str | None:
    found = current.get()
    if found is None or found.cache is None:
        return None
    if stamp is not None:
        return name_of(f"{what} {found.supply.fetcher.name(version_of(path, stamp))}")
    if is_url(path) or touched(path) > time.time_ns() - _SETTLED:
        return None  # a prefix has no time, and only a new listing tells what it holds
    return name_of(f"{what} {path} {stamp_of(path)} {touched(path)} {found.era}")


def kept_index(
    what: str,
    path: str,
    stamp: Stamp | None,
    make: Callable[[], T],
    codec: tuple[Callable[[T], bytes], Callable[[bytes], T]],
) -> T:
    """Return the index of a file, or of a folder if there is no `stamp`, from cache_dir or anew.

    `what` names the index and the version of its `codec`, which writes and reads it.
    """
    name = _index_name(what, path, stamp)
    if name is None:
        return make()
    cache = mount().cache
    assert cache is not None
    data = cache.load(name)
    dump, load = codec
    if data is not None:
        return load(data)
    index = make()
    cache.save(name, dump(index))
    return index


def uncached(extents: Sequence[Extent]) -> list[memoryview]:
    """Return just these bytes, asked for at once. They are not kept anywhere."""
    return mount().supply.uncached(extents)
