import concurrent.futures

import h5py
import netCDF4
import numpy as np
import pytest

from hpcload.store.grids import lazy_arrays


class Unknown:
    """An array that may be netCDF4's, which calls its C library for any unknown attribute."""

    def __getattr__(self, name):
        raise AssertionError(f"{name} was looked up outside the lock")

    def __getitem__(self, index):
        # As xarray's h5netcdf backend does on another thread, while it has xarray's lock.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(h5py.h5p.create, h5py.h5p.FILE_ACCESS).result(timeout=20)
        pool.shutdown()
        return np.arange(4)[index]


def test_a_read_asks_for_no_attribute_and_may_wait_for_h5py():
    if netCDF4.__hdf5libversion__ == h5py.version.hdf5_version:
        pytest.skip("h5py may share netCDF4's HDF5, and must then be kept out")
    assert lazy_arrays.read(Unknown(), (slice(1, 3),)).tolist() == [1, 2]
