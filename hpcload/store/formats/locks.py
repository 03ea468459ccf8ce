"""Locks for libraries that several readers use."""

import threading

NETCDF = threading.RLock()  # netCDF4 releases the GIL, but its C library is not thread-safe
