import numpy as np
import pytest

from hpcload import ArgumentError, ArgumentTypeError, Ragged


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
    with pytest.raises(ArgumentError, match="do not all fit"):
        Ragged(np.array([300]), [0, 1]).padded(dtype=np.uint8)
    with pytest.raises(ArgumentError, match="needs the length"):
        ragged.padded(truncate=True)


def test_padding_converts_and_truncates():
    ragged = Ragged(np.arange(6, dtype=np.uint16), [0, 3, 3, 4, 6])
    padded = ragged.padded(-100, 2, dtype=np.int64, truncate=True)
    assert padded.dtype == np.int64
    assert padded.tolist() == [[0, 1], [-100, -100], [3, -100], [4, 5]]
    assert ragged.row_ids.tolist() == [0, 0, 0, 2, 3, 3]


def test_tensors_pad_alike():
    import torch

    ragged = Ragged(torch.tensor([1, 2, 300, 4], dtype=torch.int16), [0, 3, 4])
    padded = ragged.padded(-100, 2, dtype=torch.int64, truncate=True)
    assert padded.dtype == torch.int64 and padded.tolist() == [[1, 2], [4, -100]]
    with pytest.raises(ArgumentError, match="do not all fit"):
        ragged.padded(dtype=torch.uint8)
    for value in -100, 0.5, torch.tensor(256):
        with pytest.raises(ArgumentError, match="cannot be padded"):
            Ragged(torch.ones(2, dtype=torch.uint8), [0, 2, 2]).padded(value)
    with pytest.raises(ArgumentTypeError, match="only with device="):
        Ragged(np.arange(2), [0, 2]).padded(dtype=torch.int64)


@pytest.mark.parametrize("stored", ["u1", "u2", "u4", "u8", "i2", "f4", "?"])
@pytest.mark.parametrize("dtype", [None, np.int64, "f8"])
def test_tensors_of_every_dtype_pad_as_arrays_do(stored, dtype):
    import torch

    values = np.array([[1, 0], [40_000, 3], [0, 5], [6, 7]]).astype(stored)
    wanted = Ragged(values, [0, 3, 3, 4]).padded(1, 2, dtype=dtype, truncate=True)
    found = Ragged(torch.from_numpy(values), [0, 3, 3, 4]).padded(1, 2, dtype=dtype, truncate=True)
    assert found.numpy().dtype == wanted.dtype and found.tolist() == wanted.tolist()
