import numpy as np
import pytest

from hpcload import ArgumentError, Ragged


def test_rows_slices_and_padding():
    ragged = Ragged(np.arange(5), [0, 2, 2, 5])
    assert [row.tolist() for row in ragged] == [[0, 1], [], [2, 3, 4]]
    assert ragged[1:].offsets.tolist() == [0, 0, 3] and ragged[-1].tolist() == [2, 3, 4]
    assert ragged.padded(-1).tolist() == [[0, 1, -1], [-1, -1, -1], [2, 3, 4]]
    assert ragged.padded(length=4).shape == (3, 4) and ragged[:0].padded().shape == (0, 0)


def test_nothing_is_cut_or_wrapped():
    ragged = Ragged(np.arange(5, dtype=np.uint8), [0, 5])
    with pytest.raises(ArgumentError, match="at least 5"):
        ragged.padded(length=4)
    with pytest.raises(ArgumentError, match="cannot be padded"):
        ragged.padded(-1)
    with pytest.raises(ArgumentError, match="offsets"):
        Ragged(np.arange(5), [0, 3, 2, 5])
