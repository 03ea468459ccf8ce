"""Each schedule, played through for more nodes than can be started."""

from collections import defaultdict, deque

import numpy as np
import pytest

from hpcload.comm import schedules
from hpcload.kernels import doubling
from hpcload.kernels.schedule import Flag


def play(plans, values):
    """Read each message as late as its schedule allows, when it is received."""
    size = len(values)
    queues, finished = defaultdict(deque), np.zeros(values.shape, int)
    sent, got, taken = [0] * size, [0] * size, [set() for _ in range(size)]
    while any(got[me] < len(into) for me, (_, into) in enumerate(plans)):
        before = sum(sent) + sum(got)
        for me, (out, into) in enumerate(plans):
            while sent[me] < len(out) and got[me] >= out[sent[me]].after:
                message = out[sent[me]]
                copy = values[me, message.start : message.stop].copy()
                queues[me, message.peer].append((sent[me], message, copy))
                sent[me] += 1
            if got[me] == len(into) or not queues[(want := into[got[me]]).peer, me]:
                continue
            if sent[me] < want.after:
                continue
            number, message, copy = queues[want.peer, me].popleft()
            assert message[:2] == want[:2]
            taken[want.peer].add(number)
            overlap = (m.start < want.stop and want.start < m.stop for m in out[: sent[me]])
            assert all(k < want.after for k, clash in enumerate(overlap) if clash)
            span = me, slice(want.start, want.stop)
            values[span] = copy + values[span] * bool(want.flags & Flag.FOLD)
            finished[span] += not want.flags & Flag.FOLD or bool(want.flags & Flag.LAST)
            got[me] += 1
        assert sum(sent) + sum(got) > before
    assert [len(each) for each in taken] == [len(out) for out, _ in plans]
    assert (finished == 1).all()


@pytest.mark.parametrize("algorithm", [schedules.halving, schedules.ring, schedules.pairwise])
def test_every_member_gets_the_sum_once(algorithm):
    for size in [2] if algorithm is schedules.pairwise else [*range(2, 18), 33]:
        for count in 1, size - 1, size, 7 * size + 3:
            values = np.random.default_rng(count).integers(0, 1 << 40, (size, count))
            expected = values.sum(0)
            play([algorithm(size, me, count, 3) for me in range(size)], values)
            assert (values == expected).all()


def test_halving_sends_the_bytes_of_a_ring_in_few_rounds():
    for size in 3, 16, 1000, 1024:
        out, _ = schedules.halving(size, size // 3, 8 * size, 1 << 20)
        assert sum(message.stop - message.start for message in out) == 16 * (size - 1)
        assert len({message.after for message in out}) == 2 * (size - 1).bit_length()


def test_the_rounds_of_a_sync_point_reach_every_node_once():
    for nodes in [*range(2, 18), 1000, 1024]:
        rounds = [deque(doubling.rounds(nodes, node)) for node in range(nodes)]
        assert max(map(len, rounds)) <= nodes.bit_length() + 1
        held, posted, begun = [(node,) for node in range(nodes)], {}, set()
        for _ in range(4 * nodes.bit_length()):
            for node in filter(rounds.__getitem__, range(nodes)):
                peer, sends, takes = rounds[node][0]
                if sends and (node, peer) not in begun:
                    posted[node, peer] = held[node]
                    begun.add((node, peer))
                if not takes or (peer, node) in posted:
                    mine, theirs = held[node], posted.pop((peer, node)) if takes else ()
                    held[node] = [mine, mine + theirs, theirs + mine, theirs][takes]
                    rounds[node].popleft()
        assert not posted and not any(rounds)
        assert set(held) == {held[0]} and sorted(held[0]) == list(range(nodes))


def test_auto_picks_by_size_and_node_count():
    assert schedules.choose(2, schedules.CHUNK) is schedules.pairwise
    assert schedules.choose(2, schedules.CHUNK + 1) is schedules.ring
    assert schedules.choose(1024, 1 << 26) is schedules.halving
    assert schedules.choose(16, 1 << 26) is schedules.ring
    carried = [schedules.carried_bytes(nodes, 1) >> 10 for nodes in (2, 16, 1024)]
    assert carried == [256, 120, 79]
    assert schedules.carried_bytes(2, 64) == 1 << 14
