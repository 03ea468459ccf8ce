"""The thread that holds a server's share of the parameters.

The first server puts all requests in one order and hands it to the others. So a push is applied
on all servers or on none, and a pull sees them all at the same point.

`steps` has, for each name whose round has just closed, the learning rate divided by the round's
total weight. The update subtracts that times the weighted sum of the round's gradients.
"""

from __future__ import annotations

import functools
import threading
import time
import traceback
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.abort import abort
from hpcload.comm.mpi import MPI
from hpcload.comm.progress import probe
from hpcload.exchange.server.buffers import Buffers
from hpcload.exchange.server.messages import DONE, PULLED, PUSHED, REPLY, REQUEST, post
from hpcload.exchange.server.rounds import Rounds
from hpcload.kernels.accumulate import accumulate
from hpcload.kernels.mailboxes import until


class Serving:
    """A server's thread, which starts at once. An error in it ends the job.

    `ranks` are all the servers, and the first of them keeps the `rounds`. `params` and `sums` are
    this server's, and `buffers` the shared memory of each client on its node.
    """

    def __init__(
        self,
        comm: MPI.Intracomm,
        ranks: list[int],
        params: dict[Any, NDArray[Any]],
        sums: dict[Any, NDArray[np.float64]],
        buffers: dict[int, Buffers],
        rounds: Rounds,
    ) -> None:
        self._comm = comm
        self._ranks = ranks
        self.rounds = rounds
        self.params = params
        self._buffers = buffers
        self.sums = sums  # of the open rounds, which may fall due as soon as the thread runs
        self._inbox = {name: np.empty_like(array) for name, array in params.items()}
        self._sends: list[MPI.Request] = []
        self._probe = probe(comm, REQUEST)
        self._running = True
        self._thread = threading.Thread(target=self._run, name="hpcload-server", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        is_first = self._comm.rank == self._ranks[0]
        status = MPI.Status()
        try:
            while self._running:
                timeout = 1.0
                if is_first:
                    timeout = min(self.rounds.next_due() - time.monotonic(), timeout)
                found = self._probe.wait(timeout)
                if is_first:
                    self._close_rounds(self.rounds.due(time.monotonic()))
                if found:
                    kind, *arguments = self._comm.recv(None, MPI.ANY_SOURCE, REQUEST, status)
                    if is_first:
                        reply = getattr(self, f"_on_{kind}")(status.source, *arguments)
                        self._sends.append(self._comm.isend(reply, status.source, REPLY))
                    else:
                        getattr(self, f"_do_{kind}")(*arguments)
                if self._sends and MPI.Request.Testsome(self._sends):
                    self._sends = list(filter(None, self._sends))  # completed requests are false
            until(functools.partial(MPI.Request.Testall, self._sends), background=True)
        except BaseException:
            abort(f"the parameter server on rank {self._comm.rank}:\n{traceback.format_exc()}")

    def _order(self, kind: str, *arguments: Any) -> None:
        """On the first server: have every server call its method `_do_<kind>`."""
        for rank in self._ranks[1:]:
            self._sends.append(self._comm.isend((kind, *arguments), rank, REQUEST))
        getattr(self, f"_do_{kind}")(*arguments)

    def _close_rounds(self, names: list[Any]) -> list[Any]:
        steps = self.rounds.close_rounds(names)
        if steps:
            self._order("step", steps)
        return list(steps)

    # What the first server does with a client's request.

    def _on_push(
        self, client: int, bases: dict[Any, int], weight: float, by_memory: bool
    ) -> dict[Any, int] | None:
        rounds = self.rounds
        now = time.monotonic()
        accepted = rounds.push(bases, weight, now)
        versions = {name: rounds.stats.versions[name] for name in bases}
        if not accepted:  # the servers must still receive its arrays
            self._order("push", client, list(bases), 0.0, {}, by_memory)
            return None
        steps = rounds.close_rounds(rounds.due(now))
        self._order("push", client, list(bases), weight, steps, by_memory)
        return versions

    def _on_pull(self, client: int, names: list[Any]) -> dict[Any, int]:
        self._order("send", client, names)
        return {name: self.rounds.stats.versions[name] for name in names}

    def _on_state(self, client: int) -> dict[str, Any]:
        self._order("send", client, None)
        return self.rounds.state()

    def _on_apply(self, client: int, names: list[Any]) -> list[Any]:
        return self._close_rounds(names)

    def _on_stats(self, client: int) -> Any:
        return self.rounds.stats

    def _on_lr(self, client: int, lr: float | None) -> float:
        if lr is not None:
            self.rounds.lr = lr
        return self.rounds.lr

    def _on_stop(self, client: int) -> None:
        self._order("stop")

    # What every server does, in the first one's order.

    def _do_push(
        self, client: int, names: list[Any], weight: float, steps: dict[Any, Any], by_memory: bool
    ) -> None:
        by_memory &= client in self._buffers
        inbox = self._buffers[client] if by_memory else self._inbox
        grads = {name: inbox[name] for name in names if name in self.params}
        if not by_memory:
            arrivals = post(self._comm.Irecv, grads.values(), client, PUSHED)
            until(functools.partial(MPI.Request.Testall, arrivals), background=True)
        if weight:
            for name, grad in grads.items():
                if name in steps and name not in self.sums:  # a round of one push needs no sum
                    accumulate(self.params[name], grad, 1, -steps[name] * weight)
                else:
                    total = self.sums.setdefault(name, np.zeros(grad.shape))
                    total += np.multiply(grad, weight, dtype=np.float64)
        self._do_step(steps)
        if by_memory:
            self._sends += post(self._comm.Isend, DONE, client, PULLED)

    def _do_step(self, steps: dict[Any, float]) -> None:
        for name in steps.keys() & self.sums.keys():
            self.params[name] -= steps[name] * self.sums.pop(name)

    def _do_send(self, client: int, names: list[Any] | None) -> None:
        """Send the parameters `names`, or with None all of them and the open rounds' sums."""
        chosen = [name for name in names or self.params if name in self.params]
        if client in self._buffers:
            for name in chosen:
                self._buffers[client][name][...] = self.params[name]
            arrays: list[NDArray[Any]] = [*DONE]
        else:  # copies, so that a slow client holds up no one
            arrays = [self.params[name].copy() for name in chosen]
        if names is None:
            arrays += [self.sums[name].copy() for name in self.params if name in self.sums]
        self._sends += post(self._comm.Isend, arrays, client, PULLED)

    def _do_stop(self) -> None:
        self._running = False

    def join(self) -> None:
        """Wait for the thread, once a client has asked the servers to stop."""
        self._thread.join()
