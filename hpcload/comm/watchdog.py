"""A thread that notices a long wait, asks the other ranks where they are, and ends the job."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import defaultdict
from typing import NamedTuple

import psutil

from hpcload.comm.abort import abort, say
from hpcload.comm.channel import Channel
from hpcload.comm.mpi import MPI

_TICK = 0.2
_ANSWER_WITHIN = 1.5
_QUESTION, _ANSWER = 1, 2


class _Answer(NamedTuple):
    inside: bool  # the same collective as the rank that asks
    working: bool  # it has lately done work that needs no sync point
    stack: str
    stopped: list[int]  # ranks of its node


class Watchdog:
    """Watches the channels of one world. Collective to make."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.timeout = timeout
        self._topology, self._comm = channel.topology, channel.comm.Dup()
        self._channels = {0: channel}
        self._made = 1
        self._main = threading.get_ident()
        self._waits: dict[int, tuple[tuple[int, int], float, float]] = {}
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
        if channel.size > 1:
            self._thread.start()

    def watch(self, channel: Channel) -> None:
        """Watch one more channel. Every rank adds its channels in the same order."""
        live = {key: each for key, each in self._channels.items() if not each.broken or not key}
        self._channels = {**live, self._made: channel}
        self._made += 1

    @property
    def _warn_after(self) -> float:
        return min(60.0, self.timeout / 3)

    def _run(self) -> None:
        while not self._stop.wait(_TICK):
            self._listen()
            now = time.monotonic()
            if self._channels[0].beats != self._beats:
                self._beats, self._beaten = self._channels[0].beats, now
            for key, channel in self._channels.items():
                self._look(key, channel, now)

    def _look(self, key: int, channel: Channel, now: float) -> None:
        if not channel.busy:
            self._waits.pop(key, None)
            return
        place = channel.sync_points, channel.beats
        if key not in self._waits or self._waits[key][0] != place:
            self._waits[key] = place, now, self._warn_after
        _, since, due = self._waits[key]
        waited, due = now - since, min(due, self.timeout)
        if waited < due + self._turn:
            return
        if self._asked > since + due - 2 * _TICK:  # another rank has taken this turn
            if due < self.timeout:
                self._waits[key] = place, since, 2 * due
            if waited < self.timeout + self._turn + 3 * _ANSWER_WITHIN:
                return
        answers = self._inquire(key, channel.sync_points)
        if not channel.busy or (channel.sync_points, channel.beats) != place:
            return
        if any(answer.working for answer in answers.values()):
            del self._waits[key]
            return
        report = (
            f"{self._topology.name(channel.rank)} has waited {waited:.0f} s in "
            f"{channel.call.what}.\n{self._missing(answers)}"
        )
        if waited >= self.timeout:
            abort(f"{report}\nThat is past init(timeout={self.timeout:g}), which ends the job.")
        say(f"warning: {report}\nThe job ends if the wait reaches {self.timeout:g} s.")
        self._waits[key] = place, since, 2 * due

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
                self._asked = time.monotonic()
            elif inquiry == self._inquiries:
                self._answers[source] = content
        if self._sends and MPI.Request.Testall(self._sends):
            self._sends = []

    def _answer(self, key: int, sync_points: int) -> _Answer:
        channel = self._channels.get(key)
        frame = sys._current_frames().get(self._main)  # noqa: SLF001 - documented, despite its name
        return _Answer(
            channel is not None and channel.sync_points >= sync_points and channel.busy > 0,
            time.monotonic() - self._beaten < self._warn_after,
            "".join(traceback.format_stack(frame)[-6:])[-1500:] if frame else "",
            self._stopped() if self._topology.local_rank < 2 else [],
        )

    def _stopped(self) -> list[int]:
        halted = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
        return [
            rank
            for rank, pid in self._topology.pids.items()
            if psutil.pid_exists(pid) and psutil.Process(pid).status() in halted
        ]

    def _inquire(self, key: int, sync_points: int) -> dict[int, _Answer]:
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

    def _missing(self, answers: dict[int, _Answer]) -> str:
        stopped = {rank for answer in answers.values() for rank in answer.stopped}
        places = defaultdict(list)
        for rank in range(self._topology.size):
            if rank in stopped:
                places["stopped by a signal such as SIGSTOP"].append(rank)
            elif rank not in answers:
                places["no answer: stopped, cut off, or in code that holds the GIL"].append(rank)
            elif not answers[rank].inside:
                places[f"now at\n{answers[rank].stack.rstrip()}"].append(rank)
        lines = [f"Missing: {self._topology.names(who)}, {where}" for where, who in places.items()]
        return "\n".join(lines[:8]) or "All ranks are inside the call: suspect the network."

    def close(self) -> None:
        """Stop the thread. Collective."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._comm.Free()
