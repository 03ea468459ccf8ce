"""Read-only mappings of many files, which hold no file descriptors."""

from libc.errno cimport errno
from libc.stdint cimport int64_t, uint8_t
from libc.stdlib cimport calloc, free
from posix.mman cimport MADV_WILLNEED, MAP_FAILED, MAP_SHARED, PROT_READ, madvise, mmap, munmap
from posix.resource cimport getrusage, rusage
from posix.types cimport off_t

import os
import sys

import numpy as np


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


cdef extern from "<fcntl.h>" nogil:
    enum: POSIX_FADV_WILLNEED
    int posix_fadvise(int fd, off_t start, off_t length, int advice)


cdef extern from "<sys/resource.h>" nogil:
    enum: RUSAGE_THREAD


cdef int64_t PAGE = os.sysconf("SC_PAGE_SIZE")
# Linux truncates a request to prefetch at the device's read-ahead size, which by default is this.
cdef int64_t AT_ONCE = max(1 << 17, PAGE)
cdef bint guarded = False
cdef int64_t in_use = 0


def maps_in_use():
    """Return how many files this process has mapped."""
    return in_use


def disk_reads():
    """Return a count that rises whenever this thread makes the kernel read from storage."""
    cdef rusage usage
    getrusage(RUSAGE_THREAD, &usage)
    return usage.ru_inblock + usage.ru_majflt


def total(const int64_t[::1] lengths):
    """Return their sum. For one batch, NumPy's call costs too much."""
    cdef int64_t i, result = 0
    for i in range(lengths.shape[0]):
        result += lengths[i]
    return result


def page_runs(const int64_t[:] files, const int64_t[:] starts, const int64_t[:] lengths):
    """Return three rows: the files, starts and lengths of the whole pages that hold some spans.

    A span that starts within the previous run, or right after it, extends that run.
    """
    cdef int64_t i, start, stop, last = -1
    result = np.empty((3, files.shape[0]), np.int64)
    cdef int64_t[:, ::1] runs = result
    for i in range(files.shape[0]):
        if lengths[i] <= 0:
            continue
        start = starts[i] // PAGE * PAGE
        stop = (starts[i] + lengths[i] + PAGE - 1) // PAGE * PAGE
        if last >= 0 and runs[0, last] == files[i] and 0 <= start - runs[1, last] <= runs[2, last]:
            runs[2, last] = max(runs[2, last], stop - runs[1, last])
        else:
            last += 1
            runs[0, last] = files[i]
            runs[1, last] = start
            runs[2, last] = stop - start
    return result[:, : last + 1]


def will_need(int fd, const int64_t[::1] starts, const int64_t[::1] lengths):
    """Have the kernel begin to read runs of pages of an open file."""
    cdef int64_t i, at, stop
    with nogil:
        for i in range(starts.shape[0]):
            at = starts[i]
            stop = at + lengths[i]
            while at < stop:
                posix_fadvise(fd, at, min(stop - at, AT_ONCE), POSIX_FADV_WILLNEED)
                at += AT_ONCE


cdef class FileMaps:
    """A table of the mappings of `count` files, which are unmapped when it is freed."""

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
        last_bytes = b""
        if size >= 8:
            last_bytes = os.pread(fd, 8, size - 8)
        cdef int64_t tail = int.from_bytes(last_bytes, sys.byteorder, signed=True)
        if self.maps[file].data != NULL:
            return
        cdef void *data = <void *>self  # an empty file cannot be mapped, but must not be NULL
        if size:
            data = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0)
        if data == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.maps[file] = hl_map(<const char *>data, size, tail)
        in_use += size > 0

    def unmapped(self, const int64_t[::1] files):
        """Return those of `files` that have not been added."""
        return {files[i] for i in range(files.shape[0]) if self.maps[files[i]].data == NULL}

    def will_need(
        self, const int64_t[::1] files, const int64_t[::1] starts, const int64_t[::1] lengths
    ):
        """Prefetch runs of pages, so that a later page fault on them causes no read-around."""
        cdef int64_t i, at, stop
        cdef hl_map *mapped
        with nogil:
            for i in range(files.shape[0]):
                mapped = &self.maps[files[i]]
                at = starts[i]
                stop = min(at + lengths[i], mapped.size)
                while at < stop:
                    madvise(<void *>(mapped.data + at), min(stop - at, AT_ONCE), MADV_WILLNEED)
                    at += AT_ONCE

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
