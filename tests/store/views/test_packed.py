import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcload import ArgumentError, Field, Loader, MismatchError, Ragged, Store
from hpcload.kernels.packing import best_fit
from hpcload.store.ragged import offsets_of

END, PAD = 1, 2


def documents(lengths, dtype=np.int32):
    """Each token is another number, from 10 on."""
    offsets = offsets_of(lengths)
    return Ragged(np.arange(10, 10 + offsets[-1], dtype=dtype), offsets)


def pieces_of(batch):
    """Check the numbering, and return each row's pieces."""
    rows = []
    for tokens, positions, segments in zip(*batch.values(), strict=True):
        pieces = [tokens[segments == k].tolist() for k in range(1, segments.max() + 1)]
        rest = [0] * (len(tokens) - sum(map(len, pieces)))
        assert segments.tolist() == [k + 1 for k, p in enumerate(pieces) for _ in p] + rest
        assert positions.tolist() == [k for piece in pieces for k in range(len(piece))] + rest
        assert all(pieces) and (tokens[segments == 0] == PAD).all()
        rows.append(pieces)
    return rows


def same(ours, theirs):
    return all(np.array_equal(ours[name], theirs[name]) for name in theirs)


LENGTHS = st.lists(st.integers(0, 30), min_size=1, max_size=40)


@given(LENGTHS, st.integers(1, 16), st.booleans())
def test_best_fit_splits_only_what_no_row_holds(alone, lengths, length, separated):
    docs = documents(lengths)
    store = Store.from_arrays(alone, {"t": docs})
    packed = store.packed("t", length, separator=END if separated else None, pad=PAD)
    whole = [row.tolist() + [END] * separated for row in docs]
    wanted = [doc[k : k + length] for doc in whole for k in range(0, len(doc), length)]
    assert sorted(piece for row in pieces_of(packed[:]) for piece in row) == sorted(wanted)
    assert packed[:]["t"].shape == (len(packed), length)


@given(LENGTHS, st.integers(3, 16), st.integers(0, 2), st.booleans())
def test_concat_cuts_the_stream(alone, lengths, length, overlap, separated):
    docs, options = (
        documents(lengths),
        {"overlap": overlap, "separator": END if separated else None},
    )
    packed = Store.from_arrays(alone, {"t": docs}).packed(
        "t", length, method="concat", pad=PAD, **options
    )
    stream = [(k, t) for k, row in enumerate(docs) for t in row.tolist() + [END] * separated]
    starts = range(0, max(len(stream) - overlap, bool(stream)), length - overlap)
    rows = [stream[start : start + length] for start in starts]
    wanted = [[[t for d, t in row if d == k] for k in dict(row)] for row in rows]
    assert pieces_of(packed[:]) == wanted


@pytest.mark.parametrize("length", [64, 5000, 70_000])
def test_the_plan_is_best_fit_decreasing(length):
    sizes = np.random.default_rng(length).integers(1, length, 300)
    rooms = []
    for size in sorted(sizes, reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        rooms.append((length if room is None else rooms.pop(rooms.index(room))) - size)
    offsets = offsets_of(sizes)
    starts, firsts = best_fit(offsets, length, offsets[-1])
    used = np.add.reduceat(sizes[offsets.searchsorted(starts)], firsts[:-1])
    assert sorted(length - used) == sorted(rooms)


def test_a_row_keeps_to_a_run_and_wastes_little():
    sizes = np.random.default_rng(0).lognormal(6, 1, 30_000).astype(np.int64) + 1
    offsets = offsets_of(sizes)
    starts, firsts = best_fit(offsets, 2048, 1024 * 2048)
    reach = np.maximum.reduceat(starts, firsts[:-1]) - np.minimum.reduceat(starts, firsts[:-1])
    assert reach.max() < 1024 * 2048 + sizes.max()
    assert offsets[-1] / (2048 * (len(firsts) - 1)) > 0.999


def test_frames_and_rows_of_one_length(alone):
    frames = np.arange(12.0).reshape(6, 2)
    store = Store.from_arrays(
        alone, {"f": Ragged(frames, [0, 1, 6]), "t": np.int8([[3, 4], [5, 6]])}
    )
    assert store.packed("f", 7, method="concat")[0]["f"].tolist() == [*frames.tolist(), [0, 0]]
    assert store.packed("t", 7, separator=1)[0]["t"].tolist() == [3, 4, 1, 5, 6, 1, 0]


def test_what_is_refused(alone):
    store = Store.from_arrays(alone, {"t": documents([3, 4], np.uint16), "flat": np.arange(2)})
    for name, length, options, text in [
        ("other", 4, {}, "field to pack"),
        ("t", 0, {}, "length must be at least 1"),
        ("t", 4, {"overlap": 1}, "is for method"),
        ("t", 4, {"overlap": 4, "method": "concat"}, "overlap must be at most 3"),
        ("t", 4, {"pad": -100}, "uint16 holds"),
        ("t", 4, {"separator": 70_000}, "uint16 holds"),
        ("flat", 4, {}, "no documents"),
        ("flat", 4, {"method": "concat", "separator": 0}, "no documents"),
    ]:
        with pytest.raises(ArgumentError, match=text):
            store.packed(name, length, **options)


def test_a_random_split_of_single_tokens_is_refused(alone):
    flat = Store.from_arrays(alone, {"t": np.arange(40)})
    for part in (train := flat.split([0.5, 0.5])[0]), train.subset(slice(8)):
        with pytest.raises(ArgumentError, match="has shuffled the tokens"):
            part.packed("t", 4, method="concat")
    assert flat.subset(slice(8, 12)).packed("t", 4, method="concat")[0]["t"].tolist()[0] == 8


@pytest.mark.mpi
def test_tokens_on_the_node_are_found_and_counted_as_others_are(spread):
    found = []
    for options in {"shards": "random"}, {"compression": "lz4"}:
        store = spread({"t": documents([5, 0, 12, 3] * 9)}, placement="replicated", **options)
        found.append(store.split([0.5, 0.5])[1].packed("t", 8, separator=END, pad=PAD)[:])
        if "shards" in options:
            assert store.stats().local_samples == found[0]["segments"].max(1).sum()
    assert same(*found)


def test_the_fingerprint_has_the_parameters(alone):
    store = Store.from_arrays(alone, {"t": documents([4] * 9)})
    state = Loader(alone, store.packed("t", 4).subset([0, 1]), batch_size=1).state_dict()
    for options in {"pad": 7}, {"method": "concat"}:
        other = Loader(alone, store.packed("t", 4, **options).subset([0, 1]), batch_size=1)
        with pytest.raises(ArgumentError, match="another data set"):
            other.load_state_dict(state)


DOCS = documents(np.random.default_rng(1).integers(0, 40, 8000))


@pytest.mark.mpi
@pytest.mark.parametrize("method", ["best-fit", "concat"])
def test_any_placement_and_rank_count_gives_the_same_rows(world, alone, folder, spread, method):
    if world.rank == 0:
        table = pyarrow.table({"t": pyarrow.LargeListArray.from_arrays(DOCS.offsets, DOCS.values)})
        pyarrow.parquet.write_table(table, folder / "t.parquet", row_group_size=500)
    world.barrier()

    def packed(store):
        return store.subset(slice(5, None)).packed("t", 16, method=method, separator=END)

    wanted = packed(Store.from_arrays(alone, {"t": DOCS}))[:]
    for store in (
        spread({"t": DOCS}, placement="sharded", shards="random"),
        spread({"t": DOCS}, placement="sharded", compression="lz4"),
        Store.open(world, folder / "t.parquet", placement="mapped"),
    ):
        view = packed(store)
        assert same(view[:], wanted)
        for shuffle in "blocks", "local":
            loader, seen = Loader(world, view, batch_size=700, shuffle=shuffle), []
            for batch in loader:
                assert same(batch, {name: rows[loader.indices] for name, rows in wanted.items()})
                seen += loader.indices.tolist()
            assert sorted(world.comm.allreduce(seen)) == list(range(len(view)))


@pytest.mark.mpi
@pytest.mark.parametrize("placement", ["sharded", "mapped"])
def test_a_flat_token_file(world, folder, placement):
    if world.rank == 0:
        np.arange(1000, dtype=np.uint16).tofile(folder / "t.bin")
    world.barrier()
    with Store.open(
        world, {"t": Field(folder / "t.bin", raw="uint16")}, placement=placement
    ) as store:
        rows = store.packed("t", 101, method="concat", overlap=1, pad=PAD)[:]
    assert pieces_of(rows) == [[list(range(k, min(k + 101, 1000)))] for k in range(0, 1000, 100)]


@pytest.mark.mpi
def test_only_a_piece_of_a_long_document_travels(world, nodes, spread):
    store = spread({"t": documents([100_000] * world.size)}, placement="sharded")
    packed = store.packed("t", 100)
    assert packed[[3, -1]]["t"][:, 0].tolist() == [310, 100_000 * world.size - 90]
    assert 0 < store.stats().bytes_moved < 1000


@pytest.mark.mpi
def test_rows_go_to_where_their_documents_lie(world, nodes, spread):
    store = spread({"t": DOCS}, placement="sharded")
    for _ in Loader(world, store.packed("t", 16), batch_size=128):
        pass
    stats = store.stats(total=True)
    assert stats.remote_samples < 0.1 * (stats.local_samples + stats.remote_samples)


@pytest.mark.mpi
def test_the_ranks_must_agree(world, several, spread):
    with pytest.raises(MismatchError, match="length"):
        spread({"t": DOCS}).packed("t", 16 + world.rank)
