"""Locks for libraries that several readers use."""

import threading

NETCDF = threading.RLock()  # netCDF4 lets go of the GIL, but its C library is not thread-safe
