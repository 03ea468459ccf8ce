import numpy as np

from hpcload.kernels.combine import Op
from hpcload.kernels.shortcut import Shortcut


def test_a_plan_serves_only_arrays_that_need_no_converting():
    calls, plain = [], np.ones((3, 4))
    shortcut = Shortcut()
    assert not shortcut.take(plain, "mean", "auto")
    shortcut.learn(plain, "mean", "auto", lambda *all: calls.append(all), "call", Op.SUM, 2)
    unaligned = np.zeros(97, np.uint8)[1:].view(float).reshape(3, 4)
    strided, frozen = np.ones((3, 8))[:, ::2], np.frombuffer(bytes(96)).reshape(3, 4)
    unlike = plain.ravel(), plain.reshape(4, 3), plain.astype("f"), plain.astype(">d")
    for other in plain.copy("F"), unaligned, strided, frozen, plain.tolist(), *unlike:
        assert not shortcut.take(other, "mean", "auto")
    assert not shortcut.take(plain, "sum", "auto")
    assert not shortcut.take(plain, "mean", "ring")
    assert shortcut.take(like := plain.copy(), "mean", "auto")
    assert calls == [("call", like, Op.SUM, 2, 0, 0)]


def test_an_array_has_a_place_while_its_buffer_lives():
    calls, memory, owners = [], np.zeros((3, 128), np.uint8), [np.ones(1), np.ones(1)]
    shortcut = Shortcut()
    shortcut.add(memory[0], 128, owners[0])
    shortcut.add(memory[1], 256, owners[1])
    assert [shortcut.find(row[8:]) for row in memory] == [(9, 128), (137, 256), (0, 0)]
    shortcut.learn(memory[1], "sum", "auto", lambda *all: calls.append(all[-2:]), "call", Op.SUM, 1)
    shortcut.take(memory[1], "sum", "auto")
    owners.pop()
    shortcut.take(memory[1], "sum", "auto")
    assert calls == [(129, 256), (0, 0)]
