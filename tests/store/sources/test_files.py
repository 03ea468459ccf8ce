import gzip
import struct

import h5py
import netCDF4
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcload import ArgumentTypeError, DataError, Field, Store

pytestmark = pytest.mark.mpi
ROWS = np.arange(23 * 6, dtype=np.int32).reshape(23, 2, 3)
LISTS = [list(range(k % 4)) for k in range(23)]


def save(path, array, **options):
    with path.open("wb") as file:
        np.save(file, array, **options)


def idx(array):
    return struct.pack(">2xBB3I", 0x0C, 3, *array.shape) + array.astype(">i4").tobytes()


def hdf5(path, data, attrs=(), userblock=None, **options):
    with h5py.File(path, "w", userblock_size=userblock) as file:
        file.create_dataset("group/x", data=data, **options).attrs.update(attrs)


def netcdf(path, values, dtype="i4", fill=-999, **attrs):
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(f"d{k}", n).name for k, n in enumerate(values.shape)]
        variable = file.createVariable("x", dtype, axes, zlib=True, fill_value=fill)
        variable.setncatts(attrs)
        variable[:] = values


def parquet(path, column):
    pq.write_table(pa.table({"x": column, "other": range(len(column))}), path, row_group_size=5)


def npz(path, write=np.savez, array=ROWS):
    with path.open("wb") as file:
        write(file, x=array, other=ROWS[:3])


def array_typed(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (23, 2), np.dtype((np.int32, 3)))[...] = ROWS


def virtual(path, source="source.h5", key="group/x"):
    hdf5(path.with_name("source.h5"), ROWS)
    layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
    layout[:] = h5py.VirtualSource(source, key, ROWS.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def strange_filter(path):
    with h5py.File(path, "w") as file:
        data = file.create_dataset("x", (4,), "i4", compression=32008, allow_unknown_filter=True)
        data.id.write_direct_chunk((0,), bytes(16))


WRITERS = {
    "hdf5, user block": lambda p: hdf5(p, ROWS, userblock=4096),
    "hdf5, array type": array_typed,
    "hdf5, virtual": virtual,
    "netcdf, in range": lambda p: netcdf(p, ROWS, fill=None, valid_range=np.int32([0, 137])),
    "npy": lambda p: save(p, ROWS),
    "npy, big-endian": lambda p: save(p, ROWS.astype(">i4")),
    "npy, Fortran": lambda p: save(p, np.asfortranarray(ROWS)),
    "npz": npz,
    "npz, compressed Fortran": lambda p: npz(p, np.savez_compressed, np.asfortranarray(ROWS)),
    "idx": lambda p: p.write_bytes(idx(ROWS)),
    "idx, gzip": lambda p: p.write_bytes(gzip.compress(idx(ROWS))),
    "hdf5": lambda p: hdf5(p, ROWS),
    "hdf5, chunked": lambda p: hdf5(p, ROWS.astype(">i4"), chunks=(4, 1, 3), compression="gzip"),
    "hdf5, whole rows": lambda p: hdf5(
        p, ROWS.astype(">i4"), chunks=(4, 2, 3), compression="gzip", shuffle=True
    ),
    "netcdf": lambda p: netcdf(p, ROWS),
    "parquet": lambda p: parquet(p, pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)),
}


@pytest.fixture
def written(world, folder):
    def written(write, name="data [1]"):
        if world.rank == 0:
            write(folder / name)
        world.barrier()
        return folder / name

    return written


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_rows(world, written, kind):
    path = written(WRITERS[kind])
    for placement in "replicated", "sharded":
        with Store.open(world, {"x": path}, placement=placement) as store:
            np.testing.assert_array_equal(store[::-1]["x"], ROWS[::-1], strict=True)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_truncated_file_is_named_on_every_rank(world, written, kind):
    def cut(path):
        WRITERS[kind](path)
        path.write_bytes(path.read_bytes()[:-20])

    with pytest.raises(DataError, match=r"data \[1\].*truncated"):
        Store.open(world, {"x": written(cut)})


@pytest.mark.parametrize("placement", ["replicated", "sharded", "mapped"])
def test_listed_images_come_in_the_order_of_the_list(world, written, placement):
    names = ["b.jpg", "a.png", "c.jpg", "b.jpg"]
    paths = [written(lambda path: path.write_text(path.name), name) for name in names]
    fields = {"image": Field(paths), "path": Field(paths)}
    with Store.open(world, fields, placement=placement) as store:
        for rows in store[::-1].values():
            assert [bytes(row).decode() for row in rows] == names[::-1]
    with pytest.raises(ArgumentTypeError, match=r"Several paths go in Field"):
        Store.open(world, paths)


@pytest.mark.parametrize("placement", ["replicated", "sharded", "mapped"])
def test_parts_come_in_natural_order(world, written, folder, placement):
    for number, part in {
        1: ROWS[:4],
        2: ROWS[4:5].astype(">i4"),
        3: ROWS[:0],
        10: ROWS[5:],
    }.items():
        written(lambda path, part=part: save(path, part), f"part-{number}.npy")
    with Store.open(world, {"x": f"{folder}/part-*.npy"}, placement=placement) as store:
        assert store.placement == placement
        np.testing.assert_array_equal(store[::-1]["x"], ROWS[::-1], strict=True)


@pytest.mark.parametrize("kind", ["parquet", "hdf5"])
def test_variable_length_rows(world, written, kind):
    rows = np.array([np.array(row, np.int64) for row in LISTS], object)
    path = written(
        (lambda p: parquet(p, LISTS))
        if kind == "parquet"
        else (lambda p: hdf5(p, rows, dtype=h5py.vlen_dtype(np.int64)))
    )
    with Store.open(world, {"x": path}, placement="sharded") as store:
        assert [row.tolist() for row in store[::-1]["x"]] == LISTS[::-1]


@pytest.mark.parametrize("row", [[1, 2], [[1, 2], [3, 4]]])
def test_a_part_of_empty_lists_takes_the_others_form(world, written, folder, row):
    written(lambda p: parquet(p, [[], []]), "part-1")
    written(lambda p: parquet(p, [row]), "part-2")
    with Store.open(world, {"x": folder / "part-*"}) as store:
        assert [each.tolist() for each in store[:]["x"]] == [[], [], row]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_names_of_records_in_any_script(world, written):
    records = np.ones(5, [("温度", "f4"), ("n", "i2")])
    with Store.open(world, {"x": written(lambda p: save(p, records))}) as store:
        np.testing.assert_array_equal(store[:]["x"], records, strict=True)


def test_a_piece_that_came_whole_is_routed_in_parts(world, written, monkeypatch):
    monkeypatch.setattr("hpcload.store.schema.PIECE_BYTES", 70)
    path = written(WRITERS["npz, compressed Fortran"])
    with Store.open(world, {"x": path}, placement="sharded", shards="random") as store:
        np.testing.assert_array_equal(store[:]["x"], ROWS)


def test_text_comes_as_utf8(world, written):
    path = written(lambda p: parquet(p, ["é", "", "abc"]))
    with Store.open(world, {"text": (path, "x")}) as store:
        assert [bytes(row).decode() for row in store[:]["text"]] == ["é", "", "abc"]


def test_packed_netcdf_is_unpacked(world, written):
    path = written(lambda p: netcdf(p, ROWS / 4 + 270, "i2", scale_factor=0.25, add_offset=270.0))
    with Store.open(world, {"x": path}) as store:
        np.testing.assert_array_equal(store[:]["x"], ROWS / 4 + 270)


def test_floats_that_were_never_written_are_nan(world, written):
    path = written(lambda p: netcdf(p, np.ma.masked_equal(ROWS, 137), "f4", None))
    with Store.open(world, {"x": path}) as store:
        np.testing.assert_array_equal(store[:]["x"], np.where(ROWS == 137, np.nan, ROWS))


def test_a_valid_limit_is_rounded_as_the_values(world, written):
    values = np.full(5, np.pi, np.float32)
    with Store.open(
        world, {"x": written(lambda p: hdf5(p, values, {"valid_max": np.pi}))}
    ) as store:
        assert (store[:]["x"] == values).all()


def test_a_chunk_is_decoded_once_a_rank(world, written, monkeypatch):
    monkeypatch.setattr("hpcload.store.schema.PIECE_BYTES", 70)
    path, reads, read = written(WRITERS["hdf5, chunked"]), [], h5py.Dataset.read_direct

    def spy(dataset, out, rows):
        reads.extend({row // 4 for row in range(rows[0].start, rows[0].stop)})
        read(dataset, out, rows)

    monkeypatch.setattr(h5py.Dataset, "read_direct", spy)
    Store.open(world, {"x": path}).close()
    assert reads and len(reads) == len(set(reads))


@pytest.mark.parametrize(
    ("write", "key", "message"),
    [
        (lambda p: None, None, "no such file"),
        (lambda p: p.touch(), None, "empty"),
        (lambda p: p.write_text("1,2\n"), None, "not .npy"),
        (npz, "y", "no key 'y'.*'x', 'other'"),
        (WRITERS["hdf5"], "y", "no key 'y'.*'group/x'"),
        (WRITERS["parquet"], "y", "no key 'y'.*'x', 'other'"),
        (lambda p: save(p, np.array([{}], object), allow_pickle=True), None, "Python objects"),
        (lambda p: parquet(p, [*range(22), None]), None, "nulls"),
        (lambda p: parquet(p, [*LISTS, [None]]), None, "nulls"),
        (lambda p: netcdf(p, np.ma.masked_equal(ROWS, 137)), None, "nulls"),
        (lambda p: netcdf(p, np.ma.masked_equal(ROWS, 137), "i2", None), None, "value -32767"),
        (lambda p: netcdf(p, np.ma.masked_equal(ROWS, 137), "u8", None), None, "nulls"),
        (lambda p: netcdf(p, ROWS, valid_range=np.int32([0, 136])), None, "valid limit 136"),
        (lambda p: netcdf(p, ROWS, valid_min=1), None, "valid limit 1"),
        (lambda p: hdf5(p, ROWS, {"scale_factor": [1, 2, 3]}), None, "must be one number"),
        (lambda p: virtual(p, "gone.h5"), None, "gone.h5 is missing"),
        (lambda p: virtual(p, key="y"), None, "source.h5 has no 'y'"),
        (strange_filter, None, "filter 32008"),
    ],
)
def test_bad_files(world, written, write, key, message):
    with pytest.raises(DataError, match=rf"data \[1\].*{message}"):
        Store.open(world, {"x": (written(write), key)})


def test_files_that_do_not_go_together(world, written, folder):
    one = written(lambda p: save(p, ROWS), "a1.npy")
    two = written(lambda p: save(p, ROWS[1:, 0]), "a2.npy")
    with pytest.raises(DataError, match=r"a2.npy\) has 22 rows but 'x' .*a1.npy\) has 23"):
        Store.open(world, {"x": one, "y": two})
    with pytest.raises(DataError, match=r"a2.npy are int32 of shape \(3\).*a1.npy"):
        Store.open(world, {"x": folder / "a*.npy"})
