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

_TICK = 0.2
_ANSWER_WITHIN = 1.5
_SUSPENDED = 5.0  # seconds between ticks, beyond which the job has not been running
_QUESTION, _ANSWER = 1, 2
_OWN, _STOP = -1, -2  # keys of waits, beside those of the channels
_DUMP = signal.SIGRTMAX - 3


class Wait(NamedTuple):
    """`what` follows "has waited 3 s". It is the same wait for as long as `place` is the same."""

    what: str
    place: tuple[float, ...]


class _Answer(NamedTuple):
    inside: bool  # the same collective as the rank that asks
    in_collective: bool  # any
    working: bool  # it has lately done work that needs no sync point
    stack: str
    stopped: list[int]  # ranks of its node


class Watchdog:
    """Watches a world's channels, its rank's own waits, and `stopping`. Collective to make.

    `stopping` returns the wait for a step that follows a signal to stop.
    """

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.timeout = timeout
        self._topology, self._comm = channel.topology, channel.comm.Dup()
        self._channels = {0: channel}
        self._made = 1
        self._family = [channel]  # the main channels of a world and of all its parts
        self._main = threading.get_ident()
        self.stopping: Callable[[], Wait | None] = lambda: None
        self._waits: dict[int, tuple[Wait, float, float]] = {}
        self._clock, self._read_at = 0.0, time.monotonic()
        self._beats, self._beaten = 0, -float("inf")
        self._asked = -float("inf")
        self._inquiries = 0
        self._answers: dict[int, _Answer] = {}
        self._sends: list[MPI.Request] = []
        # Ranks take turns to ask, halving the gaps between them, so that a hang is not n² messages.
        rank, levels = channel.rank, (channel.size - 1).bit_length()
        self._turn = 2 * _TICK * (levels + 1 - (rank & -rank).bit_length() if rank else 0)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hpcload-watchdog", daemon=True)
        self._thread.start()

    def watch(self, channel: Channel) -> None:
        """Watch one more channel. Every rank adds its channels in the same order."""
        live = {key: each for key, each in self._channels.items() if not each.broken or not key}
        self._channels = {**live, self._made: channel}
        self._made += 1

    def join(self, parent: Watchdog) -> None:
        """Count work in a part as a sign of life in the world, and the other way round."""
        self._family = parent._family
        self._family.append(self._channels[0])

    @property
    def _warn_after(self) -> float:
        return min(60.0, self.timeout / 3)

    def _now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._clock += min(self._read_at - before, _SUSPENDED)
        return self._clock

    def _backstop(self) -> Backstop:
        """Return what stands in for this thread while it cannot get the GIL."""
        faulthandler.register(_DUMP, 2)
        limit = self.timeout + 2 * _ANSWER_WITHIN
        cause = f"{self._topology.name(self._topology.rank)} is stuck in code that holds the GIL"
        text = f"hpcload: {cause}, past init(timeout={self.timeout:g}), which ends the job.\n"
        host = self._topology.host(self._topology.rank)
        waiting, signalled = (news(kind, cause, hosts=[host]) for kind in ("stuck", "stop"))
        timer, verdict = self._channels[0].timer, text.encode()
        return Backstop(timer, limit, waiting + verdict, signalled + verdict, _DUMP)

    def _run(self) -> None:
        with (backstop := self._backstop()):
            while not self._stop.wait(_TICK):
                backstop.beat()
                self._listen()
                beats = sum(each.beats for each in tuple(self._family))
                if beats != self._beats:
                    self._beats = beats
                    self._beaten = self._now()
                for key in _STOP, *self._channels, _OWN:
                    self._look(key, self._now())

    def _wait(self, key: int) -> Wait | None:
        if key == _STOP:
            return self.stopping()
        if key == _OWN:
            timer = (main := self._channels[0]).timer
            outermost = [] if main.busy else timer.awaited[:1]
            return Wait(f"for {outermost[0]}", (timer.waits,)) if outermost else None
        if (channel := self._channels.get(key)) is None or not channel.busy:
            return None
        return Wait(f"in {channel.call.what}", (channel.sync_points, channel.beats))

    def _look(self, key: int, now: float) -> None:
        if (wait := self._wait(key)) is None:
            self._waits.pop(key, None)
            return
        if key not in self._waits or self._waits[key][0] != wait:
            self._waits[key] = wait, now, self._warn_after
        _, since, due = self._waits[key]
        waited, due = now - since, min(due, self.timeout)
        if waited < due + self._turn:
            return
        if self._asked > since + due - 2 * _TICK:  # another rank has taken this turn
            if due < self.timeout:
                self._waits[key] = wait, since, 2 * due
            if waited < self.timeout + self._turn + 3 * _ANSWER_WITHIN:
                return
        answers = self._inquire(key, wait.place[0])
        if self._wait(key) != wait:
            return
        if key >= 0 and any(answer.working for answer in answers.values()):
            del self._waits[key]
            return
        head = f"{self._topology.name(self._topology.rank)} has waited {waited:.0f} s {wait.what}"
        report = f"{head}.\n{self._places(answers, 'Missing: ' if key >= 0 else '')}"
        if waited >= self.timeout:
            stopping = self.stopping() is not None
            tell("stop" if stopping else "stuck", head, hosts=self._suspects(answers))
            abort(f"{report}\nThat is past init(timeout={self.timeout:g}), which ends the job.")
        say(f"warning: {report}\nThe job ends if the wait reaches {self.timeout:g} s.")
        self._waits[key] = wait, since, 2 * due

    def _suspects(self, answers: dict[int, _Answer]) -> list[str]:
        """Return the hosts that hold the job up, unless all do."""
        ranks = range(self._topology.size)
        silent = [rank for rank in ranks if rank not in answers]
        late = [rank for rank, answer in answers.items() if not answer.in_collective]
        hosts = set(map(self._topology.host, silent or late))
        return sorted(hosts)[:8] if len(hosts) < self._topology.num_nodes else []

    def _listen(self) -> None:
        status = MPI.Status()
        # Some libraries move a message in one probe and show it only in the next.
        self._comm.Iprobe()
        while message := self._comm.improbe(status=status):
            source, tag = status.source, status.tag
            inquiry, content = message.recv()
            if tag == _QUESTION:
                answer = self._answer(*content)
                self._sends.append(self._comm.isend((inquiry, answer), source, _ANSWER))
                self._asked = self._now()
            elif inquiry == self._inquiries:
                self._answers[source] = content
        if self._sends and MPI.Request.Testall(self._sends):
            self._sends = []

    def _answer(self, key: int, sync_points: float) -> _Answer:
        channel = self._channels.get(key)
        return _Answer(
            channel is not None and channel.sync_points >= sync_points and channel.busy > 0,
            (channel or self._channels[0]).busy > 0,
            self._now() - self._beaten < self._warn_after,
            stacks(self._main),
            self._stopped() if self._topology.local_rank < 2 else [],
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
        rank, size = self._topology.rank, self._topology.size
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

    def _places(self, answers: dict[int, _Answer], head: str) -> str:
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
