"""Packing several fields, and the scan for their lengths."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from hpcload import ArgumentError, DataError, Field, Loader, Ragged, Store, mix
from hpcload.store.ragged import offsets_of
from hpcload.store.store import rows_of

END = 1
OFFSETS = offsets_of(np.random.default_rng(0).integers(0, 40, 400))
TOKENS = Ragged(np.arange(10, 10 + OFFSETS[-1], dtype=np.int32), OFFSETS)
FIELDS = {
    "tokens": TOKENS,
    "labels": Ragged(2 * TOKENS.values.astype(np.int64), OFFSETS),
    "keep": Ragged(TOKENS.values % 2 == 0, OFFSETS),
    "loss_mask": Ragged(TOKENS.values.astype(np.float32) / 4, OFFSETS),
    "document": np.arange(400),
}
MARKS = {
    "pad": {"labels": -100},
    "separator": {"tokens": END, "labels": -7, "keep": np.True_, "loss_mask": 0.5},
}


def write(world, path, fields):
    if world.rank == 0:
        columns = dict(fields)
        for name, rows in fields.items():
            if isinstance(rows, Ragged):
                columns[name] = pyarrow.LargeListArray.from_arrays(rows.offsets, rows.values)
        pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=10)
    world.barrier()


def check(rows, tokens_alone):
    """Each field follows from the tokens, which are packed as they are alone."""
    for name, wanted in tokens_alone.items():
        assert np.array_equal(rows[name], wanted)
    tokens = rows["tokens"]
    marks = [rows["segments"] == 0, tokens == END]
    assert np.array_equal(rows["labels"], np.select(marks, [-100, -7], 2 * tokens))
    assert np.array_equal(rows["keep"], np.select(marks, [False, True], tokens % 2 == 0))
    assert np.array_equal(rows["loss_mask"], np.select(marks, [0, 0.5], tokens / 4))
    assert np.array_equal(rows["document"] == -1, marks[0])
    real = tokens >= 10
    assert np.array_equal(rows["document"][real], TOKENS.row_ids[tokens[real] - 10])
    for documents, segments in zip(rows["document"], rows["segments"], strict=True):
        assert np.array_equal(np.diff(documents) != 0, np.diff(segments) != 0)


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{}, {"method": "concat", "overlap": 1}])
def test_fields_travel_with_the_tokens(world, alone, folder, spread, options):
    write(world, folder / "a.parquet", FIELDS)
    whole = Store.from_arrays(alone, FIELDS).split([0.8, 0.2])[0]
    wanted = whole.packed("tokens", 16, separator=END, **options)[:]
    for store in (
        spread(FIELDS, placement="replicated", shards="random"),
        spread(FIELDS, placement="sharded"),
        spread(FIELDS, placement="sharded", compression="lz4"),
        Store.open(world, folder / "a.parquet", placement="mapped"),
    ):
        packed = store.split([0.8, 0.2])[0].packed(list(FIELDS), 16, **MARKS, **options)
        loader = Loader(world, packed, batch_size=100)
        for batch in loader:
            check(batch, {name: rows[loader.indices] for name, rows in wanted.items()})
        assert all(batch[name].dtype == store.fields[name].dtype for name in FIELDS)


def test_trailing_axes_and_rows_of_one_length(alone):
    frames = Ragged(np.arange(8.0).reshape(4, 2), [0, 2, 4])
    store = Store.from_arrays(alone, {"t": np.int8([[3, 4], [5, 6]]), "f": frames})
    row = store.packed(["t", "f"], 7, pad={"f": -1}, separator={"t": 1, "f": 9})[0]
    assert row["t"].tolist() == [3, 4, 1, 5, 6, 1, 0]
    assert row["f"].tolist() == [[0, 1], [2, 3], [9, 9], [4, 5], [6, 7], [9, 9], [-1, -1]]


def test_flat_arrays(alone):
    store = Store.from_arrays(alone, {"labels": np.arange(5, 10), "t": np.arange(1, 6)})
    rows = store.packed(["labels", "t"], 3, method="concat", pad={"labels": -100})[:]
    assert rows["t"].tolist() == [[1, 2, 3], [4, 5, 0]]
    assert rows["labels"].tolist() == [[5, 6, 7], [8, 9, -100]]


def test_padding_is_no_document(alone):
    values = {"u": np.uint8([0, 1]), "f": np.float32([0, 1]), "b": np.array([False, True])}
    values |= {"i": np.array([0, -1]), "t": Ragged(np.arange(3), [0, 2, 3])}
    store = Store.from_arrays(alone, values)
    row = store.packed(["u", "f", "t"], 6, separator=END, pad=9)[0]
    assert row["t"].tolist() == [0, 1, END, 2, END, 9]
    assert row["u"].tolist() == [0, 0, 0, 1, 1, 255]
    np.testing.assert_array_equal(row["f"], [0, 0, 0, 1, 1, np.nan])
    with pytest.raises(ArgumentError, match="no spare value"):
        store.packed(["t", "b"], 4)
    with pytest.raises(DataError, match="document 1 has -1 in 'i'"):
        store.packed(["t", "i"], 4)
    assert store.packed(["t", "i"], 4, pad={"i": -2})[0]["i"].tolist() == [0, 0, -1, -2]


@pytest.mark.parametrize(
    ("names", "options", "text"),
    [
        ([], {}, "one or more"),
        (["tokens", "tokens"], {}, "each once"),
        (["tokens", "labels"], {}, "'labels' needs a pad"),
        (["labels", "tokens"], {"pad": 5}, "'labels' needs a pad"),
        (["tokens", "keep"], {"separator": END}, "a value for each"),
        (["tokens", "keep"], {"separator": {"keep": 0}}, "a value for each"),
        (["tokens", "document"], {"separator": {"tokens": 1, "document": 0}}, "Leave it out"),
        (["tokens"], {"pad": {"labels": -100}}, "field in pad="),
        (["tokens", "keep"], {"pad": {"keep": -100}}, "bool holds"),
        (["tokens", "loss_mask"], {"pad": {"loss_mask": 1e60}}, "float32 holds"),
        (["tokens"], {"pad": 2**70}, "int32 holds"),
        (["tokens"], {"separator": {"tokens": None}}, "int32 holds"),
    ],
)
def test_what_is_refused(alone, names, options, text):
    with pytest.raises(ArgumentError, match=text):
        Store.from_arrays(alone, FIELDS).packed(names, 16, **options)


@pytest.mark.mpi
def test_the_first_document_of_two_lengths_is_named(spread):
    lengths = TOKENS.lengths
    lengths[[250, 399]] += 1
    offsets = offsets_of(lengths)
    store = spread({"tokens": TOKENS, "mask": Ragged(np.ones(offsets[-1]), offsets)})
    with pytest.raises(DataError, match=f"document 250 has {lengths[250] - 1} values in 'tokens'"):
        store.packed(["tokens", "mask"], 16)


@pytest.mark.mpi
@pytest.mark.parametrize("view", ["whole", "slice", "split"])
def test_the_ranks_share_the_scan(world, several, folder, view):
    write(world, folder / "a.parquet", {"tokens": TOKENS})
    store = Store.open(world, folder / "a.parquet", placement="mapped")
    views = {"whole": store, "slice": store.subset(slice(200)), "split": store.split([0.5, 0.5])[0]}
    views[view].packed("tokens", 16)
    chunks = 20 if view == "slice" else 40
    assert store.stats().chunks_read <= chunks // world.size + 4


@pytest.mark.mpi
def test_fewer_documents_than_ranks(spread):
    store = spread({"tokens": TOKENS})
    assert len(store.subset([]).packed("tokens", 64)) == 0
    assert store.subset([0]).packed("tokens", 64)[0]["segments"].sum() == TOKENS.lengths[0]


def test_a_mixture_of_packings(alone):
    packed = Store.from_arrays(alone, FIELDS).packed(list(FIELDS), 16, **MARKS)
    mixture = mix({"a": packed, "b": packed}, {"a": 1, "b": 2})
    check(next(iter(Loader(alone, mixture, batch_size=50))), {})


def test_fingerprints(alone):
    store = Store.from_arrays(alone, FIELDS)

    def fingerprint(names, **options):
        return rows_of(store.packed(names, 16, **options)).fingerprint()

    # Loader states from before there were several fields hold this one.
    assert fingerprint("tokens", separator=END) == "80ef8d30765e5a30"
    assert fingerprint(["tokens"], separator={"tokens": END}) == "80ef8d30765e5a30"
    names = ["tokens", "labels"]
    assert fingerprint(names, pad={"labels": -1}) == fingerprint(names[::-1], pad={"labels": -1})
    assert fingerprint(names, pad={"labels": -1}) != fingerprint(names, pad={"labels": -2})


def test_a_mixture_of_folders_and_other_rows_gives_each_source_s_own(alone, tmp_path):
    store = Store.from_arrays(alone, FIELDS)
    store.map(lambda rows: rows, to=tmp_path / "made").close()
    on_disk = Store.open(alone, tmp_path / "made").packed(list(FIELDS), 16, **MARKS)
    wanted = store.packed(list(FIELDS), 16, **MARKS)[:]
    sources = {"disk": on_disk, "arrays": Store.from_arrays(alone, wanted)}
    mixture = mix(sources, {"disk": 1, "arrays": 1})
    indices = np.random.default_rng(0).permutation(len(mixture))
    rows = mixture[indices]
    for name, values in wanted.items():
        assert np.array_equal(rows[name], values[indices % len(on_disk)])


def test_a_folder_is_packed_in_the_dtype_asked_for(alone, tmp_path):
    Store.from_arrays(alone, {"t": TOKENS}).map(lambda rows: rows, to=tmp_path / "made").close()
    store = Store.open(alone, {"t": Field(tmp_path / "made", "t", dtype="f8")}, placement="mapped")
    tokens = store.packed("t", 16, method="concat")[:]["t"]
    assert np.array_equal(tokens.ravel()[: OFFSETS[-1]], TOKENS.values)


@pytest.mark.parametrize("offset", [-1, 2**40])
def test_damaged_offsets_are_not_followed(alone, tmp_path, offset):
    Store.from_arrays(alone, {"t": TOKENS}).map(lambda rows: rows, to=tmp_path / "made").close()
    path = next((tmp_path / "made").rglob("*offsets*"))
    offsets = np.load(path)
    offsets[5] = offset
    np.save(path, offsets)
    store = Store.open(alone, tmp_path / "made")
    for read in lambda: store[4], lambda: store.packed("t", 16):
        with pytest.raises(DataError, match=f"{path.name}: its offsets are damaged"):
            read()
