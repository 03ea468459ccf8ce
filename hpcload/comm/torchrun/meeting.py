"""The rendezvous of the ranks' PMI servers, and their exchanges, through PyTorch's TCPStore."""

import contextlib
import datetime
import json
import secrets
import time
from collections.abc import Callable

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from hpcload.comm.torchrun.place import Place

LONGEST_PAUSE = 0.5  # seconds between polls of the store


class EndedError(Exception):
    """The job cannot go on."""


class Meeting:
    """One attempt of a job, as one rank's server sees it. For the server's main thread.

    Its waits call `check` at every poll, which raises to end them.
    """

    def __init__(self, place: Place, timeout: float, check: Callable[[], None]) -> None:
        self._place = place
        self._check = check
        limit = datetime.timedelta(seconds=timeout)
        client = TCPStore(place.host, place.port, timeout=limit, wait_for_workers=False)
        self._lobby = PrefixStore("hpcload", client)
        self.attempt = secrets.token_hex(8)  # rank 0's, once the ranks have gathered
        self._store = PrefixStore(self.attempt, self._lobby)
        self._exchanges = 0

    def gather(self) -> None:
        """Agree on keys that no earlier attempt has used.

        The store outlives a restart, and torchrun's count of those differs between hosts. So each
        rank leaves a random ticket, and believes only rank 0's answer to that.
        """
        ticket = self.attempt
        if self._place.rank:
            self._lobby.set(f"ticket/{self._place.rank}", ticket)
            self._wait(lambda: self._lobby.check([f"answer/{ticket}"]))
            self.attempt = self._lobby.get(f"answer/{ticket}").decode()
            self._store = PrefixStore(self.attempt, self._lobby)
            self._store.set(f"present/{self._place.rank}", "")
            return
        absent = set(range(1, self._place.size))

        def answer() -> bool:
            for rank in list(absent):
                if self._store.check([f"present/{rank}"]):
                    absent.remove(rank)
                elif self._lobby.check([f"ticket/{rank}"]):
                    theirs = self._lobby.get(f"ticket/{rank}").decode()
                    self._lobby.set(f"answer/{theirs}", ticket)
            return not absent

        self._wait(answer)

    def exchange(self, values: dict[str, str]) -> dict[str, str]:
        """Wait for all ranks, and return the values of all."""
        self._exchanges += 1
        key = f"exchange/{self._exchanges}"
        self._store.append(key, json.dumps(values) + "\n")  # type: ignore[attr-defined]
        self._store.add(f"{key}/count", 1)
        self._wait(lambda: self._store.add(f"{key}/count", 0) == self._place.size)
        lines = self._store.get(key).splitlines()
        return {name: value for line in lines for name, value in json.loads(line).items()}

    def leave(self) -> None:
        """Finish. Rank 0 goes last, since the store may end with it."""
        if self._place.rank:
            with contextlib.suppress(RuntimeError):  # it may end before it has replied
                self._store.add("left", 1)
        else:
            self._wait(lambda: self._store.add("left", 0) == self._place.size - 1)

    def end(self, cause: str) -> None:
        """Make every server kill its rank. The first cause is kept."""
        self._store.compare_set("ended", "", cause)

    def check(self) -> None:
        """Raise if the job has ended, here or elsewhere."""
        self._check()
        if self._store.check(["ended"]):
            raise EndedError(self._store.get("ended").decode())

    def _wait(self, is_done: Callable[[], bool]) -> None:
        pause = 0.001
        while not is_done():
            self.check()
            time.sleep(pause)
            pause = min(1.2 * pause, LONGEST_PAUSE)
