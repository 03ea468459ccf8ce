import itertools

import dask.array
import h5py
import netCDF4
import nibabel
import numpy as np
import pytest
import xarray as xr
import zarr

from hpcload import ArgumentError, ArgumentTypeError, DataError, Loader, MismatchError, Store

pytestmark = pytest.mark.mpi
SHAPES = (9, 11, 7), (4, 5, 6), (13, 5, 8)
SIZE = 4, 5, 3
IMAGES = [np.random.default_rng(0).integers(0, 99, (2, *shape), np.int16) for shape in SHAPES]
MASKS = [image[0] > 50 for image in IMAGES]


def cut(array, offsets, size=SIZE):
    return array[(..., *(slice(at, at + n) for at, n in zip(offsets, size, strict=True)))]


def as_kind(kind, path, array):
    chunks = 1, 3, 4, 5
    if kind == "zarr":
        return zarr.create_array(path, data=array, chunks=chunks)
    if kind == "dask":
        return dask.array.from_array(array, chunks)
    if kind == "memory map":
        np.save(f"{path}.npy", array)
        return np.load(f"{path}.npy", mmap_mode="r")
    if kind == "nibabel":
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), f"{path}.nii.gz")
        return nibabel.load(f"{path}.nii.gz").dataobj
    xr.Dataset({"v": (list("czyx"), array)}).to_netcdf(path, encoding={"v": {"chunksizes": chunks}})
    if kind == "xarray":
        return xr.open_dataset(path).v
    return h5py.File(path)["v"] if kind == "h5py" else netCDF4.Dataset(path)["v"]


@pytest.mark.parametrize(
    "kind", ["zarr", "dask", "memory map", "nibabel", "xarray", "h5py", "netCDF4"]
)
def test_tiles_cover_each_array(world, tmp_path, kind):
    images = [as_kind(kind, tmp_path / str(k), each) for k, each in enumerate(IMAGES)]
    origins = [
        [number, *offsets]
        for number, shape in enumerate(SHAPES)
        for offsets in itertools.product(
            *(sorted({*range(0, n - k, k), n - k}) for n, k in zip(shape, SIZE, strict=True))
        )
    ]
    for options in [{}, {"cache_bytes": 300}, {"placement": "sharded"}][
        : 3 if kind == "h5py" else 1
    ]:
        rows = Store.from_patches(world, {"image": images, "mask": MASKS}, SIZE, **options)[:]
        assert rows["origin"].tolist() == origins
        for name, arrays in ("image", IMAGES), ("mask", MASKS):
            right = np.stack([cut(arrays[number], offsets) for number, *offsets in origins])
            np.testing.assert_array_equal(rows[name], right, strict=True)


class Endless:
    """Each value tells its place."""

    shape = 10**5, 10**5
    chunks = 400, 200
    dtype = np.dtype(np.int32)

    def __init__(self):
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        rows, columns = (np.arange(part.start, part.stop, dtype=np.int32) for part in index)
        return rows[:, None] * 1000 + columns


def test_random_crops_need_no_index_and_blocks_keep_neighbours(world):
    array = Endless()
    store = Store.from_patches(world, {"x": [array]}, 16, stride=1)
    assert len(store) == (10**5 - 15) ** 2
    loader = Loader(world, store, global_batch_size=32, shuffle="blocks")
    array.reads.clear()
    origins = []
    for batch in loader.steps(30):
        origins += batch["origin"].tolist()
        assert (batch["x"][:, 3, 2] == (batch["origin"][:, 1:] + [3, 2]) @ [1000, 1]).all()
    origins = [tuple(each) for some in world.comm.allgather(origins) for each in some]
    assert len(set(origins)) == 960
    assert len(array.reads) <= 4 * 64  # the chunks round each lane's place, for 960 patches
    assert all(rows.start % 400 == columns.start % 200 == 0 for rows, columns in array.reads)
    assert len({row % 400 // 40 for _, row, _ in origins}) == 10  # spread within the chunks


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_an_epoch_has_every_position_once(world, shuffle):
    images = [dask.array.from_array(each[0, 0], (4, 3)) for each in IMAGES]
    store = Store.from_patches(world, {"x": images}, (2, 3), stride=1)
    for view in store, store.split([0.7, 0.3])[0]:
        seen = []
        for batch in Loader(world, view, global_batch_size=9, shuffle=shuffle):
            for patch, (number, *offsets) in zip(batch["x"], batch["origin"], strict=True):
                np.testing.assert_array_equal(patch, cut(IMAGES[number][0, 0], offsets, (2, 3)))
                seen.append((number, *offsets))
        seen = [each for some in world.comm.allgather(seen) for each in some]
        assert len(seen) == len(set(seen)) == len(view)
    assert len(store) == 10 * 5 + 4 * 4 + 4 * 6


def test_a_scaled_image_has_the_dtype_of_its_values(world, tmp_path):
    image = nibabel.Nifti1Image(IMAGES[0][0], np.eye(4))
    image.header.set_slope_inter(0.5, 1)
    nibabel.save(image, tmp_path / "a.nii")
    arrays = [IMAGES[1][0], nibabel.load(tmp_path / "a.nii").dataobj]
    store = Store.from_patches(world, {"x": arrays}, SIZE)
    np.testing.assert_array_equal(store[2]["x"], cut(IMAGES[0][0], (0, 0, 0)) / 2 + 1)


@pytest.mark.parametrize(
    ("arrays", "size", "cause"),
    [
        ({"x": IMAGES}, (5, 5, 5), "array 1.*smaller than a patch"),
        ({"x": IMAGES, "y": MASKS[::-1]}, SIZE, "array 0 of field 'y' ends in the shape"),
        ({"x": IMAGES, "y": MASKS[:2]}, SIZE, "'y' has 2 arrays"),
        ({"x": [IMAGES[0], MASKS[1]]}, SIZE, "array 1.*may differ only"),
        ({"x": {"a": IMAGES[0]}}, SIZE, "needs a list of arrays"),
        ({"origin": IMAGES}, SIZE, "rename yours"),
        ({"x": IMAGES}, (4, 0), "size"),
    ],
)
def test_refusals(world, arrays, size, cause):
    with pytest.raises((DataError, ArgumentError, ArgumentTypeError), match=cause):
        Store.from_patches(world, arrays, size)


def test_ranks_with_arrays_in_other_orders_are_refused(world, several):
    arrays = [IMAGES[0], IMAGES[0] + 1][:: -1 if world.rank else 1]
    with pytest.raises(MismatchError, match="array 0 of 'x' has other values"):
        Store.from_patches(world, {"x": arrays}, SIZE)
