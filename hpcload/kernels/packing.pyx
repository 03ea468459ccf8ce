"""Plan which pieces of documents share a row, and make such rows.

Stored loader states depend on the plan, so it never changes.
"""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

import numpy as np


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t word)
    void prefetch "__builtin_prefetch"(const void *address)


cdef enum:
    AHEAD = 4  # pieces


# The open rows, indexed by their free space. A row's id is the document that opened it.
ctypedef struct Rooms:
    int64_t *top  # for each size, a stack of rows
    int64_t *below  # for each row, the next in its stack
    uint64_t *sizes  # a bit for each stack that has a row
    uint64_t *words  # a bit for each word of `sizes` that is not 0
    int64_t word_count


cdef inline void _push(Rooms *rooms, int64_t room, int64_t row) noexcept nogil:
    rooms.below[row] = rooms.top[room] if rooms.sizes[room >> 6] >> (room & 63) & 1 else -1
    rooms.top[room] = row
    rooms.sizes[room >> 6] |= 1ULL << (room & 63)
    rooms.words[room >> 12] |= 1ULL << (room >> 6 & 63)


cdef inline int64_t _pop(Rooms *rooms, int64_t room) noexcept nogil:
    cdef int64_t row = rooms.top[room]
    rooms.top[room] = rooms.below[row]
    if rooms.top[room] < 0:
        rooms.sizes[room >> 6] &= ~(1ULL << (room & 63))
        if not rooms.sizes[room >> 6]:
            rooms.words[room >> 12] &= ~(1ULL << (room >> 6 & 63))
    return row


cdef inline int64_t _tightest(const Rooms *rooms, int64_t size) noexcept nogil:
    # The least room of at least `size`, or 0 if no row has that much.
    cdef uint64_t bits = rooms.sizes[size >> 6] >> (size & 63)
    cdef int64_t word = (size >> 6) + 1, group = word >> 6
    if bits:
        return size + lowest_bit(bits)
    bits = rooms.words[group] >> (word & 63) << (word & 63)
    while not bits:
        group += 1
        if group == rooms.word_count:
            return 0
        bits = rooms.words[group]
    word = group * 64 + lowest_bit(bits)
    return word * 64 + lowest_bit(rooms.sizes[word])


def best_fit(const int64_t[::1] offsets, int64_t length, int64_t run_tokens):
    """Pack the documents that `offsets` cuts from a stream into rows, by best-fit decreasing.

    A run of consecutive documents ends once it has `run_tokens`, and no row spans two. Return where
    in the stream each piece starts, and the first piece of each row. Rows come in the order of
    their first and longest piece.
    """
    cdef int64_t n = offsets.shape[0] - 1, most = n + offsets[n] // length
    # Pages that stay untouched cost nothing, so each array has the most that it could need.
    cdef int64_t[::1] starts = np.empty(most + 1, np.int64), firsts = np.empty(most + 1, np.int64)
    cdef int64_t[:, ::1] links = np.empty((4, n + 1), np.int64)
    cdef int64_t[::1] same_size = links[0], following = links[1], tail = links[2]
    cdef uint8_t[::1] opens = np.empty(n + 1, np.uint8)
    cdef int64_t[::1] by_size = np.full(length, -1, np.int64), top = np.empty(length, np.int64)
    cdef uint64_t[::1] sizes = np.zeros(length // 64 + 1, np.uint64)
    cdef uint64_t[::1] words = np.zeros(length // 4096 + 2, np.uint64)
    cdef Rooms rooms = Rooms(&top[0], &links[3, 0], &sizes[0], &words[0], words.shape[0])
    cdef int64_t first = 0, count, pieces = 0, rows = 0, k, size, room, row, at
    cdef const int64_t *run
    with nogil:
        while first < n:
            run = &offsets[first]
            count = 1
            while first + count < n and run[count] - run[0] < run_tokens:
                count += 1
            # Bucket the documents by the size of their last piece, which does not fill a row.
            for k in range(count - 1, -1, -1):
                size = (run[k + 1] - run[k]) % length
                same_size[k] = by_size[size]
                following[k] = -1
                opens[k] = False
                by_size[size] = k
            by_size[0] = -1
            # Put each, the longest first, in the open row that it fills best.
            for size in range(length - 1, 0, -1):
                k = by_size[size]
                by_size[size] = -1
                while k >= 0:
                    room = _tightest(&rooms, size)
                    if room:
                        row = _pop(&rooms, room)
                        following[tail[row]] = k
                    else:
                        row = k
                        room = length
                        opens[k] = True
                    tail[row] = k
                    if room > size:
                        _push(&rooms, room - size, row)
                    k = same_size[k]
            sizes[:] = 0
            words[:] = 0
            # Write the rows out: each document's full rows, then the row that it opened.
            for row in range(count):
                for at in range((run[row + 1] - run[row]) // length):
                    firsts[rows] = pieces
                    starts[pieces] = run[row] + at * length
                    rows += 1
                    pieces += 1
                if opens[row]:
                    firsts[rows] = pieces
                    rows += 1
                    k = row
                    while k >= 0:
                        starts[pieces] = run[k + 1] - (run[k + 1] - run[k]) % length
                        pieces += 1
                        k = following[k]
            first += count
        firsts[rows] = pieces
    return starts.base[:pieces], firsts.base[:rows + 1]


def find_pieces(
    const int64_t[:] rows,
    const int64_t[::1] firsts,
    const int64_t[::1] starts,
    const int64_t[::1] offsets,
    int64_t length,
):
    """Look up valid `rows` in a plan of `best_fit`.

    Return each row's first piece among those found, and their documents, starts and lengths.
    """
    cdef int64_t[::1] bounds = np.empty(rows.shape[0] + 1, np.int64)
    cdef int64_t i, k, half, n = 0, left = offsets.shape[0]
    for i in range(rows.shape[0]):
        bounds[i] = n
        n += firsts[rows[i] + 1] - firsts[rows[i]]
    bounds[rows.shape[0]] = n
    cdef int64_t[:, ::1] found = np.zeros((3, n), np.int64)
    with nogil:
        for i in range(rows.shape[0]):
            for k in range(bounds[i + 1] - bounds[i]):
                found[1, bounds[i] + k] = starts[firsts[rows[i]] + k]
        while left > 1:  # all searches in step, so that their cache misses overlap
            half = left // 2
            for k in range(n):
                found[0, k] += half * (offsets[found[0, k] + half] <= found[1, k])
            left -= half
        for k in range(n):
            found[2, k] = min(offsets[found[0, k] + 1] - found[1, k], length)
    return bounds.base, found.base[0], found.base[1], found.base[2]


def cut_pieces(
    const int64_t[::1] offsets,
    const int64_t[::1] documents,
    const int64_t[::1] starts,
    const int64_t[::1] lengths,
    bint separated,
):
    """Return where pieces of the stream begin in their documents, and their lengths there."""
    cdef int64_t k, n = documents.shape[0]
    found = np.empty((2, n), np.int64)
    cdef int64_t[:, ::1] cuts = found
    for k in range(n):
        cuts[0, k] = starts[k] - offsets[documents[k]]
        cuts[1, k] = lengths[k]
        if separated and starts[k] + lengths[k] == offsets[documents[k] + 1]:
            cuts[1, k] -= 1
    return found[0], found[1]


cdef inline void _pad(uint8_t *out, const uint8_t *pad, int64_t width, int64_t size) noexcept nogil:
    cdef int64_t done = min(width, size)
    memcpy(out, pad, done)
    while done < size:
        memcpy(out + done, out, min(done, size - done))
        done *= 2


def fill_rows(
    uint8_t[::1] out,
    const int64_t[::1] rows,
    const uint8_t[::1] values,
    const int64_t[::1] sources,
    const int64_t[::1] firsts,
    const int64_t[::1] lengths,
    const int64_t[::1] stored,
    const uint8_t[:, ::1] marks,
    int64_t length,
):
    """Write `rows` of `out`, whose pieces have `lengths`, and begin at `firsts` among them.

    `values` holds `stored` tokens of each piece, and a separator is the rest. They begin at the
    bytes `sources`, or with None lie end to end. `marks` has the bytes of the padding token and
    of the separator.
    """
    cdef int64_t width = marks.shape[1], count = lengths.shape[0], row, piece, at, read = 0
    cdef bint scattered = sources is not None
    cdef uint8_t *target
    with nogil:
        for row in range(rows.shape[0]):
            target = &out[rows[row] * length * width]
            at = 0
            for piece in range(firsts[row], firsts[row + 1]):
                if scattered:
                    read = sources[piece]
                    prefetch(&values[sources[min(piece + AHEAD, count - 1)]])
                memcpy(target + at * width, &values[read], stored[piece] * width)
                read += stored[piece] * width
                at += lengths[piece]
                if stored[piece] < lengths[piece]:
                    memcpy(target + (at - 1) * width, &marks[1, 0], width)
            _pad(target + at * width, &marks[0, 0], width, (length - at) * width)


def number_pieces(
    int32_t[:, ::1] out,
    const int64_t[::1] rows,
    const int64_t[::1] firsts,
    const int64_t[::1] lengths,
    bint by_piece,
):
    """Write the positions of the rows that `fill_rows` writes, or `by_piece` their segments."""
    cdef int64_t row, piece, at
    cdef int32_t *target
    cdef int32_t k, size, number
    with nogil:
        for row in range(rows.shape[0]):
            at = 0
            for piece in range(firsts[row], firsts[row + 1]):
                target = &out[rows[row], at]
                size = lengths[piece]
                number = piece - firsts[row] + 1
                if by_piece:
                    for k in range(size):
                        target[k] = number
                else:
                    for k in range(size):
                        target[k] = k
                at += size
            memset(&out[rows[row], at], 0, (out.shape[1] - at) * sizeof(int32_t))
