"""Read-only mappings of many files, which hold no file descriptors."""

from libc.errno cimport errno
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mmap, munmap

import os
import sys


cdef extern from "guard.h" nogil:
    ctypedef struct hl_map:
        const char *data
        int64_t size
        int64_t tail
    void hl_install_guard()
    int64_t hl_copy_mapped(
        const hl_map *maps, const int64_t *files, const int64_t *starts, const int64_t *lengths,
        int64_t count, char *out
    )


cdef bint guarded = False
cdef int64_t in_use = 0


def maps_in_use():
    """Return how many files this process has mapped."""
    return in_use


cdef class FileMaps:
    """Room for the mappings of `count` files. The last reference unmaps them."""

    cdef hl_map *maps
    cdef int64_t count

    def __cinit__(self, int64_t count):
        global guarded
        self.maps = <hl_map *>calloc(count + 1, sizeof(hl_map))
        if self.maps == NULL:
            raise MemoryError()
        self.count = count
        if not guarded:
            guarded = True
            hl_install_guard()

    def __dealloc__(self):
        global in_use
        for k in range(self.count):
            if self.maps[k].size:
                munmap(<void *>self.maps[k].data, self.maps[k].size)
                in_use -= 1
        free(self.maps)

    def add(self, int64_t file, int fd, int64_t size):
        """Map an open file as number `file`, unless another thread has."""
        global in_use
        cdef int64_t tail = int.from_bytes(
            os.pread(fd, 8, size - 8) if size >= 8 else b"", sys.byteorder, signed=True
        )
        if self.maps[file].data != NULL:
            return
        cdef void *data = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0) if size else <void *>self
        if data == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.maps[file] = hl_map(<const char *>data, size, tail)
        in_use += size > 0

    def unmapped(self, const int64_t[::1] files):
        """Return those of `files` that have not been added."""
        return {files[i] for i in range(files.shape[0]) if self.maps[files[i]].data == NULL}

    def copy(
        self,
        const int64_t[::1] files,
        const int64_t[::1] starts,
        const int64_t[::1] lengths,
        uint8_t[::1] out,
    ):
        """Lay valid spans end to end in `out`. Return a file that was seen to change, or None."""
        cdef int64_t bad
        with nogil:
            bad = hl_copy_mapped(
                self.maps, &files[0], &starts[0], &lengths[0], files.shape[0], <char *>&out[0]
            )
        return None if bad < 0 else files[bad]
