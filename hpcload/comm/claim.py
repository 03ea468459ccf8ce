"""Keep a directory to one live job: by a lock, or where there are none, by a heartbeat."""

import contextlib
import fcntl
import json
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from hpcload.errors import HpcloadError

LOCK = "lock"
_CLAIMS = "claims"
_DYING = 2.0  # seconds that a killed job's processes may take to exit
_BEAT = 1.0  # seconds between heartbeats
_SILENCE = 20.0  # seconds without one, after which a job on another host counts as dead
_POLL = 0.05  # seconds
# A record lock, since `flock` holds only within a node on GPFS. It belongs to the open file and not
# to the process (an OFD lock), so a second Run in this process is refused too.
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_locks: weakref.WeakSet[TextIO] = weakref.WeakSet()


def _close_locks() -> None:
    """A forked child, such as a DataLoader's worker, would hold the lock as long as it lives."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


class _InUseError(Exception):
    """A live job has the directory."""


def _take_lock(lock: TextIO) -> bool:
    """Lock a file, or raise `_InUseError`. Return false if the file system has no locks."""
    deadline = time.monotonic() + _DYING
    while True:
        try:
            fcntl.fcntl(lock, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        except (BlockingIOError, PermissionError):
            if time.monotonic() > deadline:
                raise _InUseError from None
            time.sleep(_POLL)
        except OSError:
            return False
        else:
            return True


def _host() -> str:
    """Identify the host, its boot and the pid namespace, within which pids can be compared."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        names.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(names)


def _start_time(pid: int) -> str | None:
    """Return a live process's start time in ticks since the boot, which tells a reused pid."""
    try:
        status, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    if status in ("Z", "X"):  # a zombie, or dead
        return None
    return fields[18]


class _Heartbeat:
    """A claim without locks: a numbered file, which a thread rewrites while its job lives.

    The highest number holds the directory. Of the jobs that find its holder gone, only one can
    create the next. So no file is ever removed to take over, which two jobs could do at once.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._folder = directory / _CLAIMS
        self._folder.mkdir(exist_ok=True)
        self._holder = {"host": _host(), "pid": os.getpid(), "started": _start_time(os.getpid())}
        self._beats = 0
        self.lost = False
        while not self._try_to_claim():
            pass
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="hpcload-claim", daemon=True)
        self._thread.start()

    def _numbers(self) -> list[int]:
        return sorted(int(name) for name in os.listdir(self._folder) if name.isdecimal())

    def _try_to_claim(self) -> bool:
        earlier = self._numbers()
        self._number = max(earlier, default=0) + 1
        try:
            if earlier:
                self._wait_for_end(self._folder / str(earlier[-1]))
            self._write("x")
        except (FileExistsError, FileNotFoundError):  # another job was faster
            return False
        for number in earlier:
            with contextlib.suppress(OSError):
                (self._folder / str(number)).unlink()
        return self._numbers()[-1] == self._number

    def _wait_for_end(self, claim: Path) -> None:
        """Return once the job of `claim` has ended. Raise if it shows a sign of life."""
        began = time.monotonic()
        first_beat = None
        while True:
            holder, silence = self._read_claim(claim)
            waited = time.monotonic() - began
            if holder.get("ended"):
                return
            if holder.get("host") == self._holder["host"]:
                if _start_time(holder["pid"]) != holder["started"]:
                    return
                if waited > _DYING:
                    raise _InUseError
            elif max(silence, waited) > _SILENCE:
                return
            elif holder and waited > _DYING:
                first_beat = first_beat or holder["beats"]
                if holder["beats"] != first_beat:
                    raise _InUseError
            time.sleep(_POLL)

    def _read_claim(self, claim: Path) -> tuple[dict[str, Any], float]:
        """Return a claim's contents, and its age by the file system's clock: hosts' may differ."""
        (self._directory / LOCK).touch()
        now = (self._directory / LOCK).stat().st_mtime
        with claim.open() as file:  # opening makes NFS ask the server
            silence = now - os.fstat(file.fileno()).st_mtime
            try:
                return json.load(file), silence
            except ValueError:  # it is being written
                return {}, silence

    def _write(self, mode: str, ended: bool = False) -> None:
        self._beats += 1
        # Of one length and in place, so that a full disk does not stop the heartbeat.
        text = json.dumps({**self._holder, "beats": self._beats, "ended": ended}).ljust(511)
        with (self._folder / str(self._number)).open(mode) as file:
            file.write(text + "\n")

    def look_for_successor(self) -> None:
        """Set `lost` if another job has taken the directory."""
        with contextlib.suppress(OSError):  # a transient error is no evidence of another job
            self.lost |= self._numbers()[-1:] != [self._number]

    def _beat(self) -> None:
        while not self.lost and not self._stop.wait(_BEAT):
            with contextlib.suppress(OSError):
                self._write("r+")
            self.look_for_successor()

    def close(self) -> None:
        """Mark the claim as ended, so that the next job need not wait."""
        self._stop.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            self._write("r+", ended=True)


class Claim:
    """Holds a directory until `close`, or until this process ends. For rank 0.

    Raises `refusal(text)` if a live job has the directory, and `OSError` if it cannot be written.
    `sweep(directory)` is called on this thread as soon as it is held and before anything is
    written, since a dead job's leftovers may fill the disk.
    """

    def __init__(
        self,
        directory: Path,
        refusal: Callable[[str], HpcloadError],
        sweep: Callable[[Path], None] | None = None,
    ) -> None:
        self._directory = directory
        self._refusal = refusal
        self._heartbeat: _Heartbeat | None = None
        try:
            with contextlib.ExitStack() as held:
                directory.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context((directory / LOCK).open("a+"))
                if not _take_lock(lock):
                    self._heartbeat = _Heartbeat(directory)
                    held.callback(self._heartbeat.close)
                if sweep is not None:
                    sweep(directory)
                lock.truncate(0)
                lock.write(f"process {os.getpid()} on {socket.gethostname()}")
                lock.flush()
                self._held = held.pop_all()
        except _InUseError:
            holder = (directory / LOCK).read_text()
            raise refusal(
                f"{directory} is in use by a live job ({holder}). Give each job a directory of its "
                "own."
            ) from None
        _locks.add(lock)

    @property
    def can_be_lost(self) -> bool:
        """Whether another job may take over while this one lives, as after a long suspension."""
        return self._heartbeat is not None

    @property
    def lost(self) -> bool:
        """Whether another job had taken over at the last heartbeat. It reads no file."""
        return self._heartbeat is not None and self._heartbeat.lost

    def check(self) -> None:
        """Raise if another job has taken over. Call it before any change."""
        if self._heartbeat is not None:
            self._heartbeat.look_for_successor()
        if self.lost:
            raise self._refusal(
                f"Another job has taken over {self._directory} while this one gave no sign of "
                "life, so this one stops. Give each job a directory of its own."
            )

    def close(self) -> None:
        """Release the directory."""
        self._held.close()
