"""A shared mapping of a file, aligned so that the kernel can back it with huge pages."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.errno cimport errno
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy
from posix.fcntl cimport fcntl
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_NONE, PROT_READ,
    PROT_WRITE, madvise, mmap, munmap
)
from posix.unistd cimport close

import os
import resource

cdef extern from "<fcntl.h>":
    int F_DUPFD_CLOEXEC

cdef extern from "<sys/syscall.h>":
    long SYS_memfd_create

cdef extern from "<unistd.h>":
    long syscall(long number, ...)

cdef extern from "<sys/mman.h>":
    int MREMAP_MAYMOVE, MREMAP_FIXED
    void *mremap(void *old, size_t old_size, size_t new_size, int flags, ...)

cdef enum:
    MEMFD_CLOEXEC = 1
    HUGE = 2097152
    # MADV_POPULATE_WRITE and MADV_COLLAPSE (Linux 6.1); older headers lack the names.
    POPULATE = 23
    COLLAPSE = 25
    MOST_KEPT = 128  # open descriptors, since a job may have thousands of stores

cdef int kept = 0


def nameless_file():
    """Return a new memfd. Pythons built for an old glibc, as conda's are, have no call for it."""
    cdef long fd = syscall(SYS_memfd_create, <const char *>b"hpcload", <int>MEMFD_CLOEXEC)
    if fd < 0:
        raise OSError(errno, os.strerror(errno))
    return fd


@cython.no_gc_clear  # which would forget the descriptor
cdef class Mapping:
    """The first `nbytes` of the file `fd`, as a buffer. The last reference unmaps it.

    It keeps a duplicate `descriptor`, by which a child process can map the file. That is None once
    other mappings hold `MOST_KEPT`, or an eighth of the process's limit.
    """

    cdef readonly object descriptor
    cdef void *reserved
    cdef char *data
    cdef char *aside  # the file's pages, while `data` is private
    cdef size_t nbytes
    cdef object __weakref__

    def __cinit__(self, int fd, size_t nbytes):
        global kept
        self.nbytes = nbytes
        self.reserved = mmap(NULL, nbytes + HUGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        self.data = <char *>((<uintptr_t>self.reserved + HUGE - 1) // HUGE * HUGE)
        if self.reserved == MAP_FAILED or MAP_FAILED == mmap(
            self.data, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0
        ):
            raise OSError(errno, os.strerror(errno))
        if kept < min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, MOST_KEPT):
            copy = fcntl(fd, F_DUPFD_CLOEXEC, 0)
            if copy >= 0:
                self.descriptor = copy
                kept += 1

    def __dealloc__(self):
        global kept
        if self.descriptor is not None:
            close(self.descriptor)
            kept -= 1
        if self.reserved != NULL and self.reserved != MAP_FAILED:
            munmap(self.reserved, self.nbytes + HUGE)
        if self.aside != NULL:
            munmap(self.aside, self.nbytes)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, False, flags)

    def use_huge_pages(self, size_t start, size_t stop):
        """Ask for the huge pages that begin within a range. If refused, small pages remain."""
        cdef size_t at = (start + HUGE - 1) // HUGE * HUGE
        with nogil:
            while at < stop and at + HUGE <= self.nbytes:
                # Only a range that has a page can be collapsed.
                if madvise(self.data + at, 1, POPULATE) or madvise(self.data + at, HUGE, COLLAPSE):
                    break
                at += HUGE

    def make_private(self):
        """Put this process's own copy at the same addresses, so that all views of it follow."""
        cdef void *aside = mremap(self.data, 0, self.nbytes, MREMAP_MAYMOVE)
        if aside == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.aside = <char *>aside
        cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED
        if mmap(self.data, self.nbytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        memcpy(self.data, self.aside, self.nbytes)

    def make_shared(self, size_t start=0, size_t stop=0):
        """Undo `make_private`, if need be. A range of the copy is first written to the file."""
        if self.aside == NULL:
            return
        if start < min(stop, self.nbytes):
            memcpy(self.aside + start, self.data + start, min(stop, self.nbytes) - start)
        cdef int flags = MREMAP_MAYMOVE | MREMAP_FIXED
        if mremap(self.aside, self.nbytes, self.nbytes, flags, self.data) == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.aside = NULL
