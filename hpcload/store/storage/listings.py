"""Listings and metadata of buckets and web servers. Each answer is cached for a store's life.

Each `Mount` has one `Listings`. The package's functions, such as `exists`, `entries` and `matches`,
ask it about URLs where they would ask `os` about a local path.
"""

import fnmatch
import glob
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.errors import DataError
from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.storage import urls
from hpcload.store.storage.requests import AccessError, Head, Requests, stamp_of
from hpcload.store.storage.threads import Threads
from hpcload.store.storage.versions import Stamp

MOST_PROBED = 100_000  # objects of a folder on a web server, each of which costs a request
NO_LISTING = "a web server does not list its folders. Give each address, in Field([...])."
# Files by which a folder on a web server is known: of Zarr, map, and Hugging Face's save_to_disk.
_MARKS = ("zarr.json", ".zgroup", ".zarray", "hpcload-map.json", "state.json")
_AT_ONCE = 64


def _hash(name: bytes) -> int:
    return xxhash.xxh3_64_intdigest(name) >> 1


class Listing(NamedTuple):
    """The objects of a folder, in arrays since there may be millions. If `deep`, all below it."""

    names: Ragged
    hashes: Any  # of the names, rising
    stamps: Any
    folders: frozenset[str]
    deep: bool

    @classmethod
    def of(cls, found: Mapping[str, Stamp], folders: Iterable[str], deep: bool) -> "Listing":
        """Pack objects by their names. Those that only stand for a folder are left out."""
        folders = frozenset(folders)
        names = [
            name.encode()
            for name, stamp in found.items()
            if name and (stamp.size or not (name in folders or name.endswith("_$folder$")))
        ]
        names.sort(key=_hash)
        hashes = np.array([_hash(name) for name in names], np.int64)
        stamps = np.array([found[name.decode()] for name in names], np.int64)
        return cls(join_bytes(names), hashes, stamps, folders, deep)

    def stamp(self, name: str) -> Stamp | None:
        """Return an object's stamp, if it is there."""
        wanted = os.fsencode(name)
        digest = _hash(wanted)
        k = int(self.hashes.searchsorted(digest))
        while k < len(self.hashes) and self.hashes[k] == digest:
            if self.names[k].tobytes() == wanted:
                return Stamp(*self.stamps[k].tolist())
            k += 1
        return None

    def files(self) -> Iterator[str]:
        """Yield the names of the objects that lie directly in the folder."""
        data = self.names.values.tobytes()
        for start, stop in itertools.pairwise(self.names.offsets.tolist()):
            if b"/" not in data[start:stop]:
                yield data[start:stop].decode()


class Entry(NamedTuple):
    """An object or a prefix, as `os.scandir` would give it."""

    path: str
    name: str
    is_folder: bool

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        """Tell whether it is a prefix."""
        return self.is_folder

    def is_file(self) -> bool:
        """Tell whether it is an object."""
        return not self.is_folder

    def is_symlink(self) -> bool:
        """Buckets have no links."""
        return False


class _Refusal(NamedTuple):
    text: str


Answer = Listing | Head | _Refusal | None
Question = tuple[str, str]  # "head" or "list", and the URL


class Listings:
    """The cached answers of a store's servers. URLs must be `normal`.

    Any thread may ask. `news` and `learn` are called on the main thread, after a `Spread`'s tasks.
    """

    def __init__(self, requests: Requests) -> None:
        self._answers: dict[Question, Answer] = {}
        self._news: dict[Question, Answer] = {}
        self._requests = requests
        self._threads = Threads("hpcload-list", _AT_ONCE)
        self._asking: dict[Question, threading.Lock] = {}

    def news(self) -> dict[Question, Answer]:
        """Return what has been asked since the last call, for the other ranks to `learn`."""
        news = self._news
        self._news = {}
        return news

    def learn(self, news: Mapping[Question, Answer]) -> None:
        """Add a rank's answers. All ranks do so in one order, and so agree."""
        for question, answer in news.items():
            known = self._answers.get(question)
            if isinstance(known, Listing) and isinstance(answer, Listing):
                is_shallower = known.deep and not answer.deep
                if is_shallower:
                    continue
            self._answers[question] = answer

    def _ask(self, question: Question, ask: Callable[[str], Answer]) -> Any:
        if question not in self._answers:
            with self._asking.setdefault(question, threading.Lock()):
                if question not in self._answers:
                    try:
                        answer = ask(question[1])
                    except AccessError as error:
                        answer = _Refusal(str(error))
                    self._news[question] = answer
                    self._answers[question] = answer
            self._asking.pop(question, None)
        answer = self._answers[question]
        if isinstance(answer, _Refusal):
            raise AccessError(answer.text)
        return answer

    def _known(self, folder: str | None) -> Listing | None:
        answer = self._answers.get(("list", folder or ""))
        if isinstance(answer, Listing):
            return answer
        return None

    def _list(self, url: str) -> Listing:
        objects, prefixes = self._requests.list_folder(url)
        skipped = len(os.path.join(urls.split(url)[1], ""))
        found = {each["path"][skipped:]: stamp_of(each) for each in objects}
        return Listing.of(found, (prefix[skipped:] for prefix in prefixes), deep=False)

    def listing(self, url: str) -> Listing:
        """Return what lies in a folder."""
        if urls.is_web(url) and self._known(url) is None:
            raise DataError(f"{url}: {NO_LISTING}")
        listing: Listing = self._ask(("list", url), self._list)
        return listing

    def list_tree(self, url: str, count: int, names: Iterable[str]) -> None:
        """Pin all objects below a folder. A web server is asked for each of `count` `names`."""
        known = self._known(url)
        if known is not None and (known.deep or not known.folders):
            return
        if urls.is_web(url):
            found = self._probe(url, count, names)
        else:
            skipped = len(os.path.join(urls.split(url)[1], ""))
            objects = itertools.chain.from_iterable(self._requests.list_tree(url))
            found = {each["path"][skipped:]: stamp_of(each) for each in objects}
        folders = {name.partition("/")[0] for name in found if "/" in name}
        listing = Listing.of(found, folders, deep=True)
        self._answers["list", url] = listing
        self._news["list", url] = listing

    def _probe(self, url: str, count: int, names: Iterable[str]) -> dict[str, Stamp]:
        if count > MOST_PROBED:
            raise DataError(
                f"{url} has {count:,} chunks. A web server must be asked about each, so the limit "
                f"is {MOST_PROBED:,}. Give its bucket's s3://, gs:// or az:// address, or copy it."
            )
        names = list(names)
        heads = self._threads.map(lambda name: self._requests.head(f"{url}/{name}"), names)
        return {name: head.stamp for name, head in zip(names, heads, strict=True) if head}

    def stamp(self, url: str) -> Stamp | None:
        """Return an object's stamp, or None if there is none. Raises if access is refused."""
        nearest = urls.parent(url)
        if nearest is None:
            return None
        folder: str | None = nearest
        is_asked = ("head", url) in self._answers
        if urls.is_web(url) and "*" in url:  # a glob
            return None
        while folder is not None and not is_asked:
            known = self._known(folder)
            if known is not None and (known.deep or folder == nearest):
                return known.stamp(url[len(folder) + 1 :])
            folder = urls.parent(folder)
        try:
            head: Head | None = self._ask(("head", url), self._requests.head)
        except AccessError:
            # A refusal may hide an absence, and only a listing tells which it is.
            listing = self._allowed_listing(nearest)
            if listing is None:
                raise
            return listing.stamp(os.path.basename(url))
        if head is None or self._stands_for_folder(url, head):
            return None
        return head.stamp

    def _allowed_listing(self, url: str) -> Listing | None:
        if urls.is_web(url):
            return None
        try:
            return self.listing(url)
        except AccessError:
            return None

    def _holds_any(self, url: str) -> bool:
        listing = self._allowed_listing(url)
        return listing is not None and bool(len(listing.hashes) or listing.folders)

    def _stands_for_folder(self, url: str, head: Head) -> bool:
        """Tell whether an object is a folder's index page, or its empty marker as on Azure."""
        if urls.is_web(url):
            return head.is_page and self._is_marked(url)
        return head.stamp.size == 0 and self._holds_any(url)

    def is_file(self, url: str) -> bool:
        """Tell whether there is an object. Servers hide the absence of one by refusing access."""
        try:
            return self.stamp(url) is not None
        except AccessError:
            return False

    def _is_marked(self, url: str) -> bool:
        if os.path.basename(url) in _MARKS:
            return False
        return any(self.is_file(f"{url}/{name}") for name in _MARKS)

    def is_folder(self, url: str) -> bool:
        """Tell whether there is a folder that may be read."""
        if not urls.is_url(url) or url.endswith("/"):  # above a bucket
            return False
        if urls.is_web(url):
            return not self.is_file(url) and self._is_marked(url)
        above = self._known(urls.parent(url))
        if above is not None:
            return os.path.basename(url) in above.folders
        if self._known(url) is None and self.is_file(url):
            return False
        if urls.parent(url) is None:
            return self._allowed_listing(url) is not None
        return self._holds_any(url)

    def entries(self, url: str) -> Iterator[Entry]:
        """Yield what lies directly in a folder."""
        listing = self.listing(url)
        for name in listing.folders - {""}:  # that of keys which begin with a slash
            yield Entry(f"{url}/{name}", name, True)
        for name in listing.files():
            yield Entry(f"{url}/{name}", name, False)

    def matches(self, pattern: str) -> list[str]:
        """Return what a glob matches, by the rules of Python's `glob`."""
        root, key = urls.split(pattern)
        steps = [step for step in key.split("/") if step]
        found = [root]
        for number, step in enumerate(steps):
            is_last = number == len(steps) - 1
            if step == "**":
                found = self._below(found, with_files=is_last)
            elif glob.has_magic(step):
                entries = self._entries_of(found, hidden=step.startswith("."))
                wanted = (each for each in entries if is_last or each.is_folder)
                found = [each.path for each in wanted if fnmatch.fnmatchcase(each.name, step)]
            else:
                found = [f"{folder}/{step}" for folder in found]
                if is_last:
                    found = list(itertools.compress(found, self._threads.map(self._exists, found)))
        if key.endswith("/"):
            return list(filter(self.is_folder, found))
        return found

    def _exists(self, url: str) -> bool:
        return self.stamp(url) is not None or self.is_folder(url)

    def _entries_of(self, folders: list[str], hidden: bool = False) -> list[Entry]:
        found = self._threads.map(lambda folder: list(self.entries(folder)), folders)
        entries = itertools.chain.from_iterable(found)
        return [each for each in entries if hidden or not each.name.startswith(".")]

    def _below(self, folders: list[str], with_files: bool) -> list[str]:
        found = list(filter(self.is_folder, folders))
        while folders:
            entries = self._entries_of(folders)
            found += [each.path for each in entries if with_files or each.is_folder]
            folders = [each.path for each in entries if each.is_folder]
        return found
