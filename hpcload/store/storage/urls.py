"""URLs in place of paths. What could be a credential is taken out before one is used as a name.

A user's path goes through `parse` first, and most other functions expect what it returns. None
makes a request.
"""

import os
import re
from typing import NamedTuple

from hpcload.errors import ArgumentError

BUCKETS = ("s3://", "gs://", "az://")
WEB = ("http://", "https://")
_SCHEMES = BUCKETS + WEB
# Path drops the second slash, and a list that was split at commas leaves a space.
_ANY = re.compile(r"\s*(?:([A-Za-z][\w+.:-]*)://|(s3|gs|az|https?):/)")
_WAYS_ROUND = {
    "s3a s3n r2": "Write s3://, and give the server in AWS_ENDPOINT_URL if it is not Amazon's",
    "gcs": "Write gs://",
    "abfs abfss adl azure wasb wasbs": "Write az://container, and set AZURE_STORAGE_ACCOUNT_NAME",
    "file": "Give the path alone",
    "hf": "Give the files' https:// addresses, or download them with `hf download`",
}
_OTHERWISE = "Mount it, as `rclone mount` does, and give cache_dir=; or copy the files"
_USER = re.compile(r"(?<=://)[^\s'\"]*@|(?<=:/)[^/\s'\"]*@")
_QUERY = re.compile(r"(https?:/[^\s'\"?]*)\?[^\s'\"]*", re.I)


class Secret(NamedTuple):
    """The parts of a web address that are sent to its server, and never shown."""

    user: str  # such as "name:password@"
    query: str  # such as "?signature=..."

    def __repr__(self) -> str:
        return "Secret()"


def is_url(path: str) -> bool:
    """Tell whether a path that has passed `parse` is a URL."""
    return path.startswith(_SCHEMES)


def is_web(path: str) -> bool:
    """Tell whether it lies on a web server, which lists no folders."""
    return path.startswith(WEB)


def looks_like_url(path: str) -> bool:
    """Tell whether a user's path is meant as a URL, of any scheme."""
    return _ANY.match(path) is not None


def without_secrets(text: str) -> str:
    """Return a text whose URLs have no user, password or query."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _refuse_scheme(scheme: str) -> ArgumentError:
    ways = [way for names, way in _WAYS_ROUND.items() if scheme in names.split()]
    return ArgumentError(
        f"{scheme}:// cannot be read; only {', '.join(_SCHEMES)} and paths can. "
        f"{ways[0] if ways else _OTHERWISE}."
    )


def parse(path: str) -> tuple[str, Secret | None]:
    """Return the name by which a user's path or URL goes, and what must be kept out of that."""
    found = _ANY.match(path)
    if found is None:
        return os.path.expanduser(path), None
    scheme = (found[1] or found[2]).lower()
    prefix = f"{scheme}://"
    if prefix not in _SCHEMES:
        raise _refuse_scheme(scheme)
    rest = path[found.end() :].rstrip("\r\n")
    if prefix in BUCKETS:
        return prefix + _checked_bucket(prefix, rest), None
    rest, mark, query = rest.partition("#")[0].partition("?")
    authority, slash, key = rest.partition("/")
    user, at, host = authority.rpartition("@")
    if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?", host):
        raise ArgumentError(
            f"An {prefix} address has no valid host. In a password, write / ? and # as %2F, %3F "
            "and %23."
        )
    name = prefix + host + slash + key
    secret = Secret(user + at, mark + query)
    if not any(secret):
        return name, None
    return name, secret


def _checked_bucket(prefix: str, rest: str) -> str:
    bucket = rest.partition("/")[0]
    is_signed = re.search(r"\?(.*&)?(sig|signature|x-\w+-\w+|token)=", rest, re.I)
    if is_signed or not re.fullmatch(r"[\w$.-]+", bucket):
        raise ArgumentError(
            f"{prefix} must be followed by a bucket's plain name and a path. Give credentials in "
            "the usual variables or a profile, or a signed address as https://."
        )
    return rest


def split(url: str) -> tuple[str, str]:
    """Return the bucket or the server, with its scheme, and the key."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", key


def normal(url: str) -> str:
    """Return a URL with no empty steps, dots or final slash."""
    root, key = split(url)
    return root + os.path.normpath(f"/{key.lstrip('/')}").rstrip("/")


def parent(url: str) -> str | None:
    """Return the folder above, or None for a bucket or a server."""
    if split(url)[1]:
        return url.rpartition("/")[0]
    return None
