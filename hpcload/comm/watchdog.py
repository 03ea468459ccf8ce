"""A thread that notices a long wait, asks the other ranks where they are, and ends the job."""

from __future__ import annotations

import faulthandler
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import psutil

from hpcload.comm.abort import abort, say
from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI
from hpcload.comm.stacks import stacks
from hpcload.comm.supervision import news, tell
from hpcload.kernels.alarm import Backstop

_TICK = 0.2  # seconds between checks
_ANSWER_WITHIN = 1.5  # seconds
_SUSPENDED = 5.0  # seconds between ticks, beyond which the job counts as having been suspended
_QUESTION = 1  # the MPI tags
_ANSWER = 2
# Each wait has a key: a channel's number, from 0, or one of these.
_OWN = -1  # the rank waits for something of its own, such as a batch
_STOP = -2  # a stop signal waits for the end of a step
_DUMP = signal.SIGRTMAX - 3  # makes faulthandler print the stacks


class Wait(NamedTuple):
    """A wait in progress. It counts as the same one for as long as `place` does not change.

    `what` completes the sentence "rank 0 has waited 3 s".
    """

    what: str
    place: tuple[float, ...]


class _Tracked(NamedTuple):
    wait: Wait
    since: float
    due: float  # seconds of waiting at which to report next


class _Answer(NamedTuple):
    """A rank's reply to the watchdog of one that has waited long."""

    inside: bool  # whether it is in the same collective as the rank that asks
    in_collective: bool  # whether it is in any
    working: bool  # whether it has lately made progress in work that has no sync points
    stack: str
    stopped: list[int]  # the ranks of its node that a signal has stopped


class Watchdog:
    """Watches a world's channels, its rank's own waits, and `stopping`. Collective to make.

    The watchdog's thread calls `stopping` at every tick, so that must be thread-safe. It returns
    the wait for the end of a step after a stop signal, or None.
    """

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.timeout = timeout
        self._topology = channel.topology
        self._comm = channel.comm.Dup()
        self._channels = {0: channel}
        self._next_key = 1
        self._family = [channel]  # the main channels of a world and of all its parts
        self._main = threading.get_ident()
        self.stopping: Callable[[], Wait | None] = lambda: None
        self._waits: dict[int, _Tracked] = {}
        self._clock = 0.0
        self._read_at = time.monotonic()
        self._beats = 0
        self._last_beat_at = -float("inf")
        self._last_asked_at = -float("inf")
        self._inquiries = 0
        self._answers: dict[int, _Answer] = {}
        self._sends: list[MPI.Request] = []
        # Ranks take turns to ask, halving the gaps between them, so that a hang is not n² messages.
        rank = channel.rank
        levels = (channel.size - 1).bit_length()
        self._stagger = 0.0
        if rank:
            lowest_bit = (rank & -rank).bit_length()
            self._stagger = 2 * _TICK * (levels + 1 - lowest_bit)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hpcload-watchdog", daemon=True)
        self._thread.start()

    def watch(self, channel: Channel) -> None:
        """Watch one more channel. Every rank adds its channels in the same order."""
        live = {key: each for key, each in self._channels.items() if key == 0 or not each.broken}
        self._channels = {**live, self._next_key: channel}
        self._next_key += 1

    def join(self, parent: Watchdog) -> None:
        """Count work in a part as a sign of life in the world, and the other way round."""
        self._family = parent._family
        self._family.append(self._channels[0])

    @property
    def _warn_after(self) -> float:
        return min(60.0, self.timeout / 3)

    def _now(self) -> float:
        """Return the seconds for which this thread has run, without long suspensions."""
        before = self._read_at
        self._read_at = time.monotonic()
        self._clock += min(self._read_at - before, _SUSPENDED)
        return self._clock

    def _backstop(self) -> Backstop:
        """Return the native thread that ends the process if this one cannot get the GIL."""
        faulthandler.register(_DUMP, 2)
        limit = self.timeout + 2 * _ANSWER_WITHIN
        cause = f"{self._topology.name(self._topology.rank)} is stuck in code that holds the GIL"
        text = f"hpcload: {cause}, past init(timeout={self.timeout:g}), which ends the job.\n"
        host = self._topology.host(self._topology.rank)
        waiting, signalled = (news(kind, cause, hosts=[host]) for kind in ("stuck", "stop"))
        timer = self._channels[0].timer
        verdict = text.encode()
        return Backstop(timer, limit, waiting + verdict, signalled + verdict, _DUMP)

    def _run(self) -> None:
        backstop = self._backstop()
        with backstop:
            while not self._stop.wait(_TICK):
                backstop.beat()
                self._listen()
                beats = sum(each.beats for each in tuple(self._family))
                if beats != self._beats:
                    self._beats = beats
                    self._last_beat_at = self._now()
                for key in _STOP, *self._channels, _OWN:
                    self._check_wait(key, self._now())

    def _current_wait(self, key: int) -> Wait | None:
        if key == _STOP:
            return self.stopping()
        if key == _OWN:
            main = self._channels[0]
            outermost = main.timer.awaited[:1]  # a copy, since the main thread changes the list
            if main.busy or not outermost:
                return None
            return Wait(f"for {outermost[0]}", (main.timer.waits,))
        channel = self._channels.get(key)
        if channel is None or not channel.busy:
            return None
        return Wait(f"in {channel.call.what}", (channel.sync_points, channel.beats))

    def _check_wait(self, key: int, now: float) -> None:
        """Once a wait is overdue, ask all ranks where they are, and warn or end the job."""
        wait = self._current_wait(key)
        if wait is None:
            self._waits.pop(key, None)
            return
        if key not in self._waits or self._waits[key].wait != wait:
            self._waits[key] = _Tracked(wait, now, self._warn_after)
        since = self._waits[key].since
        due = min(self._waits[key].due, self.timeout)
        waited = now - since
        if waited < due + self._stagger:
            return
        if self._last_asked_at > since + due - 2 * _TICK:  # another rank has asked, and reports
            if due < self.timeout:
                self._waits[key] = _Tracked(wait, since, 2 * due)
            if waited < self.timeout + self._stagger + 3 * _ANSWER_WITHIN:
                return
        answers = self._inquire(key, wait.place[0])
        if self._current_wait(key) != wait:
            return
        is_collective = key >= 0
        if is_collective and any(answer.working for answer in answers.values()):
            del self._waits[key]
            return
        head = f"{self._topology.name(self._topology.rank)} has waited {waited:.0f} s {wait.what}"
        prefix = "Missing: " if is_collective else ""
        report = f"{head}.\n{self._describe_ranks(answers, prefix)}"
        if waited >= self.timeout:
            kind = "stuck" if self.stopping() is None else "stop"
            tell(kind, head, hosts=self._suspects(answers))
            abort(f"{report}\nThat is past init(timeout={self.timeout:g}), which ends the job.")
        say(f"warning: {report}\nThe job ends if the wait reaches {self.timeout:g} s.")
        self._waits[key] = _Tracked(wait, since, 2 * due)

    def _suspects(self, answers: dict[int, _Answer]) -> list[str]:
        """Return the hosts that hold the job up, unless all do."""
        ranks = range(self._topology.size)
        silent = [rank for rank in ranks if rank not in answers]
        late = [rank for rank, answer in answers.items() if not answer.in_collective]
        hosts = set(map(self._topology.host, silent or late))
        if len(hosts) >= self._topology.num_nodes:
            return []
        return sorted(hosts)[:8]

    def _listen(self) -> None:
        """Answer the other ranks' questions, and collect their answers to ours."""
        status = MPI.Status()
        # Some libraries move a message in one probe and show it only in the next.
        self._comm.Iprobe()
        while True:
            message = self._comm.improbe(status=status)
            if not message:
                break
            source = status.source
            tag = status.tag
            inquiry, content = message.recv()
            if tag == _QUESTION:
                answer = self._answer(*content)
                self._sends.append(self._comm.isend((inquiry, answer), source, _ANSWER))
                self._last_asked_at = self._now()
            elif inquiry == self._inquiries:
                self._answers[source] = content
        if self._sends and MPI.Request.Testall(self._sends):
            self._sends = []

    def _answer(self, key: int, sync_points: float) -> _Answer:
        channel = self._channels.get(key)
        inside = channel is not None and channel.sync_points >= sync_points and channel.busy > 0
        stopped = []
        if self._topology.local_rank < 2:  # two report for a node, since one may be stopped itself
            stopped = self._stopped()
        return _Answer(
            inside=inside,
            in_collective=(channel or self._channels[0]).busy > 0,
            working=self._now() - self._last_beat_at < self._warn_after,
            stack=stacks(self._main),
            stopped=stopped,
        )

    def _stopped(self) -> list[int]:
        halted = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
        return [
            rank
            for rank, pid in self._topology.pids.items()
            if psutil.pid_exists(pid) and psutil.Process(pid).status() in halted
        ]

    def _inquire(self, key: int, sync_points: float) -> dict[int, _Answer]:
        self._inquiries += 1
        rank = self._topology.rank
        size = self._topology.size
        self._answers = {rank: self._answer(key, sync_points)._replace(stopped=self._stopped())}
        question = self._inquiries, (key, sync_points)
        for other in range(size):
            if other != rank:
                self._sends.append(self._comm.isend(question, other, _QUESTION))
        deadline = time.monotonic() + _ANSWER_WITHIN
        while len(self._answers) < size and time.monotonic() < deadline:
            time.sleep(0.01)
            self._listen()
        return self._answers

    def _describe_ranks(self, answers: dict[int, _Answer], head: str) -> str:
        stopped = {rank for answer in answers.values() for rank in answer.stopped}
        places = defaultdict(list)
        for rank in range(self._topology.size):
            if rank in stopped:
                places["stopped by a signal such as SIGSTOP"].append(rank)
            elif rank not in answers:
                places["no answer: stopped, cut off, or in code that holds the GIL"].append(rank)
            elif not answers[rank].inside:
                places[f"now at\n{answers[rank].stack.rstrip()}"].append(rank)
        lines = [f"{head}{self._topology.names(who)}, {where}" for where, who in places.items()]
        return "\n".join(lines[:8]) or "All ranks are inside the call: suspect the network."

    def close(self) -> None:
        """Stop the thread. Collective."""
        self._stop.set()
        self._thread.join()
        self._family.remove(self._channels[0])
        self._comm.Free()
