import csv
import gzip
import io
import json
import os

import numpy as np
import pytest
import zstandard

from hpcload import CapacityError, DataError, Field, Loader, Ragged, Store, mix
from hpcload.cli.inspect import inspect
from hpcload.comm.limits import Room
from hpcload.store import storage
from hpcload.store.discovery.finder import Finder
from hpcload.store.discovery.stream import Stream, is_stream
from hpcload.store.formats import streams
from hpcload.store.formats.source import alone as in_turn
from hpcload.store.formats.tables import json_arrow, json_values, lines
from hpcload.store.memory.stream_batches import batches

SKIPPABLE = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
ROWS = [{"text": f'd\u00e9j\u00e0 "{k}",\n' * (k % 4 + 1), "n": k, "x": k + 0.5} for k in range(40)]


@pytest.fixture(autouse=True)
def _all_is_large(monkeypatch):
    monkeypatch.setattr(streams, "SMALL_BYTES", 0)
    monkeypatch.setattr(lines, "CHUNK_BYTES", 300)


def frames(data):
    return SKIPPABLE + zstandard.compress(data[:77]) + SKIPPABLE + zstandard.compress(data[77:])


def members(data):
    return gzip.compress(data[:77]) + gzip.compress(data[77:])


def long_window(data):
    options = zstandard.ZstdCompressionParameters(window_log=31, write_checksum=True)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    return packer.compress(data) + packer.flush()


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def listed(rows):
    if isinstance(rows, Ragged) and rows.values.dtype == np.uint8:
        return [row.tobytes().decode() for row in rows]
    return [row.tolist() for row in rows]


def scan(given, size=7):
    finder = Finder()
    assert is_stream(given, finder, in_turn)
    stream = Stream(given, finder, in_turn)
    return [batch for k in range(len(stream.files)) for batch in batches(stream.chunks(k), size)]


def column(found, name):
    return [row for batch in found for row in listed(batch[name])]


def shard(folder, rows, spell=jsonl):
    path = folder / ("a.jsonl.zst" if spell is jsonl else "a.csv.zst")
    path.write_bytes(frames(spell(rows)))
    return path


@pytest.mark.parametrize(
    ("name", "spell", "pack"),
    [
        ("jsonl.zst", jsonl, frames),
        ("jsonl.zstd", jsonl, long_window),
        ("json.gz", jsonl, members),
        ("csv.zstd", table, frames),
        ("csv.gz", lambda rows: table(rows) + b",,\r\n" * 200, members),
    ],
)
def test_shards_give_their_rows_in_batches(tmp_path, name, spell, pack):
    for k in range(2):
        (tmp_path / f"part-{k}.{name}").write_bytes(pack(spell(ROWS[20 * k : 20 * k + 20])))
    found = scan(Field(tmp_path))
    assert [len(batch["n"]) for batch in found] == [7, 7, 6] * 2
    for key in ROWS[0]:
        assert column(found, key) == [row[key] for row in ROWS]


@pytest.mark.parametrize("pack", [long_window, gzip.compress])
def test_a_cut_or_damaged_shard_is_an_error(tmp_path, pack):
    good = pack(jsonl(ROWS))
    cut = [good[:end] for end in (*range(5, len(good), 41), len(good) - 1)]
    flipped = good[:99] + bytes([good[99] ^ 4]) + good[100:]
    for data in [*cut, flipped, good + b"more"]:
        (tmp_path / "a.jsonl.zst").write_bytes(data)
        with pytest.raises(DataError, match=r"a\.jsonl\.zst"):
            scan({"text": Field(tmp_path)})


def test_zstandard_seeks_both_ways(tmp_path):
    data = np.random.default_rng(0).bytes(50_000)
    (tmp_path / "a").write_bytes(frames(data))
    with storage.open_bytes(str(tmp_path / "a"), compressed=True) as file:
        for place in 30_000, 5, 49_990:
            assert file.seek(place) == place
            assert file.read(20) == data[place : place + 20]


@pytest.mark.parametrize(
    ("spell", "early", "late", "message", "fix"),
    [
        (jsonl, 1, 0.5, 'line 151 .*dtype="float64"', {"dtype": "f8"}),
        (table, 1, 0.5, 'line 152 .*dtype="float64"', {"dtype": "f8"}),
        (jsonl, 1, 2**63, 'line 151 .*dtype="uint64"', {"dtype": "u8"}),
        (jsonl, [], [3], 'line 151 .*dtype="int64"', {"dtype": "i8"}),
        (jsonl, None, "late", "line 151 .*missing=", {"missing": ""}),
        (table, "", "late", "line 152 .*missing=", {"missing": ""}),
        (table, "1", "late", "line 152 .*dtype=str", {"dtype": str}),
        (jsonl, "a", None, "line 151.*missing=", {"missing": ""}),
        (jsonl, "a", {"b": 1}, "line 151 .*another kind", None),
        (jsonl, "a", "\ud83d", "line 151 .*surrogate", None),
        (jsonl, "a", "\udc00", "line 151 .*surrogate", None),
        (jsonl, 0.5, 2**53 + 1, "line 151 .*may round", None),
    ],
)
def test_a_later_type_is_refused_with_a_fix_that_works(tmp_path, spell, early, late, message, fix):
    values = [early] * 150 + [late] + [early] * 9
    path = shard(tmp_path, [{"k": k, "v": value} for k, value in enumerate(values)], spell)
    with pytest.raises(DataError, match=rf"zst\).*{message}"):
        scan({"v": Field(path)})
    if fix:
        expected = ["" if value is None else value for value in values]
        assert column(scan({"v": Field(path, **fix)}), "v") == expected


def test_a_key_that_first_shows_later(tmp_path):
    path = shard(tmp_path, [*ROWS, {**ROWS[0], "meta": {"url": "u"}}])
    with pytest.raises(DataError, match="first shows later"):
        scan({"url": Field(path, "meta.url")})
    assert column(scan({"url": Field(path, "meta.url", missing="")}), "url") == [""] * 40 + ["u"]


def test_messy_metadata_stops_only_who_reads_it(tmp_path):
    late = [{"id": "x"}, {"id": 0.5, "meta": "none"}, {"meta": {"year": [1]}}]
    rows = [{"id": 1, "meta": {"year": 2000}}] * 20 + late * 5
    path = shard(tmp_path, [{"text": f"t{k}", **row} for k, row in enumerate(rows)])
    for given in {"text": Field(path)}, Field(path):
        found = scan(given)
        assert column(found, "text") == [f"t{k}" for k in range(35)]
    assert found[0]["id"].tolist() == [1] * 7
    with pytest.raises(DataError, match=r"'id' .*zst.*line 21"):
        column(found, "id")


def test_a_row_of_totals_at_the_end_is_refused(tmp_path):
    rows = [{"name": f"n{k}", "v": 2} for k in range(200)] + [{"name": "Total", "v": 400}]
    with pytest.raises(DataError, match="line 202 begins with 'Total'"):
        scan(Field(shard(tmp_path, rows, table)))


def test_inspect_reads_only_the_heads(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(jsonl(ROWS) + b"no JSON\n"))
    assert "n: int64 of shape ()" in inspect(str(tmp_path), None)


@pytest.mark.parametrize("seed", range(4))
def test_pyarrow_surveys_as_python_does(seed):
    random = np.random.default_rng(seed)
    members = {"t": ["12", "a", ""], "x": [1, 0.5], "l": [[], [1, 2]], "s": [["a"]], "b": [True]}
    members["m"] = [{"n": -4}, {"n": 2**60, "o": {"p": [[1.5]]}}]

    def row():
        return {k: v[random.integers(len(v))] for k, v in members.items() if random.random() < 0.9}

    def seen(values):
        below = {key: seen(each) for key, each in values.members.items()}
        facts = values.arrow_type(), values.filled, values.first, values.shown, values.lengths
        return facts, list(below.items())

    rows = [row() for _ in range(60)]
    _, summary = json_arrow.surveyed(jsonl(rows), ("", 0), None)
    assert seen(summary) == seen(json_values.ValueSummary(rows, ("", 0)))
    assert json_arrow.surveyed(jsonl([*rows, {"t": None}]), ("", 0), None) is None


@pytest.fixture
def corpus(world, folder):
    if world.rank == 0:
        for k in range(4):
            (folder / f"{k}.jsonl.zst").write_bytes(frames(jsonl(ROWS[10 * k : 10 * k + 10])))
    world.barrier()
    return folder


@pytest.mark.mpi
def test_a_streamed_store_behaves_as_any(world, corpus):
    store = Store.open(world, corpus)
    assert repr(store).startswith("<Store: streamed;")
    mapped = store.map(lambda rows: {"size": rows["text"].lengths})
    assert mapped.column("size").tolist() == [len(row["text"].encode()) for row in ROWS]
    if world.rank == world.size - 1:  # none of these is collective
        assert store[3]["n"] == 3
        assert listed(store[:2]["text"]) == [row["text"] for row in ROWS[:2]]
        assert store[:12]["n"].tolist() == list(range(12))
        assert listed(store[[33, 2, 33]]["text"]) == [ROWS[k]["text"] for k in (33, 2, 33)]
        assert len(store) == 40
        assert len(store[[]]["text"]) == len(store[[]]["n"]) == 0
        assert store.column("n").tolist() == list(range(40))
        assert store.lengths("text").tolist() == mapped.column("size").tolist()
    held = Store.open(world, corpus, placement="sharded")
    assert (store.placement, held.placement) == ("streamed", "sharded")

    def epoch(source):
        train, rest = source.split([0.8, 0.2])
        mixed = mix({"a": train, "b": rest}, {"a": 1, "b": 1})
        loader = Loader(world, mixed, global_batch_size=8, workers=0)
        return sorted(np.concatenate(world.comm.allgather([n for b in loader for n in b["n"]])))

    assert epoch(store) == epoch(held)
    assert store.placement == "replicated"


@pytest.mark.mpi
def test_loading_reads_all_rows_for_the_types(world, folder):
    if world.rank == 0:
        shard(folder, [{"v": 1}] * 99 + [{"v": 0.5}])
    world.barrier()
    store = Store.open(world, folder)
    assert store.moments("v")[0] == pytest.approx(0.995)
    assert store.fields["v"].dtype == np.float64


@pytest.mark.mpi
def test_what_cannot_fit_names_map(world, corpus, monkeypatch):
    store = Store.open(world, corpus)
    room = Room(40, 40, "the test")
    for module in "streamed_rows", "stream_index":
        monkeypatch.setattr(f"hpcload.store.memory.{module}.node_room", lambda _: room)
    for ask in lambda: Loader(world, store, batch_size=1), lambda: store.column("text"):
        with pytest.raises(CapacityError, match="to=folder"):
            ask()
    with pytest.raises(ValueError, match="to=folder"):
        Store.open(world, corpus, placement="mapped")


@pytest.mark.mpi
def test_a_shard_that_changes_is_an_error(world, corpus):
    store = Store.open(world, corpus)
    world.barrier()
    if world.rank == 0:
        os.utime(corpus / "3.jsonl.zst", (1, 1))
    world.barrier()
    with pytest.raises(DataError, match=r"3\.jsonl\.zst has changed"):
        store.map(lambda rows: {"n": rows["n"]})


@pytest.mark.mpi
def test_messy_shards_are_mapped_to_a_folder_once(world, folder):
    if world.rank == 0:
        for k in range(3):
            rows = [{**row, "id": n if n < 30 else "x"} for n, row in enumerate(ROWS)]
            (folder / f"{k}.json.gz").write_bytes(members(jsonl(rows)))
    world.barrier()

    def sizes(rows):
        return {"size": rows["text"].lengths}

    for _ in range(2):
        store = Store.open(world, folder / "*.json.gz")
        made = store.map(sizes, to=folder / "made", batch_size=7)
        assert made.column("size").tolist() == [len(row["text"].encode()) for row in ROWS] * 3
        assert store.placement == "streamed"
    with pytest.raises(DataError, match=r"'id' .*json\.gz.*line 31"):
        store.map(lambda rows: {"id": rows["id"]}, to=folder / "ids")
