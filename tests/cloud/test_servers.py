"""The servers and their proxies do what the other tests rely on."""

from datetime import timedelta

import obstore.store
import pytest
from obstore.exceptions import BaseError, PreconditionError

DATA = bytes(range(256)) * 1000


def client(server, seconds=30):
    options = {"allow_http": True, "timeout": timedelta(seconds=seconds)}
    return obstore.store.from_url(
        server.url.rstrip("/"), client_options=options, retry_config={"max_retries": 0}
    )


def test_ranges_and_versions(server, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    assert server.upload(tmp_path, "parts") == f"{server.url}parts/"
    store = client(server)
    assert store.get_range("parts/a", start=5, end=50) == DATA[5:50]
    [request] = server.requests(clear=True)
    assert request[:6] == ("GET", f"/{server.name}/parts/a", "", "bytes=5-49", 206, 45)

    pinned = {"if_match": store.head("parts/a")["e_tag"]}
    url = server.put("parts/a", DATA[::-1])
    with pytest.raises(PreconditionError):
        store.get("parts/a", options=pinned)
    server.inject("ignore_if_match")
    assert store.get("parts/a", options=pinned).bytes() == DATA[::-1]
    server.inject("strip_etag")
    assert store.head("parts/a")["e_tag"] is None
    server.delete(url)
    with pytest.raises(FileNotFoundError):
        store.head("parts/a")


def test_faults(server):
    server.put("a", DATA)
    store = client(server, seconds=0.3)
    faults = [403, 429, 503, "reset", "short_body", "stall", "stall_body", "ignore_range"]
    for fault in faults:
        server.inject(fault)
        with pytest.raises(BaseError):
            store.get_range("a", start=0, end=100)
    log = server.requests()
    assert [each.fault for each in log] == faults
    assert [each.status for each in log[:4]] == [403, 429, 503, None]
    assert log[-1].status == 200
    assert client(server).get("a").bytes() == DATA


def test_rules_count_the_requests_that_match(s3):
    s3.put("a", DATA)
    s3.put("b", DATA)
    s3.inject("strip_etag", 2, match="/a$", method="HEAD", after=1)
    s3.latency(0.01)
    store = client(s3)
    stripped = [store.head(key)["e_tag"] is None for key in "abaaa"]
    assert stripped == [False, False, True, True, False]
    assert [each["path"] for each in store.list().collect()] == ["a", "b"]


@pytest.mark.mpi
def test_all_ranks_share_a_server(world, layout, server):
    assert world.num_nodes == len(layout.split("+"))
    server.put("a", DATA)
    assert client(server).get("a").bytes() == DATA
    assert [each.bytes for each in server.requests()] == [len(DATA)] * world.size


def test_a_job_of_three_nodes_reaches_the_server(http, start):
    source = """
        from urllib.request import urlopen
        with hpcload.init() as world:
            assert world.num_nodes == 3
            assert urlopen(sys.argv[1]).read() == b"text"
    """
    start(source, "1+1+1", arguments=[http.put("a", b"text")]).wait(60).ok()
    assert len(http.requests()) == 3
