"""A bucket, a web folder and their proxies, within tests/cluster/cloud.

Given a world, every method is collective: all ranks arrive, rank 0 acts, and all get the result.
Writes go straight to the server, so they are not delayed, logged or faulted.
"""

import functools
import json
import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from tests.cloud import proxy
from tests.cluster import launch

S3_PROXY_PORT = 9000
HTTP_PROXY_PORT = 8000
S3_SERVER = "http://127.0.0.1:9100"


def collective(method):
    @functools.wraps(method)
    def call(self, *arguments, **options):
        if self.world is None:
            return method(self, *arguments, **options)
        self.world.barrier()
        result = None if self.world.rank else method(self, *arguments, **options)
        return self.world.broadcast(result)

    return call


class Request(NamedTuple):
    method: str
    path: str  # as it was sent: "/bucket/key", percent-encoded
    query: str
    range: str | None  # "bytes=0-99"
    status: int | None  # None until it is answered
    bytes: int  # of the response's body, so far
    fault: int | str | None
    time: float  # of its arrival, by time.monotonic


class Server:
    """A fresh place on a server, at `url`, and the proxy before that server."""

    port: int
    url: str

    def __init__(self, world=None):
        if not launch.in_cloud():
            raise RuntimeError("The servers are only to be used within tests/cluster/cloud.")
        self.world = world
        self.name = self._create()
        self.reset()

    def _control(self, name, **arguments):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("POST", proxy.CONTROL + name, json.dumps(arguments))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    @collective
    def latency(self, seconds):
        """Delay every request from now on."""
        self._control("latency", seconds=seconds)

    @collective
    def inject(self, fault, times=1, *, match="", method=None, after=0, seconds=None):
        """Give `fault` to the next `times` requests that match, or to all if that is None.

        `match` is searched for in "path?query", and the first `after` matches are spared. A stall
        lasts for `seconds`, or until `reset`. Of several rules, the first that applies is used.
        """
        if fault not in proxy.FAULTS:
            raise ValueError(f"fault must be one of {proxy.FAULTS}, not {fault!r}")
        match = f"(?=/{self.name}).*(?:{match})"  # an earlier test's store may still be asking
        rule = {"match": match, "method": method, "after": after, "seconds": seconds}
        self._control("inject", fault=fault, times=times, **rule)

    @collective
    def requests(self, clear=False):
        """Return the requests so far, in order of arrival."""
        found = [Request(**entry) for entry in self._control("requests", clear=clear)]
        return [each for each in found if each.path.startswith(f"/{self.name}")]

    @collective
    def reset(self):
        """End the latency, the faults and the stalls, and clear the log."""
        self._control("reset")

    @collective
    def upload(self, path, key=None):
        """Copy a file or a folder to `key`, by default its name. A folder's URL ends in "/"."""
        path = Path(path)
        key = key or path.name
        if path.is_file():
            self._copy(path, key)
            return self.url + key
        files = [each for each in path.rglob("*") if each.is_file()]
        keys = [f"{key}/{each.relative_to(path)}" for each in files]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._copy, files, keys))
        return f"{self.url}{key}/"

    @collective
    def put(self, key, data):
        """Write or replace an object, named by its key or its URL. Return the URL."""
        key = key.removeprefix(self.url)
        self._put(key, data)
        return self.url + key

    @collective
    def delete(self, key):
        """Remove an object, named by its key or its URL."""
        self._delete(key.removeprefix(self.url))

    @collective
    def close(self):
        self._control("reset")
        self._remove()


@functools.cache
def s3_client():
    """Return boto3's client of the server itself, with the keys that the process began with."""
    import boto3

    return boto3.client("s3", endpoint_url=S3_SERVER)


class Bucket(Server):
    """A private bucket on MinIO."""

    port = S3_PROXY_PORT

    @property
    def url(self):
        return f"s3://{self.name}/"

    @collective
    def _create(self):
        from obstore.store import S3Store

        name = f"bucket-{uuid.uuid4().hex[:12]}"
        s3_client().create_bucket(Bucket=name)
        self._store = S3Store(name, endpoint=S3_SERVER, client_options={"allow_http": True})
        return name

    def _copy(self, path, key):
        self._store.put(key, path)  # several times as fast as boto3 on small files

    def _put(self, key, data):
        s3_client().put_object(Bucket=self.name, Key=key, Body=data)

    def _delete(self, key):
        s3_client().delete_object(Bucket=self.name, Key=key)

    def _remove(self):
        def force(request, **_):
            request.headers["x-minio-force-delete"] = "true"

        events = s3_client().meta.events
        events.register("before-sign.s3.DeleteBucket", force, unique_id="force")
        s3_client().delete_bucket(Bucket=self.name)


class Site(Server):
    """A folder that nginx serves, with ranges and ETags but no listings."""

    port = HTTP_PROXY_PORT

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/{self.name}/"

    def _path(self, key=""):
        return Path(os.environ[launch.CLOUD], "http", self.name, key)

    @collective
    def _create(self):
        return f"site-{uuid.uuid4().hex[:12]}"

    def _copy(self, path, key):
        self._put(key, path.read_bytes())

    def _put(self, key, data):
        path = self._path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        new = path.with_name(f".{path.name}.new")
        new.write_bytes(data)
        if path.exists():
            # nginx makes the ETag of the size and the time in whole seconds.
            later = path.stat().st_mtime + 1
            os.utime(new, (later, later))
        new.replace(path)

    def _delete(self, key):
        self._path(key).unlink()

    def _remove(self):
        shutil.rmtree(self._path(), ignore_errors=True)
