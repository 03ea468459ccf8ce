"""Chunks of local files are decoded ahead of the batches that need them."""

import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcload import DataError, Loader, Store
from hpcload.store.memory.readers import Readers
from hpcload.store.store import rows_of

pytestmark = pytest.mark.mpi
ROWS = 4000
CHUNK = 100


@pytest.fixture
def store(alone, tmp_path):
    pq.write_table(pa.table({"x": np.arange(ROWS)}), tmp_path / "x.parquet", row_group_size=CHUNK)
    with Store.open(alone, tmp_path / "x.parquet", placement="mapped") as store:
        yield store


def test_threads_decode_what_is_expected_until_all_is_cached(store, monkeypatch):
    threads = []
    read = Readers.read

    def recorded(readers, source, file, chunks):
        threads.extend([threading.current_thread().name] * len(chunks))
        return read(readers, source, file, chunks)

    monkeypatch.setattr(Readers, "read", recorded)
    rows = rows_of(store)
    assert rows.ahead_bytes and rows.expect(np.arange(ROWS)) == 8 * ROWS
    deadline = time.monotonic() + 30
    while rows.ahead_bytes and time.monotonic() < deadline:
        time.sleep(0.001)
    assert not rows.ahead_bytes
    assert store[:]["x"].tolist() == list(range(ROWS))
    assert threads == ["hpcload-decode"] * (ROWS // CHUNK)


def test_a_chunk_that_fails_ahead_raises_at_its_own_batch(alone, store, monkeypatch):
    read = Readers.read

    def failing(readers, source, file, chunks):
        if (4 * CHUNK, 5 * CHUNK) in chunks:  # which the loader's fingerprint does not read
            raise DataError("it is damaged.")
        return read(readers, source, file, chunks)

    monkeypatch.setattr(Readers, "read", failing)
    seen = []
    with pytest.raises(DataError, match="it is damaged"):
        for batch in Loader(alone, store, batch_size=CHUNK // 2, shuffle=False):
            seen += batch["x"].tolist()
    assert seen == list(range(4 * CHUNK))


def test_chunks_that_are_decoded_together_hold_their_own_rows(alone, tmp_path):
    words = [f"word {k % (7 + k // CHUNK)}" for k in range(ROWS)]
    lists = [list(range(k % 5)) for k in range(ROWS)]
    columns = {"k": np.arange(ROWS), "word": pa.array(words).dictionary_encode(), "list": lists}
    for part in range(2):
        table = pa.table(columns).slice(part * ROWS // 2, ROWS // 2)
        pq.write_table(table, tmp_path / f"part-{part}.parquet", row_group_size=CHUNK - 3)
    with Store.open(alone, tmp_path / "part-*.parquet", placement="mapped") as store:
        for batch in Loader(alone, store, batch_size=ROWS // 8, shuffle="blocks"):
            assert [row.tobytes().decode() for row in batch["word"]] == [
                words[k] for k in batch["k"]
            ]
            assert [row.tolist() for row in batch["list"]] == [lists[k] for k in batch["k"]]
