"""A pool of batch buffers. One is reused once nothing refers to it, while it is still in cache."""

cimport numpy as cnp
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

import numpy as np

cnp.import_array()


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject *item)


cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        type kind, cnp.dtype dtype, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides,
        void *data, int flags, PyObject *template
    )


cdef enum:
    LINE = 64
    MAX_DIMS = 64


cdef class Buffers:
    """Allocates arrays of rows of one shape and dtype, and pools up to `keep` of their blocks.

    Any thread may call `take`, which holds the GIL.
    """

    cdef list blocks
    cdef cnp.dtype dtype
    cdef cnp.npy_intp shape[MAX_DIMS]
    cdef Py_ssize_t width, keep
    cdef int ndim

    def __init__(self, tuple row_shape, dtype, Py_ssize_t keep):
        self.blocks = []
        self.dtype = np.dtype(dtype)
        self.keep = keep
        self.ndim = 1
        self.width = self.dtype.itemsize
        for length in row_shape:
            self.shape[self.ndim] = length
            self.ndim += 1
            self.width *= length

    cdef cnp.ndarray _block(self, Py_ssize_t nbytes):
        cdef Py_ssize_t i
        cdef cnp.ndarray block
        for i in range(len(self.blocks)):
            # Every view and tensor of a batch refers to its block, so a count of 1 means unused.
            if Py_REFCNT(PyList_GET_ITEM(self.blocks, i)) == 1:
                block = self.blocks[i]
                if block.shape[0] < nbytes:
                    block = self.blocks[i] = np.empty(nbytes, np.uint8)
                return block
        block = np.empty(nbytes, np.uint8)
        if len(self.blocks) < self.keep:
            self.blocks.append(block)
        return block

    def take(self, Py_ssize_t rows):
        """Return an uninitialised array of `rows` rows that begins on a cache line."""
        cdef cnp.ndarray block = self._block(rows * self.width + LINE)
        cdef uintptr_t start = (<uintptr_t>cnp.PyArray_DATA(block) + LINE - 1) // LINE * LINE
        cdef cnp.npy_intp shape[MAX_DIMS]
        memcpy(shape, self.shape, self.ndim * sizeof(cnp.npy_intp))
        shape[0] = rows
        Py_INCREF(self.dtype)  # the call steals it
        array = PyArray_NewFromDescr(
            np.ndarray, self.dtype, self.ndim, shape, NULL, <void *>start, cnp.NPY_ARRAY_CARRAY,
            NULL
        )
        cnp.set_array_base(array, block)
        return array
