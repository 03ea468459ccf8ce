"""What `map` makes, in memory and in a folder."""

import gzip
import json
import os
import shutil
from collections import UserDict
from pathlib import Path

import numpy as np
import pytest

from hpcload import ArgumentError, CapacityError, DataError, Field, Loader, Ragged, Store
from hpcload.store.formats import streams
from hpcload.store.mapping import in_memory

pytestmark = pytest.mark.mpi
STORED = Path(__file__).parents[2] / "stored" / "map-1"


def pieces(rows):
    """Drops rows, whole batches too, and splits others. The first rows have no tokens."""
    kept = [int(k) for k in rows["k"] if k % 3 and not 16 <= k < 32 for _ in range(1 + k % 2)]
    return UserDict(
        {
            "tokens": [list(range(k % 5 * (k > 8))) for k in kept],
            "Text/é": [f"é{k}" for k in kept],
            7: np.array(kept, np.float32).reshape(-1, 1) * [1, 2],
            "pairs": [np.full((k % 3, 2), k, np.uint16) for k in kept],
        }
    )


def listed(rows):
    return {
        name: [
            [*row.encode()] if isinstance(row, str) else np.asarray(row).tolist() for row in each
        ]
        for name, each in rows.items()
    }


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def numbers(spread):
    return spread({"k": np.arange(60)})


@pytest.mark.parametrize("placement", ["auto", "sharded"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_rows_may_be_dropped_and_split(numbers, folder, on_disk, placement):
    to = folder / "out" if on_disk else None
    with numbers.map(pieces, to=to, batch_size=8, placement=placement) as made:
        assert listed(made[:]) == listed(pieces({"k": range(60)}))
        assert made.fields["tokens"].dtype == np.int64
        assert (made.placement == "mapped") == (on_disk and placement == "auto")


def test_the_files_are_those_of_one_rank_and_numpy_reads_them(world, alone, numbers, folder):
    numbers.map(pieces, to=folder / "all", batch_size=8)
    own = folder / str(world.rank)
    Store.from_arrays(alone, {"k": np.arange(60)}).map(pieces, to=own, batch_size=8)
    assert contents(own) == contents(folder / "all")
    rows = []
    for path in sorted(own.glob("tokens/values-*.npy")):
        offsets = np.load(str(path).replace("values-", "offsets-"))
        rows += [row.tolist() for row in np.split(np.load(path, mmap_mode="r"), offsets[1:-1])]
    assert rows == pieces({"k": range(60)})["tokens"]


def test_a_result_serves_as_any_store(world, spread, folder):
    documents = [np.arange(k % 9, dtype=np.uint16) + k for k in range(700)]
    source = spread({"tokens": documents})
    source.map(dict, to=folder / "out", batch_size=64)
    made = Store.open(world, folder / "out")
    assert made.placement == "mapped"
    assert made.lengths("tokens").tolist() == list(map(len, documents))
    assert listed(made[[699, 0, 64, 63]]) == listed(source[[699, 0, 64, 63]])
    assert listed(made.packed("tokens", 6)[:]) == listed(source.packed("tokens", 6)[:])
    batches = (Loader(world, each, global_batch_size=8).peek() for each in (made, source))
    assert listed(next(batches)) == listed(next(batches))
    twice = Store.open(world, {"x": Field([folder / "out"] * 2, "tokens", dtype="i4")})
    assert twice[701]["x"].tolist() == [1] and twice.fields["x"].dtype == np.int32


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("nothing", [{}, {"k": []}, {"k": np.empty(0, int)}])
def test_no_row_may_be_left(numbers, folder, on_disk, nothing):
    made = numbers.map(lambda rows: nothing, to=folder / "out" if on_disk else None, batch_size=32)
    assert len(made) == 0 and made.fields == numbers.fields


def test_a_filter_keeps_the_names_of_categories(world, folder):
    if world.rank == 0:
        (folder / "a.csv").write_text("x,y\n" + "1,cat\n2,dog\n3,fox\n" * 4)
    world.barrier()
    fields = {"x": (folder / "a.csv", "x"), "y": Field(folder / "a.csv", "y", categories=True)}
    Store.open(world, fields).map(
        lambda rows: {name: rows[name][rows["x"] > 1] for name in rows}, to=folder / "out"
    )
    made = Store.open(world, folder / "out").fields
    assert made["y"].categories == ("cat", "dog", "fox") and made["x"].categories is None


def test_a_filter_that_swaps_codes_loses_their_names(world, folder):
    if world.rank == 0:
        (folder / "a.csv").write_text("y\n" + "cat\ndog\n" * 8)
    world.barrier()
    source = Store.open(world, {"y": Field(folder / "a.csv", "y", categories=True)})
    for to in None, folder / "out":
        made = source.map(lambda rows: {"y": 1 - rows["y"][:5]}, to=to)
        assert made.fields["y"].categories is None


def test_shards_are_streamed_into_a_folder(world, folder, monkeypatch):
    monkeypatch.setattr(streams, "SMALL_BYTES", 0)
    texts = [["a" * k for k in range(count)] for count in (30, 2, 11)]
    for number, some in enumerate(texts if world.rank == 0 else ()):
        lines = "".join(json.dumps({"text": text}) + "\n" for text in some)
        (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    world.barrier()
    source = Store.open(world, folder / "*.jsonl.gz")
    for to in None, folder / "out", folder / "out":
        made = source.map(lambda rows: {"n": rows["text"].lengths}, to=to, batch_size=4)
        assert made.column("n").tolist() == [*range(30), *range(2), *range(11)]
    assert source.placement == "streamed"


def test_a_dirty_cell_in_the_first_rows_raises_as_in_a_plain_file(world, folder, monkeypatch):
    monkeypatch.setattr(streams, "SMALL_BYTES", 0)
    text = b"a,b\n" + b"1,2\n" * 200 + b"3,oops\n"
    if world.rank == 0:
        (folder / "a.csv").write_bytes(text)
        (folder / "a.csv.gz").write_bytes(gzip.compress(text))
    world.barrier()
    for name in "a.csv", "a.csv.gz":
        with pytest.raises(DataError, match="oops"):
            Store.open(world, folder / name)


def test_version_1_opens(world):
    assert listed(Store.open(world, STORED)[:]) == listed(pieces({"k": range(7, 12)}))


def test_what_is_not_a_whole_result_is_refused(world, numbers, folder):
    def refused(path, text):
        world.barrier()
        with pytest.raises(DataError, match=text):
            Store.open(world, path)

    out = folder / "out"
    with pytest.raises(DataError, match="rows 56 to 59: ZeroDivisionError"):
        numbers.map(lambda rows: {"y": [1 // int(k - 59) for k in rows["k"]]}, to=out, batch_size=8)
    for path in out, folder, out / "y", out / "*" / "*.npy", out / "y" / "values-00000.npy":
        refused(path, "unfinished")
    whole = folder / "whole"
    if world.rank == 0:
        shutil.copytree(STORED, whole)
    for name in "*.npy", "offsets-*.npy", "offsets-00000.npy":
        refused(whole / "tokens" / name, "Open that folder itself")
    if world.rank == 0:
        os.truncate(whole / "tokens" / "values-00001.npy", 130)
    refused(whole, "has 130 bytes")
    if world.rank == 0:
        (whole / "hpcload-map.json").write_text('{"version": 2}')
    refused(whole, "version 2")


def test_other_places_are_refused(world, numbers, folder):
    if world.rank == 0:
        (folder / "notes.txt").write_text("mine")
    with pytest.raises(DataError, match=r"holds 'notes\.txt'"):
        numbers.map(dict, to=folder)
    with pytest.raises(DataError, match="is a file"):
        numbers.map(dict, to=folder / "notes.txt")
    assert contents(folder) == {"notes.txt": b"mine"}
    with pytest.raises(ArgumentError, match="not the URL"):
        numbers.map(dict, to="s3://bucket/out")


def test_a_result_that_will_not_fit_is_refused_early(world, spread, monkeypatch):
    monkeypatch.setattr(in_memory, "_room", lambda *_: 1 << 20)
    calls = []

    def grow(rows):
        calls.append(1)
        return {"y": Ragged(np.zeros(4096 * 4, np.uint8), np.arange(5) * 4096)}

    with pytest.raises(CapacityError, match=r"16\.0 MiB.*to="):
        spread({"k": np.arange(4096)}).map(grow, batch_size=4)
    assert len(calls) < 10


@pytest.mark.parametrize("small", [0, 1 << 20])
def test_a_corpus_with_empty_shards_opens_again_around_its_result(
    world, folder, monkeypatch, small
):
    monkeypatch.setattr(streams, "SMALL_BYTES", small)
    for k, text in enumerate(["", '{"k": 1}\n{"k": 2}\n', "", '{"k": 3}\n'] * (world.rank == 0)):
        (folder / f"web-{k}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    world.barrier()
    for _ in range(2):
        made = Store.open(world, folder).map(lambda rows: {"y": rows["k"] * 2}, to=folder / "made")
        assert made.column("y").tolist() == [2, 4, 6]
