"""A test that fails here may end the process with a signal."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hpcload import DataError
from tests.store.sources.reading import one

LISTS = pa.table({"x": [["a"] * 7, ["b"] * 4, ["c"] * 2]})


def save_arrow(path, new=pa.ipc.new_file):
    with new(path, LISTS.schema) as writer:
        writer.write_table(LISTS)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("place", range(4))
def test_a_wrong_offset_in_an_arrow_file(tmp_path, new, place):
    save_arrow(path := tmp_path / "a.arrow", new)
    data = bytearray(path.read_bytes())
    data[data.index(np.int32([0, 7, 11, 13]).tobytes()) + 4 * place + 3] ^= 0x40
    path.write_bytes(data)
    with pytest.raises(DataError, match=r"a\.arrow.*damaged"):
        one(path)


def test_arrow_streams_that_were_joined(tmp_path):
    save_arrow(path := tmp_path / "a.arrow", pa.ipc.new_stream)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(DataError, match="several streams"):
        one(path)


def test_a_flipped_bit_in_a_parquet_footer(tmp_path):
    pq.write_table(LISTS, path := tmp_path / "a.parquet", store_schema=False)
    clean = path.read_bytes()
    refused = 0
    for at in range(len(clean) - 8 - pq.read_metadata(path).serialized_size, len(clean)):
        data = bytearray(clean)
        data[at] ^= 2  # turns optional to required, and makes a count 1 more or less
        path.write_bytes(data)
        try:
            assert len(one(path)) == len(LISTS)
        except DataError:
            refused += 1
    assert refused


def test_page_checksums(tmp_path):
    values = np.arange(100) + 2**40
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"x": values}), path := tmp_path / "a.parquet", **options)
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(DataError, match="CRC"):
        one(path)
