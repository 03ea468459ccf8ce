"""Tests against MinIO and nginx. They run by `make test-cloud`, and are skipped anywhere else.

    tests/cluster/cloud python -m pytest tests/cloud --layout mpich-2

The fixtures `s3` and `http` are a fresh bucket and a fresh web folder, and `server` is each in
turn. In a test marked `mpi` their methods are collective. servers.py has the details.

    url = s3.upload(folder / "parts")       # "s3://bucket-…/parts/", or a file's URL
    url = s3.put("parts/0.npy", data)       # writes or replaces; takes a key or a URL
    s3.delete(url)
    s3.latency(0.05)
    s3.inject(503, times=2, match=r"0\\.npy", method="GET", after=1)    # times=None: always
    s3.requests(clear=True)                 # each has method, path, query, range, status, bytes
    s3.reset()                              # no latency, faults, stalls or log

The faults are 403, 429, 500, 503, "reset", "short_body", "stall", "stall_body", "ignore_range",
"ignore_if_match" and "strip_etag". The keys, the region and AWS_ENDPOINT_URL, which is the proxy's,
are in the environment. The layouts "2+1" and "1+1+1" are MPICH's cliques: nodes to MPI, with one
host name and one file system.
"""

import contextlib

import pytest

from tests.cloud import servers
from tests.cluster import launch


@pytest.fixture(scope="module", autouse=True)
def _only_in_cloud():
    if not launch.in_cloud():
        pytest.skip("use `make test-cloud`")


def _opened(kind, request):
    on_ranks = request.node.get_closest_marker("mpi")
    return contextlib.closing(kind(request.getfixturevalue("world") if on_ranks else None))


@pytest.fixture
def s3(request):
    with _opened(servers.Bucket, request) as bucket:
        yield bucket


@pytest.fixture
def http(request):
    with _opened(servers.Site, request) as site:
        yield site


@pytest.fixture(params=["s3", "http"])
def server(request):
    return request.getfixturevalue(request.param)
