import numpy as np
import pytest

from hpcload.probe.sketches import sketch, sketch_rows
from hpcload.trees.pieces import Piece, Sharded

WHOLE = np.random.default_rng(0).normal(size=(300, 70)).astype(np.float32)


@pytest.mark.parametrize("rows", [slice(None), slice(17, 18)])
def test_a_sketch_keeps_the_size_of_a_change(rows):
    changed = WHOLE.copy()
    changed[rows] *= 1.03
    distance = np.linalg.norm(np.subtract(sketch(changed).values, sketch(WHOLE).values))
    assert distance == pytest.approx(np.linalg.norm(changed - WHOLE), rel=0.15)


def test_the_sketches_of_pieces_add_up_to_that_of_the_whole():
    pieces = Piece((0, 0), WHOLE[:, :9]), Piece((0, 9), WHOLE[:, 9:])
    parts = [sketch(Sharded("array", "float32", WHOLE.shape, [each])).values for each in pieces]
    np.testing.assert_allclose(np.sum(parts, 0), sketch(WHOLE).values)


def test_a_batch_has_one_sketch_whoever_holds_its_rows():
    shares = [[5, 2], [], [9]]
    parts = [sketch_rows(WHOLE[each], each).values or np.zeros(251) for each in shares]
    expected = sketch_rows(WHOLE[[2, 9, 5]], [2, 9, 5]).values
    np.testing.assert_allclose(np.sum(parts, 0), expected)
    assert not np.allclose(sketch_rows(WHOLE[[9, 2, 5]], [2, 9, 5]).values, expected)
