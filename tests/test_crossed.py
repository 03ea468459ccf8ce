"""Cross format, placement, view, shuffle and the ranks before and after a resume, by seeds.

`CROSSED=100:2000 make test ARGS=tests/test_crossed.py` takes other seeds, or more.
"""

import contextlib
import itertools
import json
import os
import random as randoms

import numpy as np
import pytest

import hpcload
from tests.crossed import cases, reference
from tests.crossed.cases import EPOCHS, same

SEEDS = range(*map(int, os.environ.get("CROSSED", "0:24").split(":")))
AT_ONCE = 12  # seeds a test

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.filterwarnings(
        "ignore:(A full shuffle|shuffle=.blocks|There is no window|drop_last ends):RuntimeWarning",
        "ignore:fields .* have parts that the other lacks:RuntimeWarning",
    ),
]


@pytest.fixture(scope="module")
def worlds(world):
    """Worlds of some ranks, by those; None on the others. The last has its nodes interleaved."""
    from mpi4py import MPI

    every = tuple(range(world.size))
    choices = every[-1:], every[:2], every[::2], every[1:], every, every[::2] + every[1::2]
    with contextlib.ExitStack() as stack:
        made = dict.fromkeys(filter(None, choices))
        for ranks in made:
            inside = world.rank in ranks
            comm = world.comm.Split(*(0, ranks.index(world.rank)) if inside else [MPI.UNDEFINED])
            if inside:
                stack.callback(comm.free)
                made[ranks] = stack.enter_context(hpcload.init(comm, timeout=120))
        yield made


@contextlib.contextmanager
def told(*what):
    try:
        with contextlib.ExitStack() as stack:
            yield stack
    except BaseException as error:
        error.add_note(repr(what))
        raise


def check_batch(case, loader, batch):
    """Return this rank's samples and its micro-batches, having checked the rows."""
    options, indices = case.options, loader.indices
    pieces = [len(next(iter(piece.values()))) for piece in loader.micro_batches(batch)]
    if options["pad"]:
        valid = batch.pop("valid")
        batch = {name: rows[valid] for name, rows in batch.items()}
    same(batch, reference.take(case.table, indices))
    pieces = np.split(indices, np.cumsum(pieces)[:-1]) if pieces else []
    return indices.tolist(), [piece.tolist() for piece in pieces]


def check_shares(case, step):
    """Check how the ranks have shared a step."""
    options, (shares, pieces) = case.options, zip(*step, strict=True)
    cost, micro, budget = options["cost"], options["micro_batch_size"], options["micro_batch_cost"]
    if isinstance(cost, str):
        cost = np.array([len(row) for row in case.table.fields[cost]])
    for piece in itertools.chain(*pieces):
        assert 0 < len(piece) <= (micro or np.inf)
        assert not budget or len(piece) == 1 or len(piece) * cost[piece].max() <= budget
    if not (micro or budget or options["shuffle"] == "local"):
        loads = [len(share) if cost is None else cost[share].sum() for share in shares]
        assert np.ptp(loads) <= (1 if cost is None else cost.max())


def job(case, world, random, shards, size, state, steps):
    """Take up to `steps` from `state`. Return (epoch, samples) for each, and the state after."""
    with told(case, world, shards, size, state, steps) as stack:
        store = case.store(world, stack, random, shards)
        options = {"global_batch_size": size, "workers": random.choice([None, 0, 2])}
        loader = stack.enter_context(hpcload.Loader(world, store, **case.options or {}, **options))
        if state:
            loader.load_state_dict(json.loads(state))
        batches = ((epoch, batch) for epoch in loader.epochs(EPOCHS) for batch in loader)
        mine = [(k, check_batch(case, loader, b)) for k, b in itertools.islice(batches, steps)]
        [state] = set(world.comm.allgather(json.dumps(loader.state_dict())))
        taken = []
        for step in zip(*world.comm.allgather(mine), strict=True):
            epochs, shares = zip(*step, strict=True)
            check_shares(case, shares)
            taken.append((*{*epochs}, sorted(k for share, _ in shares for k in share)))
        return taken, state


def resume(case, world, worlds):
    random = randoms.Random(case.seed)
    before, after = random.choices([*worlds], [len(ranks) for ranks in worlds], k=2)
    shards = random.choices(["block", "cyclic", "random"], k=2)

    def on(ranks, *arguments, refusal=None):
        mine, result = randoms.Random(random.random()), None
        if worlds[ranks] and refusal:
            with told(case), pytest.raises(hpcload.HpcloadError, match=refusal):
                job(case, worlds[ranks], mine, *arguments)
        elif worlds[ranks]:
            result = job(case, worlds[ranks], mine, *arguments)
        return world.broadcast(result, ranks[0])

    if case.refusal:
        on(before, shards[0], len(before), None, 0, refusal=case.refusal)
        return
    n, local = len(case.epochs[0]), case.options["shuffle"] == "local"
    sizes = [random.randint(n // 12 + 1, n // 2 + 3) for _ in range(2)]
    if local:
        sizes = [
            -(-size // len(r)) * len(r) for size, r in zip(sizes, (before, after), strict=True)
        ]
    first, state = on(before, shards[0], sizes[0], None, random.randint(0, 2 * (n // sizes[0])))
    if local and json.loads(state)["position"]:
        if len(after) != len(before):
            on(after, shards[0], sizes[1], state, None, refusal="stands within an epoch over")
        after, shards[1], sizes[1] = before, shards[0], sizes[0]
    rest, _ = on(after, shards[1], sizes[1], state, None)
    with told(case, before, after, sizes, state):
        if local:
            for epoch in range(EPOCHS):
                seen = sorted(k for number, step in first + rest if number == epoch for k in step)
                assert seen == sorted({*seen} if case.options["drop_last"] else range(n))
        else:
            each = itertools.chain([sizes[0]] * len(first), itertools.repeat(sizes[1]))
            cut = case.options["drop_last"], bool(case.mixture)
            assert first + rest == [*reference.global_batches(case.epochs, each, *cut)]


@pytest.mark.parametrize("first", SEEDS[::AT_ONCE])
def test_crossed(world, alone, worlds, folder, first):
    seeds, mine = range(first, min(first + AT_ONCE, SEEDS.stop)), []
    for seed in seeds[world.rank :: world.size]:
        mine.append(case := cases.Case(seed * 10 + world.size))  # each layout has its own
        with told(case) as stack:
            cases.draw(case, alone, stack, folder)
    for case in itertools.chain(*world.comm.allgather(mine)):
        resume(case, world, worlds)
