import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hpcload.trees.pieces import Box, boxes_of
from hpcload.trees.torch_tensors import hash_in_place

SHAPES = st.lists(st.integers(1, 5), max_size=4).map(tuple)


@given(SHAPES, st.data())
def test_a_stretch_is_a_few_boxes_that_cut_into_short_spans(shape, data):
    array, whole = np.arange(math.prod(shape)).reshape(shape), Box((0,) * len(shape), shape)
    start, stop = sorted(data.draw(st.integers(0, array.size)) for _ in range(2))
    boxes, most = list(boxes_of(shape, start, stop)), data.draw(st.integers(1, 9))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)
    parts = [part for box in boxes for part in box.cut(whole, most)]
    assert [k for part in parts for k in array[part.slices()].flat] == list(range(start, stop))
    assert all(len(part.span(whole)) <= most for part in parts)


def test_the_hash_for_devices_sees_each_bit_and_the_order(monkeypatch):
    monkeypatch.setattr("hpcload.trees.torch_tensors._HASHED_AT_ONCE", 3)
    for dtype in torch.float32, torch.bfloat16, torch.int64, torch.uint8:
        x = torch.arange(8).to(dtype).view(2, 4)
        found = [hash_in_place(each) for each in (x, x.flip(0), x.flip(1))]
        assert hash_in_place(x.T.contiguous().T) == found[0]
        for bit in range(8 * x.nbytes):
            other = x.clone()
            other.view(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
            found.append(hash_in_place(other))
        assert len(set(found)) == len(found)
