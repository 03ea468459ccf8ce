"""The parameter server as the training code sees it.

A *name* is a key of `params`. Its *version* counts the updates that have been applied to it. A
*round* is the pushes that make up one update of one name, and is *open* until it is applied.

Every request goes to the first server, on rank 0. The arrays go to and from the server that holds
them: through shared memory within a node, and by MPI otherwise.
"""

from __future__ import annotations

import copy
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.call import Call
from hpcload.comm.mpi import MPI
from hpcload.comm.progress import Progress
from hpcload.comm.requests import held, wait
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import (
    ArgumentError,
    ArgumentTypeError,
    HpcloadError,
    NonFiniteError,
    amount,
    integer,
)
from hpcload.exchange.replicas import copy_from
from hpcload.exchange.server.buffers import allocate_buffers
from hpcload.exchange.server.messages import PULLED, PUSHED, REPLY, REQUEST, post
from hpcload.exchange.server.rounds import Rounds, ServerStats
from hpcload.exchange.server.serving import Serving
from hpcload.gate import JobWide
from hpcload.gradients.shapes import Shapes
from hpcload.kernels.accumulate import accumulate
from hpcload.probe.plan import ASYNCHRONOUS
from hpcload.probe.probe import PROBE
from hpcload.trees.arrays import describe, named

Arrays = dict[Any, NDArray[Any]]

_WHAT = "ParameterServer"
_WAITING = Call(f"a request to the {_WHAT}")
_IN_FLIGHT = 8  # the most pending pushes per rank, since each holds a copy of its gradients
_STATE_VERSION = 1


class Version(int):
    """The highest version of a pull. It also remembers each name's own, in `names`."""

    names: dict[Any, int]


class Push:
    """A push in flight. `wait()` tells whether it was accepted."""

    def __init__(self, wait: Callable[[], bool]) -> None:
        self._wait = wait

    def wait(self) -> bool:
        """Return whether the push was accepted, once the server has said."""
        return self._wait()


@dataclass
class _PendingPush:
    sends: list[MPI.Request]
    accepted: bool | None = None


class ParameterServer:
    """Rank 0's `params`, spread by size over `servers` ranks that train too. Collective to make.

    A push is applied at once, as an SGD step at `lr`. With a `quorum`, pushes gather for each name
    and their weighted mean is applied when that many have come, or `deadline` seconds after the
    first. A push more than `max_staleness` versions behind is refused.
    """

    def __init__(
        self,
        world: World,
        params: Mapping[Any, NDArray[Any]],
        *,
        lr: float,
        servers: int = 1,
        max_staleness: int | None = None,
        quorum: int = 1,
        deadline: float | None = None,
    ) -> None:
        channel = channel_of(world)
        self._world = world
        self._channel = channel
        with channel.together(_WHAT) as details:
            self._specs = Shapes(params)
            if not self._specs.flat or not all(isinstance(x, np.ndarray) for x in params.values()):
                raise ArgumentTypeError("A parameter server takes a flat dict of NumPy arrays.")
            details["lr"] = lr = amount("lr", lr, zero=True)
            details["servers"] = servers = integer("servers", servers, 1, world.size)
            details["quorum"] = quorum = integer("quorum", quorum, 1)
            if max_staleness is not None:
                details["max_staleness"] = max_staleness = integer("max_staleness", max_staleness)
            if deadline is not None:
                details["deadline"] = deadline = amount("deadline", deadline)
            details.update({repr(name): describe(array) for name, array in named(params).items()})
        # A pull returns these dtypes. The servers hold `_specs.dtypes`: float32 or wider.
        self._dtypes = {name: array.dtype for name, array in params.items()}
        shares = _partition({name: params[name].size for name in self._specs.shapes}, servers)
        # Evenly over the ranks, and so over the nodes.
        self._names_by_server = {k * world.size // servers: names for k, names in enumerate(shares)}
        zeros = dict.fromkeys(params, 0)
        self._rounds = Rounds(
            ServerStats(shares, zeros, quorum, dict(zeros)), lr, max_staleness, deadline
        )
        self._lock = threading.RLock()
        self._pending = deque[_PendingPush]()
        self._pushed_to = dict(zeros)  # each name's version when this rank last pushed to it
        self._final: dict[str, Any] | None = None  # the state, once closed
        # Shared memory for each rank of this node. So `rank in self._buffers` means the same node.
        self._buffers = allocate_buffers(channel, _WHAT, self._names_by_server, self._specs)
        self._own_buffers = self._buffers[world.rank]
        self._comm = channel.comm.Dup()
        self._progress = None
        if world.rank not in self._names_by_server:  # a server's own thread drives MPI's progress
            self._progress = Progress(self._comm)
        self._serve(params, {})
        context_of(world).on_close(self.close)

    def _serve(self, params: Mapping[Any, Any], sums: Mapping[Any, Any]) -> None:
        """Broadcast rank 0's `params`, and start the server threads. Collective."""
        copies = {
            k: np.array(params[k], dtype, order="C") for k, dtype in self._specs.dtypes.items()
        }
        copy_from(self._channel, _WHAT, copies, 0)
        self._serving = None
        mine = self._names_by_server.get(self._world.rank)
        if mine is not None:
            share = {name: copies[name] for name in mine}
            open_sums = {k: np.array(sums[k], np.float64) for k in mine if k in sums}
            self._serving = Serving(
                self._comm,
                list(self._names_by_server),
                share,
                open_sums,
                self._buffers,
                self._rounds,
            )
        self._channel.agree(_WHAT)

    def _stop(self, what: str) -> None:
        self._complete_pushes()
        self._channel.agree(what)
        if self._world.rank == 0:
            self._ask("stop")
        if self._serving is not None:
            self._serving.join()

    def _await(self, done: Callable[[], object]) -> None:
        self._channel.call = _WAITING
        wait(self._channel, done)
        self._channel.beats += 1  # a heartbeat, so that ranks waiting in `close` do not time out

    def _reply(self) -> Any:
        self._await(functools.partial(self._comm.Iprobe, 0, REPLY))
        return self._comm.recv(None, 0, REPLY)

    def _request(self, *request: Any) -> MPI.Request:
        if self._final is not None:
            raise HpcloadError("The parameter server has been closed.")
        if self._channel.broken:  # the next reply would be that of an earlier request
            raise HpcloadError(f"{_WAITING.what} cannot run: {self._channel.broken}.")
        return held(self._comm.isend(request, 0, REQUEST))

    def _complete_oldest_push(self) -> None:
        """Wait for the reply to the oldest pending push. Replies come in the order of requests."""
        push = self._pending.popleft()
        versions = self._reply()  # None if the push was refused as stale
        self._await(functools.partial(MPI.Request.Testall, push.sends))
        push.accepted = versions is not None
        push.sends = []
        self._pushed_to.update(versions or {})

    def _complete_pushes(self) -> None:
        with self._lock:
            while self._pending:
                self._complete_oldest_push()

    @property
    def __participant__(self) -> JobWide:
        """Have a Run complete this rank's pending pushes before it saves."""
        return JobWide(self._complete_pushes)

    def _ask(self, *request: Any) -> Any:
        """Send a request to the first server, and return its reply."""
        with self._lock:
            sent = self._request(*request)
            self._complete_pushes()
            reply = self._reply()
            sent.Wait()
            return reply

    def _await_done(self, server: int) -> list[MPI.Request]:
        """Post the receive for a server's notice that it has finished with our shared buffers."""
        return post(self._comm.Irecv, [np.empty(1, np.uint8)], server, PULLED)

    def _receive(self, params: Arrays, sums: Arrays) -> None:
        """Receive the arrays of a pull. Servers on this node put `params` in shared memory."""
        arrivals = []
        for rank, names in self._names_by_server.items():
            if rank in self._buffers:
                arrivals += self._await_done(rank)
                parts = []
            else:
                parts = [params[name] for name in names if name in params]
            parts += [sums[name] for name in names if name in sums]
            arrivals += post(self._comm.Irecv, parts, rank, PULLED)
        self._await(functools.partial(MPI.Request.Testall, arrivals))
        for name in params.keys() & self._own_buffers.keys():
            params[name][...] = self._own_buffers[name]

    def _empty(self, names: Iterable[Any], dtype: Any = None) -> Arrays:
        specs = self._specs
        return {name: np.empty(specs.shapes[name], dtype or specs.dtypes[name]) for name in names}

    def _names(self, names: Any) -> list[Any]:
        if names is None:
            names = self._specs.shapes
        elif isinstance(names, str | int):
            names = [names]
        known = self._specs.known(list(names))
        if not known:
            raise ArgumentError("names is empty. Leave it out to mean all.")
        return known

    def pull(self, names: Iterable[Any] | None = None) -> tuple[Arrays, int]:
        """Return copies of all parameters or of `names`, and the version to push with.

        After `close`, it returns the final parameters.
        """
        chosen = self._names(names)
        if self._final is not None:
            params = {name: self._final["params"][name].copy() for name in chosen}
            versions = {name: self._rounds.stats.versions[name] for name in chosen}
        else:
            with self._lock:
                versions = self._ask("pull", chosen)
                params = self._empty(chosen)
                self._receive(params, {})
        version = Version(max(versions.values()))
        version.names = versions
        pulled = {
            name: params[name].astype(dtype, copy=False)
            for name, dtype in self._dtypes.items()
            if name in params
        }
        return pulled, version

    def push(self, grads: Mapping[Any, Any], version: int, *, weight: float = 1.0) -> bool:
        """Send gradients of some or all names. Return false if they were refused as stale.

        `weight` counts within a quorum's round. Weight 0 sends nothing.
        """
        return self.start_push(grads, version, weight=weight).wait()

    def start_push(self, grads: Mapping[Any, Any], version: int, *, weight: float = 1.0) -> Push:
        """Begin a `push` and return at once. The arrays are copied, so they may be reused."""
        weight = amount("weight", weight, zero=True)
        number = integer("version", version)
        given = self._specs.check(grads, whole=False)
        pulled = getattr(version, "names", dict.fromkeys(given, number))
        unpulled = given.keys() - pulled.keys()
        if unpulled and self._rounds.max_staleness is not None:
            raise ArgumentError(f"The version is of a pull without {unpulled.pop()!r}.")
        # The version from which each gradient was computed, which gives its staleness.
        bases = {name: pulled.get(name, number) for name in given}
        if PROBE is not None:
            PROBE.exchange(ASYNCHRONOUS, {})
        if not weight:
            return Push(lambda: True)
        with self._lock:
            if len(self._pending) >= _IN_FLIGHT:
                self._complete_oldest_push()
            by_memory = not self._pending  # or an earlier push may still be in the shared buffers
            shared = self._own_buffers if by_memory else {}
            copies = self._empty(name for name in given if name not in shared)
            targets = shared | copies
            for name, values in given.items():
                target = targets[name]
                # With keep=0 and weight=1 this copies, and checks for NaN in the same pass.
                if not accumulate(target, np.ascontiguousarray(values, target.dtype), 0, 1):
                    raise NonFiniteError(f"The gradient of {name!r} holds NaN or infinity.")
            push = _PendingPush([self._request("push", bases, weight, by_memory)])
            for rank, names in self._names_by_server.items():
                parts = [copies[name] for name in names if name in copies]
                push.sends += post(self._comm.Isend, parts, rank, PUSHED)
                if by_memory and rank in self._buffers:
                    push.sends += self._await_done(rank)
            self._pending.append(push)
        return Push(functools.partial(self._outcome, push))

    def _outcome(self, push: _PendingPush) -> bool:
        with self._lock:
            while push.accepted is None:
                self._complete_oldest_push()
            return push.accepted

    def ready(self, name: Any) -> bool:
        """Tell whether the round that this rank last pushed `name` to has been applied."""
        self._specs.known([name])
        return bool(self.stats().versions[name] > self._pushed_to[name])

    def apply(self, names: Iterable[Any] | None = None) -> list[Any]:
        """Apply the open rounds of all names or of `names` now. Return the names that had one."""
        return list(self._ask("apply", self._names(names)))

    @property
    def lr(self) -> float:
        """The learning rate. Any rank may set it, for all."""
        if self._final:
            return self._rounds.lr
        return float(self._ask("lr", None))

    @lr.setter
    def lr(self, lr: float) -> None:
        self._ask("lr", amount("lr", lr, zero=True))

    def stats(self) -> ServerStats:
        """Return the servers' counts."""
        if self._final:
            return copy.deepcopy(self._rounds.stats)
        stats: ServerStats = self._ask("stats")
        return stats

    def state_dict(self) -> dict[str, Any]:
        """Return the parameters, versions and open rounds, all as of one moment."""
        if self._final is not None:
            return copy.deepcopy(self._final)
        with self._lock:
            rounds = self._ask("state")
            params = self._empty(self._dtypes)
            sums = self._empty(rounds["weights"], np.float64)
            self._receive(params, sums)
        return {"version": _STATE_VERSION, "params": params, "sums": sums, **rounds}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to rank 0's `state`, on any number of ranks and servers. Collective."""
        what = "server.load_state_dict"
        state = self._channel.share(what, lambda: dict(state))
        with self._channel.together(what):
            if self._final is not None:
                raise HpcloadError("The parameter server has been closed.")
            keys = {"version", "params", "sums", *self._rounds.state()}
            if state.get("version") != _STATE_VERSION or state.keys() != keys:
                raise ArgumentError(f"This is no server state of version {_STATE_VERSION}.")
            self._specs.check(state["params"], whole=True)
        self._stop(what)
        self._rounds.restore(dict(state), time.monotonic())
        self._pushed_to = dict(self._rounds.stats.versions)
        self._serve(state["params"], state["sums"])

    def close(self) -> None:
        """Serve until every rank has come here, apply the open rounds, and stop. Collective."""
        if self._final is not None:
            return
        what = "server.close"
        self._complete_pushes()
        self._channel.agree(what)
        self.apply()
        final = self.state_dict()
        self._stop(what)
        self._final = final
        self._rounds.restore(final, 0.0)
        if self._progress is not None:
            self._progress.close()
        self._comm.Free()
        context_of(self._world).forget(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        # An error may be this rank's alone, and must not wait; the world closes what is left.
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()


def _partition(sizes: dict[Any, int], servers: int) -> list[list[Any]]:
    """Give each name, largest first, to the server that holds least."""
    loads = [0] * servers
    owner = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owner[name] = least = loads.index(min(loads))
        loads[least] += sizes[name]
    return [[name for name in sizes if owner[name] == k] for k in range(servers)]
