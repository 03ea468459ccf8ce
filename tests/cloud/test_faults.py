"""A server's faults are outlasted or named, and never give other bytes or show a secret."""

import datetime
import io
import os
import traceback
from pathlib import Path

import numpy as np
import pytest
import zarr

from hpcload import ArgumentError, DataError, Field, Loader, Run, Store
from hpcload.store.storage import clients, requests
from tests.cloud import data

pytestmark = pytest.mark.mpi


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def told(error):
    """Return all that could be printed of an error, suppressed contexts too."""
    text = "".join(traceback.format_exception(error))
    while error := error.__context__:
        text += repr(error)
    return text


def test_passing_faults_are_outlasted(world, server, monkeypatch):
    monkeypatch.setattr(clients, "SILENCE_SECONDS", 0.5)
    url = server.put("x.npy", npy(data.X))
    for fault in 429, 503, "reset", "short_body", "stall", "stall_body", "ignore_range":
        server.inject(fault, times=None if fault == "ignore_range" else 2, method="GET")
        np.testing.assert_array_equal(Store.open(world, url).column("x"), data.X)
        server.reset()


def test_a_listing_outlasts_faults(world, s3):
    s3.put("parts/x-0.npy", npy(data.X))
    s3.inject(503, times=2, match="list-type")
    assert len(Store.open(world, s3.url + "parts/")) == data.N


def test_a_lasting_fault_is_an_error(world, server, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE_SECONDS", 0.2)
    url = server.put("x.npy", npy(data.X))
    server.inject(503, times=None)
    with pytest.raises(DataError, match=r"x\.npy.* answers 503"):
        Store.open(world, url)


def test_a_large_object_needs_ranges(world, http, monkeypatch):
    monkeypatch.setattr(requests, "MOST_WITHOUT_RANGES", 10_000)
    url = http.put("x.npy", npy(data.X))
    http.inject("ignore_range", times=None)
    with pytest.raises(DataError, match="ignores requests for ranges"):
        Store.open(world, url)


@pytest.mark.parametrize("change", ["replaced", "removed"])
def test_a_changed_object_is_an_error(world, folder, server, change):
    if world.rank == 0:
        zarr.create_array(folder / "a.zarr", data=data.X, chunks=(8, 6, 50))
    chunk = server.upload(folder / "a.zarr") + "c/14/0/0"
    url = server.put("x.npy", npy(data.X))
    stores = {chunk: server.url + "a.zarr", url: url}
    for name, opened in stores.items():
        store = Store.open(world, opened, placement="mapped")
        if change == "replaced":
            server.put(name, npy(data.X[1:]))
        else:
            server.delete(name)
        with pytest.raises(DataError, match=f"{name} has been .*{change}"):
            store[data.N - 1]


def test_each_store_keeps_its_own_version(world, folder, s3):
    url = s3.put("x.npy", npy(data.X))
    np.testing.assert_array_equal(Store.open(world, url, cache_dir=folder).column("x"), data.X)
    s3.put(url, npy(-data.X))
    np.testing.assert_array_equal(Store.open(world, url, cache_dir=folder).column("x"), -data.X)


def test_a_refusal_is_an_error_at_once(world, s3, monkeypatch):
    s3.put("parts/x.npy", npy(data.X))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-" + "secret")
    for key in "parts/x.npy", "parts/", "parts/*.npy":
        s3.reset()
        with pytest.raises(DataError, match="access is refused") as caught:
            Store.open(world, s3.url + key)
        for secret in "wrong-secret", os.environ["AWS_ACCESS_KEY_ID"]:
            assert secret not in told(caught.value)
        asked = [(each.method, each.path, each.query) for each in s3.requests()]
        assert len(asked) == len(set(asked))


def test_what_is_absent_is_named(world, s3, http):
    s3.put("other", b"")
    for url in s3.url + "x.npy", s3.url + "no/*.npy", http.url + "x.npy":
        with pytest.raises(DataError, match="no such file"):
            Store.open(world, url)
    with pytest.raises(DataError, match="no such bucket"):
        Store.open(world, "s3://no-such-bucket/x/")
    for key in "", "*.npy":
        with pytest.raises(DataError, match="does not list its folders"):
            Store.open(world, http.url + key)


def test_a_profile_gives_keys_and_endpoint(world, folder, s3, monkeypatch):
    url = s3.put("x.npy", npy(data.X))
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"
    lines = [f"{name.lower().replace('aws_end', 'end')} = {os.environ[name]}" for name in names]
    config = folder / f"config{world.rank}"
    config.write_text("\n".join(["[profile lab]", *lines]))
    with monkeypatch.context() as patch:
        for name in (*names, "AWS_ENDPOINT"):
            patch.delenv(name, raising=False)
        patch.setenv("AWS_CONFIG_FILE", str(config))
        patch.setenv("AWS_PROFILE", "lab")
        assert len(Store.open(world, url)) == data.N


def test_an_address_keeps_its_secrets(world, folder, http):
    plain = http.put("x.npy", npy(data.X))
    secret = "hunter" + "2"
    url = plain.replace("://", f"://me:{secret}@") + f"?signature={secret}"
    store = Store.open(world, url, placement="mapped", cache_dir=folder / "cache")
    made = store.map(lambda rows: rows, to=folder / "made")
    loader = Loader(world, store, global_batch_size=16)
    with Run(world, folder / "run", state={"loader": loader}) as run:
        for _ in loader:
            run.step()
    assert {each.query for each in http.requests()} == {f"signature={secret}"}
    shown = repr([Field(url), store, made, loader.state_dict()])
    http.inject(403, times=None)
    with pytest.raises(DataError, match="access is refused") as caught:
        Store.open(world, url)
    assert secret not in shown + told(caught.value)
    for path in filter(Path.is_file, folder.rglob("*")):
        assert secret.encode() not in path.read_bytes(), path


def test_results_and_runs_stay_on_a_file_system(world, s3):
    store = Store.from_arrays(world, {"y": data.Y})
    for url in s3.url + "out", Path(s3.url + "out"):
        with pytest.raises(ArgumentError, match="file system"):
            store.map(lambda rows: rows, to=url)
        with pytest.raises(ArgumentError, match="file system"):
            Run(world, url, state={})
    assert not s3.requests()


def test_a_key_does_not_pass_for_a_cause(world, server):
    url = server.put("certificates/x.npy", npy(data.X))
    server.inject("reset", times=2, method="GET")
    assert len(Store.open(world, url)) == data.N


def test_a_server_that_takes_only_get(world, http):
    url = http.put("x.npy", npy(data.X))
    http.inject(403, times=None, method="HEAD")
    np.testing.assert_array_equal(Store.open(world, url).column("x"), data.X)


def test_refused_attributes_are_not_absent_ones(world, folder, server):
    if world.rank == 0:
        zarr.create_array(folder, data=data.Y, zarr_format=2, attributes={"scale_factor": 0.5})
    url = server.upload(folder, "a.zarr")
    server.inject(403, times=None, match="zattrs")
    with pytest.raises(DataError, match="access is refused"):
        Store.open(world, url)


def test_a_malformed_credential_of_one_rank(world, s3, monkeypatch):
    url = s3.put("x.npy", npy(data.X))
    with monkeypatch.context() as patch:
        if world.rank == 0:
            patch.setenv("AWS_SESSION_TOKEN", "token\n")
        with pytest.raises(DataError, match="credential is malformed"):
            Store.open(world, url)


def test_an_object_without_a_version_is_refused(world, http, monkeypatch):
    stamp_of = requests.stamp_of
    bare = {"e_tag": None, "last_modified": datetime.datetime.fromtimestamp(0, datetime.UTC)}
    monkeypatch.setattr(requests, "stamp_of", lambda meta: stamp_of(meta | bare))
    with pytest.raises(DataError, match="neither an ETag"):
        Store.open(world, http.put("x.npy", npy(data.X)))


def test_an_empty_object_may_stand_for_a_folder(world, s3, monkeypatch):
    s3.put("parts/x.npy", npy(data.X))
    marker = s3.put("marker", b"")  # MinIO cannot keep it under the folder's own name
    head = requests.Requests.head

    def head_with_marker(self, url):
        return head(self, marker if url.endswith("/parts") else url)

    monkeypatch.setattr(requests.Requests, "head", head_with_marker)
    for key in "parts", "parts/":
        assert len(Store.open(world, s3.url + key)) == data.N


def test_keys_that_begin_with_a_slash_are_refused(world, s3, monkeypatch):
    monkeypatch.setattr(requests.Requests, "list_folder", lambda *_: ([], [""]))
    with pytest.raises(DataError, match="begin with a slash"):
        Store.open(world, s3.url)
