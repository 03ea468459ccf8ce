"""The loader's order of samples, for those who load them some other way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

from hpcload.comm.abort import say
from hpcload.comm.context import open_contexts
from hpcload.comm.supervision import launch, launched_ranks
from hpcload.errors import HpcloadError, choice, integer
from hpcload.gate import note_read
from hpcload.kernels.permutation import Permutation
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching, divide_up, global_size
from hpcload.loader.orders.order import InOrder
from hpcload.loader.position import loops, randomness, resuming, stored
from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.feed import Feed, feed_of
from hpcload.loader.position.passes import STEPPED, Pass
from hpcload.loader.position.position import Position
from hpcload.loader.position.prefetched import Indices, PrefetchedPass
from hpcload.probe.probe import PROBE
from hpcload.streams.rank_streams import STREAMS


class Sampler:
    """The batches of indices into `n` samples that `rank` of `size` takes. Needs no MPI.

    It serves as PyTorch's `batch_sampler`. Every rank takes the same number of steps, so a list
    may be empty. Passes and epochs work as in `Loader`, and what a DataLoader's workers have
    only prefetched does not count as trained on.
    """

    def __init__(
        self,
        n: int,
        rank: int = 0,
        size: int = 1,
        *,
        batch_size: int | None = None,
        global_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self._n = integer("n", n)
        size = integer("size", size, 1)
        rank = integer("rank", rank, 0, size - 1)
        ranks = launched_ranks(size)
        total = global_size(ranks, batch_size, global_batch_size)
        if PROBE is not None:
            total = PROBE.batch_size(self._n, total)
        self._lost_ranks = batch_size is not None and ranks != size
        if self._lost_ranks and rank == 0:
            say(f"a Sampler keeps the global batch of the {ranks:,} ranks that were launched.")
        self._batching = Batching(rank, size, total, None, bool(drop_last))
        self._shuffle = choice("shuffle", shuffle, (True, False))
        self._position = Position(integer("seed", seed, 0, stored.MOST_SEED), Feed())
        self._identity = {"length": self._n, "fingerprint": None, "shuffle": shuffle}
        self._planner = _Planner(self._n, self._shuffle, self._batching)

    @property
    def __batching__(self) -> Batching:
        """For a Run, which finds the part of the world that this is for by its rank and size."""
        return self._batching

    def __len__(self) -> int:
        epoch = Epoch(InOrder(self._n), self._batching, 0)
        return divide_up(epoch.end, epoch.stride)

    def __iter__(self) -> Iterator[list[int]]:
        if PROBE is not None:
            PROBE.begin_batch()  # before a DataLoader forks its workers
        return _SamplerIterator(self._planner, self._connected())

    def _connected(self) -> Position:
        """Return the position, which hears of the job's steps if there is a job."""
        position = self._position
        contexts = open_contexts()
        if contexts and not position.is_saved:
            in_a_run = [each for each in contexts if feed_of(each).observer is not None]
            fitting = [each for each in contexts if each.channel.size == self._batching.size]
            feed = feed_of((in_a_run or fitting or contexts)[0])
            if feed is not position.feed:
                position.feed = feed
                position.made_at = feed.clock
        return position

    @property
    def epoch(self) -> int:
        """The epoch that the next pass belongs to."""
        return self._position.delivered().epoch

    def epochs(self, n: int) -> Iterator[int]:
        """Yield the epoch numbers still to do, below `n`."""
        return loops.epochs(self._connected(), n)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop has taken.

        Under a DataLoader with workers, only the steps of hpcload tell which that is. Without
        them, it is the last batch that was prefetched.
        """
        saved = resuming.save(self._position, note_read(self._position))
        state = stored.encode(saved, self._identity)
        if launch():
            state["first_size"] = self._batching.total
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state_dict`, with any rank count and batch size."""
        saved = stored.decode(state, self._identity, self._steps_before)
        if self._lost_ranks and "first_size" in state:  # as with batch_size=n // size
            total = integer("first_size", state["first_size"], 1)
            self._batching = self._batching._replace(total=total)
            self._planner.batching = self._batching
        resuming.restore(self._position, saved)

    def _steps_before(self, epoch: int, offset: int) -> int:
        return epoch * len(self) + divide_up(offset, self._batching.total)


class _Planner:
    def __init__(self, n: int, shuffle: bool, batching: Batching) -> None:
        self._n = n
        self._shuffle = shuffle
        self.batching = batching

    def plan(self, walk: Pass) -> Epoch:
        """Return the steps that a pass has left, and tell it where they end."""
        order = Permutation(self._n, walk.seed, walk.epoch) if self._shuffle else InOrder(self._n)
        epoch = Epoch(order, self.batching, walk.position)
        walk.end = epoch.end
        walk.stride = epoch.stride
        walk.planned = True
        return epoch


class _SamplerIterator:
    """No generator, since a DataLoader's requests after the end tell how far its loop has come."""

    def __init__(self, planner: _Planner, position: Position) -> None:
        self._planner = planner
        self._position = position
        self._pass = position.begin(PrefetchedPass)
        self._epoch = planner.plan(self._pass)
        self._finished = False
        if not randomness.applies(position):
            return
        if randomness.begin_pass(position, self._pass):
            # A DataLoader draws its workers' seeds next, which must differ between the ranks.
            randomness.own_numbers(position, self._pass, self._pass.requested, False)
        STREAMS.go_on()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[int]:
        position = self._position
        walk = self._pass
        position.feed.updates.before_delivery()
        if not randomness.applies(position):
            return self._next()
        STREAMS.before_request(walk.token)
        try:
            batch = self._next()
        except StopIteration:
            if walk.runs_ahead:  # the loop takes a batch that was prefetched
                self._after_delivery()
            else:
                randomness.after_end(position, walk)
            raise
        self._after_delivery()
        return batch

    def _after_delivery(self) -> None:
        walk = self._pass
        latest = walk.delivery
        sparse = latest is not None and latest.cuts.total(latest.offset) < self._position.feed.size
        randomness.after_delivery(self._position, walk, walk.requested, sparse)

    def _next(self) -> list[int]:
        position = self._position
        walk = self._pass
        feed = position.feed
        if self._finished and not walk.reopen(feed.round):
            raise StopIteration
        self._finished = False
        position.request(walk)
        if not walk.planned:
            self._plan_again()
        offset = walk.position
        if offset < walk.end and not walk.cut:
            samples = self._epoch.share(offset)
            batch = Indices(samples.tolist())
            walk.note_request(batch, feed.clock)
            position.deliver(walk, min(offset + walk.stride, walk.end))
            walk.delivery = position.delivery = Delivery(self._epoch, offset, feed.clock)
            for listener in feed.updates.on_indices:
                listener(samples)
            return batch
        walk.note_request(None, feed.clock)
        if walk.runs_ahead and walk.state in STEPPED and not walk.cut:
            position.deliver(walk, offset)  # the loop takes a batch that was prefetched
        else:
            self._finished = True
            position.end(walk)
        raise StopIteration

    def _plan_again(self) -> None:
        if self._pass.lost_prefetched:
            raise HpcloadError(
                "The Sampler was restored while a DataLoader held batches from before. Begin to "
                "iterate the DataLoader within the Run's block, or after load_state_dict."
            )
        self._epoch = self._planner.plan(self._pass)

    def __del__(self) -> None:
        self._pass.abandoned = True
