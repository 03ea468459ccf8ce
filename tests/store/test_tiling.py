import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hpcload.store.tiling import Tiling, Tilings

SIZES = st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3)


@given(SIZES, st.booleans())
def test_places_go_tile_after_tile(sizes, scattered):
    edges = [np.cumsum([0, *each]) for each in sizes]
    tiling = Tiling(edges, scattered)
    rows = np.arange(tiling.rows)
    boxes = itertools.product(*(itertools.pairwise(each) for each in edges))
    for box, (start, stop) in zip(boxes, itertools.pairwise(tiling.bounds()), strict=True):
        inside = rows.reshape(tiling.shape)[tuple(slice(*span) for span in box)].ravel()
        found = tiling.rows_at(rows[start:stop])
        assert (np.sort(found) if scattered else found).tolist() == inside.tolist()
    two = Tilings([tiling, tiling])
    both = np.arange(2 * tiling.rows)
    assert two.places(two.rows_at(both)).tolist() == both.tolist()
    assert not tiling.keeps_order or tiling.places(rows).tolist() == rows.tolist()
