import numpy as np
import pytest

from hpcload import DataError
from hpcload.store.storage import Extent, Version, supply
from hpcload.store.storage.disk_cache import PAGE

DATA = np.random.default_rng(0).bytes(300 * PAGE + 5)
VERSION = Version("s3://b/a", len(DATA), 1)


class Fetcher:
    def __init__(self, failures=0):
        self.asked = []
        self.failures = failures

    def pages(self, extent):
        self.asked.append(extent[1:])
        if len(self.asked) <= self.failures:
            raise DataError("no")
        return memoryview(DATA[extent.start : extent.stop])


def test_any_reads_and_hints_give_the_bytes_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(supply, "AHEAD_BYTES", 10 * PAGE)
    monkeypatch.setattr(supply, "_SPENT_BYTES", 10 * PAGE)
    monkeypatch.setattr(supply, "_LARGEST", 4 * PAGE)
    source = supply.Supply(Fetcher())
    rng = np.random.default_rng(0)
    for _ in range(300):
        starts = rng.integers(0, len(DATA), 5).tolist()
        stops = np.minimum(starts + rng.integers(0, 9, 5) ** 5, len(DATA)).tolist()
        extents = [Extent(VERSION, *span) for span in zip(starts, stops, strict=True)]
        if rng.random() < 0.5:
            source.expect(extents)
        else:
            assert b"".join(source.views(extents)) == b"".join(DATA[a:b] for _, a, b in extents)
        assert sum(each.nbytes for each in source._segments.get(VERSION, ())) <= 40 * PAGE


def test_near_extents_are_one_request_and_far_ones_are_not():
    source = supply.Supply(fetcher := Fetcher())
    spans = (200 * PAGE, 200 * PAGE + 1), (21 * PAGE, 40 * PAGE), (0, 20 * PAGE - 9)
    with source.gathering():
        for span in spans:
            source.expect([Extent(VERSION, *span)])
    for span in spans:
        assert source.read(Extent(VERSION, *span)) == DATA[slice(*span)]
    assert sorted(fetcher.asked) == [(0, 40 * PAGE), (200 * PAGE, 201 * PAGE)]


def test_a_failed_read_can_be_tried_again():
    source = supply.Supply(Fetcher(failures=1))
    with pytest.raises(DataError):
        source.read(Extent(VERSION, 0, 9))
    assert source.read(Extent(VERSION, 0, 9)) == DATA[:9]
