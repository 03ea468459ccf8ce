"""Run a case on some ranks, resume it on others, and compare both with the reference."""

import contextlib
import itertools
import json
import random as randoms

import numpy as np
import pytest

import hpcload
from tests.crossed import cases, reference
from tests.crossed.cases import EPOCHS, same

TOO_UNEVEN = "too uneven"
EXPECTED_WARNINGS = pytest.mark.filterwarnings(
    "ignore:(A full shuffle|shuffle=.blocks|There is no window):RuntimeWarning"
)


@contextlib.contextmanager
def worlds_within(world):
    """Worlds of some ranks, by those; None on the others. The last has its nodes interleaved."""
    from mpi4py import MPI

    every = tuple(range(world.size))
    choices = every[-1:], every[:2], every[::2], every[1:], every, every[::2] + every[1::2]
    with contextlib.ExitStack() as stack:
        made = dict.fromkeys(filter(None, choices))
        for ranks in made:
            inside = world.rank in ranks
            if ranks in (every[::2], every[1:]):
                part = stack.enter_context(world.split(int(inside)))
                made[ranks] = part if inside else None
                continue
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
    if not (micro or budget or options["shuffle"] == "local" or case.bad):
        loads = [len(share) if cost is None else cost[share].sum() for share in shares]
        assert np.ptp(loads) <= (1 if cost is None else cost.max())


def by_epochs(loader, total):
    return ((epoch, batch) for epoch in loader.epochs(EPOCHS) for batch in loader)


def by_steps(loader, total):
    for batch in loader.steps(total):
        yield loader.epoch, batch


def by_set_epoch(loader, total):
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch


def job(case, world, random, shards, size, state, steps, loop=by_epochs, total=None, skip=0):
    """Take up to `steps` from `state`. Return (epoch, samples) for each, and the state after.

    `total` is how many steps this job and the one before take in all.
    """
    with told(case, world, shards, size, state, steps, loop, total, skip) as stack:
        store = case.store(world, stack, random, shards)
        options = {"global_batch_size": size, "workers": random.choice([None, 0, 2])}
        if case.fragile:
            options |= {"transform": {case.fragile: cases.fail_on_some}, "skip_bad": case.table.n}
        loader = stack.enter_context(hpcload.Loader(world, store, **case.options or {}, **options))
        if state:
            loader.load_state_dict(json.loads(state))
        if skip:
            loader.skip(skip)
        batches = loop(loader, total)
        mine = [(k, check_batch(case, loader, b)) for k, b in itertools.islice(batches, steps)]
        [state] = set(world.comm.allgather(json.dumps(loader.state_dict())))
        taken = []
        for step in zip(*world.comm.allgather(mine), strict=True):
            epochs, shares = zip(*step, strict=True)
            check_shares(case, shares)
            taken.append((*{*epochs}, sorted(k for share, _ in shares for k in share)))
        return taken, state


class UnevenShardsError(Exception):
    """Whether drop_last would lose a batch depends on the shards, which the reference lacks."""


class Jobs:
    """Starts a case's jobs on some of the ranks, and tells all ranks the result."""

    def __init__(self, case, world, worlds):
        self.case = case
        self.world = world
        self.worlds = worlds
        self.random = randoms.Random(case.seed)

    def on(self, ranks, *arguments, refusal=None):
        mine = randoms.Random(self.random.random())
        result = None
        if self.worlds[ranks] and refusal:
            with told(self.case), pytest.raises(hpcload.HpcloadError, match=refusal):
                job(self.case, self.worlds[ranks], mine, *arguments)
        elif self.worlds[ranks]:
            try:
                result = job(self.case, self.worlds[ranks], mine, *arguments)
            except hpcload.ArgumentError as error:
                if "drop_last ends an epoch with the smallest shard" not in str(error):
                    raise
                result = TOO_UNEVEN
        result = self.world.broadcast(result, ranks[0])
        if result == TOO_UNEVEN:
            assert self.case.options["shuffle"] == "local" and self.case.options["drop_last"]
            assert len(ranks) > 1
            raise UnevenShardsError
        return result


def resume_global_order(jobs, before, after, shards, sizes, steps):
    case = jobs.case
    each = itertools.chain([sizes[0]] * steps, itertools.repeat(sizes[1]))
    batches = reference.global_batches(
        case.epochs, each, case.options["drop_last"], bool(case.mixture)
    )
    due = [(epoch, [k for k in step if k not in case.bad]) for epoch, step in batches]
    steps = min(steps, len(due))
    skip = min(jobs.random.choice([0, 0, 1, 7]), len(due) - steps)
    del due[steps : steps + skip]
    loops = jobs.random.choices([by_epochs, by_steps, by_set_epoch], k=2)
    first, state = jobs.on(before, shards[0], sizes[0], None, steps, loops[0], steps)
    # Outside `steps` a batch counts once a step has followed it, and these jobs take none.
    total = len(due) if loops[0] is by_steps else len(due) - steps
    rest, _ = jobs.on(after, shards[1], sizes[1], state, None, loops[1], total, skip)
    with told(case, before, after, sizes, state, loops, skip):
        assert first + rest == due


def resume_local_order(jobs, before, after, shards, sizes, steps):
    case = jobs.case
    sizes = [-(-size // len(r)) * len(r) for size, r in zip(sizes, (before, after), strict=True)]
    loops = jobs.random.choices([by_epochs, by_set_epoch], k=2)
    first, state = jobs.on(before, shards[0], sizes[0], None, steps, loops[0])
    if json.loads(state)["position"]:
        if len(after) != len(before):
            jobs.on(after, shards[0], sizes[1], state, None, refusal="stands within an epoch over")
        rest, _ = jobs.on(before, shards[0], sizes[0], state, None, loops[1])
    else:
        rest, _ = jobs.on(after, shards[1], sizes[1], state, None, loops[1])
    good = set(range(len(case.epochs[0]))) - case.bad
    with told(case, before, after, sizes, state, loops):
        for epoch in range(EPOCHS):
            seen = sorted(k for number, step in first + rest if number == epoch for k in step)
            assert seen == sorted(good & {*seen} if case.options["drop_last"] else good)
            assert len(good) - len(seen) < max(sizes)


def resume(case, world, worlds):
    jobs = Jobs(case, world, worlds)
    random = jobs.random
    before, after = random.choices([*worlds], [len(ranks) for ranks in worlds], k=2)
    shards = random.choices(["block", "cyclic", "random"], k=2)
    if case.refusal:
        jobs.on(before, shards[0], len(before), None, 0, refusal=case.refusal)
        return
    n = len(case.epochs[0])
    sizes = [random.randint(n // 12 + 1, n // 2 + 3) for _ in range(2)]
    steps = random.randint(0, 2 * (n // sizes[0]))
    check = resume_local_order if case.options["shuffle"] == "local" else resume_global_order
    with contextlib.suppress(UnevenShardsError):
        check(jobs, before, after, shards, sizes, steps)


def drawn(seeds, world, alone, folder):
    """Return the cases of these seeds, whose files the ranks take turns to write."""
    mine = []
    for seed in seeds[world.rank :: world.size]:
        case = cases.Case(seed * 10 + world.size)  # each layout has its own
        with told(case) as stack:
            cases.draw(case, alone, stack, folder)
        mine.append(case)
    return [*itertools.chain(*world.comm.allgather(mine))]
