"""Requests to buckets and web servers, with retries. Their errors hold no secret.

Each `Mount` has one `Requests`. `Listings` asks it for metadata, and `Fetcher` for bytes. A
*passing* fault is a transient one, which is retried.
"""

import contextlib
import functools
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import cachetools
import xxhash

from hpcload.errors import DataError, HpcloadError, size_text
from hpcload.store import progress
from hpcload.store.storage import clients, urls
from hpcload.store.storage.versions import Extent, Stamp, changed

T = TypeVar("T")

PATIENCE_SECONDS = 120.0  # for which a request is retried
_FIRST_ATTEMPTS = 5  # to reach a server that has never answered, whose name may be misspelt
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
MOST_WITHOUT_RANGES = 64 << 20  # bytes of an object that a server can only send whole
_CLIENTS = 256  # each signed address needs its own
_PAGE = 1000  # objects
_STATUS = re.compile(r"status code: (\d{3})( [A-Za-z ]+)?")
_ADDRESS = re.compile(r"https?://\S+")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_PASSING_CODES = ("RequestTimeout", "SlowDown", "InternalError")
# Permanent faults, by words of obstore's message. The message itself may quote credentials.
_LASTING = {
    "without LOCATION": "the bucket lies in another region. Set AWS_REGION to that",
    "Account must be specified": "no account is given. Set AZURE_STORAGE_ACCOUNT_NAME",
    "certificate": "the server's certificate is not trusted. Name its authority in SSL_CERT_FILE",
    "Content-Length Header missing": "the server does not tell its size. Download it",
    "empty path segment": "a name there has an empty step, as in a//b. Give a narrower path",
    "illegal character": "a name there has a control character. Give a narrower path",
    "ProfileNotFound": "the profile that AWS_PROFILE names does not exist",
    "TooManyRedirects": "it redirects without end",
    "Invalid last modified": "the server gives a Last-Modified that is no date. Download it",
    "PanicException": "the endpoint or a credential is malformed. Look for a missing http://, "
    "a space or a line break",
    "token request": "no credentials were found. Set them, or SKIP_SIGNATURE for public data",
}
_UNREACHED = ("ConnectError", "dns error")
_UNVERSIONED = 0  # the mark of an object that has neither an ETag nor a time
_pauses = random.Random()  # not the program's own generator, which a checkpoint saves


class AccessError(DataError):
    """The server refuses access."""


class _AbsentError(DataError):
    """There is no such object."""


class _PastEndError(_AbsentError):
    """The range lies past the end of the object."""


class _MethodError(DataError):
    """The server does not take this kind of request."""


class _NoRangesError(DataError):
    """The server has answered a request for a range with the whole object."""


class _Fault(NamedTuple):
    cause: str
    kind: type[DataError] = DataError
    is_passing: bool = False
    has_reached: bool = True


class Head(NamedTuple):
    """What a server says of one object."""

    stamp: Stamp
    is_page: bool  # of HTML, as a web server gives for a folder


def _fault_of_status(status: int, text: str) -> _Fault:
    code = _CODE.search(text)
    answer = f"{status} {code[1]}" if code else str(status)
    if status in (401, 403) or (code and "Token" in code[1]):
        cause = f"access is refused ({answer}). Check the credentials, and what they may read"
        return _Fault(cause, AccessError)
    if code and code[1] in ("NoSuchBucket", "ContainerNotFound"):
        return _Fault("there is no such bucket")
    if status in (404, 410):
        return _Fault("there is no such object", _AbsentError)
    if status == 416:
        return _Fault("the object is too short", _PastEndError)
    if status in (405, 501):
        return _Fault(f"the server answers {answer}", _MethodError)
    is_passing = status in _PASSING_STATUSES or bool(code and code[1] in _PASSING_CODES)
    return _Fault(f"the server answers {answer}", is_passing=is_passing)


def _fault_of(error: BaseException) -> _Fault:
    name = type(error).__name__
    text = _ADDRESS.sub("", f"{name} {error}")  # a key may hold any of the words below
    if name == "NotSupportedError" or "non-partial response" in text:
        return _Fault("the server ignores ranges", _NoRangesError)
    status = _STATUS.search(text)
    if status is not None:
        return _fault_of_status(int(status[1]), text)
    for words, cause in _LASTING.items():
        if words in text:
            return _Fault(cause)
    if any(words in text for words in _UNREACHED):
        return _Fault("its server cannot be reached", is_passing=True, has_reached=False)
    if "botocore" in type(error).__module__ or "External(" in text:
        return _Fault(f"the credentials cannot be had ({name}). Check the profile", AccessError)
    if re.search(r"\btimed? ?out", text, re.I):
        return _Fault("the server is silent", is_passing=True)
    return _Fault("the answer breaks off or is not valid", is_passing=True)


def stamp_of(meta: Mapping[str, Any]) -> Stamp:
    """Return the stamp of an object. A listing and a response give the same."""
    seconds = int(meta["last_modified"].timestamp())
    if not meta["e_tag"] and not seconds:
        return Stamp(meta["size"], 0, _UNVERSIONED)
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"') or f"time {seconds}"
    return Stamp(meta["size"], seconds * 10**9, xxhash.xxh3_64_intdigest(tag.encode()) >> 1)


class Requests:
    """One process's requests to the servers of a store. Thread-safe, and each call blocks."""

    def __init__(self, secrets: Mapping[str, urls.Secret]) -> None:
        self._secrets = {urls.normal(url): secret for url, secret in secrets.items()}
        self._users = {urls.split(url)[0]: each.user for url, each in secrets.items() if each.user}
        self._clients = cachetools.LRUCache[tuple[str, urls.Secret | None], Any](_CLIENTS)
        self._lock = threading.Lock()
        self._answering = set[str]()
        self._without_ranges = set[str]()

    def _secret(self, url: str) -> urls.Secret | None:
        """A query is for its own address and those below it, and a user for the whole server."""
        above: str | None = url
        while above is not None:
            if above in self._secrets:
                return self._secrets[above]
            above = urls.parent(above)
        user = self._users.get(urls.split(url)[0])
        if user is None:
            return None
        return urls.Secret(user, "")

    def _client(self, url: str) -> tuple[Any, str]:
        """Return a client, and the key to ask it for."""
        root, key = urls.split(url)
        secret = None
        if urls.is_web(url):
            secret = self._secret(url)
            kept = re.match(r".*%2[Ff][^/]*", key)  # such a step cannot be given as a key
            if kept:
                root = f"{root}/{kept[0]}"
                key = key[kept.end() + 1 :]
            key = unquote(key)
        with self._lock:
            if (root, secret) not in self._clients:
                self._clients[root, secret] = clients.connect(root, secret)
            return self._clients[root, secret], key

    def identity(self, url: str) -> str:
        """Return a key that tells an object from others of its name. It may hold secrets."""
        if urls.is_web(url):
            return url + "".join(self._secret(url) or ())
        config = self._request(url, lambda client, _: client.config)
        return f"{url} {config.get('endpoint')} {config.get('account_name')}"

    def _request(self, url: str, call: Callable[[Any, str], T]) -> T:
        """Return `call(client, key)`, and retry transient faults with exponential backoff."""
        root = urls.split(url)[0]
        deadline = time.monotonic() + PATIENCE_SECONDS
        attempts = 0
        while True:
            try:
                result = call(*self._client(url))
            except HpcloadError:
                raise
            except BaseException as error:
                # A panic of Rust's is no Exception, and would end this rank alone.
                if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                    raise
                fault = _fault_of(error)  # not chained, since `error` may quote credentials
            else:
                progress.beat()
                return result
            attempts += 1
            if not fault.is_passing:
                raise fault.kind(f"{url}: {fault.cause}.")
            is_unknown = not fault.has_reached and root not in self._answering
            if time.monotonic() > deadline or (is_unknown and attempts == _FIRST_ATTEMPTS):
                raise DataError(f"{url}: {fault.cause}, after {attempts} attempts.")
            pause = min(_FIRST_PAUSE * 2 ** (attempts - 1), _LONGEST_PAUSE)
            time.sleep(pause * _pauses.uniform(0.5, 1))

    def head(self, url: str) -> Head | None:
        """Describe an object, or return None if there is none."""

        def ask(options: dict[str, Any]) -> Head:
            found = self._request(url, lambda client, key: client.get(key, options=options))
            self._answering.add(urls.split(url)[0])
            is_page = found.attributes.get("Content-Type", "").startswith("text/html")
            return Head(stamp_of(found.meta), is_page)

        try:
            if not urls.is_web(url):
                return ask({"head": True})
            # A signature is often good for GET alone, also one that a redirect leads to.
            secret = self._secret(url)
            if secret is None or not secret.query:
                with contextlib.suppress(AccessError, _MethodError):
                    return ask({"head": True})
            try:
                return ask({"range": (0, 1)})
            except (_NoRangesError, _PastEndError):
                return ask({})
        except _AbsentError:
            return None

    def list_folder(self, url: str) -> tuple[list[Mapping[str, Any]], list[str]]:
        """Return the objects directly below a prefix, and the keys of the prefixes there."""
        found = self._request(url, lambda client, key: client.list_with_delimiter(key or None))
        self._answering.add(urls.split(url)[0])
        return found["objects"], found["common_prefixes"]

    def list_tree(self, url: str) -> Iterator[list[Mapping[str, Any]]]:
        """Yield all objects below a prefix, in pages. After a fault it goes on from the last."""
        stream: Any = None
        last = None

        def page(client: Any, key: str) -> list[Mapping[str, Any]]:
            nonlocal stream
            pages = stream or client.list(key or None, offset=last, chunk_size=_PAGE)
            stream = None
            found: list[Mapping[str, Any]] = next(pages, [])
            stream = pages
            return found

        while True:
            found = self._request(url, page)
            if not found:
                return
            last = found[-1]["path"]
            yield found

    def needs_whole(self, url: str) -> bool:
        """Tell whether a server is known to ignore ranges."""
        return bool(self._without_ranges) and urls.split(url)[0] in self._without_ranges

    def read(self, extent: Extent) -> tuple[int, memoryview]:
        """Return the place of some bytes that include the extent, and those bytes."""
        path, size, mark = extent.version
        if mark == _UNVERSIONED:
            raise DataError(
                f"{path}: its server gives neither an ETag nor a Last-Modified, so one version "
                "cannot be told from another. Download it."
            )
        self._answering.add(urls.split(path)[0])  # it has answered, if only to another rank

        def get(start: int, stop: int, client: Any, key: str) -> tuple[int, memoryview]:
            options = {} if stop - start == size else {"range": (start, stop)}
            found = client.get(key, options=options)
            stamp = stamp_of(found.meta)
            if (stamp.size, stamp.inode) != (size, mark):
                raise changed(path, "has been replaced")
            data = memoryview(found.bytes())
            if len(data) != stop - start:
                raise EOFError
            return start, data

        try:
            if not self.needs_whole(path):
                try:
                    return self._request(path, functools.partial(get, extent.start, extent.stop))
                except _NoRangesError:
                    self._without_ranges.add(urls.split(path)[0])
            if size > MOST_WITHOUT_RANGES:
                raise DataError(
                    f"{path}: its server ignores requests for ranges, and such an object may have "
                    f"at most {size_text(MOST_WITHOUT_RANGES)}. Download it, or serve it with "
                    "nginx or the like."
                )
            return self._request(path, functools.partial(get, 0, size))
        except _AbsentError:
            raise changed(path, "has been removed or replaced") from None
